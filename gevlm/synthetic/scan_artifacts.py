"""Simulation of the boxes and mean colors that annotating a partial RGB-D scan of a room yields."""

import numpy as np
from jaxtyping import Bool, Float

from gevlm.synthetic.room_boxes import RoomBoxes

_MIN_EXTENT = 0.03  # meters
_MIN_WALL_SEGMENT_LENGTH = 0.6
_MIN_FURNITURE_COUNT = 6


def simulate_scan(boxes: RoomBoxes, rng: np.random.Generator) -> RoomBoxes:
    """Return `boxes` with fragmented walls, truncated and missing objects, noisy extents and uneven lighting."""
    boxes = _fragment_walls(boxes, rng)
    labels = np.array(boxes.labels)
    is_structural = np.isin(labels, ("wall", "floor", "ceiling"))
    severity = rng.uniform(0.4, 1.4)
    lower, upper = _truncate_boxes(boxes.lower, boxes.upper, is_structural, severity, rng)

    # Surfaces above the scanned height, or beyond the scanned part of the floor, are unobserved.
    max_corner = np.array([np.inf, np.inf, rng.triangular(1.3, 2.6, max(3.2, upper[:, 2].max() + 0.2))])
    if rng.random() < 0.2:
        axis = rng.integers(2)
        max_corner[axis] = boxes.upper[:, axis].max() * rng.uniform(0.6, 0.95)
    is_observed = (lower + 0.25 * (upper - lower) < max_corner).all(1)
    upper = np.minimum(upper, max_corner + rng.normal(0, 0.08, upper.shape))

    max_extents = (boxes.upper - boxes.lower).max(1)
    drop_probabilities = np.select(
        [labels == "floor", labels == "wall", max_extents < 0.3, max_extents < 0.7], [0.02, 0.1, 0.25, 0.04], 0.005
    )
    is_retained = is_observed & (rng.random(len(labels)) >= drop_probabilities * severity)
    if (is_retained & ~is_structural).sum() < _MIN_FURNITURE_COUNT:
        is_retained = is_observed
    scanned = boxes._replace(
        lower=lower, upper=np.maximum(upper, lower + _MIN_EXTENT), colors=_simulate_lighting(boxes, rng)
    )
    return scanned.select(np.flatnonzero(is_retained))


def _fragment_walls(boxes: RoomBoxes, rng: np.random.Generator) -> RoomBoxes:
    """Split some walls into two segments, and shorten others."""
    wall_indices = [index for index, label in enumerate(boxes.labels) if label == "wall"]
    split_indices = [index for index in wall_indices if rng.random() < 0.22]
    object_count = len(boxes.labels)
    boxes = boxes.select(np.array([*range(object_count), *split_indices]))
    for index in wall_indices:
        extents = boxes.upper[index] - boxes.lower[index]
        axis = int(extents[:2].argmax())
        length, start = extents[axis], boxes.lower[index, axis]
        if index in split_indices:
            split_position = start + length * rng.uniform(0.25, 0.75)
            half_gap = length * rng.uniform(0, 0.12)
            boxes.upper[index, axis] = split_position - half_gap
            boxes.lower[object_count + split_indices.index(index), axis] = split_position + half_gap
        elif rng.random() < 0.3 and length > 2 * _MIN_WALL_SEGMENT_LENGTH:
            removed_length = length * rng.uniform(0.1, 0.5)
            if rng.random() < 0.5:
                boxes.lower[index, axis] += removed_length
            else:
                boxes.upper[index, axis] -= removed_length
    return boxes


def _truncate_boxes(
    lower: Float[np.ndarray, "objects 3"],
    upper: Float[np.ndarray, "objects 3"],
    is_structural: Bool[np.ndarray, " objects"],
    severity: float,
    rng: np.random.Generator,
) -> tuple[Float[np.ndarray, "objects 3"], Float[np.ndarray, "objects 3"]]:
    """Move each face inwards for occlusion, and in either direction for segmentation errors."""
    extents = upper - lower
    shape = (2, *extents.shape)  # the lower and the upper faces
    # Legs and bases are occluded most often.
    occlusion_probabilities = np.array([[0.16, 0.16, 0.35], [0.16, 0.16, 0.08]])[:, None] * severity
    is_occluded = (rng.random(shape) < occlusion_probabilities) & ~is_structural[:, None]
    insets = is_occluded * rng.uniform(0.05, 0.45, shape) * extents
    insets += rng.normal(-0.2, 1, shape) * severity * (0.008 + 0.03 * extents.clip(max=1))
    # A thin vertical surface is never exactly planar or axis-aligned, so its thickness grows with its length.
    is_thin = (extents < 0.17) & (extents.max(1, keepdims=True) > 0.5)
    insets -= is_thin * rng.exponential(0.015, shape) * extents.max(1, keepdims=True).clip(max=3) * [1, 1, 0.4]
    return lower + insets[0], upper - insets[1]


def _simulate_lighting(boxes: RoomBoxes, rng: np.random.Generator) -> Float[np.ndarray, "objects 3"]:
    """Desaturate the colors, mix in the room's mean color, and apply exposure, shading and a warm white balance."""
    colors, object_count = boxes.colors, len(boxes.colors)
    gray_levels = colors.mean(1, keepdims=True)
    colors = gray_levels + (colors - gray_levels) * rng.uniform(0.45, 0.9, (object_count, 1))
    colors += (colors.mean(0) - colors) * rng.uniform(0, 0.3, (object_count, 1))
    centers = (boxes.lower + boxes.upper) / 2
    illumination = 0.12 * np.sin(centers[:, :2] @ rng.normal(0, 0.7, 2) + rng.uniform(0, 2 * np.pi))
    illumination += 0.08 * (centers[:, 2].clip(max=2) - 0.9) + rng.normal(0, 0.13, object_count)
    white_balance = 1 + rng.uniform(0.02, 0.13) * np.array([0.8, 0.1, -1.1])
    colors *= rng.uniform(0.66, 0.94) * np.exp(illumination)[:, None] * white_balance
    return (colors + rng.normal(0, 3, colors.shape)).clip(5, 245)
