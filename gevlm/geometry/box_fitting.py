"""Fitting of bounding boxes to point sets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gevlm.geometry.boxes import rotate_about_z

_MAX_POINTS_PER_OBJECT = 300


class FittedBox(NamedTuple):
    center: Float[np.ndarray, "3"]
    size: Float[np.ndarray, "3"]


class FittedBoxes(NamedTuple):
    centers: Float[np.ndarray, "objects 3"]
    sizes: Float[np.ndarray, "objects 3"]


def fit_aligned_box(points: Float[np.ndarray, "points 3"]) -> FittedBox:
    """Return the axis-aligned bounding box of `points`."""
    lower, upper = points.min(0), points.max(0)
    return FittedBox(center=(lower + upper) / 2, size=upper - lower)


def estimate_wall_yaw(object_points: Sequence[Float[np.ndarray, "points 3"]], max_area_ratio: float = 0.97) -> float:
    """Return the shared yaw, in radians, that minimizes the objects' footprint area.

    Return 0 unless that yaw reduces the total area below `max_area_ratio`.
    """
    yaws = np.radians(np.roll(np.arange(-45, 45, 0.5), 90))  # yaws[0] is 0
    axes = np.array([[np.cos(yaws), np.sin(yaws)], [-np.sin(yaws), np.cos(yaws)]])
    areas = np.zeros(len(yaws))
    for points in object_points:
        stride = -(-len(points) // _MAX_POINTS_PER_OBJECT)
        subsample = points[::stride, :2]
        areas += np.ptp((subsample - subsample[0]) @ axes, axis=1).prod(0)
    return float(yaws[areas.argmin()]) if areas.min() < max_area_ratio * areas[0] else 0.0


def fit_boxes_with_yaw(object_points: Sequence[Float[np.ndarray, "points 3"]], yaw: float) -> FittedBoxes:
    """Return the bounding box of each point set, oriented at `yaw` radians."""
    boxes = [fit_aligned_box(rotate_about_z(points, -yaw)) for points in object_points]
    centers, sizes = np.array(boxes).transpose(1, 0, 2)
    return FittedBoxes(centers=rotate_about_z(centers, yaw), sizes=sizes)
