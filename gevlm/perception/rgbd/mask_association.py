"""Multi-view association of class-agnostic masks.

All frames' points form one cloud, and each mask becomes the set of that cloud's points that project into it. Masks
are clustered by their IoU on the points that both frames show, so occlusion and the image border do not lower it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int
from scipy.sparse import csr_array, eye_array

from gevlm.perception.rgbd.masked_frames import MaskedFrame
from gevlm.perception.rgbd.outliers import select_main_components
from gevlm.perception.rgbd.voxels import POINT_VOXEL_SIZE, ColoredPoints, compute_voxel_keys, downsample_by_voxel

_CELL_SIZE = 0.5  # in meters; a frame is tested only against the points in the cells that its own points occupy
_MIN_CLUSTER_IOU = 0.4
_MIN_SHARED_FRACTION = 0.2  # of the smaller of two masks; less is no evidence that they show one object
_MIN_SHOWN_FRACTION = 0.25  # of a cluster's points, for a frame to count as showing it
_MIN_POINT_COUNT = 8
_MIN_COMPONENT_RATIO = 0.2
_MIN_VOTE_FRACTION = 0.5  # of a cluster's views that show a point


@dataclass(frozen=True, kw_only=True)
class MaskView:
    frame: MaskedFrame
    mask_index: int
    cluster_iou: float  # of the mask's points with its cluster's


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskCluster:
    views: list[MaskView]
    point_indices: Int[np.ndarray, " points"]  # sorted
    detection_rate: float  # among the frames that show it


def merge_frame_points(frames: Sequence[MaskedFrame]) -> ColoredPoints:
    """Return one point per voxel, from the frame that is closest to it."""
    depths = np.concatenate([frame.compute_depths(frame.points) for frame in frames])
    return downsample_by_voxel(np.concatenate([frame.points for frame in frames])[depths.argsort(kind="stable")])


def cluster_masks(frames: Sequence[MaskedFrame], points: ColoredPoints) -> list[MaskCluster]:
    """Return the clusters that at least two frames support, or all of them if there is only one frame."""
    visibility, masks = _project_points(frames, points)
    sources = np.array([(index, row) for index, frame in enumerate(frames) for row in range(frame.mask_count)], int)
    if not len(kept_rows := np.flatnonzero(masks.sum(1) >= _MIN_POINT_COUNT)):
        return []
    masks, (frame_indices, mask_indices) = masks[kept_rows], sources[kept_rows].T
    frames_by_point, clusters = visibility.T.tocsr(), []
    for rows in _split_rows(_agglomerate_masks(masks, frames_by_point, frame_indices)):
        mask_counts = np.bincount(frame_indices[rows], minlength=len(frames))
        if (frame_count := np.count_nonzero(mask_counts)) < min(2, len(frames)):
            continue
        candidates, votes = np.unique(masks[rows].indices, return_counts=True)
        is_elected = votes > _MIN_VOTE_FRACTION * (frames_by_point[candidates] @ mask_counts)
        if is_elected.sum() < _MIN_POINT_COUNT:
            continue
        point_indices, weights = candidates[is_elected], votes[is_elected] ** 2
        point_indices = point_indices[
            select_main_components(points[point_indices, :3], weights, POINT_VOXEL_SIZE, _MIN_COMPONENT_RATIO)
        ]
        shared_counts = np.array([np.isin(indices, point_indices).sum() for indices in _split_rows(masks[rows])])
        ious = shared_counts / (masks[rows].sum(1) + len(point_indices) - shared_counts)
        views = [
            MaskView(frame=frames[frame_indices[row]], mask_index=int(mask_indices[row]), cluster_iou=float(iou))
            for row, iou in zip(rows, ious, strict=True)
        ]
        is_shown = (frames_by_point[point_indices].sum(0) > _MIN_SHOWN_FRACTION * len(point_indices)) | (
            mask_counts > 0
        )
        detection_rate = float(frame_count / is_shown.sum())
        clusters.append(MaskCluster(views=views, point_indices=point_indices, detection_rate=detection_rate))
    return clusters


def _project_points(frames: Sequence[MaskedFrame], points: ColoredPoints) -> tuple[csr_array, csr_array]:
    """Return the indicator matrices [frames, points] of visibility, and [masks, points] of containment."""
    cell_keys, cell_indices = np.unique(compute_voxel_keys(points, _CELL_SIZE), return_inverse=True)
    points_by_cell = csr_array((np.ones(len(points), bool), (cell_indices, np.arange(len(points)))))
    visibility_rows, mask_rows = [], []
    for frame in frames:
        frame_cells = np.flatnonzero(np.isin(cell_keys, compute_voxel_keys(frame.points, _CELL_SIZE)))
        candidates = np.sort(points_by_cell[frame_cells].indices)
        visible_indices, is_in_mask = frame.sample_masks(points[candidates, :3])
        visibility_rows.append(candidates[visible_indices])
        mask_rows += [visibility_rows[-1][row] for row in is_in_mask]
    return build_indicator_matrix(visibility_rows, len(points)), build_indicator_matrix(mask_rows, len(points))


def build_indicator_matrix(rows: Sequence[Int[np.ndarray, " _"]], column_count: int) -> csr_array:
    """Return a matrix that is 1 at the column indices in each of `rows`."""
    indices, offsets = np.concatenate([np.empty(0, int), *rows]), np.cumsum([0, *map(len, rows)])
    return csr_array((np.ones(len(indices), np.float32), indices, offsets), (len(rows), column_count))


def _agglomerate_masks(
    masks: csr_array, frames_by_point: csr_array, frame_indices: Int[np.ndarray, " masks"]
) -> csr_array:
    """Return a [clusters, masks] indicator matrix. Each round merges the pairs of mutually most similar clusters.

    The similarity of two clusters is the summed intersection of their masks' pairs over the summed union.
    """
    members = eye_array(masks.shape[0], format="csr")
    intersections, visible_counts = masks @ masks.T, masks @ frames_by_point
    frame_counts = build_indicator_matrix(list(frame_indices[:, None]), frames_by_point.shape[1])
    mask_sizes = masks.sum(1)
    while True:
        pairs, mask_counts = intersections.tocoo(), members.sum(1)
        first, second, shared = pairs.row, pairs.col, pairs.data
        covisible_counts = (visible_counts @ frame_counts.T).tocsr()
        ious = shared / (covisible_counts[first, second] + covisible_counts[second, first] - shared)
        mean_sizes = members @ mask_sizes / mask_counts
        min_shared = _MIN_SHARED_FRACTION * np.minimum(mean_sizes[first], mean_sizes[second])
        is_match = (first != second) & (ious >= _MIN_CLUSTER_IOU) & (shared >= min_shared)
        if not is_match.any():
            return members
        best = csr_array((ious[is_match], (first[is_match], second[is_match])), pairs.shape).argmax(1)
        indices = np.arange(len(best))
        is_merged = np.isin(indices, first[is_match]) & (best[best] == indices)
        _, labels = np.unique(np.where(is_merged, np.minimum(indices, best), indices), return_inverse=True)
        merge = csr_array((np.ones(len(labels)), (labels, indices)))
        members, intersections = merge @ members, merge @ intersections @ merge.T
        visible_counts, frame_counts = merge @ visible_counts, merge @ frame_counts


def _split_rows(matrix: csr_array) -> list[Int[np.ndarray, " _"]]:
    return np.split(matrix.indices, matrix.indptr[1:-1])
