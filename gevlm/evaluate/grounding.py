"""Single-target grounding: ScanRefer by IoU, and Nr3D and Sr3D by object identity."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gevlm.data.example import Example
from gevlm.data.queries import FoundObject, Query
from gevlm.data.scene import Scene
from gevlm.evaluate.conditions import GROUNDING_CONDITIONS, NO_CAMERA
from gevlm.evaluate.evaluator import (
    MIN_GROUNDING_BATCH_SIZE,
    Evaluator,
    PredictionRow,
    SubsetMasks,
    serialize_example_identity,
)
from gevlm.evaluate.executors import InferenceExecutor
from gevlm.evaluate.metrics import (
    Metrics,
    compute_identity_metrics,
    compute_iou_metrics,
    has_same_boxes,
    score_predictions,
)
from gevlm.readers.datasets.registry import get_dataset_spec
from gevlm.store import Store

if TYPE_CHECKING:
    from gevlm.inference.grounder import Grounder

SCANREFER_CLASSES = frozenset(
    {"cabinet", "bed", "chair", "sofa", "table", "door", "window", "bookshelf", "picture", "counter", "desk"}
    | {"curtain", "refrigerator", "shower curtain", "toilet", "sink", "bathtub"}
)
_OTHER_CLASS = "others"
_CLASS_SPELLING_CORRECTIONS = {"refridgerator": "refrigerator"}  # in some releases of ScanNet's label map


class GroundingEvaluator(Evaluator):
    def select_conditions(self, heading: bool, control: bool) -> list[str]:
        self._reject_options(control=control)
        if heading:
            self._require_cameras()
        return list(GROUNDING_CONDITIONS) if heading else [NO_CAMERA]

    def predict(self, executor: InferenceExecutor, condition: str) -> list[PredictionRow]:
        requests = [(example.scene_id, GROUNDING_CONDITIONS[condition](example)) for example in self.examples]
        best_objects = self._run_by_scene(executor, _ground_best_objects, requests, condition, MIN_GROUNDING_BATCH_SIZE)
        if unparsed_count := best_objects.count(None):
            self.notes.append(f"Under `{condition}`, {unparsed_count:,} outputs named no object and count as misses.")
        predicted_ids = [str(best_object.id) if best_object else None for best_object in best_objects]
        scores = score_predictions(self.examples, predicted_ids, self.candidate_scenes, self.annotated_scenes)
        return [
            {
                **serialize_example_identity(example),
                "target": example.target,
                "predicted": predicted_id,
                "probability": best_object.probability if best_object else None,
                "iou": iou,
            }
            for example, predicted_id, best_object, iou in zip(
                self.examples, predicted_ids, best_objects, scores.iou.round(4).tolist(), strict=True
            )
        ]

    def compute_metrics(self, condition: str, rows: list[PredictionRow]) -> Mapping[str, Metrics]:
        predicted_ids = [row["predicted"] for row in rows]
        scores = score_predictions(self.examples, predicted_ids, self.candidate_scenes, self.annotated_scenes)
        has_annotated_boxes = all(
            has_same_boxes(scene, self.candidate_scenes[scene_id]) for scene_id, scene in self.annotated_scenes.items()
        )
        if get_dataset_spec(self.dataset).is_scored_by_iou or not has_annotated_boxes:
            return {subset: compute_iou_metrics(scores, mask) for subset, mask in self.subset_masks.items()}
        probabilities = np.array([row["probability"] or 0 for row in rows])
        return {
            subset: compute_identity_metrics(scores, mask, probabilities) for subset, mask in self.subset_masks.items()
        }

    def _compute_task_subset_masks(self, store: Store) -> SubsetMasks:
        if not get_dataset_spec(self.dataset).has_uniqueness_subsets:
            return {}
        if nyu40_classes := store.read_nyu40_classes():
            return compute_uniqueness_subsets(self.examples, nyu40_classes)
        self.notes.append("The subsets unique and multiple need ScanNet's label map; `gevlm import scannet` reads it.")
        return {}


def compute_uniqueness_subsets(examples: Sequence[Example], nyu40_classes: Mapping[str, str]) -> SubsetMasks:
    """Split `examples` as ScanRefer does: a target is unique if no other target in its scene has its class."""

    def get_scene_and_class(example: Example) -> tuple[str, str]:
        class_name = nyu40_classes.get(example.target_name, _OTHER_CLASS)
        class_name = _CLASS_SPELLING_CORRECTIONS.get(class_name, class_name)
        return example.scene_id, class_name if class_name in SCANREFER_CLASSES else _OTHER_CLASS

    target_ids = defaultdict(set)
    for example in examples:
        target_ids[get_scene_and_class(example)].add(example.target)
    is_unique = np.array([len(target_ids[get_scene_and_class(example)]) == 1 for example in examples])
    return {"unique": is_unique, "multiple": ~is_unique}


def _ground_best_objects(grounder: Grounder, scenes: list[Scene], queries: list[Query]) -> list[FoundObject | None]:
    return grounder.ground_best_each(scenes, queries)
