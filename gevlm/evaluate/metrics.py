"""Metrics of predicted boxes. Metric names are keys of the report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.geometry.boxes import compute_aligned_sizes, compute_iou

IOU_THRESHOLDS = (0.25, 0.5)
CALIBRATION_BIN_COUNT = 15

type Metrics = Mapping[str, float | None]  # None for a metric that could not be computed


@dataclass(frozen=True, kw_only=True)
class GroundingScores:
    """The comparison of each example's predicted box with its target."""

    iou: Float[np.ndarray, " examples"]
    best_iou: Float[np.ndarray, " examples"]  # over all candidates
    center_distance: Float[np.ndarray, " examples"]  # meters; NaN without a prediction
    is_target: Bool[np.ndarray, " examples"]  # the target or a duplicate; False unless the candidates are annotated


def score_predictions(
    examples: Sequence[Example],
    predicted_ids: Sequence[str | None],
    candidate_scenes: Mapping[str, Scene],
    annotated_scenes: Mapping[str, Scene],
) -> GroundingScores:
    """Compare `predicted_ids`, which are ids in `candidate_scenes`, with the targets. None is a miss."""
    groups_by_scene = {
        scene_id: _group_duplicates(annotated_scenes[scene_id], candidate_scenes[scene_id])
        for scene_id in {example.scene_id for example in examples}
    }
    scores = GroundingScores(
        iou=np.zeros(len(examples)),
        best_iou=np.zeros(len(examples)),
        center_distance=np.full(len(examples), np.nan),
        is_target=np.zeros(len(examples), bool),
    )
    for index, (example, predicted_id) in enumerate(zip(examples, predicted_ids, strict=True)):
        annotated, candidates = annotated_scenes[example.scene_id], candidate_scenes[example.scene_id]
        target_index = annotated.index_by_id[example.target]
        ious = compute_target_ious(annotated, [target_index], candidates)[0]
        scores.best_iou[index] = ious.max()
        if predicted_id is None:
            continue
        predicted_index, groups = candidates.index_by_id[predicted_id], groups_by_scene[example.scene_id]
        scores.iou[index] = ious[predicted_index]
        scores.center_distance[index] = math.dist(annotated.centers[target_index], candidates.centers[predicted_index])
        scores.is_target[index] = groups is not None and groups[predicted_index] == groups[target_index]
    return scores


def compute_target_ious(
    annotated: Scene, target_indices: Sequence[int], candidates: Scene
) -> Float[np.ndarray, "targets candidates"]:
    """Return the IoU of axis-aligned boxes. Identical boxes have an IoU of 1 even if their volume is 0."""
    indices = list(target_indices)
    target_centers = annotated.centers[indices, None]
    target_sizes = compute_aligned_sizes(annotated.sizes[indices], annotated.yaws[indices])[:, None]
    candidate_sizes = compute_aligned_sizes(candidates.sizes, candidates.yaws)
    is_identical = ((target_centers == candidates.centers) & (target_sizes == candidate_sizes)).all(-1)
    return np.where(is_identical, 1, compute_iou(target_centers, target_sizes, candidates.centers, candidate_sizes))


def has_same_boxes(annotated: Scene, candidates: Scene) -> bool:
    return candidates.ids == annotated.ids and np.array_equal(candidates.centers, annotated.centers)


def compute_iou_metrics(scores: GroundingScores, mask: Bool[np.ndarray, " examples"]) -> Metrics:
    """Return ScanRefer's Acc@IoU, with the GeVLM paper's center distances (table 5) and upper bound (table 10)."""
    distances = scores.center_distance[mask & np.isfinite(scores.center_distance)]
    return {
        "count": int(mask.sum()),
        **{f"acc@{threshold}": compute_percentage(scores.iou[mask] >= threshold) for threshold in IOU_THRESHOLDS},
        **{
            f"ceiling@{threshold}": compute_percentage(scores.best_iou[mask] >= threshold)
            for threshold in IOU_THRESHOLDS
        },
        "mean_distance": round(float(distances.mean()), 3) if len(distances) else None,
        "median_distance": round(float(np.median(distances)), 3) if len(distances) else None,
    }


def compute_identity_metrics(
    scores: GroundingScores, mask: Bool[np.ndarray, " examples"], probabilities: Float[np.ndarray, " examples"]
) -> Metrics:
    """Return the accuracy of Nr3D and Sr3D, for which the predicted object must be the target, and its calibration."""
    is_correct = scores.is_target[mask]
    return {
        "count": len(is_correct),
        "accuracy": compute_percentage(is_correct),
        "calibration_error": compute_calibration_error(probabilities[mask], is_correct),
    }


def compute_calibration_error(
    probabilities: Float[np.ndarray, " examples"], is_correct: Bool[np.ndarray, " examples"]
) -> float:
    """Return the expected calibration error over `CALIBRATION_BIN_COUNT` bins of equal width."""
    bin_indices = (probabilities * CALIBRATION_BIN_COUNT).astype(int).clip(max=CALIBRATION_BIN_COUNT - 1)
    return round(float(np.abs(np.bincount(bin_indices, probabilities - is_correct)).sum() / len(is_correct)), 4)


def compute_percentage(values: Shaped[np.ndarray, " examples"]) -> float:
    """Return the mean of `values` in percent, rounded to two decimals."""
    return round(100 * float(values.mean()), 2)


def _group_duplicates(annotated: Scene, candidates: Scene) -> Int[np.ndarray, " objects"] | None:
    """Return a group index per object, shared by duplicate boxes, or None if `candidates` has other boxes."""
    return merge_duplicate_boxes(annotated).merged_indices if has_same_boxes(annotated, candidates) else None
