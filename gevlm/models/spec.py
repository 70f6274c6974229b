"""The interface between an architecture and the rest of gevlm. Does not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gevlm.models.capabilities import InferenceCapabilities
from gevlm.models.config import ModelConfig

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

    from gevlm.models.base import GroundingModel
    from gevlm.models.loss import LossOutput
    from gevlm.models.packs import PackDataset, TrainingPack
    from gevlm.models.predictions import Predictor
    from gevlm.models.scene_cache import SceneCache
    from gevlm.models.tokenizer import TextTokenizer
    from gevlm.training_data.corpus import Corpus


class PaddedPackSize(NamedTuple):
    """The size of one pack in a micro-batch of several, for the memory estimate."""

    token_count: int
    readout_bytes: int  # the peak of the activations of the readout, without vocabulary logits
    answer_token_count: int  # each has logits over the vocabulary


class ModelSpec[ConfigT: ModelConfig, ModelT: GroundingModel](ABC):
    """Everything that training, evaluation and inference need from one architecture.

    To add an architecture, create a package with a subclass of this class, and add an instance to
    `gevlm.models.registry.MODEL_SPECS`. Import torch only inside the methods, so that configs load without it.

    Attributes:
        config_class: The architecture's config. The default of its `architecture` field is the registry key.
        train_options: The `TrainConfig` fields that apply only to this architecture.
        trains_on_proposals: Whether the default object set is the store's proposals instead of the ground truth.
        uses_landmark_labels: Whether a dataset from `gevlm annotate` adds landmark labels to its source dataset. If
            False, it is its own entry of `Corpus.datasets`, whose object ids must be those of the run's object set.
        generates_descriptions: Whether the dataset generates text, and so can fine-tune on scenes that have none.
        requires_features_for_all_scenes: Whether a scene without point features is an error when others have them.
        attention_span: The typical number of keys that an attention block gathers, for the memory estimate.
        has_static_shapes: Whether `collate_packs` pads to a few shapes, for which `compute_loss` compiles to one graph.
    """

    config_class: type[ConfigT]
    train_options: tuple[str, ...]
    trains_on_proposals: bool
    uses_landmark_labels: bool
    generates_descriptions: bool
    requires_features_for_all_scenes: bool
    attention_span: int
    has_static_shapes: bool = False

    @abstractmethod
    def estimate_pack_tokens(self, pack_size: int) -> int:
        """Return the typical sequence length of a pack, for the memory estimate."""

    def estimate_padded_pack_size(self, config: ConfigT, pack_size: int) -> PaddedPackSize | None:
        """Return a pack's size after `collate_packs`, or None if the architecture takes one pack per micro-batch."""
        return None

    def collate_packs(self, config: ConfigT, packs: Sequence[TrainingPack]) -> TrainingPack:
        """Combine `packs` into one micro-batch, without importing torch. It is also called on a single pack.

        An architecture that accepts several packs overrides this method and `estimate_padded_pack_size`.
        """
        (pack,) = packs
        return pack

    def fit_config(self, config: ConfigT, corpus: Corpus) -> ConfigT:
        """Return `config` with the fields that a new model derives from its training data."""
        return config

    @abstractmethod
    def get_capabilities(self, config: ConfigT) -> InferenceCapabilities:
        """Return the viewpoint inputs that a model with `config` uses."""

    @abstractmethod
    def build_model(
        self, config: ConfigT, backbone: Any, untied_head: Float[Tensor, "vocabulary hidden"] | None
    ) -> ModelT:
        """Add a randomly initialized readout to `backbone`. `untied_head` is None if the LM head is tied."""

    @abstractmethod
    def compute_loss(self, model: ModelT, pack: TrainingPack, dace_temperature: float) -> LossOutput:
        """Run the forward pass on a micro-batch that is on the model's device, and return its summed loss."""

    @abstractmethod
    def build_dataset(
        self,
        corpus: Corpus,
        config: ConfigT,
        tokenizer: TextTokenizer,
        *,
        pack_size: int,
        seed: int,
        max_sequence_length: int,
    ) -> PackDataset:
        """Build the training dataset. The architecture defines the unit of `pack_size`, such as tokens or rows.

        Raises:
            InputError: If `corpus` cannot be trained on.
        """

    @abstractmethod
    def build_validation_packs(
        self, corpus: Corpus, config: ConfigT, tokenizer: TextTokenizer, *, examples_per_scene: int
    ) -> list[TrainingPack]:
        """Build fixed packs from a held-out `corpus` that has at most `examples_per_scene` examples per scene."""

    @abstractmethod
    def build_predictor(
        self,
        model: ModelT,
        tokenizer: TextTokenizer,
        scene_cache: SceneCache,
        *,
        trained_tasks: Collection[str],
        yield_to_scheduler: Callable[[], None],
    ) -> Predictor:
        """Build the inference interface of `model`.

        Args:
            model: The model, in evaluation mode and on its device.
            tokenizer: The backbone's tokenizer.
            scene_cache: Holds this model's encoded scenes.
            trained_tasks: The `Example.task` values in the model's training data.
            yield_to_scheduler: To be called between bounded units of work, so a server can interleave requests.
        """
