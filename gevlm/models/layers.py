"""Building blocks that the architectures share."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

MASKED_LOGIT = -1e4  # has probability 0, but is finite, so that differences of logits are never NaN


def build_mlp(input_size: int, hidden_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, output_size))


def compute_log_weights(weights: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Return the logarithm of constant `weights`, with `MASKED_LOGIT` for 0."""
    return weights.log().clamp(min=MASKED_LOGIT)


def compute_segment_ids(lengths: Int[Tensor, "*packs segments"], token_count: int) -> Int[Tensor, "*packs tokens"]:
    """Return the segment of each concatenated token. The tokens after the last segment form one more segment.

    Unlike `repeat_interleave`, this has a static shape and needs no host synchronization.
    """
    token_indices = torch.arange(token_count, device=lengths.device)
    return (token_indices[:, None] >= lengths.cumsum(-1)[..., None, :]).sum(-1)


def to_additive_mask(attention_mask: Bool[Tensor, "*shape"], dtype: torch.dtype) -> Float[Tensor, "*shape"]:
    """Map True to 0 and False to the minimum of `dtype`. Attention kernels differ in how they treat boolean masks."""
    return torch.zeros_like(attention_mask, dtype=dtype).masked_fill_(~attention_mask, torch.finfo(dtype).min)
