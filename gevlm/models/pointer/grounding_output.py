"""The result of `RelationScorer`, which the loss and the decoder read."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class GroundingOutput:
    object_log_probs: Float[Tensor, "queries objects"]  # log P(target = object | exactly one target)
    view_log_probs: Float[Tensor, "queries views objects"]  # log P(room view | target = object)
    mention_log_probs: Float[Tensor, "queries slots objects"]  # log P(slot refers to object), without relations
    landmark_gate_logits: Float[Tensor, "queries landmarks"]  # logit of P(text and scene have this landmark)
    landmark_log_probs: Float[Tensor, "queries landmarks objects"]  # log P(landmark | best target); no gradient
    cardinality_log_probs: Float[Tensor, "queries cardinalities"]
    match_logits: Float[Tensor, "queries objects"]  # logit of P(the object satisfies the description)
