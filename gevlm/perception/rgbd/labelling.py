"""Zero-shot labels, from an object's embedding and its metric size."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gevlm.data.appearance import LOGIT_SCALE, EncoderId
from gevlm.perception.rgbd.vocabulary import LabelVocabulary
from gevlm.readers.object_table import OTHER_LABEL_RANKS

UNKNOWN_LABEL = "object"
_LENGTH_TOLERANCE = 0.35  # of the log of the ratio to the typical length
# Logits per squared excess over that. Occlusion makes an object shorter, but nothing makes it longer.
_LONGER_WEIGHT, _SHORTER_WEIGHT = 5.0, 3.0
_RARE_LABEL_PENALTY = 1.0  # SigLIP's logits have no class prior, so a specific name otherwise beats a common one
_MAX_LOGIT_GAP = 2.0  # between a reported label and the best of all labels
_UNKNOWN_LENGTH_PENALTY = 0.6  # in logits


@dataclass(frozen=True, kw_only=True)
class LabelRanking:
    label: str
    logit: float  # of the best label, whether or not it is selectable
    alternatives: list[tuple[str, float]]  # each with its probability relative to that of `label`


@dataclass(frozen=True, kw_only=True)
class Labeller:
    vocabulary: LabelVocabulary
    embeddings: Float[np.ndarray, "labels hidden"]
    encoder_id: EncoderId

    def rank_labels(self, embedding: Float[np.ndarray, " hidden"], length: float) -> LabelRanking:
        """`length` is the object's longest visible side, in meters."""
        log_ratios = np.log(length / self.vocabulary.lengths)
        weights = np.where(log_ratios > 0, _LONGER_WEIGHT, _SHORTER_WEIGHT)
        penalties = weights * (np.abs(log_ratios) - _LENGTH_TOLERANCE).clip(min=0) ** 2
        logits = LOGIT_SCALE * (self.embeddings @ embedding) - np.nan_to_num(penalties, nan=_UNKNOWN_LENGTH_PENALTY)
        logits -= _RARE_LABEL_PENALTY * ~self.vocabulary.is_common
        indices = np.flatnonzero(self.vocabulary.is_selectable & (logits >= logits.max() - _MAX_LOGIT_GAP))
        if not len(indices):
            return LabelRanking(label=UNKNOWN_LABEL, logit=float(logits.max()), alternatives=[])
        best, *others = indices[np.argsort(-logits[indices], kind="stable")][: 1 + len(OTHER_LABEL_RANKS)]
        labels = self.vocabulary.labels
        alternatives = [(labels[index], float(np.exp(logits[index] - logits[best]))) for index in others]
        return LabelRanking(label=labels[best], logit=float(logits.max()), alternatives=alternatives)
