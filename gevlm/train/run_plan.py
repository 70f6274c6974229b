"""Resolves a `TrainConfig` into the inputs of `launch_training` and `export_model`, without writing any run file."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

from gevlm.distributed.session import is_on_cluster
from gevlm.io.filesystem import Directory
from gevlm.models.backbone import fetch_backbone, load_backbone_config, load_tokenizer
from gevlm.models.backbone_compatibility import validate_backbone
from gevlm.models.builtin_location import is_builtin_model
from gevlm.models.packs import PackDataset, TrainingPack
from gevlm.models.registry import get_model_spec
from gevlm.models.serialization import fetch_interpreter
from gevlm.models.tokenizer import TextTokenizer
from gevlm.programs.encoder import fetch_encoder
from gevlm.progress import log_message
from gevlm.store import Store
from gevlm.train.checkpoint import CHECKPOINT_DIRECTORY, load_latest_checkpoint
from gevlm.train.config import TrainConfig
from gevlm.train.curriculum import build_curriculum_dataset
from gevlm.train.device_defaults import (
    choose_checkpoint_interval,
    choose_compile_backend,
    choose_minutes,
    resolve_batch_size,
)
from gevlm.train.hardware import WorkerGroup
from gevlm.train.memory import plan_workers
from gevlm.train.recipes import VICUNA_BACKBONE, Recipe
from gevlm.train.run_record import RunRecord, serialize_config
from gevlm.train.trainer_config import TrainerConfig
from gevlm.train.validation import build_validation_packs
from gevlm.training_data.corpus import Corpus


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """The arguments of `run_workers`, for the remaining optimizer steps."""

    trainer_config: TrainerConfig
    workers: WorkerGroup
    dataset: PackDataset
    validation_packs: list[TrainingPack]


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    config: TrainConfig
    run_directory: Directory
    record: RunRecord
    corpus: Corpus
    tokenizer: TextTokenizer
    completed_steps: int
    training: TrainingPlan | None  # None if the run has finished, and only needs exporting


def resolve_run(config: TrainConfig, corpus: Corpus, previous_record: RunRecord | None, start_time: float) -> RunPlan:
    """Resolve the recipe, choose the workers, download the backbone and build the datasets.

    Args:
        corpus: The result of `load_run_corpus(config)`.
        previous_record: The record of the run to resume, or None for a new run.
        start_time: The Unix time from which `config.minutes` counts.
    """
    run_directory = Directory.from_location(config.out)
    recipe = previous_record.recipe if previous_record else _resolve_new_recipe(config, corpus)
    if config.resolve_interpreter(recipe) and not (config.from_model and fetch_interpreter(config.from_model)):
        fetch_encoder()  # so that a failed download precedes training
    checkpoint = load_latest_checkpoint(run_directory / CHECKPOINT_DIRECTORY)
    completed_steps = checkpoint.state.step if checkpoint else 0

    if previous_record and checkpoint and checkpoint.state.is_finished:
        recipe, backbone_directory = _fetch_and_pin_backbone(recipe)
        record, tokenizer, training = replace(previous_record, recipe=recipe), load_tokenizer(backbone_directory), None
    else:
        # Memory is checked before the download.
        precision, planning_start_time = previous_record.precision if previous_record else config.precision, time.time()
        if previous_record:
            config = replace(config, minutes=previous_record.config["minutes"])
            recorded_micro_batch_size = previous_record.packs_per_micro_batch
            workers, sharding = plan_workers(
                config, recipe, precision, recorded_micro_batch_size=recorded_micro_batch_size
            )
        else:
            recipe = resolve_batch_size(config, recipe)
            workers, sharding = plan_workers(config, recipe, precision)
            config = replace(config, minutes=choose_minutes(config, recipe, workers.uses_gpus))
        if is_on_cluster():  # waiting for nodes does not count against the time budget
            start_time += time.time() - planning_start_time

        recipe, backbone_directory = _fetch_and_pin_backbone(recipe)
        tokenizer = load_tokenizer(backbone_directory)
        dataset = _build_dataset(corpus, recipe, tokenizer, backbone_directory, config.seed)
        record = RunRecord(
            config=serialize_config(config, corpus),
            recipe=recipe,
            precision=precision or workers.precision,
            workers=str(workers),
            packs_per_micro_batch=(previous_record or sharding).packs_per_micro_batch,
        )
        trainer_config = TrainerConfig(
            recipe=recipe,
            run_directory=run_directory,
            checkpoint_interval=choose_checkpoint_interval(config, workers.uses_gpus),
            steps=None if config.minutes else config.steps or _convert_epochs_to_steps(recipe, dataset),
            time_budget_seconds=60 * config.minutes if config.minutes else None,
            start_time=start_time,
            precision=record.precision,
            seed=config.seed,
            sharding=sharding,
            compile_backend=choose_compile_backend(config, workers),
        )
        training = TrainingPlan(
            trainer_config=trainer_config,
            workers=workers,
            dataset=dataset,
            validation_packs=build_validation_packs(
                Store(config.store), corpus, recipe.model, tokenizer, use_cameras=not recipe.curriculum
            ),
        )
    return RunPlan(
        config=config,
        run_directory=run_directory,
        record=record,
        corpus=corpus,
        tokenizer=tokenizer,
        completed_steps=completed_steps,
        training=training,
    )


def _resolve_new_recipe(config: TrainConfig, corpus: Corpus) -> Recipe:
    recipe = config.resolve_recipe()
    # Fine-tuning keeps the `feature_kind` and the backbone of the model at `config.from_model`. That model was trained
    # with this backbone, so `validate_backbone` is skipped.
    if recipe.is_fine_tuning:
        return recipe
    if features := corpus.features:
        recipe = recipe.with_model(feature_kind=features.kind, feature_dim=features.values.shape[1])
    if recipe.model.backbone != VICUNA_BACKBONE:  # Vicuna is a plain Llama
        validate_backbone(recipe.model)
    return replace(recipe, model=get_model_spec(recipe.model).fit_config(recipe.model, corpus))


def _fetch_and_pin_backbone(recipe: Recipe) -> tuple[Recipe, Path]:
    """Return `recipe` with the backbone's Hub revision or absolute path, and the backbone's local directory."""
    directory, revision = fetch_backbone(recipe.model.backbone, recipe.model.revision)
    is_resolved = revision or recipe.is_fine_tuning or is_builtin_model(recipe.model.backbone)
    backbone = recipe.model.backbone if is_resolved else str(directory.resolve())
    return recipe.with_model(backbone=backbone, revision=revision), directory


def _build_dataset(
    corpus: Corpus, recipe: Recipe, tokenizer: TextTokenizer, backbone_directory: Path, seed: int
) -> PackDataset:
    max_length = load_backbone_config(backbone_directory).max_position_embeddings
    if recipe.curriculum:
        dataset = build_curriculum_dataset(corpus, recipe, tokenizer, seed, max_length)
    else:
        dataset = get_model_spec(recipe.model).build_dataset(
            corpus, recipe.model, tokenizer, pack_size=recipe.pack_size, seed=seed, max_sequence_length=max_length
        )
    for line in dataset.summarize():
        log_message(line)
    return dataset


def _convert_epochs_to_steps(recipe: Recipe, dataset: PackDataset) -> int:
    assert recipe.epochs and dataset.packs_per_epoch
    return math.ceil(recipe.epochs * dataset.packs_per_epoch / recipe.packs_per_step)
