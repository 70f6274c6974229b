"""Conversion of the pointer model's outputs to predictions."""

import math
from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float

from gevlm.data.scene import Scene
from gevlm.models.pointer.grounding_output import GroundingOutput
from gevlm.models.pointer.inputs import Cardinality
from gevlm.models.predictions import Prediction, Status, select_single_target

_MIN_NONE_PROBABILITY = 1e-9


class _Probabilities(NamedTuple):
    """For stacked packs, every array has a leading axis of packs."""

    targets: Float[np.ndarray, "queries objects"]
    cardinalities: Float[np.ndarray, "queries cardinalities"]
    matches: Float[np.ndarray, "queries objects"]
    landmarks: Float[np.ndarray, "queries landmarks objects"]


def decode_predictions(scenes: Sequence[Scene], outputs: Sequence[GroundingOutput]) -> list[Prediction]:
    """Return one prediction per query of `outputs`, in order. `outputs[i]` is the model's output for `scenes[i]`."""
    return [
        _decode_query(scene, probabilities, row)
        for scene, probabilities in zip(scenes, _copy_probabilities_to_host(outputs), strict=True)
        for row in range(len(probabilities.targets))
    ]


def decode_stacked_predictions(
    scenes: Sequence[Scene], query_counts: Sequence[int], output: GroundingOutput
) -> list[Prediction]:
    """Like `decode_predictions`, for padded packs. Pack `i` has `query_counts[i]` queries about `scenes[i]`."""
    (probabilities,) = _copy_probabilities_to_host([output])
    return [
        _decode_query(scene, probabilities, (pack_index, row))
        for pack_index, (scene, query_count) in enumerate(zip(scenes, query_counts, strict=True))
        for row in range(query_count)
    ]


def build_prediction(
    scene: Scene,
    *,
    target_probabilities: Float[np.ndarray, " objects"],
    cardinality_probabilities: Float[np.ndarray, " cardinalities"],
    match_probabilities: Float[np.ndarray, " objects"],
    landmark_probabilities: Float[np.ndarray, "landmarks objects"],
) -> Prediction:
    """Marginalize over the cardinality, and select the matches. `landmark_probabilities` include the slots' gates."""
    none_probability = cardinality_probabilities[Cardinality.NONE]
    one_probability = cardinality_probabilities[Cardinality.ONE]
    multiple_probability = cardinality_probabilities[Cardinality.MULTIPLE]
    probabilities = one_probability * target_probabilities + multiple_probability * match_probabilities
    best_index = int(probabilities.argmax())
    probability_by_landmark: dict[int, float] = {}
    for slot_probabilities in landmark_probabilities:
        if slot_probabilities.sum() > 0.5 and slot_probabilities.argmax() != best_index:
            probability_by_landmark.setdefault(int(slot_probabilities.argmax()), float(slot_probabilities.max()))

    match_indices: list[int]
    status: Status
    if none_probability > 0.5:
        match_indices, status = [], "none"
    elif multiple_probability > one_probability and (match_probabilities > 0.5).any():
        ranking = np.argsort(-probabilities, kind="stable")
        match_indices, status = ranking[match_probabilities[ranking] > 0.5].tolist(), "found"
    else:
        match_indices, status = select_single_target(probabilities)
    return Prediction(
        scene=scene,
        probabilities=probabilities,
        match_indices=match_indices,
        status=status,
        landmark_probabilities=probability_by_landmark,
        best_index=best_index,
        no_match_nll=-math.log(max(none_probability, _MIN_NONE_PROBABILITY)),
    )


def _decode_query(scene: Scene, probabilities: _Probabilities, query_index: int | tuple[int, int]) -> Prediction:
    objects = slice(len(scene))  # excludes padding
    return build_prediction(
        scene,
        target_probabilities=probabilities.targets[query_index][objects],
        cardinality_probabilities=probabilities.cardinalities[query_index],
        match_probabilities=probabilities.matches[query_index][objects],
        landmark_probabilities=probabilities.landmarks[query_index][:, objects],
    )


def _copy_probabilities_to_host(outputs: Sequence[GroundingOutput]) -> list[_Probabilities]:
    """Use a single transfer, since each transfer waits for the device."""
    tensors = [
        tensor
        for output in outputs
        for tensor in (
            output.object_log_probs.exp(),
            output.cardinality_log_probs.exp(),
            output.match_logits.sigmoid(),
            output.landmark_log_probs.exp() * output.landmark_gate_logits.sigmoid()[..., None],
        )
    ]
    parts = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    arrays = [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]
    return [_Probabilities(*fields) for fields in batched(arrays, len(_Probabilities._fields), strict=True)]
