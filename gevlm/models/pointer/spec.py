"""The `ModelSpec` of the pointer architecture. Methods import on demand, so importing this module loads no torch."""

from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from gevlm.models.capabilities import InferenceCapabilities
from gevlm.models.pointer.answer_vocabulary import build_answer_vocabulary
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.spec import ModelSpec, PaddedPackSize

if TYPE_CHECKING:
    from torch import Tensor

    from gevlm.models.loss import LossOutput
    from gevlm.models.packs import PackDataset, TrainingPack
    from gevlm.models.pointer.model import PointerModel
    from gevlm.models.predictions import Predictor
    from gevlm.models.scene_cache import SceneCache
    from gevlm.models.tokenizer import TextTokenizer
    from gevlm.training_data.corpus import Corpus


class PointerSpec(ModelSpec[PointerConfig, "PointerModel"]):
    """`pack_size` is the token budget of a pack's objects and grounding queries."""

    config_class = PointerConfig
    train_options = ("interpreter",)
    trains_on_proposals = False
    uses_landmark_labels = True
    generates_descriptions = True
    requires_features_for_all_scenes = False
    attention_span = 160
    has_static_shapes = True

    def estimate_pack_tokens(self, pack_size: int) -> int:
        return pack_size * 4 // 3  # generation samples are in addition to the budget

    def estimate_padded_pack_size(self, config: PointerConfig, pack_size: int) -> PaddedPackSize:
        from gevlm.models.pointer.collation import estimate_padded_pack_size

        return estimate_padded_pack_size(config, pack_size)

    def collate_packs(self, config: PointerConfig, packs: Sequence[TrainingPack]) -> TrainingPack:
        from gevlm.models.pointer.collation import stack_packs

        return stack_packs(packs, config.feature_dim) if len(packs) > 1 else packs[0]

    def fit_config(self, config: PointerConfig, corpus: Corpus) -> PointerConfig:
        examples = chain.from_iterable(corpus.datasets.values())
        return config.with_changes(answer_vocabulary=build_answer_vocabulary(examples, corpus.scenes))

    def get_capabilities(self, config: PointerConfig) -> InferenceCapabilities:
        return InferenceCapabilities(
            heading_tasks=("ground", "ask"), reads_camera_rotation=False, reads_camera_position=False
        )

    def build_model(self, config: PointerConfig, backbone: Any, untied_head: Tensor | None) -> PointerModel:
        from gevlm.models.pointer.model import PointerModel

        return PointerModel(config, backbone, untied_head)

    def compute_loss(self, model: PointerModel, pack: TrainingPack, dace_temperature: float) -> LossOutput:
        from gevlm.models.pointer.loss import compute_pointer_loss

        return compute_pointer_loss(model(pack.inputs), pack.inputs, pack.targets, dace_temperature)

    def build_dataset(
        self,
        corpus: Corpus,
        config: PointerConfig,
        tokenizer: TextTokenizer,
        *,
        pack_size: int,
        seed: int,
        max_sequence_length: int,
    ) -> PackDataset:
        from gevlm.models.pointer.dataset import PointerDataset

        dataset = PointerDataset(
            corpus,
            tokenizer,
            pack_tokens=pack_size,
            seed=seed,
            answer_vocabulary=config.answer_vocabulary,
            label_noise_probability=config.label_noise_probability,
        )
        dataset[0]  # raises InputError for an unusable corpus before any worker starts
        return dataset

    def build_validation_packs(
        self, corpus: Corpus, config: PointerConfig, tokenizer: TextTokenizer, *, examples_per_scene: int
    ) -> list[TrainingPack]:
        from gevlm.models.pointer.dataset import build_validation_packs

        return build_validation_packs(corpus, tokenizer)

    def build_predictor(
        self,
        model: PointerModel,
        tokenizer: TextTokenizer,
        scene_cache: SceneCache,
        *,
        trained_tasks: Collection[str],
        yield_to_scheduler: Callable[[], None],
    ) -> Predictor:
        from gevlm.models.pointer.predictor import PointerPredictor

        return PointerPredictor(model, tokenizer, scene_cache, yield_to_scheduler)
