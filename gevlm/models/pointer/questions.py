"""A question with its situation, and the part of a scene that grounding both selects."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gevlm.data.evidence import Evidence
from gevlm.data.queries import Query
from gevlm.data.scene import Scene
from gevlm.data.situation import SpeakerPose, split_situation
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.data.subscenes import SUBSCENE_OBJECT_COUNT, crop_scene, fits_in_one_pass
from gevlm.models.pointer.inputs import GenerationSample
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import AnswerPrediction, Prediction


@dataclass(frozen=True)
class Question:
    utterance: Utterance
    situation: Utterance | None  # says where the speaker is, and has the same pose

    @classmethod
    def from_query(cls, scene: Scene, query: Query) -> Self:
        situation, text = (query.situation, query.text) if query.situation else split_situation(query.text)
        utterance = Utterance.from_query(scene, query)
        return cls(replace(utterance, text=text), replace(utterance, text=situation) if situation else None)


@dataclass(frozen=True, kw_only=True)
class QuestionContext:
    """Relations are quadratic in the object count, so a large scene is cropped around the focus and the speaker."""

    question: Question
    prediction: Prediction  # the grounding of the question
    scene: Scene
    focus_indices: list[int]  # in `scene`
    anchor_index: int | None  # the object of `scene` at which the situation puts the speaker

    @classmethod
    def from_predictions(cls, question: Question, prediction: Prediction, situation: Prediction | None) -> Self:
        scene, position, focus_indices = prediction.scene, question.utterance.position, _get_focus_indices(prediction)
        if not fits_in_one_pass(scene):
            focus_indices = focus_indices[:SUBSCENE_OBJECT_COUNT]
        anchor_index = situation.best_index if situation and not position else None
        required_indices = focus_indices if anchor_index is None else [*focus_indices, anchor_index]
        crop_centers = scene.centers[[required_indices[0], required_indices[-1]] if required_indices else [0]]
        if position:
            speaker_point = np.append(position, crop_centers[0, 2])[:3]  # z defaults to the focus's
            crop_centers = np.vstack([crop_centers, speaker_point])
        subscene, indices = crop_scene(scene, required_indices, crop_centers)
        return cls(
            question=question,
            prediction=prediction,
            scene=subscene,
            focus_indices=indices[: len(focus_indices)],
            anchor_index=None if anchor_index is None else indices[-1],
        )

    def build_generation_sample(self, get_relations: Callable[[Scene], SpatialRelations]) -> GenerationSample:
        relations, utterance, pose = get_relations(self.scene), self.question.utterance, None
        if utterance.heading is not None:
            pose = SpeakerPose.from_situation(relations, self.anchor_index, utterance.heading, utterance.position)
        return GenerationSample(prompt=utterance.text, evidence=Evidence(relations, tuple(self.focus_indices), pose))

    def build_answer(self, text: str) -> AnswerPrediction:
        prediction, indices = self.prediction, _get_focus_indices(self.prediction)
        confidence = prediction.probabilities[indices].mean() if indices else math.exp(-prediction.no_match_nll)
        return AnswerPrediction(text=text, scene=prediction.scene, object_indices=indices, confidence=float(confidence))


def _get_focus_indices(prediction: Prediction) -> list[int]:
    return prediction.match_indices[: 1 if prediction.status == "ambiguous" else None]
