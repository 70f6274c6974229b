"""Grounding in a scene that is too large for one forward pass.

The shortlisted candidates are partitioned into spatial tiles, and the top candidates of each tile are kept. This
repeats until the remaining candidates fit in one tile, which gives the prediction. The earlier tiles only have to
keep the target among their top candidates, so they are screened: scored by an approximation that skips the backbone.
"""

from collections import Counter
from dataclasses import replace
from itertools import batched

import numpy as np

from gevlm.data.scene import Scene
from gevlm.data.subscenes import SUBSCENE_OBJECT_COUNT, find_nearest_points, fits_in_one_pass, partition_objects
from gevlm.models.pointer.mentioned_objects import ObjectIndices, find_mentioned_objects
from gevlm.models.pointer.shortlist import SceneScorer, Shortlist, TileScreener, build_shortlist
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import Prediction
from gevlm.text.labels import normalize_label

_MAX_CANDIDATES_PER_TILE = 24
_MAX_OBJECTS_PER_TILE = 2 * _MAX_CANDIDATES_PER_TILE  # candidates and landmarks
_TOP_K_PER_TILE = 3
_MAX_REFERENCE_CANDIDATES = 8
_TILE_BATCH_SIZE = 12  # bounds the duration of one slice


def ground_in_tiles(scorer: SceneScorer, scene: Scene, utterance: Utterance) -> Prediction:
    """Return a prediction with indices into `scene`. A scene that fits in one pass is a single tile."""
    if fits_in_one_pass(scene):
        return scorer.ground([scene], [utterance])[0].map_to_parent_scene(scene)
    shortlist = build_shortlist(scorer, scene, utterance, find_mentioned_objects(scene, utterance.text))
    candidate_indices, landmark_groups = shortlist.target_indices, shortlist.landmark_groups

    screen_tiles = _build_screener(scorer, scene, utterance, shortlist)
    first_level_tiles: list[ObjectIndices] = []
    while len(candidate_indices) > _MAX_CANDIDATES_PER_TILE:
        tiles, top_indices = [], []
        partitions = partition_objects(scene, candidate_indices, _MAX_CANDIDATES_PER_TILE)
        for batch in batched(partitions, _TILE_BATCH_SIZE, strict=False):
            tiles += [_add_landmarks(scene, partition, landmark_groups) for partition in batch]
            tile_scenes = list(map(scene.select_objects, tiles[-len(batch) :]))
            predictions = (
                screen_tiles(tile_scenes) if screen_tiles else scorer.ground(tile_scenes, [utterance] * len(batch))
            )
            top_indices += [index for prediction in predictions for index in _select_top_candidates(prediction, scene)]
        candidate_indices, first_level_tiles = np.unique(top_indices), first_level_tiles or tiles

    final_tile = _add_context_objects(scene, _add_landmarks(scene, candidate_indices, landmark_groups))
    (prediction,) = scorer.ground_in_subscenes(scene, [final_tile], utterance)
    if not prediction.has_multiple_matches:
        return prediction
    # The text refers to every object that matches it, and only the first level has all candidates. Matches depend on
    # absolute probabilities and not just on the ranking, so the tiles are scored again without screening.
    match_indices = list(prediction.match_indices)
    for batch in batched(first_level_tiles, _TILE_BATCH_SIZE, strict=False):
        for tile_prediction in scorer.ground_in_subscenes(scene, batch, utterance):
            if tile_prediction.status == "found":
                match_indices += tile_prediction.match_indices
    return replace(prediction, match_indices=list(dict.fromkeys(match_indices)))


def _build_screener(
    scorer: SceneScorer, scene: Scene, utterance: Utterance, shortlist: Shortlist
) -> TileScreener | None:
    """Return None if there is only a final tile, or if the scene has point features, which only the backbone reads."""
    candidate_indices = shortlist.target_indices
    if not scorer.build_screener or scene.features is not None or len(candidate_indices) <= _MAX_CANDIDATES_PER_TILE:
        return None
    neighboring_indices = partition_objects(scene, candidate_indices, _MAX_REFERENCE_CANDIDATES)[0]
    reference = scene.select_objects(_add_landmarks(scene, neighboring_indices, shortlist.landmark_groups))
    return scorer.build_screener(reference, utterance)


def _add_landmarks(
    scene: Scene, candidate_indices: ObjectIndices, landmark_groups: list[ObjectIndices]
) -> ObjectIndices:
    """Add each candidate's nearest member of each group.

    Above `_MAX_OBJECTS_PER_TILE`, keep all candidates, and take landmarks round-robin from the groups, nearest first.
    """
    rank_by_index = dict.fromkeys(candidate_indices.tolist(), -1)
    for group in landmark_groups:
        distances, nearest_members = find_nearest_points(scene.centers[candidate_indices], scene.centers[group])
        landmark_indices = group[nearest_members[np.argsort(distances, kind="stable")]].tolist()
        for rank, index in enumerate(dict.fromkeys(landmark_indices)):
            rank_by_index[index] = min(rank, rank_by_index.get(index, rank))
    return np.sort(sorted(rank_by_index, key=rank_by_index.__getitem__)[:_MAX_OBJECTS_PER_TILE])


def _add_context_objects(scene: Scene, tile: ObjectIndices) -> ObjectIndices:
    """Add nearby objects, which the text may refer to without naming them, with a limit on the count per label."""
    selected = set(tile.tolist())
    label_counts = Counter(normalize_label(scene.labels[index]) for index in tile)
    distances, _ = find_nearest_points(scene.centers, scene.centers[tile])
    for index in np.argsort(distances, kind="stable")[: 4 * SUBSCENE_OBJECT_COUNT].tolist():
        if len(selected) >= SUBSCENE_OBJECT_COUNT:
            break
        label = normalize_label(scene.labels[index])
        if index not in selected and label_counts[label] < _MAX_CANDIDATES_PER_TILE:
            selected.add(index)
            label_counts[label] += 1
    return np.array(sorted(selected))


def _select_top_candidates(tile_prediction: Prediction, scene: Scene) -> list[int]:
    """Return the indices into `scene` of the tile's most probable objects."""
    ranking = np.argsort(-tile_prediction.probabilities, kind="stable")[:_TOP_K_PER_TILE]
    return [scene.get_object_index(tile_prediction.scene.ids[index]) for index in ranking]
