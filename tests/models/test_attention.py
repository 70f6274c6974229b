"""Block and segment attention equal dense attention."""

import pytest
import torch
from torch.testing import assert_close

from gevlm.models.attention import ATTENTION_IMPLEMENTATION, BlockMask, compute_block_attention
from gevlm.models.backbone import load_backbone
from gevlm.models.segment_attention import SegmentMask, compute_segment_attention


@pytest.mark.parametrize("token_count", [1, 32, 75])
def test_block_attention_matches_dense_output_and_gradients(token_count):
    torch.manual_seed(0)
    inputs = [torch.randn(token_count, head_count, 8, requires_grad=True) for head_count in (6, 2, 2)]
    segment_ids = torch.arange(token_count) // 11
    attention_mask = ((segment_ids == 0) | (segment_ids[:, None] == segment_ids)).tril()
    block_mask = BlockMask.from_dense(attention_mask, torch.float32)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(tensor.transpose(0, 1) for tensor in inputs), attention_mask, enable_gqa=True
    ).transpose(0, 1)

    actual = compute_block_attention(*inputs, block_mask, 8**-0.5)
    assert_close(actual, expected)
    assert_close(compute_block_attention(*(tensor.detach() for tensor in inputs), block_mask, 8**-0.5), expected)
    output_gradient = torch.randn_like(expected)
    assert_close(
        torch.autograd.grad(actual, inputs, output_gradient), torch.autograd.grad(expected, inputs, output_gradient)
    )


def test_bf16_attention_on_large_blocks_matches_float32_output_and_gradients():
    torch.manual_seed(0)
    inputs = [torch.randn(200, head_count, 8) for head_count in (6, 2, 2)]
    key_indices = torch.stack([torch.randperm(200)[:160] for _ in range(2)])
    attention_mask, output_gradient = torch.rand(256, 160) < 0.5, torch.randn_like(inputs[0])

    def compute_output_and_gradients(dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        block_mask = BlockMask.from_block_keys(key_indices, attention_mask, dtype)
        output = compute_block_attention(*leaves, block_mask, 8**-0.5).float()
        return [output, *torch.autograd.grad(output, leaves, output_gradient)]

    for actual, expected in zip(*map(compute_output_and_gradients, (torch.bfloat16, torch.float32)), strict=True):
        assert (actual - expected).norm() < 0.02 * expected.norm()


def test_block_attention_preserves_backbone_hidden_states(backbone_directory):
    backbone, token_ids = load_backbone(backbone_directory, torch.float32), torch.arange(3, 53)[None]
    expected = backbone(token_ids).last_hidden_state
    backbone.set_attn_implementation(ATTENTION_IMPLEMENTATION)
    causal_mask = BlockMask.from_dense(torch.ones(50, 50, dtype=torch.bool).tril(), torch.float32)
    assert_close(backbone(token_ids, block_mask=causal_mask).last_hidden_state, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("query_count", "expected_segment_count"), [(1, 1), (30, 3), (44, 3)])
def test_segment_attention_matches_dense_attention(query_count, expected_segment_count):
    torch.manual_seed(0)
    query, key, value = torch.randn(1, 6, query_count, 8), torch.randn(1, 2, 44, 8), torch.randn(1, 2, 44, 8)
    segment_ids, key_bias = torch.arange(44) // 11, torch.randn(44)
    attention_mask = ((segment_ids == 0) | (segment_ids[:, None] == segment_ids)).tril()[-query_count:]
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, key_bias.where(attention_mask, -torch.inf), enable_gqa=True
    )
    mask = SegmentMask.from_dense(attention_mask, torch.float32, key_bias)
    assert len(mask.segments) == expected_segment_count
    assert_close(compute_segment_attention(query, key, value, mask, 8**-0.5), expected.transpose(1, 2))
