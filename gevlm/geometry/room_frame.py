"""The room coordinate frame. It is estimated from the boxes, so it is equivariant to translation and yaw."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from gevlm.geometry.boxes import compute_aligned_sizes, rotate_about_z

_MAX_CANDIDATE_YAWS = 200  # taken from the longest boxes


@dataclass(frozen=True)
class RoomFrame:
    """A scene's boxes, in a frame with its origin at the center of the floor and its axes parallel to the walls.

    The axes are determined only up to multiples of 90 degrees, so consumers must be invariant to those rotations.
    """

    centers: Float[np.ndarray, "objects 3"]
    sizes: Float[np.ndarray, "objects 3"]  # along each box's local axes
    yaws: Float[np.ndarray, " objects"]
    half_extent: Float[np.ndarray, "2"]  # the distance from the origin to the walls, along x and y
    yaw_in_scene: float  # the direction of the room's x axis in the scene frame
    origin: Float[np.ndarray, "3"]  # in the scene frame

    @classmethod
    def from_boxes(
        cls,
        centers: Float[np.ndarray, "objects 3"],
        sizes: Float[np.ndarray, "objects 3"],
        yaws: Float[np.ndarray, " objects"],
    ) -> Self:
        """Estimate the room frame of boxes that are in the scene frame."""
        room_yaw = _estimate_dominant_yaw(sizes, yaws)
        reference = centers[0]  # subtracted before the rotation, to keep the precision of large coordinates
        centers, yaws = rotate_about_z(centers - reference, -room_yaw), yaws - room_yaw
        is_inlier = _compute_inlier_mask(centers)
        half_sizes = compute_aligned_sizes(sizes, yaws)[is_inlier] / 2
        lower, upper = centers[is_inlier] - half_sizes, centers[is_inlier] + half_sizes
        floor_center = (lower.min(0) + upper.max(0)) / 2
        floor_rank = math.ceil(0.1 * (len(lower) - 1)) if len(lower) > 5 else 0  # the 10th percentile
        floor_center[2] = np.sort(lower[:, 2])[floor_rank]
        return cls(
            centers=centers - floor_center,
            sizes=sizes,
            yaws=yaws,
            half_extent=np.maximum((upper.max(0) - lower.min(0))[:2] / 2, 0.25),
            yaw_in_scene=room_yaw,
            origin=reference + rotate_about_z(floor_center, room_yaw),
        )

    @cached_property
    def extents(self) -> Float[np.ndarray, "objects 3"]:
        """The sizes of the boxes along the room's axes."""
        return compute_aligned_sizes(self.sizes, self.yaws)

    @property
    def wall_gaps(self) -> Float[np.ndarray, "objects 2"]:
        """The distance from each box to the nearer wall, along x and y."""
        return (self.half_extent - np.abs(self.centers[:, :2]) - self.extents[:, :2] / 2).clip(min=0)

    def transform_to_room(self, scene_position: Float[np.ndarray, " coordinates"]) -> Float[np.ndarray, "3"]:
        """Transform a point from the scene frame to the room frame. An (x, y) point gets the floor's height."""
        return rotate_about_z(np.append(scene_position, self.origin[2])[:3] - self.origin, -self.yaw_in_scene)

    def compute_horizontal_gaps(self, room_position: Float[np.ndarray, "3"]) -> Float[np.ndarray, " objects"]:
        """Return the distance in the xy plane from `room_position` to each box, which is 0 inside its footprint."""
        return np.linalg.norm((np.abs(self.centers - room_position) - self.extents / 2)[:, :2].clip(min=0), axis=1)


def _estimate_dominant_yaw(sizes: Float[np.ndarray, "objects 3"], yaws: Float[np.ndarray, " objects"]) -> float:
    """Return the mode of `yaws` modulo 90 degrees, under a von Mises kernel weighted by box length."""
    if not np.ptp(yaws):
        return float(yaws[0])
    lengths = sizes[:, :2].max(1).clip(max=3)
    candidates = yaws[np.sort(np.argsort(-lengths, kind="stable")[:_MAX_CANDIDATE_YAWS])]
    return float(candidates[np.argmax(np.exp(8 * (np.cos(4 * (candidates[:, None] - yaws)) - 1)) @ lengths)])


def _compute_inlier_mask(centers: Float[np.ndarray, "objects 3"]) -> Bool[np.ndarray, " objects"]:
    """Return False for the boxes that are far from the median center."""
    distances = np.linalg.norm(centers - _compute_quantile(centers, 0.5), axis=1)
    return distances <= 2.5 * _compute_quantile(distances, 0.75) + 2


def _compute_quantile(values: Float[np.ndarray, "rows ..."], fraction: float) -> Float[np.ndarray, "..."]:
    """Return `np.quantile(values, fraction, axis=0)`, whose overhead would dominate for a small scene."""
    sorted_values, rank = np.sort(values, axis=0), fraction * (len(values) - 1)
    lower, upper = sorted_values[math.floor(rank)], sorted_values[math.ceil(rank)]
    return lower + (upper - lower) * (rank % 1)
