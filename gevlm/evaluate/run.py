"""Evaluation from store to report: the implementation of `gevlm evaluate`."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from posixpath import dirname
from typing import Any

import numpy as np

from gevlm.data.example import Task
from gevlm.distributed.session import is_on_cluster, open_ray_session, validate_persistent_path
from gevlm.errors import InputError, Option
from gevlm.evaluate.config import EvaluateConfig
from gevlm.evaluate.evaluator import Evaluator, PredictionRow
from gevlm.evaluate.executors import InferenceExecutor, LocalExecutor, RayExecutor
from gevlm.ingest.user_data import read_sentence_examples
from gevlm.io.filesystem import Directory, resolve_location
from gevlm.models.builtin_location import resolve_model_location
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store
from gevlm.store.derived_datasets import load_examples
from gevlm.store.schemas import serialize_example

_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")


def evaluate(config: EvaluateConfig, selected_conditions: Sequence[str] = ()) -> dict[str, Any]:
    """Evaluate a model, save its predictions and the report, and return the report.

    Args:
        config: The model, dataset and options.
        selected_conditions: If not empty, evaluate only these of the conditions that `config` enables.
    """
    store = Store(config.store).pin_version()
    evaluator = build_evaluator(store, config.dataset, config.objects, config.limit)
    conditions = evaluator.select_conditions(config.heading, config.control)
    if config.position:
        conditions.append(evaluator.select_position_condition())
    if selected_conditions:
        conditions = [condition for condition in conditions if condition in selected_conditions]
    metadata = read_metadata(config.model)
    evaluator.candidate_scenes = metadata.attach_features(store, config.objects, evaluator.candidate_scenes)
    evaluator.notes += _describe_model_caveats(config, evaluator, metadata)

    output_location = config.out or f"{dirname(resolve_location(config.model))}/evaluations"
    output_directory = Directory.from_location(output_location)
    validate_persistent_path(output_directory, Option("out", output_location))
    with _open_executor(config) as executor:
        predictions = {condition: evaluator.predict(executor, condition) for condition in conditions}

    inputs_digest = _compute_inputs_digest(config, evaluator, conditions)
    stem = _choose_report_stem(config, output_directory, inputs_digest)
    output_directory.write(f"{stem}.jsonl", _serialize_predictions(predictions))  # first, in case scoring fails
    report = {
        "dataset": config.dataset,
        "objects": config.objects,
        "objects_per_scene": round(float(np.mean([len(scene) for scene in evaluator.candidate_scenes.values()])), 1),
        "model": {
            "recipe": metadata.recipe,
            "backbone": metadata.model.backbone,
            "layers": metadata.model.layers,
            "feature_kind": metadata.model.feature_kind,
        },
        "training": {key: value for key, value in metadata.training.items() if key != "scenes"},
        "results": {condition: evaluator.compute_metrics(condition, rows) for condition, rows in predictions.items()},
        "notes": evaluator.notes,
        "predictions": f"{output_location}/{stem}.jsonl",
        "inputs_digest": inputs_digest,
    }
    output_directory.write(f"{stem}.json", json.dumps(report, indent=2).encode())
    return report


def build_evaluator(
    store: Store, dataset: str, object_set: str = GROUND_TRUTH_OBJECT_SET, limit: int | None = None
) -> Evaluator:
    """Return the evaluator for the task of `dataset`, a dataset in `store` or the path of a table of sentences."""
    is_table = _is_table_path(dataset)
    examples = read_sentence_examples(Path(dataset), store) if is_table else load_examples(store, dataset)
    evaluator_class = _get_evaluator_class(examples[0].task) if examples else None
    if evaluator_class is None:
        raise InputError(f"{dataset} has nothing to score")
    return evaluator_class(store, dataset, examples, object_set, limit)


def _get_evaluator_class(task: Task) -> type[Evaluator] | None:
    """Return None if `task` has no metric. The imports are lazy, since some load SciPy and pycocoevalcap."""
    match task:
        case "ground":
            from gevlm.evaluate.grounding import GroundingEvaluator

            return GroundingEvaluator
        case "find":
            from gevlm.evaluate.multi_target import MultiTargetEvaluator

            return MultiTargetEvaluator
        case "answer":
            from gevlm.evaluate.question_answering import QuestionAnsweringEvaluator

            return QuestionAnsweringEvaluator
        case "caption":
            from gevlm.evaluate.captioning import CaptioningEvaluator

            return CaptioningEvaluator
    return None


def _is_table_path(dataset: str) -> bool:
    return Path(dataset).is_file() or Path(dataset).suffix.lower() in _TABLE_SUFFIXES


def _describe_model_caveats(config: EvaluateConfig, evaluator: Evaluator, metadata: ModelMetadata) -> list[str]:
    """Return notes on overlap with the training scenes, and on the poses that the model receives."""
    capabilities, notes = metadata.get_capabilities(), []
    if training_scene_ids := evaluator.candidate_scenes.keys() & metadata.training.get("scenes", []):
        notes.append(f"The model was trained on {len(training_scene_ids):,} of these scenes, so they are not held out.")
    inference_task = {"answer": "ask", "caption": "caption"}.get(evaluator.examples[0].task, "ground")
    reads_heading = inference_task in capabilities.heading_tasks
    heading_count = sum(example.speaker_pose.rotation is not None for example in evaluator.examples)
    if heading_count and reads_heading:
        notes.append(f"{heading_count:,} texts state the speaker's heading, which the model receives.")
    if config.heading and capabilities.reads_camera_rotation:
        position_clause = " and its position, which leaks the target" if capabilities.reads_camera_position else ""
        notes.append(f"Under `heading`, this model receives the camera's full rotation{position_clause}.")
    return notes


@contextmanager
def _open_executor(config: EvaluateConfig) -> Iterator[InferenceExecutor]:
    """Use Ray only with `workers` or on a cluster. On one machine torch's threads already use all cores."""
    if config.workers or is_on_cluster():
        with open_ray_session():
            yield RayExecutor(resolve_model_location(config.model), config.workers)
    else:
        from gevlm.inference.grounder import Grounder  # imports torch

        yield LocalExecutor(Grounder.load(config.model))


