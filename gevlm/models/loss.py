"""The result of every architecture's loss function."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from gevlm.models.training_tasks import TRAINING_TASKS


@dataclass(frozen=True, kw_only=True)
class LossOutput:
    """Sums over one micro-batch. The trainer normalizes them over all packs of a step."""

    total: Float[Tensor, ""]  # the training objective
    dace: Float[Tensor, ""]  # the DACE term alone, detached
    task_sums: Float[Tensor, "tasks 3"]  # the fields of a `TaskScore` for each of `TRAINING_TASKS`


def sum_by_task(
    task_indices: Int[Tensor, " queries"],
    is_correct: Bool[Tensor, " queries"],
    chance_accuracies: Float[Tensor, " queries"],
) -> Float[Tensor, "tasks 3"]:
    """Return `LossOutput.task_sums`, ignoring queries with a negative task index. Its shapes are static."""
    has_task = task_indices == torch.arange(len(TRAINING_TASKS), device=task_indices.device)[:, None]
    return torch.stack([has_task, has_task & is_correct, has_task * chance_accuracies], 1).sum(-1)
