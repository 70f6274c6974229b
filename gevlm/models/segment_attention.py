"""Attention with one kernel call per packed sequence, so that a sequence's result is bitwise independent of the others.

Int8 layers need that: quantization amplifies rounding differences, so answers would otherwise depend on the batch.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from gevlm.models.layers import to_additive_mask


class _Segment(NamedTuple):
    rows: slice
    key_indices: Int[Tensor, " segment_keys"]
    additive_mask: Float[Tensor, "segment_queries segment_keys"]


@dataclass(frozen=True)
class SegmentMask:
    """An attention mask, split into runs of tokens that each attend to the preceding token."""

    segments: list[_Segment]

    @classmethod
    def from_dense(
        cls,
        attention_mask: Bool[Tensor, "queries keys"],
        dtype: torch.dtype,
        key_bias: Float[Tensor, " keys"] | None = None,
    ) -> Self:
        """Convert `attention_mask`, whose last keys are the queries' own tokens. `key_bias` is added to the logits."""
        query_count = len(attention_mask)
        attends_to_previous = attention_mask[:, -query_count:].diagonal(-1)
        starts = (attends_to_previous.logical_not().nonzero()[:, 0] + 1).tolist()
        segments = []
        for start, end in pairwise([0, *starts, query_count]):
            key_indices = attention_mask[start:end].any(0).nonzero()[:, 0]
            mask = to_additive_mask(attention_mask[start:end].index_select(1, key_indices), dtype)
            mask = mask if key_bias is None else mask + key_bias[key_indices]
            segments.append(_Segment(slice(start, end), key_indices, mask))
        return cls(segments)


def compute_segment_attention(
    query: Float[Tensor, "1 heads queries head_dim"],
    key: Float[Tensor, "1 kv_heads keys head_dim"],
    value: Float[Tensor, "1 kv_heads keys head_dim"],
    mask: SegmentMask,
    scale: float,
) -> Float[Tensor, "1 queries heads head_dim"]:
    outputs = [
        nn.functional.scaled_dot_product_attention(
            query[:, :, rows],
            key.index_select(2, key_indices),
            value.index_select(2, key_indices),
            additive_mask,
            scale=scale,
            enable_gqa=True,
        ).transpose(1, 2)
        for rows, key_indices, additive_mask in mask.segments
    ]
    return torch.cat(outputs, 1)
