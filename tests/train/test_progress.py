import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest

from gevlm.models.training_tasks import TaskScore
from gevlm.progress import ProgressLine, format_duration
from gevlm.train.progress_logger import ProgressLogger
from gevlm.train.recipes import RECIPES
from gevlm.train.state import StepRecord, StepReport


@pytest.mark.parametrize(("seconds", "expected"), [(-3, "0:00:00"), (59.6, "0:01:00"), (3725, "1:02:05")])
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize(("planned_steps", "expected"), [(112, "0:00:20 left"), (None, "0:00:30 left")])
def test_remaining_time_after_a_resume(planned_steps, expected):
    progress_line = Mock()
    logger = ProgressLogger(progress_line, RECIPES["small"])
    for step, seconds in ((101, 90), (102, 2)):
        record = StepRecord(step=step, loss=2, dace_loss=1, accuracy=0.5, query_count=90, seconds=seconds)
        logger.log_step(
            StepReport(
                record=record,
                task_scores={},
                planned_steps=planned_steps,
                remaining_budget_seconds=30,
                validation_accuracy=None,
                peak_memory_bytes=0,
                saved_checkpoint=False,
            )
        )
    assert progress_line.update.call_args.args[0].endswith(expected)


def log_steps(recipe, task_scores, step_count):
    """Log `step_count` equal steps, and return the last progress text."""
    progress_line = Mock()
    logger = ProgressLogger(progress_line, recipe)
    report = StepReport(
        record=StepRecord(step=1, loss=2, dace_loss=1, accuracy=0.5, query_count=90, seconds=1),
        task_scores=task_scores,
        planned_steps=1000,
        remaining_budget_seconds=None,
        validation_accuracy=None,
        peak_memory_bytes=0,
        saved_checkpoint=False,
    )
    for _ in range(step_count):
        logger.log_step(report)
    return progress_line.update.call_args.args[0]


def test_each_task_is_reported_beside_chance():
    text = log_steps(RECIPES["paper"], {"find": TaskScore(10, 8, 5), "ground": TaskScore(20, 5, 1)}, 3)
    assert text.splitlines()[1] == "  ground 25% (chance 5%)  find 80% (chance 50%)"


@pytest.mark.parametrize(
    ("score", "step_count", "warning_count"),
    [
        (TaskScore(20, 1, 1), 400, 1),
        (TaskScore(10, 0.5, 0.5), 150, 0),  # too few examples
        (TaskScore(200, 10, 10), 50, 0),  # too few steps
        (TaskScore(20, 1.9, 1), 400, 0),  # not significantly below twice the chance accuracy
        (TaskScore(20, 6, 1), 400, 0),
        (TaskScore(20, 18, 10), 400, 0),  # scenes of two objects
        (TaskScore(), 400, 0),
    ],
)
def test_grounding_at_chance_is_reported_once(capsys, score, step_count, warning_count):
    log_steps(RECIPES["paper"], {"ground": score, "answer": TaskScore(90, 60, 0)}, step_count)
    assert capsys.readouterr().err.count("Grounding is at chance") == warning_count


@pytest.mark.parametrize(
    ("recipe", "remedy"),
    [
        (RECIPES["paper"], "--curriculum"),
        (RECIPES["paper"].with_model(layers=4), "--curriculum and all of the backbone's layers (no --layers)"),
        (replace(RECIPES["paper"], curriculum=True), "another --learning-rate"),
        (RECIPES["small"], "another --learning-rate"),
    ],
)
def test_chance_warning_names_the_options_that_apply(capsys, recipe, remedy):
    log_steps(recipe, {"ground": TaskScore(20, 1, 1)}, 100)
    assert capsys.readouterr().err.endswith(f"Try a new run with {remedy}.\n")


def test_log_gets_the_first_and_last_updates_as_plain_lines(capsys):
    with ProgressLine() as progress_line:
        for step in range(5):
            progress_line.update(f"step {step}")
    assert capsys.readouterr() == ("", "step 0\nstep 4\n")


def test_terminal_gets_a_live_display_without_markup(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for name, value in {"TERM": "xterm", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    with ProgressLine() as progress_line:
        progress_line.update("[bold]scene 1")
    output = capsys.readouterr()
    assert output.out == ""
    assert "[bold]scene 1" in output.err
    assert "\x1b[" in output.err
