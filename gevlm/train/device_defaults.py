"""The defaults that depend on whether a run has GPUs. A resumed run keeps its batch size and time budget."""

import math
from dataclasses import replace

from gevlm.train.config import TrainConfig
from gevlm.train.hardware import WorkerGroup, choose_workers
from gevlm.train.recipes import Recipe

DEFAULT_MINUTES = 60.0
DEFAULT_FINE_TUNING_MINUTES = 5.0
DEFAULT_CHECKPOINT_INTERVAL = 200

# For the `small` recipe, whose own batch size would leave a GPU waiting for kernel launches.
GPU_MINUTES = 10.0
GPU_CHECKPOINT_INTERVAL = 1000
PACKS_PER_GPU = 32
MAX_GPU_PACKS_PER_STEP = 256
_MAX_LEARNING_RATE_MULTIPLIER = 2.0


def uses_gpu_defaults(config: TrainConfig, has_gpus: bool) -> bool:
    """Return False for the recipes whose batch already fills a GPU, and for fine-tuning, which has few scenes."""
    return has_gpus and config.recipe == "small" and not config.from_model


def resolve_batch_size(config: TrainConfig, recipe: Recipe) -> Recipe:
    """Return `recipe` with the default batch size for the available GPUs, unless `config` sets the batch size.

    The default learning rate grows with the square root of the batch size, up to `_MAX_LEARNING_RATE_MULTIPLIER`.
    """
    if config.packs_per_step or not uses_gpu_defaults(config, has_gpus=True):
        return recipe
    workers = choose_workers(config.workers, config.workers or recipe.packs_per_step)
    if not workers.uses_gpus:
        return recipe
    packs_per_step = workers.count * max(min(PACKS_PER_GPU, MAX_GPU_PACKS_PER_STEP // workers.count), 1)
    multiplier = min(math.sqrt(packs_per_step / recipe.packs_per_step), _MAX_LEARNING_RATE_MULTIPLIER)
    learning_rate = config.learning_rate or multiplier * recipe.learning_rate
    return replace(recipe, packs_per_step=packs_per_step, learning_rate=learning_rate)


def choose_minutes(config: TrainConfig, recipe: Recipe, has_gpus: bool) -> float | None:
    """Return the time budget of a new run, or None if its length is a number of steps or epochs."""
    if config.minutes or config.steps or recipe.epochs:
        return config.minutes
    if recipe.is_fine_tuning:
        return DEFAULT_FINE_TUNING_MINUTES
    return GPU_MINUTES if uses_gpu_defaults(config, has_gpus) else DEFAULT_MINUTES


def choose_compile_backend(config: TrainConfig, workers: WorkerGroup) -> str | None:
    """On a CPU each pack has its own shapes, so the step is not compiled."""
    return "inductor" if config.compile and workers.uses_gpus else None


def choose_checkpoint_interval(config: TrainConfig, has_gpus: bool) -> int:
    default_interval = GPU_CHECKPOINT_INTERVAL if uses_gpu_defaults(config, has_gpus) else DEFAULT_CHECKPOINT_INTERVAL
    return config.checkpoint_every or default_interval
