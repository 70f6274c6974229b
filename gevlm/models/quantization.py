"""Int8 matrix products for frozen weights on x86 CPUs, which are twice as fast as float32 ones.

Each input row and each output channel has its own symmetric scale, so a token's result is independent of its batch.
"""

import platform
from typing import Any

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn

_MAX_INPUT = 127
_INPUT_ZERO_POINT = 128  # oneDNN takes unsigned inputs
_MAX_WEIGHT = 63  # without VNNI, oneDNN adds pairs of products in int16, which 8-bit weights would saturate

type _QuantizedRows = tuple[UInt8[Tensor, "*rows features"], Float[Tensor, "*rows 1"]]  # values and scales


class _CachingQuantizer:
    """Caches the last result of `_quantize_rows`, because consecutive projections often share their input."""

    def __init__(self) -> None:
        self._last_call: tuple[Tensor, _QuantizedRows] | None = None

    def quantize(self, inputs: Float[Tensor, "*rows features"]) -> _QuantizedRows:
        if (last_call := self._last_call) is None or last_call[0] is not inputs:
            self._last_call = last_call = inputs, _quantize_rows(inputs)
        return last_call[1]


class _Int8Matrix:
    def __init__(self, weight: Float[Tensor, "outputs inputs"]) -> None:
        scales = _compute_row_scales(weight, _MAX_WEIGHT)
        self._values = torch.ops.onednn.qlinear_prepack((weight / scales).round_().to(torch.int8).contiguous(), None)
        self._scales, self._zero_points = scales[:, 0], torch.zeros(len(weight), dtype=torch.long)

    def multiply(self, rows: _QuantizedRows) -> Float[Tensor, "*rows outputs"]:
        values, row_scales = rows
        return torch.ops.onednn.qlinear_pointwise(
            qx=values,
            x_scale=1.0,
            x_zero_point=_INPUT_ZERO_POINT,
            qw=self._values,
            w_scale=self._scales,
            w_zero_point=self._zero_points,
            bias=None,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        ).mul_(row_scales)


class _Int8Product(torch.autograd.Function):
    """The backward pass ignores the forward pass's rounding, and is an int8 product too."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, quantizer: _CachingQuantizer, matrix: _Int8Matrix, transposed_matrix: _Int8Matrix
    ) -> Tensor:
        ctx.transposed_matrix = transposed_matrix
        return matrix.multiply(quantizer.quantize(inputs))

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.transposed_matrix.multiply(_quantize_rows(output_gradient.contiguous())), None, None, None


class Int8Linear(nn.Module):
    """Approximates `linear`, whose float parameters it keeps so that `state_dict` is unchanged.

    The weight gets no gradient, and the input gets one only if `has_backward_pass`.
    """

    def __init__(self, linear: nn.Linear, quantizer: _CachingQuantizer, has_backward_pass: bool) -> None:
        super().__init__()
        self.weight, self.bias, self._quantizer = linear.weight, linear.bias, quantizer
        self._matrix = _Int8Matrix(linear.weight.detach())
        self._transposed_matrix = _Int8Matrix(linear.weight.detach().T) if has_backward_pass else None

    def forward(self, inputs: Float[Tensor, "*rows inputs"]) -> Float[Tensor, "*rows outputs"]:
        if self._transposed_matrix is None:
            outputs = self._matrix.multiply(self._quantizer.quantize(inputs))
        else:
            outputs = _Int8Product.apply(inputs, self._quantizer, self._matrix, self._transposed_matrix)
        return outputs if self.bias is None else outputs + self.bias


def can_quantize(weight: Tensor) -> bool:
    """Return whether `Int8Linear` supports the device and dtype of `weight`."""
    return weight.is_cpu and weight.dtype == torch.float32 and platform.machine() in ("x86_64", "AMD64")


def quantize_linear_layers(module: nn.Module) -> None:
    """Replace each `nn.Linear` in `module`, except LoRA's adapters. Later changes to their weights have no effect.

    Only the base layers of adapters get a backward pass.
    """
    quantizer = _CachingQuantizer()
    for name, linear in list(module.named_modules()):
        if isinstance(linear, nn.Linear) and ".lora_" not in name:
            module.set_submodule(name, Int8Linear(linear, quantizer, has_backward_pass=name.endswith(".base_layer")))


def _quantize_rows(rows: Float[Tensor, "*rows features"]) -> _QuantizedRows:
    scales = _compute_row_scales(rows, _MAX_INPUT)
    values = (rows / scales).add_(_INPUT_ZERO_POINT + 0.5)  # the conversion truncates
    return values.to(torch.int16).to(torch.uint8), scales  # torch does not vectorize the direct conversion


def _compute_row_scales(rows: Float[Tensor, "*rows features"], max_value: int) -> Float[Tensor, "*rows 1"]:
    magnitudes = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))  # `abs` would copy `rows`
    return magnitudes.div_(max_value).clamp_(min=torch.finfo(rows.dtype).tiny)
