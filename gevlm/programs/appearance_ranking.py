"""Ranking by appearance of the candidates that a program leaves undecided. The pointer model sees only labels."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from gevlm.models.predictions import Prediction
from gevlm.programs.appearance_index import AppearanceIndex
from gevlm.programs.geometry import Indices
from gevlm.programs.name_index import normalize_phrase
from gevlm.programs.program import Selector

_MIN_MODEL_PROBABILITY = 0.05  # so that a mislabelled object can win
_TEXT_WEIGHT = 0.7
_MIN_MATCH_PROBABILITY = 0.05


def rerank_by_appearance(
    prediction: Prediction, candidates: Indices, target: Selector, text: str, appearances: AppearanceIndex
) -> Prediction:
    """Combine the model's probabilities of `candidates` with how much better `text` fits each than its noun does.

    The result is "found" only if the model alone finds the same object.
    """
    text_logits, noun_logits = appearances.compute_logits([text, normalize_phrase(target.phrase)])[:, candidates]
    name_costs = appearances.match_phrase(target.phrase, is_lenient=True).costs[candidates]
    model_logits = np.log(prediction.probabilities[candidates] + _MIN_MODEL_PROBABILITY)
    probabilities = np.zeros(len(prediction.scene))
    probabilities[candidates] = softmax(model_logits + _TEXT_WEIGHT * (text_logits - noun_logits) - name_costs)
    order = np.argsort(-probabilities, kind="stable")
    is_found = prediction.status == "found" and prediction.match_indices == [order[0]]
    match_count = 1 if is_found else max(1, np.count_nonzero(probabilities >= _MIN_MATCH_PROBABILITY))
    return replace(
        prediction,
        probabilities=probabilities,
        best_index=int(order[0]),
        match_indices=order[:match_count].tolist(),
        status="found" if is_found else "ambiguous",
        reason=None,
    )
