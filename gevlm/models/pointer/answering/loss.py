"""The losses of the answer classifier and the speaker localizer. Each is a sum, to which padding adds 0."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from gevlm.models.layers import MASKED_LOGIT
from gevlm.models.loss import sum_by_task
from gevlm.models.pointer.answering.classifier import AnswerClassifier, AnswerOutput
from gevlm.models.pointer.question_inputs import AnswerTargets
from gevlm.models.training_tasks import TRAINING_TASKS, TrainingTask

_FOCUS_LOSS_WEIGHT = 0.5
_POSITION_STANDARD_DEVIATION = 0.25  # meters
_MAX_POSITION_ERROR = 1.0  # meters, for a position to count as correct


@dataclass(frozen=True, kw_only=True)
class QuestionLoss:
    total: Float[Tensor, ""]
    task_sums: Float[Tensor, "tasks 3"]  # as in `LossOutput`

    def __add__(self, other: QuestionLoss) -> QuestionLoss:
        return QuestionLoss(total=self.total + other.total, task_sums=self.task_sums + other.task_sums)


def compute_answer_loss(
    classifier: AnswerClassifier, output: AnswerOutput, targets: AnswerTargets[Tensor]
) -> QuestionLoss:
    """Return the NLL of each answer, summed over the ways to give it, and that of the question's objects.

    If the prefix of an answer is not in the vocabulary, only its name is supervised. An answer counts as correct
    if the most probable literal or label is right.
    """
    label_indices, prefix_indices = targets.label_indices.clamp(min=0), targets.prefix_indices[..., None]
    form_log_probs, prefix_log_probs = classifier.score_phrasings(output, label_indices)
    named_log_probs = (
        output.label_log_probs.gather(1, label_indices)
        + form_log_probs.masked_fill(~targets.form_mask, MASKED_LOGIT).logsumexp(-1)
        + prefix_log_probs.gather(2, prefix_indices.clamp(min=0)).where(prefix_indices >= 0, 0)[..., 0]
    )
    literal_indices = targets.literal_indices[:, None]
    literal_log_probs = output.literal_log_probs.gather(1, literal_indices.clamp(min=0))
    is_valid = torch.cat([literal_indices, targets.label_indices], 1) >= 0
    log_probs = torch.cat([literal_log_probs, named_log_probs], 1).where(is_valid, MASKED_LOGIT).logsumexp(1)
    focus_log_probs = output.focus_log_probs.where(targets.focus_mask, MASKED_LOGIT).logsumexp(1)
    focus_loss = -focus_log_probs.where(targets.focus_mask.any(1), 0).sum()
    literal_count, has_answer = output.literal_log_probs.shape[1], is_valid.any(1)
    best_classes = torch.cat([output.literal_log_probs, output.label_log_probs], 1).argmax(1, keepdim=True)
    is_correct = (is_valid & (torch.cat([literal_indices, literal_count + label_indices], 1) == best_classes)).any(1)
    return QuestionLoss(
        total=-log_probs.where(has_answer, 0).sum() + _FOCUS_LOSS_WEIGHT * focus_loss,
        task_sums=_score_task("answer", has_answer, is_correct, has_answer / literal_count),
    )


def compute_position_loss(
    cell_log_probs: Float[Tensor, "situations cells"],
    cell_centers: Float[Tensor, "cells 2"],
    positions: Float[Tensor, "situations 2"],
) -> QuestionLoss:
    """Return the cross-entropy with a Gaussian around each position, which is NaN for padding."""
    squared_distances = (cell_centers - positions.nan_to_num()[:, None]).square().sum(-1)
    target_probs = (-squared_distances / (2 * _POSITION_STANDARD_DEVIATION**2)).softmax(-1)
    has_position, is_close = positions[:, 0].isfinite(), squared_distances < _MAX_POSITION_ERROR**2
    is_correct = is_close.gather(1, cell_log_probs.argmax(1, keepdim=True))[:, 0]
    return QuestionLoss(
        total=-(target_probs * cell_log_probs).sum(-1).where(has_position, 0).sum(),
        task_sums=_score_task("locate", has_position, is_correct, is_close.float().mean(1)),
    )


def _score_task(
    task: TrainingTask,
    mask: Bool[Tensor, " rows"],
    is_correct: Bool[Tensor, " rows"],
    chance_accuracies: Float[Tensor, " rows"],
) -> Float[Tensor, "tasks 3"]:
    return sum_by_task(torch.where(mask, TRAINING_TASKS.index(task), -1), is_correct, chance_accuracies)
