"""The training state that is saved with each checkpoint, and the per-step report to the driver."""

from dataclasses import dataclass, field

from gevlm.models.training_tasks import TaskScore, TrainingTask


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    """The metrics of one optimizer step, over the examples of all workers."""

    step: int  # starts at 1
    loss: float
    dace_loss: float  # the mean DACE loss per query, whatever the denominator of `loss`
    accuracy: float
    query_count: int  # the sum of `PackTargets.query_count`; `examples_per_second` counts these
    seconds: float  # wall time since the previous step, including data loading, validation and checkpointing

    @property
    def examples_per_second(self) -> float:
        return self.query_count / self.seconds


@dataclass(kw_only=True)
class TrainState:
    planned_steps: int | None  # None until a run with a time budget has measured its step time
    history: list[StepRecord] = field(default_factory=list)
    validation_accuracies: dict[int, float] = field(default_factory=dict)  # by step, in increasing order

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return len(self.history)

    @property
    def elapsed_seconds(self) -> float:
        return sum(record.seconds for record in self.history)

    @property
    def best_step(self) -> int | None:
        """The step with the highest validation accuracy. A tie goes to the later step."""
        accuracies = self.validation_accuracies
        return max(reversed(accuracies), key=accuracies.__getitem__, default=None)

    @property
    def is_finished(self) -> bool:
        return self.planned_steps is not None and self.step >= self.planned_steps


@dataclass(frozen=True, kw_only=True)
class StepReport:
    record: StepRecord
    task_scores: dict[TrainingTask, TaskScore]  # of the tasks that occur in the step; checkpoints do not store them
    planned_steps: int | None
    remaining_budget_seconds: float | None  # set while `planned_steps` is None
    validation_accuracy: float | None  # the most recent
    peak_memory_bytes: int  # the worker's peak resident set size
    saved_checkpoint: bool
