"""Conversion of predictions to the public answer types, in the ids, units and axes of the scene's file."""

import math

import numpy as np

from gevlm.data.coordinate_frame import METERS_PER_UNIT
from gevlm.data.queries import Answer, FoundObject, Query, QuestionAnswer
from gevlm.data.scene import Scene
from gevlm.models.predictions import AnswerPrediction, Prediction

_DEFAULT_REASONS = {
    "found": None,
    "none": "no object fits the description",
    "ambiguous": "several objects fit the description about as well",
}


def build_answer(prediction: Prediction, query: Query, top: int) -> Answer:
    scene, probabilities = prediction.scene, prediction.probabilities
    top_indices = np.argsort(-probabilities, kind="stable")[:top].tolist()
    return Answer(
        objects=[_build_found_object(scene, index, probabilities[index], query) for index in top_indices],
        matches=[scene.ids[index] for index in prediction.match_indices],
        status=prediction.status,
        reason=prediction.reason or _DEFAULT_REASONS[prediction.status],
        landmarks=[
            _build_found_object(scene, index, probability, query)
            for index, probability in prediction.landmark_probabilities.items()
        ],
        frame=scene.file_frame.name,
    )


def build_best_object(prediction: Prediction, query: Query) -> FoundObject | None:
    if (index := prediction.best_index) is None:
        return None
    return _build_found_object(prediction.scene, index, prediction.probabilities[index], query)


def build_question_answer(prediction: AnswerPrediction, query: Query) -> QuestionAnswer:
    scene, confidence = prediction.scene, prediction.confidence
    return QuestionAnswer(
        text=prediction.text,
        objects=[_build_found_object(scene, index, confidence or 0, query) for index in prediction.object_indices],
        confidence=confidence and round(confidence, 5),
        reason=prediction.reason,
        frame=scene.file_frame.name,
    )


def _build_found_object(scene: Scene, index: int, probability: float, query: Query) -> FoundObject:
    frame, distance, bearing = scene.file_frame, None, None
    if query.position is not None:
        x, y = scene.centers[index, :2] - frame.convert_position_from_file(query.position)[:2]
        distance = round(math.hypot(x, y) / METERS_PER_UNIT[frame.units], 5)
        if query.heading is not None:
            bearing = round(math.remainder(frame.convert_yaw_to_file(math.atan2(y, x)) - query.heading % 360, 360), 3)
    center, size = frame.convert_boxes_to_file(scene.centers[index], scene.sizes[index])
    return FoundObject(
        id=scene.ids[index],
        label=scene.labels[index],
        room=scene.get_room(index),
        center=center.tolist(),
        size=size.tolist(),
        probability=round(float(probability), 5),
        yaw=frame.convert_yaw_to_file(scene.yaws[index]),
        axes=frame.compute_box_axes(scene.yaws[index]).round(6).tolist() if frame.up_vector else None,
        distance=distance,
        bearing=bearing,
    )
