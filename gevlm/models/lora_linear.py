"""A LoRA layer that computes the same function as peft's, with fewer passes over the activations."""

import math
from typing import Any, override

import torch
from jaxtyping import Float
from peft.tuners import lora
from torch import Tensor, nn


class LoraLinear(lora.Linear):
    """Supports one unmerged adapter, and leaves the dtypes to autocast.

    It calls its submodules instead of reading their weights, which ZeRO stage 3 gathers only during those calls.
    """

    @override
    def forward(self, x: Float[Tensor, "*rows inputs"], *args: Any, **kwargs: Any) -> Float[Tensor, "*rows outputs"]:
        (adapter,) = self.active_adapters
        dropout, scale, adapter_inputs = self.lora_dropout[adapter], self.scaling[adapter], x
        if isinstance(dropout, nn.Dropout) and dropout.training:
            if x.is_cpu and not torch.compiler.is_compiling():
                adapter_inputs, scale = zero_random_elements(x, dropout.p), scale / (1 - dropout.p)
            else:
                adapter_inputs = dropout(x)
        # The scale is applied at the low rank, where the tensor is smallest.
        return self.base_layer(x) + self.lora_B[adapter](scale * self.lora_A[adapter](adapter_inputs))


def zero_random_elements(values: Float[Tensor, "*shape"], probability: float) -> Float[Tensor, "*shape"]:
    """Zero each element independently with `probability`, drawing a random number only for those elements.

    If the number of uniform indices has a Poisson distribution, the elements' hit counts are independent Poisson
    variables. Their mean is chosen so that a count is 0 with probability `1 - probability`.
    """
    mean_index_count = torch.tensor(-math.log1p(-probability) * values.numel(), dtype=torch.float64)
    indices = torch.randint(values.numel(), (int(torch.poisson(mean_index_count)),))
    return values.flatten().index_fill(0, indices, 0).view_as(values)
