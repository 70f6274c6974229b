"""Grounding in a multi-room scene, given the speaker's position. The speaker's room is a prior, not a filter."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from gevlm.data.floor_plan import find_room_objects
from gevlm.data.scene import Scene
from gevlm.data.subscenes import SUBSCENE_OBJECT_COUNT, find_nearest_objects, find_nearest_points, fits_in_one_pass
from gevlm.models.pointer.mentioned_objects import MentionedObjects, ObjectIndices, find_mentioned_objects
from gevlm.models.pointer.shortlist import SceneScorer, Shortlist, build_shortlist
from gevlm.models.pointer.tiling import ground_in_tiles
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import Prediction, select_single_target
from gevlm.models.speaker_requirements import asks_for_distant_object, find_required_inputs, may_refer_to_speaker

# In nats, like `Prediction.no_match_nll`. Tuned with `python -m benchmarks multi-room --tuning-only`.
_SPEAKER_ROOM_BONUS = 4.0
_MISSING_NAME_PENALTY = 4.5  # exceeds the bonus, so that a mentioned landmark decides between equal scores
_SUFFICIENT_NO_MATCH_NLL = 4.0  # at which no other room is scored

_MAX_OTHER_ROOMS = 4
_NEARBY_OBJECTS_PER_NAME = 24
_LANDMARK_RADIUS = 4.0  # meters


def ground_from_position(scorer: SceneScorer, scene: Scene, utterance: Utterance) -> Prediction:
    """Return the prediction of the room that best matches the text, with indices into `scene`."""
    assert utterance.position is not None
    if (speaker_room := find_room_objects(scene, utterance.position)) is None:
        return ground_in_tiles(scorer, scene, utterance)
    mentions = find_mentioned_objects(scene, utterance.text)
    without_position = replace(utterance, position=None)
    # A position that the text does not use only adds noise to the scores within a room.
    room_utterance = utterance if may_refer_to_speaker(utterance.text) else without_position
    (prediction,) = scorer.ground_in_subscenes(scene, [speaker_room], room_utterance)
    if len(speaker_room) == len(scene):
        return prediction
    is_resolved = prediction.status != "none" and not mentions.count_missing_groups(speaker_room)
    if find_required_inputs(utterance.text):  # scores for "nearest me" are not comparable between rooms
        return prediction if is_resolved else _ground_near_speaker(scorer, scene, utterance, mentions)

    if not is_resolved or not mentions.groups or prediction.no_match_nll < _SUFFICIENT_NO_MATCH_NLL:
        shortlist = build_shortlist(scorer, scene, without_position, mentions)
        rooms = list(_find_other_rooms(scene, speaker_room, shortlist, axis_count=len(utterance.position)))
        room_predictions = scorer.ground_in_subscenes(scene, rooms, without_position)
        room_scores = np.array(
            [_score_room(other, room, mentions) for other, room in zip(room_predictions, rooms, strict=True)]
        )
        if room_scores.max(initial=-np.inf) > _score_room(prediction, speaker_room, mentions) + _SPEAKER_ROOM_BONUS:
            prediction = _mix_predictions(room_predictions, room_scores)
    if prediction.status == "none":  # the target may be in an unscored room, or in another room than its landmark
        scene_prediction = ground_in_tiles(scorer, scene, without_position)
        return prediction if scene_prediction.status == "none" else scene_prediction
    if prediction.has_multiple_matches or mentions.may_be_plural:
        scene_prediction = ground_in_tiles(scorer, scene, without_position)
        if scene_prediction.has_multiple_matches:
            return _merge_matches(prediction, scene_prediction)
    return prediction


def _ground_near_speaker(
    scorer: SceneScorer, scene: Scene, utterance: Utterance, mentions: MentionedObjects
) -> Prediction:
    """Ground among the nearest objects of each mentioned name, and fall back on the entire scene."""
    if mentions.groups and not fits_in_one_pass(scene) and not asks_for_distant_object(utterance.text):
        room_frame = scene.room_frame
        gaps = room_frame.compute_horizontal_gaps(room_frame.transform_to_room(np.array(utterance.position)))
        nearby_groups = [
            group[np.argsort(gaps[group], kind="stable")[:_NEARBY_OBJECTS_PER_NAME]] for group in mentions.groups
        ]
        prediction = ground_in_tiles(scorer, scene.select_objects(np.unique(np.concatenate(nearby_groups))), utterance)
        if prediction.status != "none":
            return prediction.map_to_parent_scene(scene)
    return ground_in_tiles(scorer, scene, utterance)


def _score_room(prediction: Prediction, room: ObjectIndices, mentions: MentionedObjects) -> float:
    if prediction.status == "none":
        return -np.inf
    return prediction.no_match_nll - _MISSING_NAME_PENALTY * mentions.count_missing_groups(room)


def _mix_predictions(predictions: list[Prediction], room_scores: Float[np.ndarray, " rooms"]) -> Prediction:
    """Weight `predictions` by the softmax of `room_scores`, so that two equal rooms give the status `ambiguous`."""
    top_prediction = predictions[room_scores.argmax()]
    if top_prediction.has_multiple_matches:
        return top_prediction
    weights = np.exp(room_scores - room_scores.max())
    probabilities = weights / weights.sum() @ np.array([prediction.probabilities for prediction in predictions])
    match_indices, status = select_single_target(probabilities)
    best_index = int(probabilities.argmax())
    landmark_probabilities = next(
        (other.landmark_probabilities for other in (top_prediction, *predictions) if other.best_index == best_index), {}
    )
    return replace(
        top_prediction,
        probabilities=probabilities,
        match_indices=match_indices,
        status=status,
        landmark_probabilities=landmark_probabilities,
        best_index=best_index,
    )


def _find_other_rooms(
    scene: Scene, speaker_room: ObjectIndices, shortlist: Shortlist, axis_count: int
) -> Iterator[ObjectIndices]:
    """Yield the rooms of the candidates with the highest label logits and the nearest landmarks.

    `axis_count` is 3 to distinguish rooms by height too, and otherwise 2.
    """
    candidate_indices = np.setdiff1d(shortlist.target_indices, speaker_room)
    priorities = shortlist.target_logits[candidate_indices].astype(float)
    for group in shortlist.landmark_groups:
        distances, _ = find_nearest_points(scene.centers[candidate_indices], scene.centers[group])
        priorities -= _MISSING_NAME_PENALTY * (distances / _LANDMARK_RADIUS).clip(max=1) ** 2
    candidate_indices = candidate_indices[np.argsort(-priorities, kind="stable")]
    for _ in range(_MAX_OTHER_ROOMS):
        if not len(candidate_indices):
            return
        top_index = candidate_indices[0]
        room = find_room_objects(scene, tuple(scene.centers[top_index, :axis_count]))
        if room is None or top_index not in room:
            room = find_nearest_objects(scene, scene.centers[[top_index]], SUBSCENE_OBJECT_COUNT)
        yield room
        candidate_indices = candidate_indices[~np.isin(candidate_indices, room)]


def _merge_matches(room_prediction: Prediction, scene_prediction: Prediction) -> Prediction:
    """Append the matches of `scene_prediction` to those of `room_prediction`."""
    room_matches, scene_matches = room_prediction.match_indices, scene_prediction.match_indices
    if room_prediction.status != "found":
        room_matches = [index for index in room_matches if index in scene_matches]
    probabilities = room_prediction.probabilities.copy()
    probabilities[scene_matches] = np.maximum(probabilities, scene_prediction.probabilities)[scene_matches]
    match_indices = list(dict.fromkeys([*room_matches, *scene_matches]))
    return replace(room_prediction, probabilities=probabilities, match_indices=match_indices, status="found")
