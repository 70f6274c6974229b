"""Viewpoint-consistent position encoding (VCPE): equations 1 to 3 of the GeVLM paper."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn


class VCPE(nn.Module):
    """Encodes object centers in a camera's orientation.

    `forward` rotates the centers itself (the pointer model). `encode` takes centers that the caller has transformed
    and normalized (the object-token model).

    Args:
        frequency_count: The number of random Fourier frequencies.
        hidden_size: The size of each output vector.
        head_count: The number of self-attention heads.
        length_scale: The distance, in the centers' unit, that the Fourier mapping treats as 1.
        dropout: The dropout probability before self-attention.
    """

    frequencies: Tensor

    def __init__(
        self, frequency_count: int, hidden_size: int, head_count: int, length_scale: float = 1.0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.randn(3, frequency_count) / length_scale)
        self.projection = nn.Linear(2 * frequency_count, hidden_size)
        self.dropout = nn.Dropout(dropout)
        self.self_attention = nn.MultiheadAttention(hidden_size, head_count, batch_first=True)

    def forward(
        self,
        centers: Float[Tensor, "objects 3"],
        camera_from_input: Float[Tensor, "views 3 3"],
        object_mask: Bool[Tensor, " objects"] | None = None,
    ) -> Float[Tensor, "views objects hidden"]:
        """Encode `centers` once per view. `camera_from_input` rotates from their frame to the camera frame."""
        with torch.autocast(centers.device.type, enabled=False):
            view_centers = centers @ camera_from_input.mT
        return self.encode(view_centers, object_mask)

    def encode(
        self, view_centers: Float[Tensor, "views objects 3"], object_mask: Bool[Tensor, " objects"] | None = None
    ) -> Float[Tensor, "views objects hidden"]:
        """Encode centers that are already in each view's frame. `object_mask` is False for padding."""
        with torch.autocast(view_centers.device.type, enabled=False):  # bf16 is too imprecise for phases
            phases = 2 * math.pi * view_centers @ self.frequencies
        fourier_features = torch.cat([phases.sin(), phases.cos()], -1)
        projected = self.dropout(nn.functional.gelu(self.projection(fourier_features)))

        # `MultiheadAttention.forward` is not called, because its inference kernel has no `vmap` rule.
        attention = self.self_attention
        qkv = nn.functional.linear(projected, attention.in_proj_weight, attention.in_proj_bias)
        query, key, value = qkv.unflatten(-1, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
        key_mask = None if object_mask is None else object_mask.view(-1, 1, 1, object_mask.shape[-1])
        attended = nn.functional.scaled_dot_product_attention(query, key, value, key_mask)
        return attention.out_proj(attended.transpose(1, 2).flatten(2))
