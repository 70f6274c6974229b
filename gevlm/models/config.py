"""The configuration that all architectures share. Does not import torch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field


class ModelConfig(BaseModel):
    """The base class of each architecture's config.

    Field names and defaults are part of the model format: changing one needs a migration in `gevlm.models.migrations`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: str  # a key of `gevlm.models.registry.MODEL_SPECS`
    backbone: str  # a Hugging Face Hub repository, or a directory
    revision: str | None = None  # the Hub commit that training started from
    layers: int | None = Field(default=None, ge=1)  # keep only the backbone's first layers; None keeps all
    lora_rank: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.0
    lora_layers: int | None = Field(default=None, ge=1)  # apply LoRA only to the last layers; None applies it to all
    vcpe: bool = True
    feature_kind: str | None = None  # the point encoder whose features the model takes
    feature_dim: int = 0
    cpu_quantization: Literal["int8"] | None = None  # see `GroundingModel.quantize_for_cpu`

    def count_frozen_layers(self, layer_count: int) -> int:
        """Return how many of a backbone's `layer_count` layers, from the first, have no LoRA adapter."""
        return max(layer_count - (self.lora_layers or layer_count), 0)

    def with_changes(self, **changes: object) -> Self:
        """Return a modified copy. Unlike `model_copy`, this validates `changes` and rejects unknown fields."""
        return self.model_validate(self.model_dump() | changes)
