"""The registry of architectures. Does not import torch."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from gevlm.models.config import ModelConfig
from gevlm.models.object_token.spec import ObjectTokenSpec
from gevlm.models.pointer.spec import PointerSpec
from gevlm.models.spec import ModelSpec

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from gevlm.models.base import GroundingModel

MODEL_SPECS: dict[str, ModelSpec[Any, Any]] = {
    "pointer": PointerSpec(),
    "object_token": ObjectTokenSpec(),
}


def get_model_spec(config: ModelConfig) -> ModelSpec[Any, Any]:
    return MODEL_SPECS[config.architecture]


def build_model(
    config: ModelConfig, backbone: Any, untied_head: Float[Tensor, "vocabulary hidden"] | None
) -> GroundingModel:
    """Build the model of `config.architecture` around `backbone`."""
    return get_model_spec(config).build_model(config, backbone, untied_head)


def parse_model_config(fields: dict[str, Any]) -> ModelConfig:
    """Validate `fields` with the config class of `fields["architecture"]`.

    Raises:
        ValueError: If the architecture is unknown, or a field is invalid (then a `pydantic.ValidationError`).
    """
    architecture = fields.get("architecture")
    if not isinstance(architecture, str) or architecture not in MODEL_SPECS:
        raise ValueError(f"architecture must be one of {', '.join(MODEL_SPECS)}, not {architecture!r}")
    return MODEL_SPECS[architecture].config_class.model_validate(fields)


def _parse_if_dict(value: object) -> object:
    return parse_model_config(value) if isinstance(value, dict) else value


# Annotates a pydantic field that holds any architecture's config, so that the subclass is parsed and serialized.
AnyModelConfig = Annotated[ModelConfig, BeforeValidator(_parse_if_dict), SerializeAsAny()]
