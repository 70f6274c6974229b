"""Estimates with standard errors for the paper's two claims, from the predictions of the ablation's rows.

The standard errors treat examples as independent, and exclude the variance between seeds.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
from jaxtyping import Float

from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.evaluate.metrics import IOU_THRESHOLDS, GroundingScores, compute_percentage, compute_target_ious
from gevlm.readers.datasets.referit3d import VIEW_WORDS
from gevlm.text.mentions import split_words

VIEW_DEPENDENT_ACCURACY = "view-dependent accuracy"  # in percent, at IoU 0.25
VIEW_INDEPENDENT_ACCURACY = "view-independent accuracy"  # a control, since a heading can also leak the target
DISTANCE = "distance"  # in meters, between the predicted and the target center
MISS_DISTANCE = "miss distance"  # the same, below IoU 0.25

type ExampleValues = dict[str, Float[np.ndarray, " examples"]]  # by metric; NaN where it does not apply


class Estimate(TypedDict):
    count: int
    mean: float | None
    standard_error: float | None


class Comparison(NamedTuple):
    factor: str
    metric: str
    row: str
    baseline_row: str


COMPARISONS = (
    Comparison("VCPE", VIEW_DEPENDENT_ACCURACY, "rotated", "chat3d-v2"),
    Comparison("VCPE", VIEW_INDEPENDENT_ACCURACY, "rotated", "chat3d-v2"),
    Comparison("VCPE's rotation", VIEW_DEPENDENT_ACCURACY, "rotated", "world"),
    Comparison("VCPE's rotation", VIEW_INDEPENDENT_ACCURACY, "rotated", "world"),
    Comparison("DACE", DISTANCE, "rotated-dace-0.05", "rotated"),
    Comparison("DACE", MISS_DISTANCE, "rotated-dace-0.05", "rotated"),
)


def compute_example_values(examples: Sequence[Example], scores: GroundingScores) -> ExampleValues:
    """A description is view-dependent if it has one of Nr3D's view words."""
    is_view_dependent = np.array([not VIEW_WORDS.isdisjoint(split_words(example.text)) for example in examples])
    is_hit = scores.iou >= IOU_THRESHOLDS[0]
    return {
        VIEW_DEPENDENT_ACCURACY: np.where(is_view_dependent, 100.0 * is_hit, np.nan),
        VIEW_INDEPENDENT_ACCURACY: np.where(is_view_dependent, np.nan, 100.0 * is_hit),
        DISTANCE: scores.center_distance,
        MISS_DISTANCE: np.where(is_hit, np.nan, scores.center_distance),
    }


def compute_chance_accuracy(
    examples: Sequence[Example], candidate_scenes: Mapping[str, Scene], annotated_scenes: Mapping[str, Scene]
) -> float:
    """Return the expected accuracy of a uniformly random candidate, in percent at IoU 0.25."""
    hit_probabilities = np.zeros(len(examples))
    for index, example in enumerate(examples):
        annotated, candidates = annotated_scenes[example.scene_id], candidate_scenes[example.scene_id]
        ious = compute_target_ious(annotated, [annotated.index_by_id[example.target]], candidates)
        hit_probabilities[index] = (ious >= IOU_THRESHOLDS[0]).mean()
    return compute_percentage(hit_probabilities)


def estimate_mean(values: Float[np.ndarray, " examples"]) -> Estimate:
    """Estimate the mean of the values that are not NaN."""
    values = values[~np.isnan(values)]
    return {
        "count": len(values),
        "mean": round(float(values.mean()), 3) if len(values) else None,
        "standard_error": round(float(values.std(ddof=1)) / math.sqrt(len(values)), 3) if len(values) > 1 else None,
    }


def compare_rows(values_by_row: Mapping[str, ExampleValues]) -> list[dict[str, object]]:
    """Estimate the paired difference of each of `COMPARISONS` whose rows exist, on the examples with both values."""
    return [
        {
            **comparison._asdict(),
            "difference": estimate_mean(
                values_by_row[comparison.row][comparison.metric]
                - values_by_row[comparison.baseline_row][comparison.metric]
            ),
        }
        for comparison in COMPARISONS
        if values_by_row.keys() >= {comparison.row, comparison.baseline_row}
    ]
