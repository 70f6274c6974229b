"""Conversion of a program's result to a `Prediction`, alone or as a check on the model's prediction."""

from dataclasses import replace

import numpy as np

from gevlm.data.scene import Scene
from gevlm.models.pointer.mentioned_objects import find_mentioned_objects
from gevlm.models.predictions import Prediction
from gevlm.programs.commands import CommandResult

_MAX_PROBABILITY = 0.99  # a right parse does not guarantee right labels and boxes
_MIN_PROBABILITY = 0.5


def build_prediction(result: CommandResult, scene: Scene) -> Prediction:
    """Convert a result whose verdict is "found". The other objects with the same label are the next candidates."""
    best_index = int(result.indices[0])
    probability = float(np.clip(result.probability, _MIN_PROBABILITY, _MAX_PROBABILITY))
    has_same_label = np.array(scene.labels) == scene.labels[best_index]
    probabilities = has_same_label * (1 - probability) / has_same_label.sum()
    probabilities[result.indices] = probability
    return Prediction(
        scene=scene,
        probabilities=probabilities,
        match_indices=result.indices.tolist(),
        status="found",
        landmark_probabilities=dict.fromkeys(result.landmark_indices, probability),
        best_index=best_index,
    )


def verify_prediction(prediction: Prediction, result: CommandResult, text: str) -> Prediction:
    """Correct the status and the matches of the model's `prediction` for `text`. `result` has the same scene."""
    probabilities, candidates = prediction.probabilities, result.indices.tolist()
    match result.verdict:
        case "none":
            return replace(
                prediction,
                probabilities=probabilities * (1 - min(result.probability, _MAX_PROBABILITY)),
                match_indices=[],
                status="none",
                reason=result.reason,
                landmark_probabilities={},
            )
        case "ambiguous":
            match_indices = sorted(candidates, key=lambda index: -probabilities[index])
            return replace(prediction, match_indices=match_indices, status="ambiguous", reason=result.reason)
        case "unparsed" if prediction.status == "found" and _mentions_best_object(prediction, text):
            return prediction
        case "doubtful" | "unparsed":
            return replace(
                prediction, status="none" if prediction.status == "none" else "ambiguous", reason=result.reason
            )
    if prediction.status == "none":
        return replace(prediction, reason=result.reason)
    if set(prediction.match_indices).issubset(candidates):
        return prediction
    reason = result.reason or "the most probable object contradicts part of the description"
    return replace(prediction, status="ambiguous", reason=reason)


def _mentions_best_object(prediction: Prediction, text: str) -> bool:
    return any(prediction.best_index in group for group in find_mentioned_objects(prediction.scene, text).groups)
