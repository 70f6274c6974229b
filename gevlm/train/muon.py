"""The Muon optimizer (Jordan et al., 2024): momentum followed by orthogonalization.

The randomly initialized readout learns spatial relations much sooner with Muon than with Adam. `torch.optim.Muon`
always iterates in bfloat16, which is very slow on CPUs without bfloat16 support and violates `precision="fp32"`.
An eigendecomposition is faster than the iteration on a CPU, but LAPACK fails to converge on some gradients.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from jaxtyping import Float
from torch import Tensor, nn

MOMENTUM = 0.95
MIN_MATRIX_DIMENSION = 16
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAM_UPDATE_RMS = 0.2  # updates are scaled to Adam's typical RMS, so that the learning rates are comparable


def is_muon_parameter(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) >= MIN_MATRIX_DIMENSION


def orthogonalize_matrix(matrix: Float[Tensor, "rows columns"], dtype: torch.dtype) -> Float[Tensor, "rows columns"]:
    """Move every singular value of `matrix` close to 1 by Newton-Schulz iteration in `dtype`."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = ((matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-12)).to(dtype).contiguous()
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.T if is_tall else wide


class Muon:
    """Distributed Muon. All ranks must have equal gradients; each orthogonalizes a subset of the matrices."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], weight_decay: float, dtype: torch.dtype) -> None:
        self._parameters, self._weight_decay, self._dtype = parameters, weight_decay, dtype
        self._flat_momentum = torch.cat(
            [torch.zeros_like(value).flatten() for value in parameters.values()] or [torch.zeros(0)]
        )
        self.momentum_buffers = self._split_by_parameter(self._flat_momentum)
        self._local_names = _partition_by_cost(parameters, dist.get_world_size())[dist.get_rank()]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        if not self._parameters:
            return
        gradients = torch.cat([value.grad.flatten() for value in self._parameters.values() if value.grad is not None])
        # Normalization keeps an outlier batch from dominating the momentum.
        gradients /= gradients.square().sum().sqrt().clamp(min=1e-12)  # on a CPU, `norm` is inexact at this size
        self._flat_momentum.lerp_(gradients, 1 - MOMENTUM)
        flat_updates = gradients.lerp_(self._flat_momentum, MOMENTUM)
        updates = self._split_by_parameter(flat_updates)
        for name, update in updates.items():
            if name in self._local_names:
                update.copy_(orthogonalize_matrix(update, self._dtype))
            else:
                update.zero_()
        dist.all_reduce(flat_updates)  # other ranks' updates are zero here, so the sum gathers them
        for parameter, update in zip(self._parameters.values(), updates.values(), strict=True):
            parameter.mul_(1 - learning_rate * self._weight_decay)
            parameter.add_(update, alpha=-learning_rate * _ADAM_UPDATE_RMS * max(parameter.shape) ** 0.5)

    def _split_by_parameter(self, flat_values: Tensor) -> dict[str, Tensor]:
        views = flat_values.split([parameter.numel() for parameter in self._parameters.values()])
        return {name: view.view_as(value) for (name, value), view in zip(self._parameters.items(), views, strict=True)}


def _partition_by_cost(matrices: Mapping[str, Tensor], rank_count: int) -> list[dict[str, int]]:
    """Return each rank's names with their costs. The costliest remaining matrix goes to the least loaded rank."""
    costs = {name: min(matrix.shape) ** 2 * sum(matrix.shape) for name, matrix in matrices.items()}
    partitions: list[dict[str, int]] = [{} for _ in range(rank_count)]
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        min(partitions, key=lambda partition: sum(partition.values()))[name] = costs[name]
    return partitions
