"""The GeVLM paper's ablation: the eight rows of its accuracy table (table 4) and two of its distances (table 5)."""

import json
import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, override

from pydantic import PositiveInt

from gevlm.distributed.session import open_ray_session
from gevlm.errors import InputError, Option
from gevlm.evaluate.ablation_statistics import (
    ExampleValues,
    compare_rows,
    compute_chance_accuracy,
    compute_example_values,
    estimate_mean,
)
from gevlm.evaluate.conditions import CAMERA_HEADING
from gevlm.evaluate.config import EvaluateConfig
from gevlm.evaluate.evaluator import Evaluator
from gevlm.evaluate.metrics import score_predictions
from gevlm.evaluate.run import build_evaluator, evaluate
from gevlm.io.filesystem import Directory
from gevlm.models.metadata import read_metadata
from gevlm.models.object_token.config import Coordinates, ObjectTokenConfig
from gevlm.progress import log_message
from gevlm.store import Store
from gevlm.train.config import TrainConfig
from gevlm.train.run import load_run_corpus, train

_ABLATED_OPTIONS = ("vcpe", "dace", "dace_temperature", "detailed", "coordinates")


@dataclass(frozen=True, kw_only=True)
class AblationRow:
    name: str  # also the name of its run's directory
    coordinates: Coordinates | None = "rotated"  # None disables VCPE
    use_detailed_scanrefer: bool = False
    dace_temperature: float | None = None  # None disables DACE


ABLATION_ROWS = (
    AblationRow(name="chat3d-v2", coordinates=None),
    AblationRow(name="world", coordinates="world"),
    AblationRow(name="camera", coordinates="camera"),
    AblationRow(name="rotated"),
    AblationRow(name="rotated-detailed", use_detailed_scanrefer=True),
    AblationRow(name="rotated-dace-0.05", dace_temperature=0.05),
    AblationRow(name="rotated-detailed-dace-0.05", use_detailed_scanrefer=True, dace_temperature=0.05),
    AblationRow(name="rotated-detailed-dace-0.03", use_detailed_scanrefer=True, dace_temperature=0.03),
)
DISTANCE_TABLE_ROWS = {"VCPE(r)": "rotated", "VCPE(r) + DACE": "rotated-dace-0.05"}  # row names by the paper's titles


