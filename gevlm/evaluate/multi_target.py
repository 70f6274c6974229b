"""Grounding with zero, one or several targets: Multi3DRefer's F1."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment

from gevlm.data.queries import Answer, Query
from gevlm.data.scene import Scene
from gevlm.evaluate.conditions import NO_CAMERA, build_default_query
from gevlm.evaluate.evaluator import MIN_GROUNDING_BATCH_SIZE, Evaluator, PredictionRow, serialize_example_identity
from gevlm.evaluate.executors import InferenceExecutor
from gevlm.evaluate.metrics import IOU_THRESHOLDS, Metrics, compute_percentage, compute_target_ious

if TYPE_CHECKING:
    from gevlm.inference.grounder import Grounder


class MultiTargetEvaluator(Evaluator):
    def select_conditions(self, heading: bool, control: bool) -> list[str]:
        self._reject_options(heading=heading, control=control)
        self.notes.append("The prediction is the answer's `matches`, so all candidates of an ambiguous answer count.")
        return [NO_CAMERA]

    def predict(self, executor: InferenceExecutor, condition: str) -> list[PredictionRow]:
        requests = [(example.scene_id, build_default_query(example)) for example in self.examples]
        answers = self._run_by_scene(executor, _ground_queries, requests, condition, MIN_GROUNDING_BATCH_SIZE)
        return [
            {
                **serialize_example_identity(example),
                "targets": example.targets,
                "predicted": list(map(str, answer.matches)),
                "status": answer.status,
            }
            for example, answer in zip(self.examples, answers, strict=True)
        ]

    def compute_metrics(self, condition: str, rows: list[PredictionRow]) -> Mapping[str, Metrics]:
        example_scores = []
        for example, row in zip(self.examples, rows, strict=True):
            annotated, candidates = self.annotated_scenes[example.scene_id], self.candidate_scenes[example.scene_id]
            target_indices = [annotated.index_by_id[object_id] for object_id in example.targets]
            predicted_indices = [candidates.index_by_id[object_id] for object_id in row["predicted"]]
            ious = compute_target_ious(annotated, target_indices, candidates)[:, predicted_indices]
            example_scores.append(compute_f1_scores(ious))
        scores_by_threshold = dict(zip(IOU_THRESHOLDS, np.array(example_scores).T, strict=True))
        return {
            subset: {
                "count": int(mask.sum()),
                **{
                    f"f1@{threshold}": compute_percentage(scores[mask])
                    for threshold, scores in scores_by_threshold.items()
                },
            }
            for subset, mask in self.subset_masks.items()
        }


def compute_f1_scores(ious: Float[np.ndarray, "targets predictions"]) -> list[float]:
    """Return F1 at each of `IOU_THRESHOLDS`. One Hungarian assignment maximizes the total IoU before thresholding."""
    if not ious.size:
        return [float(ious.shape == (0, 0))] * len(IOU_THRESHOLDS)
    matched_ious = ious[linear_sum_assignment(ious, maximize=True)]
    return [2 * int((matched_ious >= threshold).sum()) / sum(ious.shape) for threshold in IOU_THRESHOLDS]


def _ground_queries(grounder: Grounder, scenes: list[Scene], queries: list[Query]) -> list[Answer]:
    return grounder.ground_each(scenes, queries, 1, strict=False)
