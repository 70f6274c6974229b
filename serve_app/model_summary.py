"""The public part of a model's metadata, which excludes training scene ids and filesystem paths."""

import re
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import WithJsonSchema

from gevlm.models.capabilities import InferenceCapabilities
from gevlm.models.metadata import ModelMetadata
from gevlm.models.registry import AnyModelConfig

_PUBLIC_TRAINING_FIELDS = {
    *("sources", "model_labelled_landmarks", "human_labelled_landmarks", "tasks", "objects", "steps", "examples"),
    *("minutes", "validation_accuracy", "workers", "precision", "dace_temperature", "seed", "scene_count"),
}


class ModelSummary(ModelMetadata):
    # The generated schema would be that of the base config, which forbids each architecture's fields.
    model: Annotated[AnyModelConfig, WithJsonSchema({"type": "object", "required": ["architecture", "backbone"]})]
    capabilities: InferenceCapabilities


def summarize_metadata(metadata: ModelMetadata) -> ModelSummary:
    backbone = metadata.model.backbone
    is_hub_id = metadata.model.revision is not None and re.fullmatch(r"\w[\w.-]*/[\w.-]+", backbone)
    public_fields: dict[str, Any] = {
        "model": metadata.model.model_copy(update={"backbone": backbone if is_hub_id else PurePath(backbone).name}),
        "training": _summarize_training(metadata.training),
        "capabilities": metadata.get_capabilities(),
    }
    return ModelSummary(**dict(metadata) | public_fields)


def _summarize_training(training: dict[str, Any]) -> dict[str, Any]:
    summary = {name: value for name, value in training.items() if name in _PUBLIC_TRAINING_FIELDS}
    if "scenes" in training:
        summary["scene_count"] = len(training["scenes"])
    if "adapted_from" in training:
        summary["adapted_from"] = _summarize_training(training["adapted_from"])
    return summary