@dataclass(frozen=True, kw_only=True)
class AblationConfig(TrainConfig):
    """Train and evaluate the eight rows of the paper's ablation, each in a subdirectory of OUT. Run again to resume."""

    recipe: Literal["paper"] = "paper"
    """The base recipe of every row."""
    rows: tuple[str, ...] = ()
    """Run only these rows, such as world rotated rotated-dace-0.05."""
    dataset: str = "scanrefer/val"
    """The evaluation dataset. It must have camera poses."""
    scored_objects: str | None = None
    """The object set for evaluation. By default, the one used in training."""
    limit: PositiveInt | None = None
    """Evaluate only this many evenly spaced examples of the dataset."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in filter(self._is_overridden, _ABLATED_OPTIONS):
            raise InputError([Option(name), " cannot be changed, since each row of the ablation sets it"])
        row_names = [row.name for row in ABLATION_ROWS]
        if unknown_names := [name for name in self.rows if name not in row_names]:
            raise InputError(
                f"no row is named {unknown_names[0]!r}", field="rows", hint=f"choose from {', '.join(row_names)}"
            )

    def select_rows(self) -> list[AblationRow]:
        return [row for row in ABLATION_ROWS if row.name in self.rows or not self.rows]

    def build_train_config(self, row: AblationRow) -> TrainConfig:
        options = {field.name: getattr(self, field.name) for field in fields(TrainConfig)}
        if self.from_model:
            # Fine-tuning defaults to every training split, which would add DetailedScanRefer to every row.
            datasets = self.datasets or (f"{self.dataset.partition('/')[0]}/train",)
            options |= {"recipe": TrainConfig.recipe, "vcpe": row.coordinates is not None, "datasets": datasets}
        else:
            options["recipe"] = "paper" if row.coordinates else "chat3d-v2"
        return replace(
            TrainConfig(**options),
            out=f"{self.out.rstrip('/')}/{row.name}",
            coordinates=row.coordinates or "rotated",
            detailed=row.use_detailed_scanrefer,
            dace=row.dace_temperature is not None,
            dace_temperature=row.dace_temperature,
        )

    @override
    def _is_overridden(self, name: str) -> bool:
        return bool(getattr(self, name) != getattr(AblationConfig, name))


def run_ablation(config: AblationConfig) -> dict[str, Any]:
    """Train and evaluate every row, then write and return the content of `ablation.json`."""
    # Validate the row that needs the most data, and the evaluation dataset, now instead of after days of training.
    if config.from_model:
        _validate_parent_model(config.from_model)
    rows = config.select_rows()
    largest_config = config.build_train_config(max(rows, key=lambda row: row.use_detailed_scanrefer))
    training_object_set = load_run_corpus(largest_config).object_set
    object_set = config.scored_objects or training_object_set
    evaluator = build_evaluator(Store(config.store), config.dataset, object_set, config.limit)
    _validate_evaluation_dataset(evaluator, largest_config)

    serialized_rows, values_by_row = [], {}
    with open_ray_session():
        for row_number, row in enumerate(rows, 1):
            log_message(f"Row {row_number} of {len(rows)}: {row.name}")
            evaluate_config = EvaluateConfig(
                model=train(config.build_train_config(row)),
                store=config.store,
                dataset=config.dataset,
                objects=object_set,
                heading=True,
                limit=config.limit,
            )
            report = evaluate(evaluate_config, [CAMERA_HEADING])
            values_by_row[row.name] = _read_example_values(report["predictions"], evaluator)
            serialized_rows.append(_serialize_row(row, report["results"][CAMERA_HEADING], values_by_row[row.name]))
    result = {
        "dataset": config.dataset,
        "objects": object_set,
        "training": report["training"],
        "chance_accuracy": compute_chance_accuracy(
            evaluator.examples, evaluator.candidate_scenes, evaluator.annotated_scenes
        ),
        "rows": serialized_rows,
        "comparisons": compare_rows(values_by_row),
    }
    Directory.from_location(config.out).write("ablation.json", json.dumps(result, indent=2).encode())
    return result


def _validate_parent_model(location: str) -> None:
    """Every row must be reachable from the parent's config, and a row can remove VCPE but not add it."""
    model = read_metadata(location).model
    if not (isinstance(model, ObjectTokenConfig) and model.vcpe and model.coordinates == "rotated"):
        raise InputError([Option("from_model", location), " must be a model of the paper recipe with its default VCPE"])


def _validate_evaluation_dataset(evaluator: Evaluator, config: TrainConfig) -> None:
    if CAMERA_HEADING not in evaluator.select_conditions(heading=True, control=False):
        raise InputError(f"{evaluator.dataset} is not a grounding dataset")
    max_object_count = max(map(len, evaluator.candidate_scenes.values()))
    model = config.resolve_recipe().model
    assert isinstance(model, ObjectTokenConfig)
    if max_object_count > model.object_tokens:
        raise InputError(
            f"a scene of {evaluator.dataset} has {max_object_count} objects",
            hint=[
                "train the parent model with " if config.from_model else "pass ",
                Option("object_tokens", max_object_count),
            ],
        )


def _read_example_values(predictions_location: str, evaluator: Evaluator) -> ExampleValues:
    directory, _, file_name = predictions_location.rpartition("/")
    lines = Directory.from_location(directory).read(file_name).splitlines()
    predicted_ids = [json.loads(line)["predicted"] for line in lines]
    scores = score_predictions(
        evaluator.examples, predicted_ids, evaluator.candidate_scenes, evaluator.annotated_scenes
    )
    return compute_example_values(evaluator.examples, scores)


def _serialize_row(
    row: AblationRow, metrics_by_subset: dict[str, dict[str, float]], example_values: ExampleValues
) -> dict[str, Any]:
    return {
        "name": row.name,
        "coordinates": row.coordinates,
        "detailed": row.use_detailed_scanrefer,
        "temperature": row.dace_temperature,
        "leaks": row.coordinates == "camera",
        "results": metrics_by_subset,
        "noise": _compute_standard_error(metrics_by_subset["overall"]),
        "estimates": {metric: estimate_mean(values) for metric, values in example_values.items()},
    }


def _compute_standard_error(metrics: dict[str, float]) -> float:
    """Return the binomial standard error of the accuracy, in percentage points. It excludes variance across seeds."""
    accuracy = metrics.get("acc@0.25", metrics.get("accuracy", 0)) / 100
    return round(100 * math.sqrt(accuracy * (1 - accuracy) / metrics["count"]), 2)
