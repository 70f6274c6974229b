"""Estimates a recipe's memory from its model config, before any weights are downloaded, and selects a `Sharding`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoModel, LlamaConfig

from gevlm.errors import InputError, Option
from gevlm.models.attention import BLOCK_SIZE
from gevlm.models.backbone import fetch_backbone, load_backbone_config
from gevlm.models.backbone_compatibility import validate_backbone_structure
from gevlm.models.base import GroundingModel
from gevlm.models.config import ModelConfig
from gevlm.models.lora import build_model_with_lora
from gevlm.models.registry import get_model_spec
from gevlm.train.config import Precision, TrainConfig
from gevlm.train.device_defaults import uses_gpu_defaults
from gevlm.train.hardware import WorkerGroup, choose_workers, find_largest_divisor
from gevlm.train.recipes import RECIPES, VICUNA_BACKBONE, VICUNA_LAYER_COUNT, VICUNA_SHAPE, Recipe
from gevlm.train.trainer_config import Sharding

_PROCESS_OVERHEAD_BYTES = 1e9
_BYTES_PER_LOGIT = 24  # six float32 tensors, over the forward and backward passes
_USABLE_MEMORY_FRACTION = 0.85  # the rest is lost to fragmentation and to Ray
_SHARDINGS_FASTEST_FIRST = (
    Sharding(zero_stage=1),
    Sharding(zero_stage=1, activation_checkpointing=True),
    Sharding(zero_stage=3, activation_checkpointing=True),
    Sharding(zero_stage=3, activation_checkpointing=True, offload=True),
)


class WorkerPlan(NamedTuple):
    workers: WorkerGroup
    sharding: Sharding


@dataclass(frozen=True, kw_only=True)
class MemoryFootprint:
    """Element counts. ZeRO shards only the backbone's layers, which hold the LoRA parameters."""

    frozen_parameters: int
    trainable_parameters: int
    decoder_base_parameters: int  # the frozen weights of all decoder layers
    lora_parameters: int
    activations: int  # saved by the backbone for the backward pass of one micro-batch
    checkpointed_activations: int  # the same, with activation checkpointing
    readout_bytes: int  # of a micro-batch's activations; negligible, and so 0, for one unpadded pack

    def estimate_worker_bytes(
        self, element_bytes: int, sharding: Sharding, worker_count: int, uses_gpus: bool = True
    ) -> float:
        """Return the peak bytes on one worker's device. `element_bytes` applies to frozen weights and activations.

        A trainable parameter takes 4 bytes each for its value, gradient and two Adam moments. ZeRO adds a master copy.
        """
        optimizer_fraction, gradient_fraction, weight_fraction = (
            1 / worker_count if sharding.zero_stage >= stage else 1 for stage in (1, 2, 3)
        )
        if sharding.offload and uses_gpus:
            optimizer_fraction = 0
        replicated_bytes = element_bytes * (self.frozen_parameters - self.decoder_base_parameters)
        replicated_bytes += 16 * (self.trainable_parameters - self.lora_parameters)
        sharded_bytes = weight_fraction * element_bytes * self.decoder_base_parameters
        sharded_bytes += (4 * weight_fraction + 4 * gradient_fraction + 12 * optimizer_fraction) * self.lora_parameters
        activations = self.checkpointed_activations if sharding.activation_checkpointing else self.activations
        bytes_before_sharding = element_bytes * self.frozen_parameters + 4 * self.trainable_parameters
        activation_bytes = element_bytes * activations + self.readout_bytes
        return max(replicated_bytes + sharded_bytes + activation_bytes, bytes_before_sharding)


