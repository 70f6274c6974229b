"""Learning rate schedules, and the conversion of a time budget to the step count that they need."""

import heapq
import math
from operator import attrgetter
from statistics import fmean

from gevlm.train.curriculum import count_ramp_steps
from gevlm.train.state import StepRecord, TrainState
from gevlm.train.trainer_config import TrainerConfig

WARMUP_STEPS = 50
DECAY_FRACTION = 0.6  # of the steps, over which warmup-stable-decay falls linearly to 0
MIN_COSINE_FACTOR = 0.01
CALIBRATION_FRACTION = 0.1  # of a time budget, over which the step time is measured
MAX_CALIBRATION_FRACTION = 0.4  # up to which a curriculum extends the measurement, until its steps have their full size
_MIN_FULL_SIZE_STEPS = 30
_COMPILING_STEP_COUNT = 3  # with `torch.compile`, this many of the slowest steps are omitted from the measurement
_USABLE_BUDGET_FRACTION = 0.99  # the rest is for the last checkpoint and the export


def compute_learning_rate(config: TrainerConfig, state: TrainState) -> float:
    """Return the learning rate of the step after `state`. It does not decay until `state.planned_steps` is known."""
    schedules = {"warmup_stable_decay": _compute_warmup_stable_decay_factor, "cosine": _compute_cosine_factor}
    return config.recipe.learning_rate * schedules[config.recipe.lr_schedule](config, state)


def estimate_total_steps(config: TrainerConfig, state: TrainState, startup_seconds: float) -> int | None:
    """Return the step count that fills `config.time_budget_seconds`, or None during calibration.

    Calibration ends at `CALIBRATION_FRACTION` of the time budget or of `config.max_steps`, whichever comes first.
    A curriculum's first steps are faster than the others, so it also waits for `_MIN_FULL_SIZE_STEPS` later ones.
    """
    budget_seconds, elapsed_seconds = config.time_budget_seconds, state.elapsed_seconds
    assert budget_seconds is not None
    records = list(state.history)
    if config.compile_backend:
        for record in heapq.nlargest(_COMPILING_STEP_COUNT, records, key=attrgetter("seconds")):
            records.remove(record)
    if (
        sum(record.seconds for record in records) < CALIBRATION_FRACTION * budget_seconds
        and len(records) < config.max_steps * CALIBRATION_FRACTION
    ):
        return None
    skipped_count = len(records) // 4  # the first steps build kernels and fill caches
    if ramp_steps := count_ramp_steps(config.recipe):
        has_time = elapsed_seconds < MAX_CALIBRATION_FRACTION * budget_seconds and state.step < config.max_steps
        if has_time and state.step < ramp_steps + _MIN_FULL_SIZE_STEPS:
            return None
        skipped_count = max(skipped_count, min(ramp_steps, len(records) - _MIN_FULL_SIZE_STEPS))
    seconds_per_step = _estimate_step_seconds(records[skipped_count:], config.checkpoint_interval)
    remaining_seconds = _USABLE_BUDGET_FRACTION * budget_seconds - startup_seconds - elapsed_seconds
    return min(state.step + max(int(remaining_seconds / seconds_per_step), 0), config.max_steps)


def _estimate_step_seconds(records: list[StepRecord], checkpoint_interval: int) -> float:
    """Return the mean duration of a step over a whole `checkpoint_interval`, which `records` may not span.

    The duration of the step after a checkpoint includes the validation and the write.
    """
    checkpoint_seconds = [record.seconds for record in records if (record.step - 1) % checkpoint_interval == 0]
    other_seconds = [record.seconds for record in records if (record.step - 1) % checkpoint_interval]
    if not (checkpoint_seconds and other_seconds):
        return fmean(checkpoint_seconds or other_seconds)
    return fmean([fmean(checkpoint_seconds), fmean(other_seconds)], weights=[1, checkpoint_interval - 1])


def _compute_warmup_stable_decay_factor(config: TrainerConfig, state: TrainState) -> float:
    warmup_steps = min(WARMUP_STEPS, config.steps // 10 + 1) if config.steps else WARMUP_STEPS
    total_steps = state.planned_steps
    decay_factor = (total_steps - state.step) / (DECAY_FRACTION * total_steps) if total_steps else 1.0
    return min((state.step + 1) / warmup_steps, 1.0, decay_factor)


def _compute_cosine_factor(config: TrainerConfig, state: TrainState) -> float:
    """The paper's schedule: linear warmup, then cosine decay to `MIN_COSINE_FACTOR`.

    Warmup takes `steps / (10 * epochs)` steps (0.1 epoch by default), or `WARMUP_STEPS` with a time budget.
    """
    warmup_steps = config.steps / (10 * (config.recipe.epochs or 1)) if config.steps else WARMUP_STEPS
    if state.step < warmup_steps:
        return min((state.step + 1) / warmup_steps, 1)
    total_steps = state.planned_steps
    progress = (state.step - warmup_steps) / max(total_steps - warmup_steps, 1) if total_steps else 0
    return max((1 + math.cos(math.pi * progress)) / 2, MIN_COSINE_FACTOR)