def _serialize_predictions(predictions: Mapping[str, list[PredictionRow]]) -> bytes:
    """Return the rows of all conditions as JSON Lines."""
    records = ({"condition": condition} | row for condition, rows in predictions.items() for row in rows)
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def _compute_inputs_digest(config: EvaluateConfig, evaluator: Evaluator, conditions: Sequence[str]) -> str:
    """Hash what is scored: the model's location, the conditions, the examples and their scenes."""
    rows = [
        # The rotation is hashed as a matrix, as in existing reports, so that a rerun replaces them.
        list((serialize_example(example) | {"rotation": example.known_pose.rotation}).values())
        for example in evaluator.examples
    ]
    scenes = [*evaluator.annotated_scenes.values(), *evaluator.candidate_scenes.values()]
    model_location = resolve_model_location(config.model)
    inputs = (model_location, conditions, rows, [scene.compute_cache_key() for scene in scenes])
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:8]


def _choose_report_stem(config: EvaluateConfig, output_directory: Directory, inputs_digest: str) -> str:
    """Return the output files' stem. It ends in `inputs_digest` if a report of other inputs has the default stem."""
    dataset_parts = [Path(config.dataset).stem] if _is_table_path(config.dataset) else config.dataset.split("/")
    options = {"heading": config.heading, "control": config.control, "position": config.position, "limit": config.limit}
    option_names = [name for name, value in options.items() if value]
    stem = "-".join([Directory.from_location(config.model).name, *dataset_parts, config.objects, *option_names])
    if not output_directory.contains(f"{stem}.json"):
        return stem
    with suppress(ValueError, KeyError, TypeError):
        if json.loads(output_directory.read(f"{stem}.json"))["inputs_digest"] == inputs_digest:
            return stem
    return f"{stem}-{inputs_digest}"
