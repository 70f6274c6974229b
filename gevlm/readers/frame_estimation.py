"""Estimation of a scene's scale and up axis from its boxes. Known labels improve the estimates, but are optional."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gevlm.data.coordinate_frame import SOURCE_AXES_BY_UP_AXIS, FileFrame
from gevlm.data.scene import Scene
from gevlm.geometry.boxes import compute_axis_overlaps
from gevlm.readers.size_priors import get_size_priors
from gevlm.text.labels import normalize_label

MAX_SAMPLED_OBJECTS = 135  # bounds the cost of the pairwise features; no ScanNet scene is larger
_MIN_SIZE = 1e-6  # meters; keeps logarithms finite
_ROOM_LOG_SIZE = 0.33  # centers `geometric_log_scale` on 0 over ScanNet's training scenes
_GEOMETRY_WEIGHT = 2  # the geometric estimate has the weight of this many objects with known labels
# Caps the estimate relative to the geometric one, so that loose boxes around small objects do not suggest other units.
_MAX_LOG_SCALE_EXCESS = 0.35
_HEIGHT_TOLERANCE, _MAX_ROOM_HEIGHT = 0.1, 4.5  # meters
_UP_VECTORS = np.array([FileFrame(up=up).rotation[2] for up in SOURCE_AXES_BY_UP_AXIS])
# One per column of `compute_up_features`.
# Fitted by `python -m benchmarks.frame_detection --store S` on ScanNet's train split.
UP_WEIGHTS = np.array(
    [-2.37, -0.11, 1.01, -0.45, -2.09, 5.14, 0.46, -0.9, -3.49, -0.73, -2.47, 0.1, -1.0, 1.13, -1.34, -1.72, 2.26, 2.51]
)  # fmt: skip


class ScaleEstimate(NamedTuple):
    log_scale: float  # log(observed size / typical size); near 0 if the units are correct
    label_log_scale: float  # the same from objects with known labels only, or 0 if there are none
    known_label_count: int
    median_length: float  # of the objects' longest sides, in meters


def estimate_scale(scene: Scene) -> ScaleEstimate:
    """Compare the objects with their labels' size priors, and the scene with a typical room, for any up axis."""
    lengths = scene.sizes.max(1).clip(min=_MIN_SIZE)
    log_ratios = np.log(lengths / get_size_priors(scene.labels).lengths)
    log_ratios = log_ratios[np.isfinite(log_ratios)]
    label_log_scale = float(np.median(log_ratios)) if len(log_ratios) else 0.0
    story_height = np.clip(_compute_extents(scene).min(), _MIN_SIZE, 1.5 * np.quantile(lengths, 0.9))
    geometric_log_scale = (np.log(lengths).mean() + np.log(story_height)) / 2 - _ROOM_LOG_SIZE
    log_scale = np.average([label_log_scale, geometric_log_scale], weights=[len(log_ratios), _GEOMETRY_WEIGHT])
    return ScaleEstimate(
        log_scale=float(min(log_scale, geometric_log_scale + _MAX_LOG_SCALE_EXCESS)),
        label_log_scale=label_log_scale,
        known_label_count=len(log_ratios),
        median_length=float(np.median(lengths)),
    )


def score_up_axes(scene: Scene) -> Float[np.ndarray, " up_axes"]:
    """Return the log-odds, against z, that each key of `SOURCE_AXES_BY_UP_AXIS` is the up axis."""
    if abs(log_scale := estimate_scale(scene).label_log_scale) > math.log(2):  # the features assume metric scale
        scene = replace(scene, centers=scene.centers / math.exp(log_scale), sizes=scene.sizes / math.exp(log_scale))
    scores = compute_up_features(scene) @ UP_WEIGHTS
    # The weights were fitted on single rooms, so in a larger scene exclude any axis with a longer extent than z.
    scene_heights = np.abs(_UP_VECTORS) @ _compute_extents(scene)
    return np.where(scene_heights > max(scene_heights[0], _MAX_ROOM_HEIGHT), -np.inf, scores - scores[0])


