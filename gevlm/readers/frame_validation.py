"""Rejection of files whose boxes are implausible under the assumed units or up axis."""

import math
from collections.abc import Sequence

import numpy as np

from gevlm.data.coordinate_frame import METERS_PER_UNIT, SOURCE_AXES_BY_UP_AXIS, Units, UpAxis
from gevlm.data.scene import Scene
from gevlm.errors import InputError, Option
from gevlm.readers.frame_estimation import ScaleEstimate, estimate_scale, score_up_axes
from gevlm.text.labels import normalize_label

# Thresholds on log(observed size / typical size). Feet that are read as meters give 1.19.
_MAX_LOG_SCALE = 0.55
_MIN_LABEL_LOG_SCALE = -1.0
_MAX_DECLARED_LOG_ERROR = 1.8  # in either direction, if the caller declared the units
_MIN_KNOWN_LABELS = 3
_MIN_LENGTH, _MAX_DECLARED_LENGTH = 0.002, 8.0  # meters, of the median object's longest side
_MAX_SUGGESTED_LOG_ERROR = 0.5  # for suggesting a unit in the error message

_UP_AXES = list(SOURCE_AXES_BY_UP_AXIS)
# Per up axis, the log-odds against z above which the file is rejected. Axes other than y are rare, so they need more.
_UP_THRESHOLDS = np.array([{"z": math.inf, "y": 0.25}.get(up, 3.5) for up in _UP_AXES])
# A floor box makes -z easy to distinguish from z.
_UP_THRESHOLDS_WITH_FLOOR = np.where(np.array(_UP_AXES) == "-z", 0.25, _UP_THRESHOLDS)
_SMALL_SCENE_LOG_ODDS = 5  # divided by the object count, and added to each threshold
# A multiple-comparisons correction: for one scene of many, these times log(scene_count) are added to the thresholds.
_SCALE_TOLERANCE, _UP_TOLERANCE = 0.15, 3.0
_MAX_SCENES_FOR_UP_CHECK = 5000  # in a larger file, the up axis is validated only for the file as a whole


def validate_scene_frame(
    scene: Scene, source: str, units: Units | None, up: UpAxis | None, scene_count: int = 1
) -> None:
    """Validate one of a file's `scene_count` scenes. `units="m"` skips the unit check, and any `up` the axis check."""
    _validate_units([scene], source, units, tolerance=_SCALE_TOLERANCE * math.log(scene_count))
    if up is None and scene_count <= _MAX_SCENES_FOR_UP_CHECK:
        _validate_up_axis([scene], source, tolerance=_UP_TOLERANCE * math.log(scene_count))


def validate_file_frame(scenes: Sequence[Scene], source: str, units: Units | None, up: UpAxis | None) -> None:
    """Validate a file by the median of the estimates over its `scenes`."""
    _validate_units(scenes, source, units, tolerance=0)
    if up is None:
        _validate_up_axis(scenes, source, tolerance=0)


def _validate_units(scenes: Sequence[Scene], source: str, units: Units | None, tolerance: float) -> None:
    if units == "m":
        return
    estimate = ScaleEstimate(*np.median([estimate_scale(scene) for scene in scenes], axis=0))
    if _is_scale_plausible(estimate, units, tolerance):
        return
    assumed_units = units or "m"
    log_errors = {
        name: abs(math.log(meters / METERS_PER_UNIT[assumed_units]) + estimate.label_log_scale)
        for name, meters in METERS_PER_UNIT.items()
    }
    likely_units = min(log_errors, key=log_errors.__getitem__)
    has_suggestion = likely_units != assumed_units and log_errors[likely_units] < _MAX_SUGGESTED_LOG_ERROR
    suggestion = f", which look like {likely_units}" if estimate.known_label_count and has_suggestion else ""
    raise InputError(
        f"{source}: read as {assumed_units}, a typical object is {round(estimate.median_length, 4):g} m long, "
        "which may be the wrong scale",
        hint=[
            "set ",
            Option("units"),
            f" to the file's units ({', '.join(METERS_PER_UNIT)}){suggestion}. ",
            Option("units", "m"),
            " skips this check",
        ],
    )


def _is_scale_plausible(estimate: ScaleEstimate, units: Units | None, tolerance: float) -> bool:
    has_labels = estimate.known_label_count >= _MIN_KNOWN_LABELS
    if units is None:
        is_too_small = has_labels and estimate.label_log_scale < _MIN_LABEL_LOG_SCALE - tolerance
        is_outlier = is_too_small or estimate.log_scale > _MAX_LOG_SCALE + tolerance
    elif has_labels:
        is_outlier = abs(estimate.label_log_scale) > _MAX_DECLARED_LOG_ERROR + tolerance
    else:
        is_outlier = estimate.median_length > _MAX_DECLARED_LENGTH
    return not is_outlier and estimate.median_length >= _MIN_LENGTH


def _validate_up_axis(scenes: Sequence[Scene], source: str, tolerance: float) -> None:
    log_odds = np.median([score_up_axes(scene) - _SMALL_SCENE_LOG_ODDS / len(scene) for scene in scenes], axis=0)
    has_floor = any(normalize_label(label) == "floor" for label in scenes[0].labels)
    margins = log_odds - (_UP_THRESHOLDS_WITH_FLOOR if has_floor else _UP_THRESHOLDS) - tolerance
    if margins.max() > 0:
        likely_up = _UP_AXES[margins.argmax()]
        raise InputError(
            f"{source}: the up axis seems to be {likely_up}",
            hint=[
                "pass ",
                Option("up", likely_up),
                ", or ",
                Option("up", "z"),
                " if not. Add ",
                Option("handedness", "left"),
                " if the axes are left-handed, as Unity's are",
            ],
        )
