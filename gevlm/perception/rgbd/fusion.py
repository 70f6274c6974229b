"""Multi-view fusion: observations that cover the same voxels are merged into one 3D instance."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array, triu

from gevlm.data.coordinate_frame import FileFrame
from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import MAX_OBJECTS, Scene
from gevlm.geometry.box_fitting import estimate_wall_yaw, fit_aligned_box, fit_boxes_with_yaw
from gevlm.geometry.boxes import compute_axis_overlaps, rotate_about_z
from gevlm.perception.rgbd.observations import FrameObservations, InstanceObservation
from gevlm.perception.rgbd.voxels import POINT_VOXEL_SIZE, ColoredPoints, downsample_by_voxel, voxelize_points
from gevlm.readers.object_table import OTHER_LABEL_RANKS
from gevlm.text.labels import normalize_label

_OVERLAP_VOXEL_SIZE = 0.08  # in meters
_MIN_SAME_LABEL_OVERLAP = 0.25  # shared voxels, as a fraction of the smaller observation
_MIN_CROSS_LABEL_OVERLAP = 0.4  # as a fraction of the larger observation
_MIN_DUPLICATE_OVERLAP = 0.6  # as a fraction of the larger observation
_ADJACENCY_MARGIN = 0.06  # in meters, added to each box size
MIN_BOX_SIZE = 0.03  # in meters
_MAX_LEG_HEIGHT = 0.9  # in meters
_LEGGED_LABELS = ("chair", "table", "desk", "stool", "bench", "bed", "couch", "sofa")


class LabelScore(NamedTuple):
    label: str
    score: float


@dataclass(frozen=True, kw_only=True)
class FusedScene:
    scene: Scene
    point_cloud: PointCloud


@dataclass(eq=False, kw_only=True)
class FusedInstance:
    observations: list[InstanceObservation]  # empty after it is merged into another instance
    frame_indices: set[int]

    @cached_property
    def points(self) -> ColoredPoints:
        return downsample_by_voxel(np.concatenate([observation.points for observation in self.observations]))

    def rank_labels(self, confidence: float = 1.0) -> list[LabelScore]:
        """Return the labels by descending score.

        A label's score is `confidence` x its maximum detection score x its summed score relative to the highest sum.
        """
        score_sums, max_scores = defaultdict[str, float](float), defaultdict[str, float](float)
        for observation in self.observations:
            score_sums[observation.label] += observation.score
            max_scores[observation.label] = max(observation.score, max_scores[observation.label])
        max_sum = max(score_sums.values())
        label_scores = [
            LabelScore(label, round(confidence * max_scores[label] * score_sum / max_sum, 4))
            for label, score_sum in score_sums.items()
        ]
        return sorted(label_scores, key=lambda label_score: (-label_score.score, label_score.label))

    def merge_from(self, other: FusedInstance) -> None:
        self.observations += other.observations
        self.frame_indices |= other.frame_indices
        other.observations = []
        vars(self).pop("points", None)  # invalidates the cached property


def fuse_frames(
    frames: Sequence[FrameObservations], scene_id: str, file_frame: FileFrame, floor_height: float
) -> FusedScene:
    """Return the `MAX_OBJECTS` highest-scoring instances. At least one of `frames` must have an instance."""
    instances = [
        FusedInstance(observations=[observation], frame_indices={frame_index})
        for frame_index, frame in enumerate(frames)
        for observation in frame.instances
    ]
    yaw = estimate_wall_yaw([observation.points for frame in frames for observation in frame.instances])
    instances = _merge_adjacent_instances(_merge_overlapping_instances(instances), yaw)
    rankings = {
        instance: instance.rank_labels(confidence)
        for instance, confidence in zip(instances, _compute_confidences(instances, frames), strict=True)
    }
    instances = sorted(instances, key=lambda instance: -rankings[instance][0].score)[:MAX_OBJECTS]
    top_labels = [rankings[instance][0] for instance in instances]
    box_points = [
        extend_to_floor(instance.points[:, :3], top_label.label, floor_height)
        for instance, top_label in zip(instances, top_labels, strict=True)
    ]
    centers, sizes = fit_boxes_with_yaw(box_points, yaw)
    other_labels = tuple(
        tuple((other.label, other.score) for other in rankings[instance][1 : 1 + len(OTHER_LABEL_RANKS)])
        for instance in instances
    )
    scene = Scene(
        name=scene_id,
        ids=tuple(range(len(instances))),
        labels=tuple(top_label.label for top_label in top_labels),
        centers=centers.round(4),
        sizes=sizes.clip(min=MIN_BOX_SIZE).round(4),
        yaws=np.full(len(instances), yaw),
        colors=np.array([np.median(instance.points[:, 3:], axis=0).round() for instance in instances]),
        scores=np.array([top_label.score for top_label in top_labels]),
        file_frame=file_frame,
        other_labels=other_labels if any(other_labels) else None,
    )
    return FusedScene(scene=scene, point_cloud=_build_point_cloud(instances, frames))


def _build_point_cloud(instances: Sequence[FusedInstance], frames: Sequence[FrameObservations]) -> PointCloud:
    """Return all instance points, plus one background point (object index -1) for each remaining voxel."""
    points = np.concatenate([*(instance.points for instance in instances), *(frame.all_points for frame in frames)])
    point_counts = [len(instance.points) for instance in instances]
    object_indices = np.repeat([*range(len(instances)), -1], [*point_counts, len(points) - sum(point_counts)])
    voxel_point_indices = voxelize_points(points, POINT_VOXEL_SIZE).first_point_indices
    kept_indices = np.union1d(voxel_point_indices, np.flatnonzero(object_indices >= 0))
    return PointCloud(points[kept_indices, :3], points[kept_indices, 3:], object_indices[kept_indices])


def _compute_occupancy(clouds: Sequence[ColoredPoints]) -> csr_array:
    """Return a [clouds, voxels] matrix that is 1 where a cloud has a point."""
    cloud_indices = np.repeat(np.arange(len(clouds)), [len(cloud) for cloud in clouds])
    voxel_indices = voxelize_points(np.concatenate(clouds), _OVERLAP_VOXEL_SIZE).voxel_indices
    shape = (len(clouds), voxel_indices.max() + 1)
    return (csr_array((np.ones(len(voxel_indices)), (cloud_indices, voxel_indices)), shape) > 0).astype(np.float32)


def _compute_confidences(instances: Sequence[FusedInstance], frames: Sequence[FrameObservations]) -> list[float]:
    """Map each instance's detection rate, among the frames that show over half of its voxels, to [0.5, 1]."""
    clouds = [*(instance.points for instance in instances), *(frame.all_points for frame in frames)]
    occupancy = _compute_occupancy(clouds)
    instance_occupancy, frame_occupancy = occupancy[: len(instances)], occupancy[len(instances) :]
    is_visible = (instance_occupancy @ frame_occupancy.T).toarray() > 0.5 * instance_occupancy.sum(1)[:, None]
    return [
        0.5 + 0.5 * len(instance.frame_indices) / max(visible_count, len(instance.frame_indices))
        for instance, visible_count in zip(instances, is_visible.sum(1).tolist(), strict=True)
    ]


