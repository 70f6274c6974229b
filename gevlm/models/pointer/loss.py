"""The pointer model's training loss. Every term is a sum over queries or answer tokens, to which padding adds 0."""

import math
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from gevlm.models.dace import compute_dace_loss
from gevlm.models.layers import MASKED_LOGIT
from gevlm.models.loss import LossOutput, sum_by_task
from gevlm.models.pointer.grounding_output import GroundingOutput
from gevlm.models.pointer.inputs import (
    LANDMARK_SLOT_COUNT,
    PAD_INDEX,
    Cardinality,
    PointerInputs,
    PointerTargets,
    SceneInputs,
)
from gevlm.models.pointer.model import PointerModelOutput
from gevlm.models.pointer.vectorization import map_packs
from gevlm.models.training_tasks import TRAINING_TASKS

DACE_DISTANCE_SCALE = 2.0  # meters; fixed, so that the soft labels do not depend on the scene's size
AUXILIARY_LOSS_WEIGHT = 0.3  # of the target mention, view and landmark terms
MATCH_LOSS_WEIGHT = 0.3  # of the match and multi-target terms
GENERATION_LOSS_WEIGHT = 1.0
QUESTION_LOSS_WEIGHT = 0.2  # the answering head shares no parameter, so this only keeps it from dominating clipping
# Added to an assignment's cost for each mention k that is not assigned to slot k. It is not part of the loss.
_SLOT_ORDER_PENALTY = 0.5

type Scalar = Float[Tensor, ""]


def compute_pointer_loss(
    output: PointerModelOutput, inputs: PointerInputs[Tensor], targets: PointerTargets[Tensor], dace_temperature: float
) -> LossOutput:
    """Return the loss of one pack, or its sum over stacked packs."""
    losses = map_packs(partial(_compute_pack_loss, dace_temperature=dace_temperature), inputs, output, targets)
    task_sums = losses.task_sums.sum(0) if inputs.is_stacked else losses.task_sums
    return LossOutput(total=losses.total.sum(), dace=losses.dace.sum(), task_sums=task_sums)


def _compute_pack_loss(
    inputs: PointerInputs[Tensor], output: PointerModelOutput, targets: PointerTargets[Tensor], dace_temperature: float
) -> LossOutput:
    grounding = output.grounding
    target_loss = compute_target_loss(grounding, inputs.scene, targets, dace_temperature)
    auxiliary_loss = (
        compute_target_mention_loss(grounding, inputs.scene, targets)
        + compute_view_loss(grounding, targets)
        + compute_landmark_loss(grounding, targets)
    )
    cardinality_and_match_loss = compute_cardinality_loss(grounding, targets) + MATCH_LOSS_WEIGHT * (
        compute_match_loss(grounding, targets) + compute_multi_target_loss(grounding, targets)
    )
    total = target_loss + AUXILIARY_LOSS_WEIGHT * auxiliary_loss + cardinality_and_match_loss
    task_sums = score_tasks(grounding, inputs.scene, targets)
    if output.question_loss is not None:
        total = total + QUESTION_LOSS_WEIGHT * output.question_loss.total
        task_sums = task_sums + output.question_loss.task_sums
    if output.answer_log_probs is not None:
        total = total - GENERATION_LOSS_WEIGHT * output.answer_log_probs.sum()
    return LossOutput(total=total, dace=target_loss.detach(), task_sums=task_sums)


def compute_target_loss(
    output: GroundingOutput, scene: SceneInputs[Tensor], targets: PointerTargets[Tensor], temperature: float
) -> Scalar:
    """Return DACE over the queries that have exactly one target."""
    distances = (scene.centers[:, None] - scene.centers).norm(dim=-1) / DACE_DISTANCE_SCALE
    if scene.object_mask is not None:
        distances = distances.where(scene.object_mask, math.inf)
    losses = compute_dace_loss(output.object_log_probs, distances, targets.target_indices, temperature)
    return losses.where(targets.cardinalities == Cardinality.ONE, 0).sum()


def compute_target_mention_loss(
    output: GroundingOutput, scene: SceneInputs[Tensor], targets: PointerTargets[Tensor]
) -> Scalar:
    """Return the NLL that the target slot refers to any object with a target's label."""
    top_labels = scene.label_scores.argmax(1)
    has_target_label = (targets.target_mask[..., None] & (top_labels[:, None] == top_labels)).any(1)
    losses = _compute_marginal_nll(output.mention_log_probs[:, 0], has_target_label)
    return losses.where(targets.cardinalities > Cardinality.NONE, 0).sum()


