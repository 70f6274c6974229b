"""Block-sparse attention for packed sequences, in which each token attends to a small subset of the pack.

Queries are split into blocks, and each block gathers only the keys that one of its queries attends to. The cost is
then linear in the pack length. `BlockMask.from_dense` reads the number of gathered keys from the device, and its blocks
are too small for a GPU, so it returns a dense mask on a GPU and for a batch of packs. A caller that knows each block's
keys in advance uses `BlockMask.from_block_keys`, on any device.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from gevlm.models.layers import to_additive_mask
from gevlm.models.segment_attention import SegmentMask, compute_segment_attention

ATTENTION_IMPLEMENTATION = "gevlm_blocks"
BLOCK_SIZE = 32  # queries
_KEY_COUNT_MULTIPLE = 16


@dataclass(frozen=True, kw_only=True)
class BlockMask:
    """An attention mask, restricted for each block of queries to the keys that the block attends to."""

    key_indices: Int[Tensor, "blocks block_keys"] | None  # None for dense attention: one block per pack
    additive_mask: Float[Tensor, "blocks 1 block_queries block_keys"]

    @classmethod
    def from_dense(
        cls,
        attention_mask: Bool[Tensor, "*packs queries keys"],
        dtype: torch.dtype,
        key_bias: Float[Tensor, "*packs keys"] | None = None,
    ) -> Self:
        """Convert `attention_mask`, which is True where a query attends to a key. `key_bias` is added to the logits."""
        query_count, key_count = attention_mask.shape[-2:]
        if attention_mask.is_cuda or attention_mask.ndim > 2:
            mask = to_additive_mask(attention_mask, dtype)
            mask = mask if key_bias is None else mask + key_bias[..., None, :].to(dtype)
            return cls(key_indices=None, additive_mask=mask.view(-1, 1, query_count, key_count))
        padded_mask = nn.functional.pad(attention_mask, (0, 0, 0, -query_count % BLOCK_SIZE))
        block_masks = padded_mask.view(-1, BLOCK_SIZE, key_count)
        is_key_used = block_masks.any(1)
        block_key_count = int(is_key_used.sum(1).max())
        block_key_count += -block_key_count % _KEY_COUNT_MULTIPLE
        key_indices = is_key_used.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, :block_key_count]
        mask = to_additive_mask(block_masks.gather(2, key_indices[:, None].expand(-1, BLOCK_SIZE, -1)), dtype)
        mask = mask if key_bias is None else mask + key_bias[key_indices][:, None].to(dtype)
        return cls(key_indices=key_indices, additive_mask=mask[:, None])

    @classmethod
    def from_block_keys(
        cls,
        key_indices: Int[Tensor, "blocks block_keys"],
        attention_mask: Bool[Tensor, "blocks*block_queries block_keys"],
        dtype: torch.dtype,
    ) -> Self:
        """Convert `attention_mask`, whose columns are the `key_indices` of each row's block."""
        mask = to_additive_mask(attention_mask, dtype).unflatten(0, (len(key_indices), 1, -1))
        return cls(key_indices=key_indices, additive_mask=mask)


def compute_block_attention(
    query: Float[Tensor, "*packs queries heads head_dim"],
    key: Float[Tensor, "*packs keys kv_heads head_dim"],
    value: Float[Tensor, "*packs keys kv_heads head_dim"],
    block_mask: BlockMask,
    scale: float,
) -> Float[Tensor, "*packs queries heads head_dim"]:
    """Compute scaled dot-product attention under `block_mask`. Supports grouped-query attention."""
    mask = block_mask.additive_mask
    if block_mask.key_indices is None:
        return _compute_dense_attention(query, key, value, mask, scale)
    query_count, head_count, head_dim = query.shape
    kv_head_count, (block_count, _, block_size, block_key_count) = key.shape[1], mask.shape
    query = nn.functional.pad(query, (0, 0, 0, 0, 0, block_count * block_size - query_count))
    query = query.view(block_count, block_size, head_count, head_dim)

    # With a backward pass, the fused CPU kernel is faster than explicit matrix products only for large float32 blocks.
    has_backward_pass = query.requires_grad or key.requires_grad or value.requires_grad
    if not has_backward_pass or (block_size > BLOCK_SIZE and (query.is_cuda or value.dtype == torch.float32)):
        # Unlike that of `index_select`, the backward pass of `embedding` accumulates bf16 gradients in float32.
        key, value = (
            nn.functional.embedding(block_mask.key_indices, tensor.flatten(1)).unflatten(-1, (-1, head_dim))
            for tensor in (key, value)
        )
        if query.is_cuda:
            return _compute_dense_attention(query, key, value, mask, scale).flatten(0, 1)[:query_count]
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        output = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).reshape(-1, head_count, head_dim)[:query_count]

    key_indices = block_mask.key_indices.flatten()
    query = (query * scale).view(block_count, block_size, kv_head_count, -1, head_dim)
    query = query.permute(2, 0, 3, 1, 4).flatten(2, 3)
    key, value = (
        tensor.transpose(0, 1).index_select(1, key_indices).view(kv_head_count, block_count, block_key_count, head_dim)
        for tensor in (key, value)
    )
    weights = ((query @ key.mT).view(kv_head_count, block_count, -1, block_size, block_key_count) + mask).softmax(-1)
    output = (weights.flatten(2, 3) @ value).view(kv_head_count, block_count, -1, block_size, head_dim)
    return output.permute(1, 3, 0, 2, 4).reshape(-1, head_count, head_dim)[:query_count]


def _compute_dense_attention(
    query: Float[Tensor, "*packs queries heads head_dim"],
    key: Float[Tensor, "*packs keys kv_heads head_dim"],
    value: Float[Tensor, "*packs keys kv_heads head_dim"],
    additive_mask: Float[Tensor, "packs 1 queries keys"],
    scale: float,
) -> Float[Tensor, "*packs queries heads head_dim"]:
    output_shape = query.shape
    if (group_size := query.shape[-2] // key.shape[-2]) > 1:
        key, value = key.repeat_interleave(group_size, -2), value.repeat_interleave(group_size, -2)
    query, key, value = (tensor.reshape(-1, *tensor.shape[-3:]).transpose(1, 2) for tensor in (query, key, value))
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # cuDNN builds a new plan for each length
        output = nn.functional.scaled_dot_product_attention(query, key, value, additive_mask, scale=scale)
    return output.transpose(1, 2).reshape(output_shape)


def _run_backbone_attention(
    module: nn.Module,
    query: Float[Tensor, "packs heads queries head_dim"],
    key: Float[Tensor, "packs kv_heads keys head_dim"],
    value: Float[Tensor, "packs kv_heads keys head_dim"],
    attention_mask: None,
    *,
    block_mask: BlockMask | SegmentMask,
    scaling: float,
    **_: Any,
) -> tuple[Float[Tensor, "packs queries heads head_dim"], None]:
    """Adapt block and segment attention to the `AttentionInterface` of transformers."""
    if isinstance(block_mask, SegmentMask):
        return compute_segment_attention(query, key, value, block_mask, scaling), None
    query, key, value = (tensor.squeeze(0).transpose(-3, -2) for tensor in (query, key, value))
    output = compute_block_attention(query, key, value, block_mask, scaling)
    return output.reshape(-1, *output.shape[-3:]), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _run_backbone_attention)