def extend_to_floor(
    points: Float[np.ndarray, "points 3"], label: str, floor_height: float
) -> Float[np.ndarray, "extended_points 3"]:
    """Append a floor point for furniture with legs, which are too thin for a depth sensor."""
    has_legs = normalize_label(label).endswith(_LEGGED_LABELS)
    if has_legs and floor_height < points[:, 2].min() < floor_height + _MAX_LEG_HEIGHT:
        return np.vstack([points, [*points[0, :2], floor_height]])
    return points


def _merge_overlapping_instances(instances: list[FusedInstance]) -> list[FusedInstance]:
    """Merge single-observation `instances` greedily, highest overlap first.

    Instances that share a frame are distinct objects, unless they are box detections of nearly the same voxels.
    """
    observations = [instance.observations[0] for instance in instances]
    occupancy = _compute_occupancy([observation.points for observation in observations])
    intersections, voxel_counts = triu(occupancy @ occupancy.T, 1), occupancy.sum(1)
    pairs = np.array([intersections.row, intersections.col])
    overlaps_of_smaller = intersections.data / voxel_counts[pairs].min(0)
    overlaps_of_larger = intersections.data / voxel_counts[pairs].max(0)
    labels = np.array([observation.label for observation in observations])
    is_match = np.where(
        labels[pairs[0]] == labels[pairs[1]],
        overlaps_of_smaller >= _MIN_SAME_LABEL_OVERLAP,
        overlaps_of_larger >= _MIN_CROSS_LABEL_OVERLAP,
    )
    instance_by_observation = list(instances)
    observation_indices = {instance: [index] for index, instance in enumerate(instances)}
    for pair_index in sorted(
        np.flatnonzero(is_match), key=lambda index: -overlaps_of_smaller[index] - overlaps_of_larger[index]
    ):
        first, second = (instance_by_observation[index] for index in pairs[:, pair_index])
        is_box = observations[pairs[0, pair_index]].is_box
        is_duplicate = is_box and overlaps_of_larger[pair_index] > _MIN_DUPLICATE_OVERLAP
        if first is not second and (is_duplicate or first.frame_indices.isdisjoint(second.frame_indices)):
            first.merge_from(second)
            observation_indices[first] += observation_indices[second]
            for index in observation_indices.pop(second):
                instance_by_observation[index] = first
    return list(observation_indices)


def _merge_adjacent_instances(instances: list[FusedInstance], yaw: float) -> list[FusedInstance]:
    """Merge instances that have the same label, adjacent boxes and no common frame, smallest first.

    Such instances are typically opposite sides of one object, which share no voxel.
    """

    def fit_box(instance: FusedInstance) -> tuple[Float[np.ndarray, " 3"], Float[np.ndarray, " 3"]]:
        return fit_aligned_box(rotate_about_z(instance.points[:, :3], -yaw))

    labels = np.array([normalize_label(instance.rank_labels()[0].label) for instance in instances])
    centers, sizes = np.array([fit_box(instance) for instance in instances]).transpose(1, 0, 2)
    for index in np.argsort(sizes.prod(1)):
        instance, padded_size = instances[index], sizes[index] + _ADJACENCY_MARGIN
        axis_overlaps = compute_axis_overlaps(centers[index], padded_size, centers, sizes + _ADJACENCY_MARGIN)
        volume_fractions = (axis_overlaps.clip(min=0) / padded_size).prod(1) * (labels == labels[index])
        for other_index in np.argsort(-volume_fractions)[: np.count_nonzero(volume_fractions > 0.1)]:
            other = instances[other_index]
            if other is not instance and other.observations and other.frame_indices.isdisjoint(instance.frame_indices):
                other.merge_from(instance)
                centers[other_index], sizes[other_index] = fit_box(other)
                break
    return [instance for instance in instances if instance.observations]