def build_meta_model(config: ModelConfig) -> GroundingModel:
    """Build the model on the meta device, which allocates no storage."""
    if config.backbone == VICUNA_BACKBONE:
        layer_count = min(config.layers or VICUNA_LAYER_COUNT, VICUNA_LAYER_COUNT)
        backbone_config = LlamaConfig(**VICUNA_SHAPE, num_hidden_layers=layer_count)
    else:
        backbone_directory, _ = fetch_backbone(config.backbone, config.revision, weights=False)
        backbone_config = load_backbone_config(backbone_directory, config.layers)
    with torch.device("meta"):
        head_shape = (backbone_config.vocab_size, backbone_config.hidden_size)
        untied_head = None if backbone_config.tie_word_embeddings else torch.empty(head_shape)
        backbone = AutoModel.from_config(backbone_config)
        validate_backbone_structure(backbone, config.backbone)
        return build_model_with_lora(config, backbone, untied_head)


def estimate_footprint(recipe: Recipe, packs_per_micro_batch: int = 1) -> MemoryFootprint:
    model = build_meta_model(recipe.model)
    backbone_config = model.backbone.config
    lora_layer_count = backbone_config.num_hidden_layers - model.frozen_layer_count
    spec = get_model_spec(recipe.model)
    token_count, readout_bytes = spec.estimate_pack_tokens(recipe.pack_size), 0
    if packs_per_micro_batch > 1 and (padded := spec.estimate_padded_pack_size(recipe.model, recipe.pack_size)):
        logit_bytes = _BYTES_PER_LOGIT * padded.answer_token_count * backbone_config.vocab_size
        token_count = packs_per_micro_batch * padded.token_count
        readout_bytes = packs_per_micro_batch * (padded.readout_bytes + logit_bytes)
    activations_per_token = _estimate_layer_activations_per_token(
        backbone_config, recipe.model, packs_per_micro_batch > 1
    )
    head_parameters = 0 if model.untied_head is None else model.untied_head.numel()
    return MemoryFootprint(
        frozen_parameters=_count_parameters(model, trainable=False) + head_parameters,
        trainable_parameters=_count_parameters(model, trainable=True),
        decoder_base_parameters=_count_parameters(model.backbone.layers, trainable=False),
        lora_parameters=_count_parameters(model.backbone.layers, trainable=True),
        activations=token_count * activations_per_token * lora_layer_count,
        checkpointed_activations=token_count * (activations_per_token + backbone_config.hidden_size * lora_layer_count),
        readout_bytes=readout_bytes,
    )


def list_shardings(
    config: TrainConfig, recipe: Recipe, workers: WorkerGroup, recorded_micro_batch_size: int | None = None
) -> list[Sharding]:
    """Return the shardings that agree with the options of `config`, fastest first.

    Only a GPU gains from several packs per micro-batch: on a CPU, their padding costs more than batching saves.
    The shardings with `recorded_micro_batch_size` packs per micro-batch come first, because they reproduce the run.
    """
    pack_counts, packs_per_rank = [1], recipe.packs_per_step // workers.count
    if workers.uses_gpus and get_model_spec(recipe.model).estimate_padded_pack_size(recipe.model, recipe.pack_size):
        max_count = recorded_micro_batch_size or packs_per_rank
        pack_counts = [count for count in range(max_count, 0, -1) if packs_per_rank % count == 0]
    options: dict[str, Any] = {
        "zero_stage": config.zero,
        "activation_checkpointing": config.activation_checkpointing,
        "offload": config.offload,
    }
    overrides = {name: value for name, value in options.items() if value is not None}
    shardings = dict.fromkeys(replace(sharding, **overrides) for sharding in _SHARDINGS_FASTEST_FIRST)
    candidates = [replace(sharding, packs_per_micro_batch=count) for sharding in shardings for count in pack_counts]
    return sorted(candidates, key=lambda sharding: sharding.packs_per_micro_batch != recorded_micro_batch_size)


