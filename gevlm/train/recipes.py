"""Named model configs with their hyperparameters. docs/paper.md compares `paper` with the authors' code."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.registry import AnyModelConfig, get_model_spec
from gevlm.training_data.corpus import CorpusOptions

SMOLLM2_BACKBONE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Vicuna's shape is known here so that its memory can be estimated without a download.
VICUNA_BACKBONE = "lmsys/vicuna-7b-v1.5"
VICUNA_LAYER_COUNT = 32
VICUNA_SHAPE: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A model config and its training hyperparameters. `run_record.py` stores it with each run."""

    model: AnyModelConfig
    learning_rate: float  # the peak
    lr_schedule: Literal["warmup_stable_decay", "cosine"]
    muon_lr_multiplier: float  # Muon's learning rate relative to AdamW's; 0 trains the whole readout with AdamW
    adam_betas: tuple[float, float]
    weight_decay: float
    decay_1d_parameters: bool  # whether weight decay applies to biases and norm scales
    max_grad_norm: float  # 0 disables clipping
    dace_temperature: float  # 0 for plain cross-entropy
    packs_per_step: int  # the global batch size
    pack_size: int  # object and query tokens (pointer), or prompt-answer samples (object token)
    epochs: int | None = None  # the default run length; None for a time budget
    default_datasets: tuple[str, ...] = ()  # empty for every training split
    use_detailed_scanrefer: bool = False
    is_fine_tuning: bool = False  # `model.backbone` is a trained model's directory, which also initializes the readout
    curriculum: bool = False  # see curriculum.py

    def with_model(self, **changes: object) -> Self:
        """Return a copy with `changes` applied to the model config."""
        return replace(self, model=self.model.with_changes(**changes))

    def get_corpus_options(self) -> CorpusOptions:
        spec = get_model_spec(self.model)
        return CorpusOptions(
            default_datasets=self.default_datasets,
            use_detailed_scanrefer=self.use_detailed_scanrefer,
            prefer_proposals=spec.trains_on_proposals,
            merge_landmark_labels=spec.uses_landmark_labels,
            include_scenes_without_text=self.is_fine_tuning and spec.generates_descriptions,
            require_features_for_all_scenes=spec.requires_features_for_all_scenes,
        )


_SMALL = Recipe(
    model=PointerConfig(
        backbone=SMOLLM2_BACKBONE, layers=6, lora_layers=3, cpu_quantization="int8", label_noise_probability=0.15
    ),
    learning_rate=1e-3,
    lr_schedule="warmup_stable_decay",
    muon_lr_multiplier=2.0,
    adam_betas=(0.9, 0.98),
    weight_decay=0.05,
    decay_1d_parameters=True,
    max_grad_norm=1.0,
    dace_temperature=0.03,
    packs_per_step=4,
    pack_size=384,
)
_PAPER = Recipe(
    model=ObjectTokenConfig(backbone=VICUNA_BACKBONE, lora_rank=64, lora_alpha=16, lora_dropout=0.05),
    learning_rate=6.4e-4,
    lr_schedule="cosine",
    muon_lr_multiplier=0,
    adam_betas=(0.9, 0.999),
    weight_decay=0.02,
    decay_1d_parameters=False,
    max_grad_norm=0,
    dace_temperature=0.03,
    packs_per_step=8,
    pack_size=16,
    epochs=3,
    default_datasets=tuple(
        f"{name}/train"
        for name in ("scanrefer", "scan2cap", "scanqa", "sqa3d", "multi3drefer", "nr3d-captions", "objalign")
    ),
    use_detailed_scanrefer=True,
)
RECIPES = {
    "small": _SMALL,
    "large": replace(
        _SMALL.with_model(backbone=VICUNA_BACKBONE, layers=None, lora_layers=None, cpu_quantization=None),
        learning_rate=2e-4,
        muon_lr_multiplier=10.0,
        packs_per_step=8,
        pack_size=768,
    ),
    "paper": _PAPER,
    "chat3d-v2": replace(_PAPER.with_model(vcpe=False), dace_temperature=0, use_detailed_scanrefer=False),
}