def compute_up_features(scene: Scene) -> Float[np.ndarray, "up_axes features"]:
    """Compute the features of the linear up-axis classifier, for each key of `SOURCE_AXES_BY_UP_AXIS`."""
    if len(scene) > MAX_SAMPLED_OBJECTS:
        scene = scene.select_objects(np.random.default_rng(0).permutation(len(scene))[:MAX_SAMPLED_OBJECTS])
    # These are [up_axes, objects], relative to the estimated floor.
    heights, elevations = np.abs(_UP_VECTORS) @ scene.sizes.T, _UP_VECTORS @ scene.centers.T
    elevations -= np.quantile(elevations - heights / 2, 0.1, axis=1, method="lower", keepdims=True)
    bottoms, tops = elevations - heights / 2, elevations + heights / 2
    thickness, width, length = np.sort(scene.sizes, axis=1).T
    cross_section = np.sqrt(thickness * width).clip(max=0.8)  # large for furniture, which rests on the floor
    is_panel = (width > 0.4) & (thickness < 0.3 * width)
    is_floor = np.array([normalize_label(label) == "floor" for label in scene.labels])
    is_horizontal, floor_contact = heights == thickness, np.exp(-((bottoms / (2 * _HEIGHT_TOLERANCE)) ** 2))
    priors = get_size_priors(scene.labels)

    gaps = -compute_axis_overlaps(scene.centers[:, None], scene.sizes[:, None], scene.centers, scene.sizes)
    is_separated = np.moveaxis(gaps > 0.2, -1, 0)  # [3, objects, objects]
    is_stacked = (is_separated & (is_separated.sum(0) == 1))[np.abs(_UP_VECTORS).argmax(1)]  # along the up axis only
    object_features = [
        cross_section * np.log1p(is_stacked @ cross_section),
        (tops - 2.6).clip(0, 1),
        (length > 1.2) * (bottoms < 0.3) * np.exp(-(((tops - 2.2) / 0.5) ** 2)),
        (length < 0.7) * (elevations - 1.2).clip(0, 1),
        floor_contact,
        floor_contact * cross_section,
        cross_section * _compute_log_coplanar_counts(bottoms),
        cross_section * _compute_log_coplanar_counts(tops),
        cross_section * bottoms.clip(0, 1.5),
        (elevations - 1.6).clip(0, 1),
        (heights - 2.7).clip(0, 1),
        is_panel & is_horizontal & (bottoms > 0.3),
        is_panel & is_horizontal & (bottoms <= 0.3),
        is_panel * np.log(heights.clip(min=0.05) / length.clip(min=0.05)),
        np.nan_to_num(np.log1p((np.log((heights + 0.05) / (priors.heights + 0.05)) / 0.25) ** 2).clip(max=3)),
        np.nan_to_num(np.log1p(((elevations - priors.elevations) / 0.3) ** 2).clip(max=3)),
    ]
    # Objects are correlated, so the sum is normalized to grow with the square root of their count.
    pooled_features = np.array(object_features).sum(-1) / np.sqrt(len(scene) + 4)
    is_horizontal_floor = is_floor & is_horizontal & (thickness < 0.3 * width)
    return np.vstack([pooled_features, is_horizontal_floor.any(1), (is_horizontal_floor & (bottoms < 0.3)).any(1)]).T


def _compute_log_coplanar_counts(heights: Float[np.ndarray, "up_axes objects"]) -> Float[np.ndarray, "up_axes objects"]:
    """Return the log of the number of objects within `_HEIGHT_TOLERANCE` of each height, including itself."""
    return np.log((np.abs(heights[:, :, None] - heights[:, None]) < _HEIGHT_TOLERANCE).sum(-1))


def _compute_extents(scene: Scene) -> Float[np.ndarray, " 3"]:
    return (scene.centers + scene.sizes / 2).max(0) - (scene.centers - scene.sizes / 2).min(0)
