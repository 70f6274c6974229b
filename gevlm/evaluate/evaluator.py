"""The base class of the task evaluators: example selection, subsets, and batching of inference by scene."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from jaxtyping import Bool

from gevlm.data.example import Example, validate_example
from gevlm.data.queries import Query
from gevlm.data.splits import compute_tuning_subsets
from gevlm.errors import InputError
from gevlm.evaluate.conditions import convert_heading_to_file
from gevlm.evaluate.executors import InferenceExecutor, InferenceFunction, InputBatch
from gevlm.evaluate.metrics import Metrics
from gevlm.progress import ProgressLine
from gevlm.readers.datasets.referit3d import UNSCORED_SUBSET
from gevlm.readers.datasets.registry import list_subset_names
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store

OVERALL_SUBSET = "overall"
MIN_GROUNDING_BATCH_SIZE = 128  # queries; grounding is batched across scenes

type PredictionRow = dict[str, Any]  # a line of the predictions file
type SubsetMasks = dict[str, Bool[np.ndarray, " examples"]]


class Evaluator(ABC):
    """Computes the predictions and metrics of one task.

    Attributes:
        examples: The examples to score.
        subset_masks: A mask over `examples` for each non-empty subset that is reported.
        annotated_scenes: The ground-truth scenes, by id.
        candidate_scenes: The scenes that the model receives, from `object_set`.
        notes: Caveats for the report.
    """

    def __init__(
        self, store: Store, dataset: str, examples: list[Example], object_set: str, limit: int | None = None
    ) -> None:
        self.dataset, self.notes = dataset, list[str]()
        self.examples = [example for example in examples if UNSCORED_SUBSET not in example.subsets]
        if not self.examples:
            raise InputError(f"{dataset}: its protocol excludes all of its rows")
        if object_set == GROUND_TRUTH_OBJECT_SET:
            self.notes.append("The model receives the annotated boxes and their labels, an easier setting.")
        if excluded_count := len(examples) - len(self.examples):
            self.notes.append(f"The protocol excludes {excluded_count:,} rows that are too long or name no class.")
        masks = self._compute_subset_masks(store)  # before `limit`, since a subset can depend on all examples
        if limit and limit < len(self.examples):
            self.notes.append(f"Only {limit:,} of the {len(self.examples):,} rows are scored, evenly spaced.")
            indices = np.linspace(0, len(self.examples) - 1, limit).round().astype(int)
            self.examples = [self.examples[index] for index in indices]
            masks = {subset: mask[indices] for subset, mask in masks.items()}
        self.subset_masks = {subset: mask for subset, mask in masks.items() if mask.any()}
        self.annotated_scenes = store.read_scenes(
            GROUND_TRUTH_OBJECT_SET, {example.scene_id for example in self.examples}
        )
        for example in self.examples:
            validate_example(dataset, example, self.annotated_scenes)
        self.candidate_scenes = store.read_candidate_scenes(object_set, self.annotated_scenes)

    @abstractmethod
    def select_conditions(self, heading: bool, control: bool) -> list[str]:
        """Return the conditions to evaluate. Raise InputError if `heading` or `control` is set and does not apply."""

    def select_position_condition(self) -> str:
        """Return the condition in which the model receives the speaker's recorded position."""
        raise InputError(f"does not apply to {self.dataset}", field="position")

    @abstractmethod
    def predict(self, executor: InferenceExecutor, condition: str) -> list[PredictionRow]:
        """Run inference under `condition`, and return JSON-serializable rows."""

    @abstractmethod
    def compute_metrics(self, condition: str, rows: list[PredictionRow]) -> Mapping[str, Metrics]:
        """Return the metrics by subset, for the `rows` that `predict` returned."""

    def _compute_subset_masks(self, store: Store) -> SubsetMasks:
        masks = {OVERALL_SUBSET: np.ones(len(self.examples), bool)}
        for subset in list_subset_names():
            masks[subset] = np.array([subset in example.subsets for example in self.examples])
        masks |= self._compute_task_subset_masks(store)
        return masks | compute_tuning_subsets([example.scene_id for example in self.examples])

    def _compute_task_subset_masks(self, store: Store) -> SubsetMasks:
        """Return the subsets that are computed at evaluation time, and not stored in `Example.subsets`."""
        return {}

    def _reject_options(self, **is_set_by_option: bool) -> None:
        for option, is_set in is_set_by_option.items():
            if is_set:
                raise InputError(f"does not apply to {self.dataset}", field=option)

    def _require_cameras(self) -> None:
        if missing_count := sum(example.known_pose.rotation is None for example in self.examples):
            raise InputError(f"{missing_count:,} descriptions in {self.dataset} have no camera", field="heading")

    def _run_by_scene[Input: Hashable, Output](
        self,
        executor: InferenceExecutor,
        infer: InferenceFunction[Input, Output],
        requests: Sequence[tuple[str, Input]],
        progress_label: str,
        min_batch_size: int = 1,
    ) -> list[Output]:
        """Return the output for each (scene id, input) in `requests`, computing equal requests once.

        Whole scenes are added to a batch until it has `min_batch_size` inputs, so by default it has one scene.
        """
        requests_by_scene = defaultdict(list)
        for request in dict.fromkeys(requests):
            requests_by_scene[request[0]].append(request)
        request_batches: list[list[tuple[str, Input]]] = []
        for scene_requests in requests_by_scene.values():
            if not request_batches or len(request_batches[-1]) >= min_batch_size:
                request_batches.append([])
            request_batches[-1] += scene_requests
        batches = [self._build_batch(index, batch_requests) for index, batch_requests in enumerate(request_batches)]
        output_by_request: dict[tuple[str, Input], Output] = {}
        with ProgressLine() as progress:
            for completed_count, result in enumerate(executor.run_batches(infer, batches), 1):
                output_by_request.update(zip(request_batches[result.batch_index], result.outputs, strict=True))
                progress.update(f"{progress_label}: batch {completed_count:,} of {len(batches):,}")
        return [output_by_request[request] for request in requests]

    def _build_batch[Input](self, index: int, requests: list[tuple[str, Input]]) -> InputBatch[Input]:
        scenes = [self.candidate_scenes[scene_id] for scene_id, _ in requests]
        inputs = [
            convert_heading_to_file(item, scene) if isinstance(item, Query) else item
            for (_, item), scene in zip(requests, scenes, strict=True)
        ]
        return InputBatch(index=index, scenes=scenes, inputs=cast(list[Input], inputs))


def serialize_example_identity(example: Example) -> PredictionRow:
    """Return the leading keys of the prediction row for `example`."""
    return {"key": example.key, "scene_id": example.scene_id, "text": example.text}
