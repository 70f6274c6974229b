"""`run.json`: the settings with which a run started, and which it must keep in order to resume."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from gevlm.errors import InputError, Option, format_validation_error
from gevlm.io.filesystem import Directory
from gevlm.io.versioning import validate_format_version
from gevlm.models.migrations import MODEL_FORMAT_VERSION, migrate_run_record
from gevlm.train.config import Precision, TrainConfig
from gevlm.train.fine_tuning import compute_model_digest
from gevlm.train.recipes import Recipe
from gevlm.training_data.corpus import Corpus

RUN_FILE = "run.json"
_RUN_OUTPUTS = frozenset({"model", "best-model", "checkpoints", "best-checkpoint", "curves.png", "history.csv"})
_USE_ANOTHER_DIRECTORY = ("choose another ", Option("out"), " for a new run")

# The stored keys. Adding or renaming one requires a new format version in gevlm/models/migrations.py.
_RECORD_KEYS = ("format_version", "config", "recipe", "precision", "workers", "packs_per_micro_batch")
_RECIPE_KEYS = (
    "model",
    "learning_rate",
    "lr_schedule",
    "muon_lr_multiplier",
    "adam_betas",
    "weight_decay",
    "decay_1d_parameters",
    "max_grad_norm",
    "dace_temperature",
    "packs_per_step",
    "pack_size",
    "epochs",
    "default_datasets",
    "use_detailed_scanrefer",
    "is_fine_tuning",
)
# These keys of the config and the recipe are stored only if true, so earlier releases can resume the other runs.
_OPTIONAL_FLAGS = {"curriculum": False}
_RECIPE_ADAPTER = TypeAdapter(Recipe)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    config: dict[str, Any]  # from `serialize_config`
    recipe: Recipe  # a resumed run keeps it, even if a later release changes the named recipe
    precision: Precision
    workers: str  # of the latest launch, such as "2 on CPUs"
    packs_per_micro_batch: int = 1  # of the first launch; it determines dropout's masks


def serialize_config(config: TrainConfig, corpus: Corpus) -> dict[str, Any]:
    """Return the options that affect the result, with digests of the data and of `config.from_model`."""
    return {
        "recipe": config.recipe,
        "from_model": config.from_model and compute_model_digest(config.from_model),
        "datasets": list(corpus.datasets),
        "minutes": config.minutes,
        "steps": config.steps,
        "packs_per_step": config.packs_per_step,
        "precision": config.precision,
        "backbone": config.backbone,
        "layers": config.layers,
        "lora_layers": config.lora_layers,
        "vcpe": config.vcpe,
        "dace": config.dace,
        "dace_temperature": config.dace_temperature,
        "objects": config.objects,
        "features": config.features,
        "detailed": config.detailed,
        "coordinates": config.coordinates,
        "object_tokens": config.object_tokens,
        "curriculum": config.curriculum,
        "learning_rate": config.learning_rate,
        "seed": config.seed,
        "data": corpus.digest,
    }


def write_run_record(run_directory: Directory, record: RunRecord) -> None:
    recipe_fields = _RECIPE_ADAPTER.dump_python(record.recipe)
    fields = {
        "format_version": MODEL_FORMAT_VERSION,
        "config": _omit_unset_flags(record.config),
        "recipe": _omit_unset_flags({key: recipe_fields[key] for key in (*_RECIPE_KEYS, *_OPTIONAL_FLAGS)}),
        "precision": record.precision,
        "workers": record.workers,
        "packs_per_micro_batch": record.packs_per_micro_batch,
    }
    run_directory.write(RUN_FILE, json.dumps(fields, indent=2).encode())


def read_resumable_record(run_directory: Directory, location: str, config_fields: dict[str, Any]) -> RunRecord | None:
    """Return the record of the run to resume, or None if a new run may start in `run_directory`.

    Args:
        location: `run_directory` as the user spelled it, for error messages.
        config_fields: The result of `serialize_config`, which must equal the stored one.
    """
    if not run_directory.contains(RUN_FILE):
        if outputs := _RUN_OUTPUTS.intersection(run_directory.list_names()):
            raise InputError(f"{location} contains {min(outputs)} but no {RUN_FILE}", hint=_USE_ANOTHER_DIRECTORY)
        return None

    source = f"{location}/{RUN_FILE}"
    try:
        fields = json.loads(run_directory.read(RUN_FILE))
        supported_versions = range(1, MODEL_FORMAT_VERSION + 1)
        version = validate_format_version(fields["format_version"], supported_versions, source=location, kind="run")
        if not (run_directory / "checkpoints").list_names() and not run_directory.contains("model"):
            return None  # the run failed before its first checkpoint
        record = _deserialize_record(migrate_run_record(fields, version), config_fields.keys(), source)
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_error(error)}") from None
    except ValueError, KeyError, TypeError, AttributeError:
        raise InputError(f"{source}: not a valid run record", hint=_USE_ANOTHER_DIRECTORY) from None

    if config_fields["minutes"] is None and config_fields["steps"] is None:  # the default depends on the device
        config_fields = config_fields | {"minutes": record.config["minutes"]}
    for key, value in config_fields.items():
        if record.config[key] != value:
            digest_changes: dict[str, list[str | Option]] = {
                "data": ["other data"],
                "from_model": ["another ", Option("from_model")],
            }
            change = digest_changes.get(key, [f"{key} {record.config[key]}, not {value}"])
            raise InputError([f"{location} was started with ", *change], hint=_USE_ANOTHER_DIRECTORY)
    return record


def _deserialize_record(fields: dict[str, Any], config_keys: Collection[str], source: str) -> RunRecord:
    _validate_keys(fields, _RECORD_KEYS, source)
    config_fields, recipe_fields = _OPTIONAL_FLAGS | fields["config"], _OPTIONAL_FLAGS | fields["recipe"]
    _validate_keys(config_fields, config_keys, f"{source}: config")
    _validate_keys(recipe_fields, (*_RECIPE_KEYS, *_OPTIONAL_FLAGS), f"{source}: recipe")
    return RunRecord(
        config=config_fields,
        recipe=_RECIPE_ADAPTER.validate_python(recipe_fields),
        precision=TypeAdapter(Precision).validate_python(fields["precision"]),
        workers=fields["workers"],
        packs_per_micro_batch=TypeAdapter(PositiveInt).validate_python(fields["packs_per_micro_batch"]),
    )


def _omit_unset_flags(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value or key not in _OPTIONAL_FLAGS}


def _validate_keys(fields: dict[str, Any], expected_keys: Collection[str], source: str) -> None:
    if unknown_keys := fields.keys() - expected_keys:
        raise InputError(f"{source}: unknown key {min(unknown_keys)!r}")
    if missing_keys := expected_keys - fields.keys():
        raise InputError(f"{source}: missing key {min(missing_keys)!r}")
