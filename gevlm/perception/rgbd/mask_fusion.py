"""From class-agnostic masks to a scene of labelled boxes, each with its embedding and its best crop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from gevlm.data.appearance import LOGIT_SCALE, ObjectAppearances
from gevlm.data.frames import FrameSequence
from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import MAX_OBJECTS, Scene
from gevlm.data.score_filter import MIN_LABEL_SCORE
from gevlm.errors import InputError, Option
from gevlm.geometry.box_fitting import estimate_wall_yaw, fit_aligned_box
from gevlm.geometry.boxes import rotate_about_z
from gevlm.perception.rgbd.crops import encode_crop
from gevlm.perception.rgbd.fusion import MIN_BOX_SIZE, FusedScene, extend_to_floor
from gevlm.perception.rgbd.labelling import Labeller, LabelRanking
from gevlm.perception.rgbd.mask_association import MaskCluster, MaskView, cluster_masks, merge_frame_points
from gevlm.perception.rgbd.masked_frames import MaskedFrame
from gevlm.perception.rgbd.observations import FrameLifter
from gevlm.perception.rgbd.outliers import trim_extreme_points
from gevlm.perception.rgbd.voxels import ColoredPoints

_MAX_ROTATED_AREA_RATIO = 0.8  # an object has its own yaw if that shrinks its footprint below this ratio
_NEUTRAL_LOGIT = 10.0  # a label with this logit halves its object's score
# Each is a margin around a box, in meters, and the fraction of a fragment's points that must be within it.
_PART_CONTAINMENT = 0.02, 0.7
_DUPLICATE_CONTAINMENT = 0.06, 0.5  # pose errors displace the views of one object by about this margin
_MIN_FRAGMENT_SIMILARITY = 0.9  # the cosine between a fragment's embedding and its object's


@dataclass(frozen=True, kw_only=True, eq=False)
class _Proposal:
    cluster: MaskCluster
    best_view: MaskView
    embedding: Float[np.ndarray, " hidden"]
    ranking: LabelRanking
    score: float
    center: Float[np.ndarray, " 3"]
    size: Float[np.ndarray, " 3"]
    yaw: float


def fuse_masks(
    frames: FrameSequence, masked_frames: Sequence[MaskedFrame], labeller: Labeller, lifter: FrameLifter, scene_id: str
) -> FusedScene:
    """Return the `MAX_OBJECTS` highest-scoring objects."""
    points = merge_frame_points(masked_frames)
    if not (clusters := cluster_masks(masked_frames, points)):
        raise InputError(
            f"{frames.source}: no object was detected in two frames",
            hint=["the frames must overlap, so pass a higher ", Option("frames"), " or record more"],
        )
    wall_yaw = estimate_wall_yaw([points[cluster.point_indices, :3] for cluster in clusters])
    proposals = [_build_proposal(cluster, points, labeller, wall_yaw, lifter.floor_height) for cluster in clusters]
    proposals = sorted(_suppress_fragments(proposals, points), key=lambda proposal: -proposal.score)[:MAX_OBJECTS]
    other_labels = tuple(
        tuple((label, round(item.score * ratio, 4)) for label, ratio in item.ranking.alternatives) for item in proposals
    )
    scene = Scene(
        name=scene_id,
        ids=tuple(range(len(proposals))),
        labels=tuple(item.ranking.label for item in proposals),
        centers=np.array([item.center for item in proposals]).round(4),
        sizes=np.array([item.size for item in proposals]).round(4),
        yaws=np.array([item.yaw for item in proposals]),
        colors=np.array([np.median(points[item.cluster.point_indices, 3:], axis=0).round() for item in proposals]),
        scores=np.array([item.score for item in proposals]).round(4),
        file_frame=lifter.file_frame,
        other_labels=other_labels if any(other_labels) else None,
        appearances=ObjectAppearances(
            encoder=labeller.encoder_id,
            embeddings=np.array([item.embedding for item in proposals], np.float16),
            label_similarities=np.array([item.ranking.logit for item in proposals]) / LOGIT_SCALE,
            crops=_encode_crops(frames, [item.best_view for item in proposals]),
        ),
    )
    return FusedScene(scene=scene, point_cloud=_build_point_cloud(proposals, points))


def _build_proposal(
    cluster: MaskCluster, points: ColoredPoints, labeller: Labeller, wall_yaw: float, floor_height: float
) -> _Proposal:
    # A view is good if it shows the whole object, with many pixels.
    weights = np.array(
        [view.cluster_iou**2 * view.frame.get_mask(view.mask_index).mean() ** 0.5 for view in cluster.views]
    )
    embedding = (weights + 1e-9) @ np.array([view.frame.embeddings[view.mask_index] for view in cluster.views], float)
    embedding /= np.linalg.norm(embedding)
    object_points = points[cluster.point_indices, :3]
    yaw = wall_yaw + estimate_wall_yaw([rotate_about_z(object_points, -wall_yaw)], _MAX_ROTATED_AREA_RATIO)
    local_points = trim_extreme_points(rotate_about_z(object_points, -yaw))
    ranking = labeller.rank_labels(embedding, max(np.ptp(local_points, axis=0).max(), MIN_BOX_SIZE))
    center, size = fit_aligned_box(extend_to_floor(local_points, ranking.label, floor_height))
    support = cluster.detection_rate * (1 - 0.5 ** len(cluster.views))
    return _Proposal(
        cluster=cluster,
        best_view=cluster.views[weights.argmax()],
        embedding=embedding,
        ranking=ranking,
        score=max(float(support * expit(ranking.logit - _NEUTRAL_LOGIT)), MIN_LABEL_SCORE),
        center=rotate_about_z(center, yaw),
        size=size.clip(min=MIN_BOX_SIZE),
        yaw=yaw,
    )


def _suppress_fragments(proposals: Sequence[_Proposal], points: ColoredPoints) -> list[_Proposal]:
    """Of two similar proposals, one of which is inside the other, keep the one with more views.

    SAM also segments an object's parts, and groups of objects, but less consistently than the object itself.
    """
    proposals = sorted(proposals, key=lambda item: -len(item.cluster.views) * item.score)
    embeddings, centers = (
        np.array([item.embedding for item in proposals]),
        np.array([item.center for item in proposals]),
    )
    labels = np.array([item.ranking.label for item in proposals])
    radii = np.array([np.linalg.norm(item.size) / 2 for item in proposals])
    is_kept = np.zeros(len(proposals), bool)

    for index, proposal in enumerate(proposals):
        nearby = np.flatnonzero(is_kept & (np.linalg.norm(centers - proposal.center, axis=1) < radii + radii[index]))
        is_similar = (labels[nearby] == labels[index]) | (
            embeddings[nearby] @ proposal.embedding > _MIN_FRAGMENT_SIMILARITY
        )
        is_kept[index] = not any(
            _is_inside(proposal, proposals[other], points) or _is_inside(proposals[other], proposal, points)
            for other in nearby[is_similar]
        )
    return [proposal for proposal, keep in zip(proposals, is_kept, strict=True) if keep]


def _is_inside(inner: _Proposal, outer: _Proposal, points: ColoredPoints) -> bool:
    """Proposals with masks in the same frames may be adjacent objects, so the test is stricter for them."""
    inner_frames, outer_frames = ({view.frame for view in item.cluster.views} for item in (inner, outer))
    is_cooccurring = len(inner_frames & outer_frames) > min(len(inner_frames), len(outer_frames)) / 2
    margin, min_fraction = _PART_CONTAINMENT if is_cooccurring else _DUPLICATE_CONTAINMENT
    offsets = rotate_about_z(points[inner.cluster.point_indices, :3] - outer.center, -outer.yaw)
    return bool((np.abs(offsets) <= outer.size / 2 + margin).all(1).mean() >= min_fraction)


def _encode_crops(frames: FrameSequence, views: Sequence[MaskView]) -> tuple[bytes, ...]:
    read_color = lru_cache(maxsize=1)(frames.read_color)
    indices = sorted(range(len(views)), key=lambda index: views[index].frame.frame_index)
    crops = {index: encode_crop(read_color(views[index].frame.frame_index), views[index]) for index in indices}
    return tuple(crops[index] for index in range(len(views)))


def _build_point_cloud(proposals: Sequence[_Proposal], points: ColoredPoints) -> PointCloud:
    """A point that several objects share is repeated for each."""
    index_lists = [item.cluster.point_indices for item in proposals]
    index_lists.append(np.setdiff1d(np.arange(len(points)), np.concatenate(index_lists)))
    object_indices = np.repeat([*range(len(proposals)), -1], list(map(len, index_lists)))
    repeated_points = points[np.concatenate(index_lists)]
    return PointCloud(repeated_points[:, :3], repeated_points[:, 3:], object_indices)
