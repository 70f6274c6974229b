"""The architecture-independent types of training data. Imports torch only in `TensorContainer.to`.

A pack is one scene with several queries, concatenated into a single sequence. A micro-batch is the unit of one
forward pass: a single pack, or several that `ModelSpec.collate_packs` has combined into one `TrainingPack`.
"""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class TensorContainer:
    """The base class of dataclasses that hold NumPy arrays in the data pipeline and tensors in the model."""

    def to(self, device: torch.device | str) -> Any:
        """Return a copy with every array, also in nested containers, as a tensor on `device`."""
        import torch

        # Only a copy from pinned memory is asynchronous. It is private to a process, so a data worker cannot pin.
        converted, pins_memory = {}, torch.device(device).type == "cuda"
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, np.ndarray):
                tensor = torch.tensor(value)
                converted[field.name] = (tensor.pin_memory() if pins_memory else tensor).to(device, non_blocking=True)
            elif isinstance(value, TensorContainer | torch.Tensor):
                converted[field.name] = value.to(device)
        return replace(self, **converted)

    def get_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Return the shape of every array, also in nested containers."""
        shapes: list[tuple[int, ...]] = []
        for value in vars(self).values():
            if isinstance(value, TensorContainer):
                shapes += value.get_shapes()
            elif hasattr(value, "shape"):
                shapes.append(tuple(value.shape))
        return tuple(shapes)


class PackTargets(Protocol):
    @property
    def query_count(self) -> int:
        """The number of queries in the pack."""

    @property
    def loss_normalizer(self) -> int:
        """The pack's contribution to the denominator of the step's mean loss."""


@dataclass(frozen=True, kw_only=True)
class TrainingPack[InputsT = Any, TargetsT: PackTargets = Any](TensorContainer):
    inputs: InputsT
    targets: TargetsT


class PackDataset(Protocol):
    """A picklable, unbounded sequence of packs. Each depends only on the seed and its index."""

    @property
    def packs_per_epoch(self) -> int | None:
        """The length of an epoch, or None if packs are sampled with replacement."""

    def __getitem__(self, index: int, /) -> TrainingPack: ...

    def summarize(self) -> list[str]:
        """Return the lines to log before training."""
