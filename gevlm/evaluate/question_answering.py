"""Question answering: ScanQA and SQA3D, by exact match and text metrics."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gevlm.data.queries import Query
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.evaluate.conditions import build_default_query, build_positioned_query
from gevlm.evaluate.evaluator import OVERALL_SUBSET, Evaluator, PredictionRow, serialize_example_identity
from gevlm.evaluate.executors import InferenceExecutor
from gevlm.evaluate.metrics import Metrics, compute_percentage
from gevlm.evaluate.text_metrics import NO_JAVA_NOTE, TextScorer, has_java
from gevlm.text.answers import normalize_answer

if TYPE_CHECKING:
    from gevlm.inference.grounder import Grounder

# Condition names are keys of the report.
CORRECT_SCENE = "its room"
MISMATCHED_SCENE = "another room"
RECORDED_POSITION = "with position"


class QuestionAnsweringEvaluator(Evaluator):
    def select_conditions(self, heading: bool, control: bool) -> list[str]:
        self._reject_options(heading=heading)
        if unanswered_count := sum(not example.answers for example in self.examples):
            raise InputError(f"{self.dataset}: {unanswered_count:,} questions have no reference answer")
        if control and len(self.candidate_scenes) < 2:
            raise InputError(f"needs at least two scenes, and {self.dataset} has one", field="control")
        self.notes.append(
            "em: the normalized answer equals a normalized reference. refined em: either contains the other, ignoring "
            "spaces. raw em: they are equal without normalization, as in ScanQA's official scorer."
        )
        if not has_java():
            self.notes.append(NO_JAVA_NOTE)
        return [CORRECT_SCENE, MISMATCHED_SCENE] if control else [CORRECT_SCENE]

    def select_position_condition(self) -> str:
        if missing_count := sum(example.known_pose.position is None for example in self.examples):
            raise InputError(f"{missing_count:,} questions in {self.dataset} have no position", field="position")
        return RECORDED_POSITION

    def predict(self, executor: InferenceExecutor, condition: str) -> list[PredictionRow]:
        scene_ids = sorted(self.candidate_scenes)
        # Rotate by half the list, since adjacent ids are scans of the same room.
        offset = len(scene_ids) // 2 if condition == MISMATCHED_SCENE else 0
        input_scene_ids = dict(zip(scene_ids, scene_ids[offset:] + scene_ids[:offset], strict=True))
        requests = [
            (
                input_scene_ids[example.scene_id],
                build_positioned_query(example, self.candidate_scenes[example.scene_id])
                if condition == RECORDED_POSITION
                else build_default_query(example),
            )
            for example in self.examples
        ]
        predictions = self._run_by_scene(executor, _answer_questions, requests, condition)
        return [
            {**serialize_example_identity(example), "answers": example.answers, "predicted": prediction}
            for example, prediction in zip(self.examples, predictions, strict=True)
        ]

    def compute_metrics(self, condition: str, rows: list[PredictionRow]) -> Mapping[str, Metrics]:
        predictions = [normalize_answer(row["predicted"]) for row in rows]
        references = [list(map(normalize_answer, example.answers)) for example in self.examples]
        matches_by_metric = {
            "em": list(map(is_exact_match, predictions, references, strict=True)),
            "refined_em": list(map(is_refined_match, predictions, references, strict=True)),
            "raw_em": [row["predicted"] in example.answers for row, example in zip(rows, self.examples, strict=True)],
        }
        metrics: dict[str, dict[str, float | None]] = {
            subset: {
                "count": int(mask.sum()),
                **{name: compute_percentage(np.array(matches)[mask]) for name, matches in matches_by_metric.items()},
            }
            for subset, mask in self.subset_masks.items()
        }
        metrics[OVERALL_SUBSET] |= self._text_scorer.compute_corpus_metrics(predictions, references)
        return metrics

    @cached_property
    def _text_scorer(self) -> TextScorer:
        return TextScorer()


def is_exact_match(prediction: str, references: Sequence[str]) -> bool:
    """Compare normalized texts for equality. Unlike in the authors' scorer, an empty `prediction` never matches."""
    return bool(prediction.strip()) and prediction in references


def is_refined_match(prediction: str, references: Sequence[str]) -> bool:
    """Return whether a non-empty `prediction` contains or is contained in a reference, ignoring whitespace."""
    prediction, *references = ("".join(text.split()) for text in (prediction, *references))
    return bool(prediction) and any(prediction in reference or reference in prediction for reference in references)


def _answer_questions(grounder: Grounder, scenes: list[Scene], queries: list[Query]) -> list[str]:
    return grounder.ask_best_many(scenes[0], queries)
