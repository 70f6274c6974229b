"""Viewpoint-independent features of each object's color, box and detector score. Does not import torch."""

import numpy as np
from jaxtyping import Float, Real

from gevlm.data.scene import Scene

# The column order is part of the model format.
ATTRIBUTE_NAMES = (
    "brightness",
    "red_minus_green",
    "green_minus_blue",
    "saturation",
    "relative_brightness",
    "has_no_color",
    "log_short_side",
    "log_long_side",
    "log_height",
    "bottom_elevation",
    "center_elevation",
    "top_elevation",
    "near_wall_proximity",  # to the nearest wall
    "far_wall_proximity",  # to the nearest wall that is perpendicular to that one; high in a corner
    "min_center_offset",
    "max_center_offset",
    "log_center_distance",
    "log_label_count",
    "has_no_score",
    "score",
    "log_score",
    "exp_score",
)
ATTRIBUTE_COUNT = len(ATTRIBUTE_NAMES)
INTRINSIC_ATTRIBUTE_COUNT = 12  # the leading columns, which describe color, size and elevation


def compute_object_attributes(
    scene: Scene, label_counts: Real[np.ndarray, " objects"]
) -> Float[np.ndarray, "objects attributes"]:
    """Compute the `ATTRIBUTE_NAMES` columns, each scaled to about unit range. Missing values become 0.

    Args:
        scene: The objects.
        label_counts: For each object, the (score-weighted) count of its label.
    """
    room = scene.room_frame
    red, green, blue = scene.colors.T / 255
    brightness = (red + green + blue) / 3
    mean_brightness = np.nan_to_num(brightness).sum() / max(np.isfinite(brightness).sum(), 1)
    height, elevation = room.sizes[:, 2], room.centers[:, 2]
    log_short_side, log_long_side = np.log(np.sort(room.sizes[:, :2]) + 0.05).T
    near_wall_proximity, far_wall_proximity = np.exp(-2 * np.sort(room.wall_gaps)).T
    min_center_offset, max_center_offset = np.sort(np.abs(room.centers[:, :2]) / room.half_extent).clip(max=2).T
    columns = {
        "brightness": 4 * brightness - 1.8,
        "red_minus_green": 3 * (red - green) / (brightness + 0.2),
        "green_minus_blue": 3 * (green - blue) / (brightness + 0.2),
        "saturation": 3 * np.ptp(scene.colors, axis=1) / 255 / (brightness + 0.2),
        "relative_brightness": 2 * (brightness - mean_brightness),
        "has_no_color": np.isnan(brightness),
        "log_short_side": log_short_side,
        "log_long_side": log_long_side,
        "log_height": np.log(height + 0.05),
        "bottom_elevation": np.tanh(2 * (elevation - height / 2)),
        "center_elevation": elevation - 0.8,
        "top_elevation": elevation + height / 2 - 1,
        "near_wall_proximity": near_wall_proximity,
        "far_wall_proximity": far_wall_proximity,
        "min_center_offset": min_center_offset,
        "max_center_offset": max_center_offset,
        "log_center_distance": np.log1p(np.linalg.norm(room.centers[:, :2], axis=1)),
        "log_label_count": np.log(label_counts) / 2,
        "has_no_score": np.isnan(scene.scores),
        "score": 2 * scene.scores - 2,
        "log_score": np.log(scene.scores + 0.01) / 2,
        "exp_score": np.exp(15 * (scene.scores - 1)) - 1,
    }
    return np.nan_to_num(np.stack([columns[name] for name in ATTRIBUTE_NAMES], -1)).clip(-6, 6).astype(np.float32)
