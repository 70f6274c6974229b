"""The object-token architecture's `ModelSpec`. Its methods import lazily, so that the registry needs no torch."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, override

from gevlm.models.capabilities import InferenceCapabilities
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.spec import ModelSpec, PaddedPackSize

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from gevlm.models.loss import LossOutput
    from gevlm.models.object_token.model import ObjectTokenModel
    from gevlm.models.packs import PackDataset, TrainingPack
    from gevlm.models.predictions import Predictor
    from gevlm.models.scene_cache import SceneCache
    from gevlm.models.tokenizer import TextTokenizer
    from gevlm.training_data.corpus import Corpus

_TOKENS_PER_ROW = 130  # the mean over the paper's datasets, including each row's share of the prefixes
_ANSWER_TOKENS_PER_ROW = 16
_READOUT_BYTES_PER_OBJECT = 64_000  # in each view, for a hidden size of 4096


class ObjectTokenSpec(ModelSpec[ObjectTokenConfig, "ObjectTokenModel"]):
    """`pack_size` is the maximum number of `PromptSample`s in a pack."""

    config_class = ObjectTokenConfig
    train_options = ("objects", "detailed", "coordinates", "object_tokens", "curriculum")
    trains_on_proposals = True
    uses_landmark_labels = False
    generates_descriptions = False
    requires_features_for_all_scenes = True
    attention_span = 400

    @override
    def estimate_pack_tokens(self, pack_size: int) -> int:
        return pack_size * _TOKENS_PER_ROW

    @override
    def estimate_padded_pack_size(self, config: ObjectTokenConfig, pack_size: int) -> PaddedPackSize:
        return PaddedPackSize(
            token_count=self.estimate_pack_tokens(pack_size),
            readout_bytes=pack_size * config.object_tokens * _READOUT_BYTES_PER_OBJECT,
            answer_token_count=pack_size * _ANSWER_TOKENS_PER_ROW,
        )

    @override
    def collate_packs(self, config: ObjectTokenConfig, packs: Sequence[TrainingPack]) -> TrainingPack:
        from gevlm.models.object_token.collation import concatenate_packs

        return concatenate_packs(packs)

    @override
    def get_capabilities(self, config: ObjectTokenConfig) -> InferenceCapabilities:
        return InferenceCapabilities(
            heading_tasks=("ground", "caption") if config.uses_camera_rotation else (),
            reads_camera_rotation=config.uses_camera_rotation,
            reads_camera_position=config.uses_camera_rotation and config.coordinates == "camera",
        )

    @override
    def build_model(
        self, config: ObjectTokenConfig, backbone: Any, untied_head: Float[Tensor, "vocabulary hidden"] | None
    ) -> ObjectTokenModel:
        from gevlm.models.object_token.model import ObjectTokenModel

        return ObjectTokenModel(config, backbone, untied_head)

    @override
    def compute_loss(self, model: ObjectTokenModel, pack: TrainingPack, dace_temperature: float) -> LossOutput:
        from gevlm.models.object_token.loss import compute_object_token_loss

        return compute_object_token_loss(
            model(pack.inputs), pack.targets, model.vocabulary_size, model.eos_token_id, dace_temperature
        )

    @override
    def build_dataset(
        self,
        corpus: Corpus,
        config: ObjectTokenConfig,
        tokenizer: TextTokenizer,
        *,
        pack_size: int,
        seed: int,
        max_sequence_length: int,
    ) -> PackDataset:
        from gevlm.models.object_token.dataset import ObjectTokenDataset

        dataset = ObjectTokenDataset(corpus, config, tokenizer, pack_size, seed)
        dataset.validate_sequence_lengths(max_sequence_length)
        return dataset

    @override
    def build_validation_packs(
        self, corpus: Corpus, config: ObjectTokenConfig, tokenizer: TextTokenizer, *, examples_per_scene: int
    ) -> list[TrainingPack]:
        from gevlm.models.object_token.dataset import ObjectTokenDataset

        dataset = ObjectTokenDataset(corpus, config, tokenizer, examples_per_scene, seed=0)
        return [dataset[index] for index in range(dataset.packs_per_epoch)]

    @override
    def build_predictor(
        self,
        model: ObjectTokenModel,
        tokenizer: TextTokenizer,
        scene_cache: SceneCache,
        *,
        trained_tasks: Collection[str],
        yield_to_scheduler: Callable[[], None],
    ) -> Predictor:
        from gevlm.models.object_token.predictor import ObjectTokenPredictor

        return ObjectTokenPredictor(
            model, tokenizer, scene_cache, yield_to_scheduler, supports_multi_target="find" in trained_tasks
        )
