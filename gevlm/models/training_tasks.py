"""The tasks whose accuracy training reports. Does not import torch."""

from dataclasses import dataclass
from typing import Literal, get_args

# "find" has zero or more targets, "tag" is DetailedScanRefer's task, and the curriculum adds "lookup" and "compare".
TrainingTask = Literal["ground", "lookup", "compare", "find", "answer", "caption", "name", "tag", "locate"]
TRAINING_TASKS: tuple[TrainingTask, ...] = get_args(TrainingTask)


@dataclass(frozen=True)
class TaskScore:
    """Sums over some queries of one task."""

    query_count: float = 0
    correct_count: float = 0
    chance_correct_count: float = 0  # the expected `correct_count` of uniform guesses

    def __add__(self, other: TaskScore) -> TaskScore:
        return TaskScore(
            self.query_count + other.query_count,
            self.correct_count + other.correct_count,
            self.chance_correct_count + other.chance_correct_count,
        )

    @property
    def accuracy(self) -> float:
        return self.correct_count / self.query_count

    @property
    def chance_accuracy(self) -> float:
        return self.chance_correct_count / self.query_count
