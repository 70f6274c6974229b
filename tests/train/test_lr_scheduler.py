from dataclasses import replace

import pytest

from gevlm.io.filesystem import Directory
from gevlm.train.curriculum import count_ramp_steps
from gevlm.train.lr_scheduler import compute_learning_rate, estimate_total_steps
from gevlm.train.recipes import RECIPES
from gevlm.train.state import StepRecord, TrainState
from gevlm.train.trainer_config import TrainerConfig

SECONDS_PER_STEP = 0.5


def build_state(step, planned_steps=None):
    record = StepRecord(step=1, loss=2.0, dace_loss=1.0, accuracy=0.5, query_count=90, seconds=SECONDS_PER_STEP)
    return TrainState(planned_steps=planned_steps, history=[record] * step)


def build_config(recipe, **run_length):
    return TrainerConfig(recipe=recipe, run_directory=Directory.from_location("."), checkpoint_interval=1, **run_length)


def test_time_budget_becomes_a_step_count_after_calibration():
    config = build_config(RECIPES["small"], time_budget_seconds=1000)
    assert estimate_total_steps(config, build_state(199), startup_seconds=40) is None
    assert estimate_total_steps(config, build_state(200), startup_seconds=40) == (990 - 40) / SECONDS_PER_STEP


def test_calibration_omits_the_step_that_compiles():
    config = build_config(RECIPES["small"], time_budget_seconds=1000, compile_backend="inductor")
    state = build_state(203)
    state.history[0] = replace(state.history[0], seconds=150 + SECONDS_PER_STEP)
    assert estimate_total_steps(config, replace(state, history=state.history[:1]), startup_seconds=40) is None
    assert estimate_total_steps(config, state, startup_seconds=40) == (990 - 40 - 150) / SECONDS_PER_STEP


def test_calibration_omits_the_short_steps_of_a_curriculum():
    recipe = replace(RECIPES["paper"], curriculum=True)
    config, ramp_steps = build_config(recipe, time_budget_seconds=2000), count_ramp_steps(recipe)
    state = build_state(ramp_steps + 30)
    state.history[ramp_steps:] = [replace(state.history[0], seconds=2)] * 30
    assert estimate_total_steps(config, replace(state, history=state.history[:-1]), startup_seconds=40) is None
    assert estimate_total_steps(config, state, 40) == state.step + (1980 - 40 - state.elapsed_seconds) // 2
    assert estimate_total_steps(build_config(recipe, time_budget_seconds=100), build_state(80), 9) == 180


def test_calibration_spreads_a_checkpoint_over_its_interval():
    recipe = replace(RECIPES["paper"], curriculum=True)
    config = replace(build_config(recipe, time_budget_seconds=2000), checkpoint_interval=200)
    state = build_state(610)
    state.history[:] = [
        replace(record, step=step, seconds=1 + 50 * (step == 601)) for step, record in enumerate(state.history, 1)
    ]
    assert estimate_total_steps(config, state, startup_seconds=40) == 610 + (1980 - 40 - 660) / (1 + 50 / 200)


def test_exhausted_time_budget_ends_the_run_at_the_current_step():
    config = build_config(RECIPES["small"], time_budget_seconds=10)
    assert estimate_total_steps(config, build_state(2), startup_seconds=40) == 2


@pytest.mark.parametrize(
    ("step", "planned_steps", "expected"), [(0, None, 2e-5), (200, 1900, 1e-3), (1330, 1900, 5e-4)]
)
def test_warmup_stable_decay_schedule(step, planned_steps, expected):
    config = build_config(RECIPES["small"], time_budget_seconds=1000)
    assert compute_learning_rate(config, build_state(step, planned_steps)) == pytest.approx(expected)


@pytest.mark.parametrize(("step", "factor"), [(49, 0.5), (100, 1), (1550, 0.5), (2999, 0.01)])
def test_cosine_schedule_warms_up_for_a_tenth_of_an_epoch(step, factor):
    config = build_config(RECIPES["paper"], steps=3000)
    assert compute_learning_rate(config, build_state(step, 3000)) == pytest.approx(6.4e-4 * factor)


def test_epochs_do_not_select_the_schedule():
    config = build_config(replace(RECIPES["paper"], lr_schedule="warmup_stable_decay"), steps=3000)
    assert compute_learning_rate(config, build_state(1000, 3000)) == 6.4e-4
