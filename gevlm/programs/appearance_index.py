"""Matching of phrases to objects by their image-text embeddings, in addition to their labels."""

from collections.abc import Mapping, Sequence

import numpy as np
from cachetools.func import lru_cache
from jaxtyping import Float

from gevlm.data.appearance import LOGIT_SCALE, EncoderId
from gevlm.data.scene import Scene
from gevlm.models.batch_cache import BatchCache
from gevlm.programs.lexicon import Lexicon
from gevlm.programs.name_index import NameIndex, NameMatch, NameScorer, normalize_phrase

_EMBEDDING_CACHE_SIZE = 4096  # phrases, of 3 kB each
# A margin is a phrase's logit for an object, minus that of the object's best label.
_MIN_MARGIN = -2.5
_CERTAIN_MARGIN = -0.7
_CLEAR_LOGIT = 13.0
_WEAK_LOGIT_COST = 0.4  # per logit below `_CLEAR_LOGIT`
_MAX_COST, _MAX_LENIENT_COST = 2.3, 2.5


class _PhraseEmbedder:
    def __init__(self, encoder_id: EncoderId) -> None:
        from gevlm.models.image_text_encoder import ImageTextEncoder

        self._encoder, self._embeddings = ImageTextEncoder(encoder_id), BatchCache(_EMBEDDING_CACHE_SIZE)

    def embed_phrases(self, phrases: Sequence[str]) -> Float[np.ndarray, "phrases hidden"]:
        return np.array(self._embeddings.get_or_compute_many(phrases, lambda new: [*self._encoder.embed_phrases(new)]))


_get_embedder = lru_cache(maxsize=2)(_PhraseEmbedder)


class AppearanceIndex(NameIndex):
    """A `NameIndex` of a scene that has appearances, in which an object with a wrong label can still match."""

    def __init__(
        self, scorer: NameScorer, name_scores: Sequence[Mapping[str, float]], lexicon: Lexicon, scene: Scene
    ) -> None:
        super().__init__(scorer, name_scores, lexicon)
        assert scene.appearances
        self._encoder_id, self._embeddings = scene.appearances.encoder, scene.appearances.embeddings.astype(np.float32)
        self._label_logits, self._scores = LOGIT_SCALE * scene.appearances.label_similarities, scene.scores

    def compute_logits(self, phrases: Sequence[str]) -> Float[np.ndarray, "phrases objects"]:
        return LOGIT_SCALE * _get_embedder(self._encoder_id).embed_phrases(phrases) @ self._embeddings.T

    def match_phrase(self, phrase: str, is_purpose: bool = False, is_lenient: bool = False) -> NameMatch:
        """A cost approximates the negative log-probability that the object is real and that `phrase` names it."""
        if is_purpose or not (phrase := normalize_phrase(phrase)):
            return super().match_phrase(phrase, is_purpose, is_lenient)
        label_match, (logits,) = super().match_phrase(phrase), self.compute_logits([phrase])
        logits = np.where(
            np.isfinite(label_match.costs), np.maximum(logits, self._label_logits + _CERTAIN_MARGIN), logits
        )
        margins = logits - self._label_logits
        costs = (_CERTAIN_MARGIN - margins).clip(min=0) + _WEAK_LOGIT_COST * (_CLEAR_LOGIT - logits).clip(min=0)
        costs -= np.log(self._scores)
        is_match = (margins >= _MIN_MARGIN) & (costs <= (_MAX_LENIENT_COST if is_lenient else _MAX_COST))
        return NameMatch(logit=label_match.logit, costs=np.where(is_match, costs, np.inf))
