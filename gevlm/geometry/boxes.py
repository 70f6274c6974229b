"""3D boxes, each represented by its center, its full size and a yaw about z in radians."""

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
_BroadcastVectors = Float[np.ndarray, "*#boxes 3"]


def rotate_about_z(points: Float[np.ndarray, "*points 3"], angle: float) -> Float[np.ndarray, "*points 3"]:
    """Rotate `points` by `angle` radians from +x towards +y."""
    cos, sin = np.cos(angle), np.sin(angle)
    return points @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def compute_aligned_sizes(
    sizes: Float[np.ndarray, "boxes 3"], yaws: Float[np.ndarray, " boxes"]
) -> Float[np.ndarray, "boxes 3"]:
    """Return the sizes of the axis-aligned boxes that enclose the oriented boxes."""
    cos, sin = np.abs(np.cos(yaws)), np.abs(np.sin(yaws))
    x, y, z = sizes.T
    return np.stack([cos * x + sin * y, sin * x + cos * y, z], -1)


def compute_footprint(
    center: Float[np.ndarray, "3"], size: Float[np.ndarray, "3"], yaw: float
) -> Float[np.ndarray, "4 2"]:
    """Return the corners of the box's projection onto the xy plane, counterclockwise."""
    signs = np.array([[1, 1, 0], [-1, 1, 0], [-1, -1, 0], [1, -1, 0]])
    return (center + rotate_about_z(signs * size / 2, yaw))[:, :2]


def compute_axis_overlaps(
    centers_a: _BroadcastVectors, sizes_a: _BroadcastVectors, centers_b: _BroadcastVectors, sizes_b: _BroadcastVectors
) -> Float[np.ndarray, "*boxes 3"]:
    """Return the overlap length of axis-aligned boxes along each axis. A negative value is a gap."""
    upper_bounds = np.minimum(centers_a + sizes_a / 2, centers_b + sizes_b / 2)
    return upper_bounds - np.maximum(centers_a - sizes_a / 2, centers_b - sizes_b / 2)


def compute_iou(
    centers_a: _BroadcastVectors, sizes_a: _BroadcastVectors, centers_b: _BroadcastVectors, sizes_b: _BroadcastVectors
) -> Float[np.ndarray, "*boxes"]:
    """Return the intersection over union of axis-aligned boxes, with ScanRefer's epsilon in the union."""
    intersection = compute_axis_overlaps(centers_a, sizes_a, centers_b, sizes_b).clip(min=0).prod(-1)
    return intersection / (sizes_a.prod(-1) + sizes_b.prod(-1) - intersection + 1e-8)


def compute_generalized_iou(
    centers_a: _BroadcastVectors, sizes_a: _BroadcastVectors, centers_b: _BroadcastVectors, sizes_b: _BroadcastVectors
) -> Float[np.ndarray, "*boxes"]:
    """Return the GIoU of axis-aligned boxes: IoU minus the fraction of their enclosing box outside their union."""
    iou = compute_iou(centers_a, sizes_a, centers_b, sizes_b)
    enclosing_volume = (sizes_a + sizes_b - compute_axis_overlaps(centers_a, sizes_a, centers_b, sizes_b)).prod(-1)
    union = (sizes_a.prod(-1) + sizes_b.prod(-1)) / (1 + iou)
    return iou - 1 + union / (enclosing_volume + 1e-8)
