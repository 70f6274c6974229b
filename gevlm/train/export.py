"""Converts a finished run's checkpoints to model directories, and writes its history."""

import tempfile
from pathlib import Path
from typing import Any, Literal

import torch

from gevlm.data.example import USER_TEXT_SUBSET
from gevlm.errors import InputError, Option
from gevlm.models.lora import build_trainable_model, merge_lora_weights
from gevlm.models.metadata import ModelMetadata
from gevlm.models.serialization import ModelBundle, fetch_interpreter, save_model
from gevlm.programs.packaging import write_caption_weights, write_interpreter_files
from gevlm.progress import log_message
from gevlm.readers.datasets.phraserefer import PHRASEREFER_ANNOTATOR
from gevlm.store import Store
from gevlm.train.checkpoint import BEST_CHECKPOINT_DIRECTORY, CHECKPOINT_DIRECTORY, Checkpoint, load_latest_checkpoint
from gevlm.train.fine_tuning import merge_parent_metadata
from gevlm.train.history import render_curves_png, serialize_history_csv
from gevlm.train.licenses import collect_licenses
from gevlm.train.memory import estimate_footprint
from gevlm.train.run_plan import RunPlan
from gevlm.train.state import TrainState

_MAX_FLOAT32_PARAMETERS = 2e9  # a larger backbone is exported in bfloat16


def export_model(plan: RunPlan) -> None:
    """Write `model/`, `history.csv` and `curves.png`, and `best-model/` if an earlier checkpoint validated better."""
    run_directory, location = plan.run_directory, plan.config.out
    checkpoint = load_latest_checkpoint(run_directory / CHECKPOINT_DIRECTORY)
    if checkpoint is None or not checkpoint.state.is_finished:
        raise InputError(f"{location} has no final checkpoint", hint=["every node must have access to ", Option("out")])
    with tempfile.TemporaryDirectory() as temporary_directory:
        _save_models(plan, checkpoint, _assemble_interpreter(plan, Path(temporary_directory)))
    run_directory.write("history.csv", serialize_history_csv(checkpoint.state.history))
    run_directory.write("curves.png", render_curves_png(checkpoint.state))


def _assemble_interpreter(plan: RunPlan, directory: Path) -> Path | None:
    """Write the interpreter's files to `directory` and return it, unless the model is to have no interpreter."""
    config, corpus = plan.config, plan.corpus
    if not config.resolve_interpreter(plan.record.recipe):
        return None
    examples = [example for examples in corpus.datasets.values() for example in examples]
    user_examples = [item for item in examples if item.task == "ground" and USER_TEXT_SUBSET in item.subsets]
    parent = fetch_interpreter(config.from_model) if config.from_model else None
    write_interpreter_files(directory, corpus.scenes, user_examples, parent)
    write_caption_weights(directory, corpus.scenes, corpus.datasets, parent)
    return directory


def _save_models(plan: RunPlan, checkpoint: Checkpoint, interpreter_directory: Path | None) -> None:
    run_directory, location, state = plan.run_directory, plan.config.out, checkpoint.state
    best_checkpoint = load_latest_checkpoint(run_directory / BEST_CHECKPOINT_DIRECTORY)
    if best_checkpoint and (best_step := best_checkpoint.state.step) < state.step:
        save_model(_build_model_bundle(plan, best_checkpoint, interpreter_directory), run_directory / "best-model")
        log_message(
            f"Step {best_step:,} has the best validation accuracy "
            f"({best_checkpoint.state.validation_accuracies[best_step]:.1%}; the last step has "
            f"{state.validation_accuracies.get(state.step, 0):.1%}), and is in {location}/best-model"
        )
    save_model(_build_model_bundle(plan, checkpoint, interpreter_directory), run_directory / "model")


def _build_model_bundle(plan: RunPlan, checkpoint: Checkpoint, interpreter_directory: Path | None) -> ModelBundle:
    recipe = plan.record.recipe
    fits_float32 = estimate_footprint(recipe).frozen_parameters < _MAX_FLOAT32_PARAMETERS
    dtype_name: Literal["float32", "bfloat16"] = "float32" if fits_float32 else "bfloat16"
    model = build_trainable_model(
        recipe.model, getattr(torch, dtype_name), plan.config.seed, from_trained_model=recipe.is_fine_tuning
    )
    checkpoint.load_weights_into(model)
    training = _summarize_training(plan, checkpoint.state)
    metadata = ModelMetadata(
        recipe=plan.config.recipe,
        model=recipe.model,
        dtype=dtype_name,
        interpreter=interpreter_directory is not None,
        training=training,
    )
    metadata.licenses = collect_licenses(metadata, Store(plan.config.store), plan.corpus.scenes)
    if recipe.is_fine_tuning:
        metadata = merge_parent_metadata(metadata, recipe.model.backbone)
    return ModelBundle(merge_lora_weights(model), plan.tokenizer, metadata, interpreter_directory)


def _summarize_training(plan: RunPlan, state: TrainState) -> dict[str, Any]:
    """Return the `training` section of gevlm.json."""
    corpus, store = plan.corpus, Store(plan.config.store)
    landmark_counts = dict[str, dict[str, int]](model_labelled_landmarks={})
    for name, count in corpus.landmark_example_counts.items():
        is_by_people = (origin := store.get_origin(name)) and origin.labelled_by == PHRASEREFER_ANNOTATOR
        landmark_counts.setdefault(f"{'human' if is_by_people else 'model'}_labelled_landmarks", {})[name] = count
    return {
        "sources": {name: len(examples) for name, examples in corpus.datasets.items()},
        **landmark_counts,
        "tasks": sorted({example.task for examples in corpus.datasets.values() for example in examples}),
        "objects": corpus.object_set,
        "scenes": sorted(corpus.scenes),
        "steps": state.step,
        "examples": sum(record.query_count for record in state.history),
        "minutes": round(state.elapsed_seconds / 60, 1),
        "validation_accuracy": state.validation_accuracies.get(state.step),
        "workers": plan.record.workers,
        "precision": plan.record.precision,
        "dace_temperature": plan.record.recipe.dace_temperature,
        "seed": plan.config.seed,
    }
