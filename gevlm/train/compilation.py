"""Applies `torch.compile` to a training step: to the whole forward pass and loss, or only to the decoder layers.

Compilation time grows with the size of the graph. All layers of a backbone share one compiled graph, so a deep
backbone compiles as fast as a single layer. The readout then runs eagerly: the host launches its kernels while the GPU
is still running the backbone.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gevlm.models.base import GroundingModel
from gevlm.models.loss import LossOutput
from gevlm.models.packs import TrainingPack
from gevlm.models.registry import get_model_spec
from gevlm.train.trainer_config import TrainerConfig

MAX_COMPILED_SHAPES = 8  # torch's default recompilation limit
# A compilation takes minutes and saves tens of milliseconds per call, so a rare shape does not repay it.
EAGER_CALLS_BEFORE_COMPILATION = 2
EAGER_CALLS_BEFORE_RECOMPILATION = 1000
MAX_WHOLE_STEP_LAYERS = 8

type LossFunction = Callable[[TrainingPack], LossOutput]


class _ShapeSpecializedLoss:
    """Compiles for the first shapes that recur, and for other shapes only after they have proved frequent."""

    def __init__(self, compute_loss: LossFunction, compiled_loss: LossFunction) -> None:
        self._compute_loss, self._compiled_loss = compute_loss, compiled_loss
        self._call_counts = Counter[tuple[tuple[int, ...], ...]]()
        self._compiled_shapes: set[tuple[tuple[int, ...], ...]] = set()

    def __call__(self, micro_batch: TrainingPack) -> LossOutput:
        if not torch.is_grad_enabled():  # validation
            return self._compute_loss(micro_batch)
        shapes = micro_batch.get_shapes()
        self._call_counts[shapes] += 1
        eager_call_count = EAGER_CALLS_BEFORE_RECOMPILATION if self._compiled_shapes else EAGER_CALLS_BEFORE_COMPILATION
        if self._call_counts[shapes] > eager_call_count and len(self._compiled_shapes) < MAX_COMPILED_SHAPES:
            self._compiled_shapes.add(shapes)
        return (self._compiled_loss if shapes in self._compiled_shapes else self._compute_loss)(micro_batch)


def build_loss_function(model: GroundingModel, config: TrainerConfig) -> LossFunction:
    """Return the loss of a micro-batch on the model's device. This may compile the layers of `model` in place."""
    spec, sharding, backend = get_model_spec(model.config), config.sharding, config.compile_backend
    compute_loss = partial(spec.compute_loss, model, dace_temperature=config.recipe.dace_temperature)
    # ZeRO 3 replaces each weight's storage from hooks inside the layers, which cannot be traced.
    if backend is None or sharding.zero_stage == 3 or (backend == "inductor" and not _has_c_compiler()):
        return compute_loss
    # With `fallback_random`, dropout draws the same masks as in eager mode.
    options: dict[str, Any] | None = {"fallback_random": True} if backend == "inductor" else None
    compile_function = partial(torch.compile, backend=backend, options=options)
    has_static_shapes = spec.has_static_shapes and sharding.packs_per_micro_batch > 1
    layers = model.backbone.layers
    if has_static_shapes and len(layers) <= MAX_WHOLE_STEP_LAYERS and not sharding.activation_checkpointing:
        return _ShapeSpecializedLoss(compute_loss, compile_function(compute_loss, dynamic=False))
    for layer in layers:
        layer.forward = compile_function(layer.forward)  # a second sequence length makes that axis dynamic
    # These layers get the result of a `reshape`. Clone it: Dynamo compiles a separate graph for a tensor view.
    for index in {0, model.frozen_layer_count}:
        layers[index].register_forward_pre_hook(lambda _, arguments: (arguments[0].clone(), *arguments[1:]))
    return compute_loss


def _has_c_compiler() -> bool:
    """Triton builds the launcher of each GPU kernel with the first of these."""
    return any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
