"""The optimizer of the readout, which is replicated on every rank: Muon for its matrices and AdamW for the rest."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gevlm.train.muon import Muon, is_muon_parameter
from gevlm.train.recipes import Recipe

ADAM_STATE_KEYS = ("exp_avg", "exp_avg_sq")
type OptimizerState = dict[str, dict[str, Tensor]]  # by state key ("muon" or an Adam key), then by parameter name


class ReadoutOptimizer:
    """`dtype` is that of Muon's Newton-Schulz iteration."""

    def __init__(self, readout: nn.Module, recipe: Recipe, dtype: torch.dtype) -> None:
        parameters = dict(readout.named_parameters("readout"))
        muon_parameters = {
            name: parameter
            for name, parameter in parameters.items()
            if recipe.muon_lr_multiplier and is_muon_parameter(parameter)
        }
        self._muon = Muon(muon_parameters, recipe.weight_decay, dtype)
        self._muon_lr_multiplier = recipe.muon_lr_multiplier

        self._adam_parameters = {name: value for name, value in parameters.items() if name not in muon_parameters}
        parameters_by_decay = defaultdict(list)
        for parameter in self._adam_parameters.values():
            has_decay = recipe.decay_1d_parameters or parameter.ndim > 1
            parameters_by_decay[recipe.weight_decay if has_decay else 0.0].append(parameter)
        groups = [{"params": group, "weight_decay": decay} for decay, group in parameters_by_decay.items()]
        self._adam = torch.optim.AdamW(groups, betas=recipe.adam_betas, fused=True)

        # Gradients are views of one buffer, so one all-reduce averages them, and an unused parameter's is zero.
        sizes = [parameter.numel() for parameter in parameters.values()]
        self._flat_gradients = next(readout.parameters()).new_zeros(sum(sizes))
        for parameter, gradient in zip(parameters.values(), self._flat_gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

    def average_gradients(self) -> None:
        """Average the gradients over all ranks."""
        dist.all_reduce(self._flat_gradients.div_(dist.get_world_size()))

    def get_adam_parameters(self) -> list[nn.Parameter]:
        return list(self._adam_parameters.values())

    def step(self, learning_rate: float) -> None:
        """Update the parameters and zero the gradients."""
        self._muon.step(learning_rate * self._muon_lr_multiplier)
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._adam.step()
        self._flat_gradients.zero_()

    def get_state(self) -> OptimizerState:
        adam_state = {
            key: {name: self._adam.state[parameter][key] for name, parameter in self._adam_parameters.items()}
            for key in ADAM_STATE_KEYS
        }
        return adam_state | {"muon": self._muon.momentum_buffers}

    def load_state(self, state: OptimizerState, step: int) -> None:
        for name, momentum in self._muon.momentum_buffers.items():
            momentum.copy_(state["muon"][name])
        for name, parameter in self._adam_parameters.items():
            tensors = {key: state[key][name] for key in ADAM_STATE_KEYS} | {"step": torch.tensor(float(step))}
            self._adam.state[parameter] = {key: value.to(parameter.device, copy=True) for key, value in tensors.items()}
