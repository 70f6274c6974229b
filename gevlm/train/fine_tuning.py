"""The recipe and metadata of a run that starts from a trained model."""

import hashlib
from dataclasses import replace

from gevlm.models.builtin_location import get_metadata_directory, resolve_model_location
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.models.model_files import METADATA_FILE
from gevlm.train.recipes import RECIPES, Recipe

_LEARNING_RATE_MULTIPLIER = 0.25  # limits forgetting of the original training data


def build_fine_tuning_recipe(model_location: str) -> Recipe:
    """Return the model's recipe with the model itself as the backbone."""
    metadata = read_metadata(model_location)
    base_recipe = RECIPES[metadata.recipe]
    return replace(
        base_recipe,
        model=metadata.model.with_changes(backbone=resolve_model_location(model_location), revision=None),
        learning_rate=_LEARNING_RATE_MULTIPLIER * base_recipe.learning_rate,
        lr_schedule="warmup_stable_decay",
        epochs=None,
        default_datasets=(),
        use_detailed_scanrefer=False,
        is_fine_tuning=True,
    )


def compute_model_digest(model_location: str) -> str:
    """Hash the model's metadata file, whose training statistics change if the model is retrained."""
    return hashlib.sha256(get_metadata_directory(model_location).read(METADATA_FILE)).hexdigest()[:20]


def merge_parent_metadata(metadata: ModelMetadata, parent_location: str) -> ModelMetadata:
    """Return `metadata` with the parent model's recipe and backbone, and the scenes and tasks of both models."""
    parent = read_metadata(parent_location)
    training = metadata.training | {
        "scenes": sorted({*metadata.training["scenes"], *parent.training.get("scenes", ())}),
        "tasks": sorted({*metadata.training["tasks"], *parent.training.get("tasks", ())}),
        "adapted_from": {key: value for key, value in parent.training.items() if key != "scenes"},
    }
    model_config = metadata.model.with_changes(backbone=parent.model.backbone, revision=parent.model.revision)
    return metadata.model_copy(update={"recipe": parent.recipe, "model": model_config, "training": training})
