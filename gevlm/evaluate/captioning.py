"""Dense captioning: Scan2Cap's m@kIoU, in the three variants that docs/evaluation.md defines."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment

from gevlm.data.example import Example
from gevlm.data.queries import Viewpoint
from gevlm.data.scene import Scene
from gevlm.evaluate.conditions import build_camera_query
from gevlm.evaluate.evaluator import Evaluator, PredictionRow
from gevlm.evaluate.executors import InferenceExecutor
from gevlm.evaluate.metrics import IOU_THRESHOLDS, Metrics, compute_target_ious
from gevlm.evaluate.text_metrics import NO_JAVA_NOTE, TextScorer, has_java
from gevlm.geometry.boxes import compute_aligned_sizes, compute_generalized_iou

if TYPE_CHECKING:
    from gevlm.inference.grounder import Grounder

# Condition names are keys of the report.
OFFICIAL_VARIANT = "official Scan2Cap"
CHAT_SCENE_VARIANT = "Chat-Scene's variant"
VIEWPOINT_VARIANT = "the paper's viewpoint variant"
_MAX_OFFICIAL_TOKENS = 30


@dataclass(frozen=True, kw_only=True)
class CaptionRequest:
    object_id: str
    viewpoint: Viewpoint | None


class CaptioningEvaluator(Evaluator):
    def select_conditions(self, heading: bool, control: bool) -> list[str]:
        self._reject_options(control=control)
        if heading:
            self._require_cameras()
        self.notes.append("The variants are not comparable. The paper's variant needs the `heading` option.")
        if not has_java():
            self.notes.append(NO_JAVA_NOTE)
        return [OFFICIAL_VARIANT, CHAT_SCENE_VARIANT, *([VIEWPOINT_VARIANT] if heading else [])]

    def predict(self, executor: InferenceExecutor, condition: str) -> list[PredictionRow]:
        rows: list[PredictionRow] = []
        request_by_row_index: dict[int, tuple[str, CaptionRequest]] = {}
        uses_viewpoint = condition == VIEWPOINT_VARIANT
        for scene_id, examples_by_target in self._group_examples_by_target().items():
            annotated, candidates = self.annotated_scenes[scene_id], self.candidate_scenes[scene_id]
            ious = compute_target_ious(annotated, range(len(annotated)), candidates)
            if condition == OFFICIAL_VARIANT:
                matches = match_proposals_one_to_one(annotated, candidates, sorted(examples_by_target))
            else:
                matches = match_proposals_greedily(ious, sorted(examples_by_target))
            for target_index, examples in examples_by_target.items():
                iou = float(ious[target_index, matches[target_index]]) if target_index in matches else 0.0
                proposal_id = str(candidates.ids[matches[target_index]]) if iou >= min(IOU_THRESHOLDS) else None
                for group in [[example] for example in examples] if uses_viewpoint else [examples]:
                    if proposal_id:
                        viewpoint = build_camera_query(group[0]).get_viewpoint() if uses_viewpoint else None
                        request = CaptionRequest(object_id=proposal_id, viewpoint=viewpoint)
                        request_by_row_index[len(rows)] = (scene_id, request)
                    rows.append(_build_row(group, proposal_id, iou))

        uncached_requests = [request for request in request_by_row_index.values() if request not in self._caption_cache]
        captions = self._run_by_scene(executor, _caption_objects, uncached_requests, condition)
        self._caption_cache.update(zip(uncached_requests, captions, strict=True))
        for row_index, cache_key in request_by_row_index.items():
            rows[row_index]["predicted"] = self._caption_cache[cache_key]
        return rows

    def compute_metrics(self, condition: str, rows: list[PredictionRow]) -> Mapping[str, Metrics]:
        if condition == OFFICIAL_VARIANT:
            return self._compute_official_metrics(rows)
        return self._compute_chat_scene_metrics(rows)

    def _compute_official_metrics(self, rows: list[PredictionRow]) -> dict[str, Metrics]:
        """Average the per-object scores. An object whose proposal is below the IoU threshold scores 0."""
        predictions = [_tokenize_like_scanrefer(row["predicted"]) for row in rows]
        references = [list(map(_tokenize_like_scanrefer, row["references"])) for row in rows]
        scores = self._text_scorer.compute_scores(predictions, references)
        metrics: dict[str, Metrics] = {}
        for threshold in IOU_THRESHOLDS:
            is_matched = np.array([row["iou"] >= threshold for row in rows])
            means = {
                name: None if score is None else round(float((score.per_item * is_matched).mean()), 2)
                for name, score in scores.items()
            }
            metrics[f"IoU {threshold}"] = {"count": len(rows), **means}
        return metrics

    def _compute_chat_scene_metrics(self, rows: list[PredictionRow]) -> dict[str, Metrics]:
        """Score the corpus. A caption whose proposal is below the IoU threshold is replaced with "sos eos"."""
        references = [[f"sos {text} eos" for text in row["references"]] for row in rows]
        metrics: dict[str, Metrics] = {}
        for threshold in IOU_THRESHOLDS:
            predictions = [f"sos {row['predicted']} eos" if row["iou"] >= threshold else "sos eos" for row in rows]
            corpus_metrics = self._text_scorer.compute_corpus_metrics(predictions, references)
            metrics[f"IoU {threshold}"] = {"count": len(rows), **corpus_metrics}
        return metrics

    def _group_examples_by_target(self) -> dict[str, dict[int, list[Example]]]:
        """Return the examples by scene id, then by the index of their target."""
        groups: dict[str, dict[int, list[Example]]] = defaultdict(lambda: defaultdict(list))
        for example in self.examples:
            target_index = self.annotated_scenes[example.scene_id].index_by_id[example.target]
            groups[example.scene_id][target_index].append(example)
        return groups

    @cached_property
    def _caption_cache(self) -> dict[tuple[str, CaptionRequest], str]:
        """Captions by scene id and request. The official and Chat-Scene variants share most of their requests."""
        return {}

    @cached_property
    def _text_scorer(self) -> TextScorer:
        return TextScorer()


def match_proposals_one_to_one(annotated: Scene, candidates: Scene, target_indices: list[int]) -> dict[int, int]:
    """Map target indices to candidate indices as Scan2Cap does, by Hungarian assignment on generalized IoU."""
    target_sizes = compute_aligned_sizes(annotated.sizes, annotated.yaws)[target_indices, None]
    candidate_sizes = compute_aligned_sizes(candidates.sizes, candidates.yaws)
    generalized_ious = compute_generalized_iou(
        annotated.centers[target_indices, None], target_sizes, candidates.centers, candidate_sizes
    )
    assignment = zip(*linear_sum_assignment(generalized_ious, maximize=True), strict=True)
    return {target_indices[row]: int(column) for row, column in assignment}


def match_proposals_greedily(
    ious: Float[np.ndarray, "objects candidates"], target_indices: list[int]
) -> dict[int, int]:
    """Map target indices to candidate indices as Chat-Scene does.

    Each candidate is assigned to the target with the highest IoU, and each target keeps its best assigned candidate.
    """
    target_ious = ious[target_indices]
    assigned_ious = target_ious * (target_ious.argmax(0) == np.arange(len(target_ious))[:, None])
    return {index: int(row.argmax()) for index, row in zip(target_indices, assigned_ious, strict=True) if row.any()}


def _build_row(examples: list[Example], proposal_id: str | None, iou: float) -> PredictionRow:
    """Return the row for `examples`, which share one target, with an empty prediction."""
    return {
        "scene_id": examples[0].scene_id,
        "target": examples[0].target,
        "references": [example.text for example in examples],
        "proposal": proposal_id,
        "iou": iou,
        "predicted": "",
    }


def _caption_objects(grounder: Grounder, scenes: list[Scene], requests: list[CaptionRequest]) -> list[str]:
    object_ids = [request.object_id for request in requests]
    return grounder.caption_many(scenes[0], object_ids, [request.viewpoint for request in requests])


def _tokenize_like_scanrefer(text: str) -> str:
    """Approximate ScanRefer's `token` field, which keeps punctuation and splits "it's" into "it" and "'s"."""
    tokens = re.findall(r"n't|'\w+|\w+?(?=n't)|\w+(?:[-/]\w+)*|\S", text.lower())
    return " ".join(["sos", *tokens[:_MAX_OFFICIAL_TOKENS], "eos"])