def choose_sharding(
    config: TrainConfig,
    recipe: Recipe,
    precision: Precision,
    workers: WorkerGroup,
    excluded: Collection[Sharding] = (),
    recorded_micro_batch_size: int | None = None,
) -> Sharding:
    """Return the first of `list_shardings` that fits in memory. At least one must not be in `excluded`."""
    get_footprint, element_bytes = cache(partial(estimate_footprint, recipe)), 2 if precision == "bf16" else 4
    candidates = list_shardings(config, recipe, workers, recorded_micro_batch_size)
    for sharding in (candidate for candidate in candidates if candidate not in excluded):
        footprint = get_footprint(sharding.packs_per_micro_batch)
        required_bytes = footprint.estimate_worker_bytes(element_bytes, sharding, workers.count, workers.uses_gpus)
        required_bytes += _PROCESS_OVERHEAD_BYTES
        if required_bytes <= _USABLE_MEMORY_FRACTION * workers.memory_bytes:
            return sharding
    small_model, available = RECIPES["small"].model, f"{workers.memory_bytes / 1e9:.0f} GB"
    available = f"a GPU has {available} free" if workers.uses_gpus else f"the machine has {available} per worker"
    # An object-token model on the small backbone stays at chance without the curriculum, or without its upper layers.
    supports_curriculum = "curriculum" in get_model_spec(recipe.model).train_options
    raise InputError(
        [
            Option("recipe", config.recipe),
            f" on {recipe.model.backbone} needs about {required_bytes / 1e9:.0f} GB for each of {workers.count} "
            f"workers ({sharding}), and {available}, of which a run may use {_USABLE_MEMORY_FRACTION:.0%}",
        ],
        hint=[
            "on a laptop, use ",
            Option("recipe", "small"),
            ", or this recipe with ",
            Option("backbone", small_model.backbone),
            " ",
            Option("curriculum", True) if supports_curriculum else Option("layers", small_model.layers),
        ],
    )


def plan_workers(
    config: TrainConfig,
    recipe: Recipe,
    precision: Precision | None,
    *,
    allow_fewer: bool = False,
    excluded: Collection[Sharding] = (),
    recorded_micro_batch_size: int | None = None,
) -> WorkerPlan:
    """Choose the workers, then the sharding that fits them. `precision` defaults to the workers' fastest.

    `recorded_micro_batch_size` is the `RunRecord.packs_per_micro_batch` of a resumed run. GPUs keep it if they can.
    """
    # Cap the default worker count by `RECIPES`, because `resolve_batch_size` may have raised `recipe.packs_per_step`.
    has_default_batch_size = uses_gpu_defaults(config, has_gpus=True) and not config.packs_per_step
    max_default_count = RECIPES[config.recipe].packs_per_step if has_default_batch_size else None
    workers = choose_workers(config.workers, recipe.packs_per_step, allow_fewer, max_default_count)
    if workers.uses_gpus and recorded_micro_batch_size and not config.workers:
        workers = replace(
            workers, count=find_largest_divisor(recipe.packs_per_step // recorded_micro_batch_size, workers.count)
        )
    precision = precision or workers.precision
    return WorkerPlan(workers, choose_sharding(config, recipe, precision, workers, excluded, recorded_micro_batch_size))


def _count_parameters(module: nn.Module, trainable: bool) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad == trainable)


def _estimate_layer_activations_per_token(backbone_config: Any, config: ModelConfig, is_batched: bool) -> int:
    hidden_size, head_count = backbone_config.hidden_size, backbone_config.num_attention_heads
    intermediate_size = getattr(backbone_config, "intermediate_size", 4 * hidden_size)
    kv_head_count = getattr(backbone_config, "num_key_value_heads", head_count)
    attention_span = get_model_spec(config).attention_span
    # Approximate counts, per token, of the elements that one layer saves for its backward pass.
    layer_outputs = 20 * hidden_size + 5 * intermediate_size
    dropout_copies_and_masks = 12 * hidden_size + 2 * intermediate_size if config.lora_dropout > 0 else 0
    if is_batched:  # a GPU's fused attention saves no weights; the object-token model's gathered keys are omitted
        return layer_outputs + dropout_copies_and_masks
    attention_weights = attention_span * head_count
    gathered_keys_and_values = 2 * attention_span * hidden_size * kv_head_count // (head_count * BLOCK_SIZE)
    return layer_outputs + dropout_copies_and_masks + attention_weights + gathered_keys_and_values
