"""Hyperparameters of the pointer architecture."""

from typing import Literal

from gevlm.models.config import ModelConfig
from gevlm.models.pointer.answer_vocabulary import AnswerVocabulary


class PointerConfig(ModelConfig):
    """The field names and defaults are part of the model format; a change needs a step in `models/migrations.py`."""

    architecture: Literal["pointer"] = "pointer"
    text_hidden_size: int = 192  # of the slot encoder
    object_hidden_size: int = 96  # of each object's features in the relation scorer
    pair_hidden_size: int = 48  # of each object pair's features in the relation scorer
    dropout: float = 0.1  # in the readout
    label_noise_probability: float = 0.0  # that a pack without detector noise gets a simulated classifier's labels
    answer_vocabulary: AnswerVocabulary | None = None  # of the answering head; without one, answers are generated
