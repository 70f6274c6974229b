"""Matching of phrases to the labels or room names of one scene."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float

from gevlm.models.batch_cache import BatchCache
from gevlm.programs.lexicon import Lexicon, make_phrase_key
from gevlm.programs.matcher import LabelMatcher
from gevlm.text.labels import pluralize_noun

MIN_CONFIDENT_SCORE = 0.3  # of a detection
_MIN_SCORE_RATIO = 0.5  # of a confident name's score to the best score of its object
_MIN_NAME_LOGIT = 0.0  # a lower value accepts more synonyms, but also `dumbbell` for "kettlebell"
_MIN_PURPOSE_LOGIT = -3.5  # a purpose is vaguer than a name
_PLAUSIBILITY_MARGIN = 1.5  # a name this far below its threshold is neither a match nor a certain mismatch
_TIE_MARGIN = 0.7  # names whose logits are this close to the best one also match
_EMBEDDING_CACHE_SIZE = 16_384  # texts, of 1.5 kB each
_MATCH_CACHE_SIZE = 32  # phrases per scene
_PHRASE_BATCH_SIZE = 32


@dataclass(frozen=True, kw_only=True)
class NameMatch:
    logit: float  # of the best name, whether or not it matches
    costs: Float[np.ndarray, " objects"]  # 0 for the best names, 1 for a subtype, and inf for no match

    @property
    def is_found(self) -> bool:
        return bool(np.isfinite(self.costs).any())


class NameScorer(Protocol):
    def compute_logits(
        self, phrases: Sequence[str], names: Sequence[str], is_purpose: bool = False
    ) -> Float[np.ndarray, "phrases names"]:
        """Return the logit that each phrase refers to each name."""

    def prefetch_texts(self, texts: Sequence[str]) -> None:
        """Prepare, in one batch, for `compute_logits` calls that have `texts` as phrases or names."""


class CachingNameScorer:
    """A thread-safe `NameScorer` that keeps the embeddings of recent texts."""

    def __init__(self, matcher: LabelMatcher) -> None:
        self._matcher, self._embeddings = matcher, BatchCache(_EMBEDDING_CACHE_SIZE)

    @torch.inference_mode()
    def compute_logits(
        self, phrases: Sequence[str], names: Sequence[str], is_purpose: bool = False
    ) -> Float[np.ndarray, "phrases names"]:
        embeddings = torch.stack(self._embed_texts([*phrases, *names]))
        phrase_embeddings, name_embeddings = embeddings.split([len(phrases), len(names)])
        phrase_batches = batched(phrases, _PHRASE_BATCH_SIZE, strict=False)
        logits = [
            self._matcher(batch, batch_embeddings, [is_purpose] * len(batch), names, name_embeddings)
            for batch, batch_embeddings in zip(phrase_batches, phrase_embeddings.split(_PHRASE_BATCH_SIZE), strict=True)
        ]
        return torch.cat(logits).numpy()

    @torch.inference_mode()
    def prefetch_texts(self, texts: Sequence[str]) -> None:
        self._embed_texts(texts)

    def _embed_texts(self, texts: Sequence[str]) -> list[Float[torch.Tensor, " hidden"]]:
        return self._embeddings.get_or_compute_many(texts, lambda new: list(map(torch.clone, self._matcher.embed(new))))


class NameIndex:
    """Matches phrases to the names of objects.

    Args:
        name_scores: For each object, the score of each of its names. One with no name matches nothing.
    """

    def __init__(self, scorer: NameScorer, name_scores: Sequence[Mapping[str, float]], lexicon: Lexicon) -> None:
        self._scorer, self._lexicon, self._object_count = scorer, lexicon, len(name_scores)
        rows = [
            (object_index, normalized_name, score >= max(MIN_CONFIDENT_SCORE, _MIN_SCORE_RATIO * max(scores.values())))
            for object_index, scores in enumerate(name_scores)
            for name, score in scores.items()
            if (normalized_name := normalize_phrase(name))
        ]
        names, self._row_name_indices = np.unique(np.array([row[1] for row in rows], object), return_inverse=True)
        self._row_object_indices = np.array([row[0] for row in rows], int)
        self._is_confident_row = np.array([row[2] for row in rows], bool)
        self.names: list[str] = names.tolist()
        self._plurals, self._keys = list(map(pluralize_noun, self.names)), list(map(make_phrase_key, self.names))
        self._logits_by_phrase = BatchCache(_MATCH_CACHE_SIZE)

    def has_name(self, phrase: str) -> bool:
        """Return whether `phrase` is one of the names, in the singular or the plural."""
        return make_phrase_key(normalize_phrase(phrase)) in self._keys

    def match_phrase(self, phrase: str, is_purpose: bool = False, is_lenient: bool = False) -> NameMatch:
        """Match the best names, and the subtypes of the phrase: "chair" also matches `office chair`.

        If `is_lenient`, match every plausible name instead, whatever its score.
        """
        phrase = normalize_phrase(phrase)
        if not (phrase and self.names):
            return NameMatch(logit=-np.inf, costs=np.full(self._object_count, np.inf))
        logits = self._logits_by_phrase.get_or_compute(
            (phrase, is_purpose), partial(self._compute_logits, phrase, is_purpose)
        )
        min_logit, suffix = _MIN_PURPOSE_LOGIT if is_purpose else _MIN_NAME_LOGIT, f" {pluralize_noun(phrase)}"
        is_subtype = np.array([plural.endswith(suffix) for plural in self._plurals])
        is_best = logits >= logits.max() - (0 if is_purpose else _TIE_MARGIN)
        if is_lenient:
            costs = np.where((logits > min_logit - _PLAUSIBILITY_MARGIN) | is_subtype, ~is_best, np.inf)
        else:
            costs = np.select([logits <= min_logit, is_best, is_subtype], [np.inf, 0, 1], np.inf)
        row_costs = np.where(self._is_confident_row | is_lenient, costs[self._row_name_indices], np.inf)
        object_costs = np.full(self._object_count, np.inf)
        np.minimum.at(object_costs, self._row_object_indices, row_costs)
        return NameMatch(logit=float(logits.max()), costs=object_costs)

    def _compute_logits(self, phrase: str, is_purpose: bool) -> Float[np.ndarray, " names"]:
        logits = self._scorer.compute_logits([phrase], self.names, is_purpose)[0]
        if is_purpose:
            return logits
        logits = self._lexicon.correct_logits(phrase, self._keys, logits)
        if identifiers := _find_identifiers(phrase):  # "aisle 3" is not `aisle 4`
            logits[[_find_identifiers(name) not in (identifiers, set()) for name in self.names]] = -np.inf
        return logits


def normalize_phrase(phrase: str) -> str:
    return " ".join(re.sub(r"[-_]", " ", phrase).lower().split())


def _find_identifiers(name: str) -> set[str]:
    """Return the numbers in `name`, and a final single letter."""
    return set(re.findall(r"\d+|(?<= )[a-z]$", name))
