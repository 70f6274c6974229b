"""The object-token model's loss: DACE on id tokens, and cross-entropy on the other answer tokens."""

import torch
from jaxtyping import Float
from torch import Tensor

from gevlm.models.dace import compute_dace_loss
from gevlm.models.loss import LossOutput, sum_by_task
from gevlm.models.object_token.inputs import EOS_PLACEHOLDER, ID_TOKEN_OFFSET, ObjectTokenTargets


def compute_object_token_loss(
    log_probs: Float[Tensor, "outputs vocabulary+id_tokens"],
    targets: ObjectTokenTargets[Tensor],
    vocabulary_size: int,
    eos_token_id: int,
    dace_temperature: float,
) -> LossOutput:
    """Sum equation 4 of the paper over all answer tokens. A sample is correct if its first token is the argmax."""
    token_ids, distances = targets.token_ids, targets.distances
    is_id = token_ids >= ID_TOKEN_OFFSET
    target_columns = torch.where(is_id, token_ids - ID_TOKEN_OFFSET + vocabulary_size, token_ids)
    target_columns = target_columns.masked_fill(token_ids == EOS_PLACEHOLDER, eos_token_id)
    output_indices, object_indices = (torch.arange(size, device=token_ids.device) for size in distances.shape)

    # A single gather, because the backward pass of each selection allocates a gradient of the size of `log_probs`.
    id_columns = (vocabulary_size + object_indices).expand_as(distances)
    selected_log_probs = log_probs.gather(1, torch.cat([target_columns[:, None], id_columns], 1))
    losses, id_log_probs = -selected_log_probs[:, 0], selected_log_probs[:, 1:]
    if dace_temperature:
        losses = compute_dace_loss(id_log_probs, distances, output_indices, dace_temperature).where(is_id, losses)

    best_text_log_probs, best_text_columns = log_probs.detach()[:, :vocabulary_size].max(-1)
    best_id_log_probs, best_object_indices = id_log_probs.detach().masked_fill(distances.isinf(), -torch.inf).max(-1)
    is_id_predicted = best_id_log_probs > best_text_log_probs
    predicted_columns = torch.where(is_id_predicted, vocabulary_size + best_object_indices, best_text_columns)
    return LossOutput(
        total=losses.sum(),
        dace=(losses.detach() * is_id).sum(),
        task_sums=sum_by_task(targets.task_indices, predicted_columns == target_columns, targets.chance_accuracies),
    )
