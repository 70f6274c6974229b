"""What `--curriculum` changes in a run of an object-token recipe. Only `prepare_curriculum_model` imports torch."""

from dataclasses import replace
from typing import TYPE_CHECKING

from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.train.recipes import SMOLLM2_BACKBONE, Recipe

if TYPE_CHECKING:
    from gevlm.models.base import GroundingModel
    from gevlm.models.packs import PackDataset
    from gevlm.models.tokenizer import TextTokenizer
    from gevlm.training_data.corpus import Corpus

_LEARNING_RATE = 7e-4
_FINE_TUNING_LEARNING_RATE = 3.5e-4


def apply_curriculum(recipe: Recipe, backbone: str | None) -> Recipe:
    """Return `recipe` with hyperparameters for many small steps. `backbone` is the one that replaces the recipe's."""
    if not recipe.is_fine_tuning:
        quantization = "int8" if backbone == SMOLLM2_BACKBONE else None
        recipe = recipe.with_model(
            lora_rank=16,
            lora_alpha=32,
            lora_dropout=0.0,
            cpu_quantization=quantization,
            id_follows_object=True,
            compact_prompt=True,
            relative_attributes=True,
        )
    return replace(
        recipe,
        curriculum=True,
        learning_rate=_FINE_TUNING_LEARNING_RATE if recipe.is_fine_tuning else _LEARNING_RATE,
        lr_schedule="warmup_stable_decay",
        muon_lr_multiplier=2.0,
        adam_betas=(0.9, 0.98),
        max_grad_norm=1.0,
        packs_per_step=2,
        pack_size=20,
    )


def count_ramp_steps(recipe: Recipe) -> int:
    """Return the number of leading steps whose packs are smaller than the later ones."""
    from gevlm.models.object_token.curriculum import RAMP_STEP_COUNT

    return RAMP_STEP_COUNT if recipe.curriculum and not recipe.is_fine_tuning else 0


def build_curriculum_dataset(
    corpus: Corpus, recipe: Recipe, tokenizer: TextTokenizer, seed: int, max_sequence_length: int
) -> PackDataset:
    from gevlm.models.object_token.curriculum import CurriculumDataset

    assert isinstance(recipe.model, ObjectTokenConfig)
    dataset = CurriculumDataset(
        corpus, recipe.model, tokenizer, recipe.pack_size, seed, recipe.packs_per_step, skip_ramp=recipe.is_fine_tuning
    )
    dataset.validate_sequence_lengths(max_sequence_length)
    return dataset


def prepare_curriculum_model(model: GroundingModel, recipe: Recipe) -> None:
    """Disable VCPE's dropout, and initialize the readout unless it comes from a trained model."""
    from gevlm.models.backbone import fetch_backbone, load_tokenizer
    from gevlm.models.object_token.initialization import initialize_readout
    from gevlm.models.object_token.model import ObjectTokenModel

    assert isinstance(model, ObjectTokenModel)
    if model.readout.vcpe is not None:
        model.readout.vcpe.dropout.p = 0.0
    if not recipe.is_fine_tuning:
        directory, _ = fetch_backbone(recipe.model.backbone, recipe.model.revision)
        initialize_readout(model, load_tokenizer(directory))
