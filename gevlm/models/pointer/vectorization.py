"""Applies a function of one pack to stacked packs, with an operator count that is independent of their number."""

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gevlm.models.pointer.inputs import PointerInputs


def map_packs[OutputT](function: Callable[..., OutputT], inputs: PointerInputs[Tensor], *arguments: Any) -> OutputT:
    """Return `function(inputs, *arguments)`, vectorized over the leading axis if `inputs` is stacked.

    The arguments and the result are tensors, or nested dataclasses of tensors and None.
    """
    if not inputs.is_stacked:
        return function(inputs, *arguments)
    records = (inputs, *arguments)
    outputs: list[OutputT] = []  # for the dataclass types, which `vmap` cannot return

    def call_with_tensors(*tensors: Any) -> Any:
        outputs.append(function(*map(_replace_tensors, records, tensors, strict=True)))
        return _extract_tensors(outputs[0])

    # Under `vmap`, a fused attention kernel cannot detect that it needs a backward pass.
    with sdpa_kernel(SDPBackend.MATH):
        output_tensors = torch.vmap(call_with_tensors, randomness="different")(*map(_extract_tensors, records))
    return _replace_tensors(outputs[0], output_tensors)


def _extract_tensors(record: Any) -> Any:
    """Convert dataclasses to dicts without their None fields, because `vmap` accepts neither."""
    if not is_dataclass(record):
        return record
    return {name: _extract_tensors(value) for name, value in vars(record).items() if value is not None}


def _replace_tensors(record: Any, tensors: Any) -> Any:
    """Invert `_extract_tensors`, taking the dataclass types from `record`."""
    if isinstance(tensors, Tensor):
        return tensors
    return replace(record, **{name: _replace_tensors(getattr(record, name), value) for name, value in tensors.items()})
