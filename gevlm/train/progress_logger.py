"""The progress line of a training run."""

from collections import deque
from statistics import fmean

from gevlm.models.training_tasks import TRAINING_TASKS, TaskScore
from gevlm.progress import ProgressLine, format_duration, log_message
from gevlm.train.chance_monitor import ChanceMonitor
from gevlm.train.recipes import Recipe
from gevlm.train.state import StepReport

_WINDOW_STEPS = 50


class ProgressLogger:
    """Shows metrics averaged over the last `_WINDOW_STEPS` steps, and the estimated remaining time."""

    def __init__(self, progress_line: ProgressLine, recipe: Recipe) -> None:
        self._progress_line, self._report_count = progress_line, 0
        self._reports = deque[StepReport](maxlen=_WINDOW_STEPS)
        self._chance_monitor = ChanceMonitor(recipe)
        self.has_saved_checkpoint = False

    def log_step(self, report: StepReport) -> None:
        self._report_count += 1
        if self._report_count == 2:  # a launch's first step includes its start-up
            self._reports.clear()
        self._reports.append(report)
        if warning := self._chance_monitor.add_step(report.task_scores.get("ground", TaskScore())):
            log_message(warning)
        self.has_saved_checkpoint |= report.saved_checkpoint
        records = [window_report.record for window_report in self._reports]
        step, planned_steps = report.record.step, report.planned_steps
        seconds_per_step = fmean(record.seconds for record in records)
        if planned_steps:
            remaining_seconds = (planned_steps - step) * seconds_per_step
        else:
            remaining_seconds = report.remaining_budget_seconds or 0
        parts = [
            f"step {step:,} of {planned_steps:,}" if planned_steps else f"step {step:,}",
            f"loss {fmean(record.loss for record in records):.3f}",
            f"accuracy {fmean(record.accuracy for record in records):.0%}",
        ]
        if report.validation_accuracy is not None:
            parts.append(f"validation {report.validation_accuracy:.0%}")
        parts.append(f"{fmean(record.query_count for record in records) / seconds_per_step:.0f} examples/s")
        parts.append(f"{format_duration(remaining_seconds)} left")
        self._progress_line.update(f"{'  '.join(parts)}\n  {'  '.join(self._format_task_scores())}".rstrip())

    def _format_task_scores(self) -> list[str]:
        parts = []
        for task in TRAINING_TASKS:
            scores = [report.task_scores[task] for report in self._reports if task in report.task_scores]
            if (score := sum(scores, TaskScore())).query_count:
                parts.append(f"{task} {score.accuracy:.0%} (chance {score.chance_accuracy:.0%})")
        return parts
