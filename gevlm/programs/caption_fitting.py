"""Fitting of the caption scorer to people's descriptions, by maximizing the expected CIDEr of each slot's choice."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

import numpy as np
from jaxtyping import Float

from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.programs.caption_phrases import Phrase, list_candidates
from gevlm.programs.captions import CaptionWeights, render_caption, select_phrase, select_phrases
from gevlm.programs.colors import BASIC_TERMS
from gevlm.text.mentions import split_words

type NgramCounts = Counter[tuple[str, ...]]

_MIN_OBJECTS = 200  # a fit to fewer can be worse than the default weights
_MAX_OBJECTS = 6000  # bounds the time of an export
_L2_PENALTY = 0.1  # on the difference from the initial weights, relative to the sum of the objects' rewards
_WRONG_COLOR_PENALTY = 0.5  # in CIDEr, whose mean is about 1.3; without it, every caption guesses a color
_MAX_ITERATIONS = 40
_MIN_WEIGHT = 0.05  # smaller magnitudes are not stored
_LENGTH_VARIANCE = 36  # of CIDEr-D's Gaussian length penalty


def fit_caption_weights(
    scenes: Mapping[str, Scene], examples: Iterable[Example], initial_weights: CaptionWeights
) -> CaptionWeights:
    """Fit the weights to `examples`, which describe their targets. Too few leave `initial_weights` unchanged."""
    texts_by_target = defaultdict[str, dict[int, list[str]]](dict)
    for example in examples:
        index = scenes[example.scene_id].get_object_index(example.target)
        texts_by_target[example.scene_id].setdefault(index, []).append(example.text)
    if sum(map(len, texts_by_target.values())) < _MIN_OBJECTS:
        return initial_weights
    scene_ids = random.Random(0).sample(sorted(texts_by_target), len(texts_by_target))
    scene_candidates = (list_candidates(scenes[key], list(texts_by_target[key])) for key in scene_ids)
    objects = list(islice(chain.from_iterable(scene_candidates), _MAX_OBJECTS))
    references = [texts for key in scene_ids for texts in texts_by_target[key].values()][:_MAX_OBJECTS]
    scorer, wrong_colors = _CiderScorer(references), list(map(_find_wrong_colors, references))
    weights = dict(initial_weights)
    selections = [select_phrases(candidates, weights) for candidates in objects]
    # One pass of coordinate ascent: a phrase's reward is that of the caption with the other slots' current phrases.
    for slot, options in enumerate(zip(*(candidates.slots for candidates in objects), strict=True)):
        rows, rewards = [row for row, phrases in enumerate(options) if len(phrases) > 1], []
        for row in rows:
            for phrase in options[row]:
                selections[row][slot] = phrase.text
                cider = scorer.score_text(row, render_caption(objects[row].label, *selections[row]))
                rewards.append(cider - _WRONG_COLOR_PENALTY * (phrase.text in wrong_colors[row]))
        if rows:
            weights |= _maximize_expected_reward([options[row] for row in rows], np.array(rewards), weights)
        for row in rows:
            selections[row][slot] = select_phrase(options[row], weights)
    return {name: round(weight, 2) for name, weight in sorted(weights.items()) if abs(weight) >= _MIN_WEIGHT}


def _find_wrong_colors(texts: Sequence[str]) -> set[str]:
    """Return the basic color terms that are not in `texts`, or no term if `texts` give no color."""
    absent_terms = set(BASIC_TERMS).difference(split_words(" ".join(texts).replace("grey", "gray")))
    return absent_terms if len(absent_terms) < len(BASIC_TERMS) else set()


def _maximize_expected_reward(
    options: Sequence[Sequence[Phrase]], rewards: Float[np.ndarray, " phrases"], initial_weights: CaptionWeights
) -> dict[str, float]:
    """Return the weights of a softmax policy over each group of `options`, with L2 regularization."""
    from scipy.optimize import minimize  # slow to import
    from scipy.sparse import csr_array

    rows = [phrase.features for phrase in chain.from_iterable(options)]
    column_by_name = dict[str, int]()
    columns = [column_by_name.setdefault(name, len(column_by_name)) for row in rows for name in row]
    values = [value for row in rows for value in row.values()]
    features = csr_array((values, columns, np.cumsum([0, *map(len, rows)])))
    sizes = np.array(list(map(len, options)))
    starts, prior = sizes.cumsum() - sizes, np.array([initial_weights.get(name, 0.0) for name in column_by_name], float)

    def compute_loss(weights: Float[np.ndarray, " features"]) -> tuple[float, Float[np.ndarray, " features"]]:
        logits, offsets = features @ weights, weights - prior
        probabilities = np.exp(logits - np.maximum.reduceat(logits, starts).repeat(sizes))
        probabilities /= np.add.reduceat(probabilities, starts).repeat(sizes)
        expected_rewards = np.add.reduceat(probabilities * rewards, starts)
        gradient = (probabilities * (rewards - expected_rewards.repeat(sizes))) @ features
        return _L2_PENALTY * offsets @ offsets - expected_rewards.sum(), 2 * _L2_PENALTY * offsets - gradient

    result = minimize(compute_loss, prior, jac=True, method="L-BFGS-B", options={"maxiter": _MAX_ITERATIONS})
    return dict(zip(column_by_name, result.x.tolist(), strict=True))


class _CiderScorer:
    """CIDEr-D. Unlike pycocoevalcap, it indexes each object's `references` once, to score many texts."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        counts = [list(map(_count_ngrams, texts)) for texts in references]
        frequencies = Counter(chain.from_iterable({ngram for row, _ in rows for ngram in row} for rows in counts))
        self._max_squared_idf = math.log(len(references) + 1) ** 2
        self._squared_idfs = {key: math.log((len(references) + 1) / count) ** 2 for key, count in frequencies.items()}
        self._lengths = [[length for _, length in rows] for rows in counts]
        # Per object, maps an n-gram to the index, count and normalized weight of each reference that has it.
        self._postings = [defaultdict[tuple[str, ...], list[tuple[int, int, float]]](list) for _ in counts]
        for rows, postings in zip(counts, self._postings, strict=True):
            for index, (row, _) in enumerate(rows):
                norms = self._compute_norms(row)
                for ngram, count in row.items():
                    postings[ngram].append((index, count, count * self._squared_idfs[ngram] / norms[len(ngram) - 1]))

    def score_text(self, object_index: int, text: str) -> float:
        (counts, length), postings = _count_ngrams(text), self._postings[object_index]
        penalties = [math.exp(-((length - other) ** 2) / 2 / _LENGTH_VARIANCE) for other in self._lengths[object_index]]
        norms = self._compute_norms(counts)
        total = sum(
            min(counts[ngram], count) * weight * penalties[index] / norms[len(ngram) - 1]
            for ngram in filter(postings.__contains__, counts)
            for index, count, weight in postings[ngram]
        )
        return 10 * total / len(norms) / len(penalties)

    def _compute_norms(self, counts: NgramCounts) -> list[float]:
        squares, get_squared_idf = [0.0] * 4, self._squared_idfs.get
        for ngram, count in counts.items():
            squares[len(ngram) - 1] += count * count * get_squared_idf(ngram, self._max_squared_idf)
        return list(map(math.sqrt, squares))


def _count_ngrams(text: str) -> tuple[NgramCounts, int]:
    """Return the counts of the 1- to 4-grams of `text`, and its number of tokens."""
    tokens = ["sos", *re.findall(r"\w+|\S", text.lower())[:30], "eos"]
    shifted = [tokens[start:] for start in range(4)]
    return Counter(chain(*(zip(*shifted[:order], strict=False) for order in range(1, 5)))), len(tokens)
