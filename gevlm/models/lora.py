"""Building a trainable model: a frozen backbone with LoRA adapters, and a readout."""

from typing import Any

import torch
from jaxtyping import Float
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from gevlm.models.backbone import fetch_backbone, load_backbone_with_head
from gevlm.models.base import GroundingModel
from gevlm.models.config import ModelConfig
from gevlm.models.lora_linear import LoraLinear
from gevlm.models.registry import build_model
from gevlm.models.serialization import load_model_weights


def build_trainable_model(
    config: ModelConfig,
    dtype: torch.dtype,
    seed: int,
    device: torch.device | None = None,
    from_trained_model: bool = False,
) -> GroundingModel:
    """Load the backbone, and add LoRA adapters and a readout.

    Args:
        config: The model's config.
        dtype: The dtype of the frozen weights. Trainable parameters are float32.
        seed: Seeds the initialization.
        device: A pretrained backbone is loaded onto it tensor by tensor, so the host never holds all the weights.
        from_trained_model: True if `config.backbone` is a trained model, whose readout is then loaded too.
    """
    directory, _ = fetch_backbone(config.backbone, config.revision)
    if from_trained_model:
        torch.manual_seed(seed)
        return load_model_weights(directory, config, dtype, build_model_with_lora).to(device)
    backbone, untied_head = load_backbone_with_head(directory, dtype, config.layers, device)
    torch.manual_seed(seed)
    return build_model_with_lora(config, backbone, untied_head).to(device)


def build_model_with_lora(
    config: ModelConfig, backbone: Any, untied_head: Float[Tensor, "vocabulary hidden"] | None
) -> GroundingModel:
    """Add LoRA to every linear layer of the last `config.lora_layers` layers, and build the model in training mode."""
    frozen_indices = "|".join(map(str, range(config.count_frozen_layers(len(backbone.layers)))))
    lora_config = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules="all-linear",
        exclude_modules=rf".*layers\.({frozen_indices})\..*" if frozen_indices else None,
    )
    lora_config._register_custom_module({nn.Linear: LoraLinear})  # documented by peft, despite the underscore
    return build_model(config, get_peft_model(backbone, lora_config), untied_head).train()


def merge_lora_weights[ModelT: GroundingModel](model: ModelT) -> ModelT:
    """Merge the adapters into the backbone in place, and return `model` in evaluation mode."""
    model.backbone = model.backbone.merge_and_unload()
    return model.eval()