def compute_view_loss(output: GroundingOutput, targets: PointerTargets[Tensor]) -> Scalar:
    """Return the NLL of the views in `targets.view_mask`, given the target."""
    rows = torch.arange(len(targets.target_indices), device=targets.target_indices.device)
    return _compute_marginal_nll(output.view_log_probs[rows, :, targets.target_indices], targets.view_mask).sum()


def compute_landmark_loss(output: GroundingOutput, targets: PointerTargets[Tensor]) -> Scalar:
    """Return the NLL of the landmarks and their gates, under the cheapest assignment of mentions to slots.

    An unassigned slot's gate is trained to close only if `targets.has_all_landmarks`. Near-ties go to mention order.
    """
    gate_logits, device = output.landmark_gate_logits, targets.landmark_mask.device
    mention_costs = _compute_marginal_nll(output.mention_log_probs[:, None, 1:], targets.landmark_mask[:, :, None])
    mention_costs = mention_costs - nn.functional.logsigmoid(gate_logits)[:, None]
    unused_costs = -nn.functional.logsigmoid(-gate_logits) * targets.has_all_landmarks[:, None]
    has_mention = targets.landmark_mask.any(-1, keepdim=True)
    costs = mention_costs.where(has_mention, unused_costs[:, None])  # [query, mention, slot]

    mention_indices = torch.arange(LANDMARK_SLOT_COUNT, device=device)
    # The assignments are enumerated on the device, because copying a list from the host would synchronize with it.
    assignments = torch.cartesian_prod(*[mention_indices] * LANDMARK_SLOT_COUNT)
    is_permutation = (assignments.sort().values == mention_indices).all(-1)
    assignment_costs = costs[:, mention_indices, assignments].sum(-1)
    order_penalties = _SLOT_ORDER_PENALTY * (assignments != mention_indices).sum(-1)
    best_assignments = (assignment_costs + order_penalties.where(is_permutation, math.inf)).argmin(1, keepdim=True)
    return assignment_costs.gather(1, best_assignments).sum()


def compute_cardinality_loss(output: GroundingOutput, targets: PointerTargets[Tensor]) -> Scalar:
    return nn.functional.nll_loss(
        output.cardinality_log_probs, targets.cardinalities, ignore_index=PAD_INDEX, reduction="sum"
    )


def compute_match_loss(output: GroundingOutput, targets: PointerTargets[Tensor]) -> Scalar:
    """Return the binary cross-entropy per object, over the queries whose targets are all known."""
    losses = nn.functional.binary_cross_entropy_with_logits(
        output.match_logits, targets.target_mask.float(), reduction="none"
    )
    return losses.where(targets.has_all_targets[:, None], 0).sum()


def compute_multi_target_loss(output: GroundingOutput, targets: PointerTargets[Tensor]) -> Scalar:
    """Return the mean NLL of each query's targets, over the queries that have multiple targets."""
    losses = -(output.object_log_probs * targets.target_mask).sum(1) / targets.target_mask.sum(1).clamp(min=1)
    return losses.where(targets.cardinalities == Cardinality.MULTIPLE, 0).sum()


def score_tasks(
    output: GroundingOutput, scene: SceneInputs[Tensor], targets: PointerTargets[Tensor]
) -> Float[Tensor, "tasks 3"]:
    """Return `LossOutput.task_sums`. A query with exactly one target counts as "ground", and any other as "find"."""
    cardinalities = targets.cardinalities
    task_indices = torch.where(
        cardinalities == Cardinality.ONE, TRAINING_TASKS.index("ground"), TRAINING_TASKS.index("find")
    ).masked_fill(cardinalities == PAD_INDEX, -1)
    object_count = len(scene.centers) if scene.object_mask is None else scene.object_mask.sum()
    chance_accuracies = (targets.target_mask.sum(1) / object_count).masked_fill(
        cardinalities == Cardinality.NONE, 1 / len(Cardinality)
    )
    return sum_by_task(task_indices, check_predictions(output, targets), chance_accuracies)


def check_predictions(output: GroundingOutput, targets: PointerTargets[Tensor]) -> Bool[Tensor, " queries"]:
    """Return whether each query's top object is a target, or it has no target and is classified as such."""
    is_top_object_target = targets.target_mask.gather(1, output.object_log_probs.argmax(-1, keepdim=True))[:, 0]
    predicts_none = output.cardinality_log_probs.argmax(-1) == Cardinality.NONE
    return is_top_object_target.where(targets.cardinalities != Cardinality.NONE, predicts_none)


def _compute_marginal_nll(
    log_probs: Float[Tensor, "*batch classes"], is_accepted: Bool[Tensor, "*batch classes"]
) -> Float[Tensor, "*batch"]:
    """Return the negative log of the total probability of the accepted classes."""
    return -log_probs.masked_fill(~is_accepted, MASKED_LOGIT).logsumexp(-1)
