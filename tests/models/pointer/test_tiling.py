"""Scenes that are too large for one forward pass."""

import math
import random
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from gevlm import Grounder, Query, Scene
from gevlm.data.floor_plan import find_room_objects
from gevlm.data.scene import MAX_OBJECTS, ObjectFeatures
from gevlm.data.subscenes import SUBSCENE_OBJECT_COUNT, fits_in_one_pass, partition_objects
from gevlm.models.pointer import predictor as predictor_module
from gevlm.models.pointer.shortlist import SceneScorer
from gevlm.models.pointer.tiling import ground_in_tiles
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import Prediction, select_single_target
from gevlm.models.serialization import load_model
from gevlm.synthetic.rooms import generate_clean_room
from tests.support.helpers import transform_scene
from tests.support.scene_joining import join_scenes_in_grid

ROOMS = [generate_clean_room(random.Random(seed)) for seed in range(11)]
FORKLIFT_INDEX = MAX_OBJECTS - 1


@pytest.fixture(scope="module")
def warehouse():
    """A grid of pallets, one of them red, followed by one forklift."""
    placements = [("pallet", 2 * (index % 70), 2 * (index // 70)) for index in range(FORKLIFT_INDEX)]
    placements.append(("forklift", 60.9, 40))
    box_fields = {"z": 0.5, "size_x": 1, "size_y": 1, "size_z": 1}
    rows = [{"label": label, "x": x, "y": y} | box_fields for label, x, y in placements]
    rows[777] |= {"red": 255, "green": 0, "blue": 0}
    return Scene.from_rows(rows)


def drop_labels(scene, labels):
    return scene.select_objects([index for index, label in enumerate(scene.labels) if label not in labels])


def select_room(joined_scene, room_index):
    return joined_scene.select_objects(
        [index for index, object_id in enumerate(joined_scene.ids) if object_id.startswith(f"{room_index}-")]
    )


def compute_room_center(joined_scene, room_index):
    return tuple(select_room(joined_scene, room_index).centers.mean(0)[:2])


def compute_forklift_distances(scene):
    return np.linalg.norm(scene.centers - scene.centers[scene.labels.index("forklift")], axis=1)


def build_oracle_scorer(score_objects, is_plural=False):
    """Return a scorer that matches the pallet with the highest `score_objects(scene)`, or all if `is_plural`."""

    def predict(scene):
        assert fits_in_one_pass(scene)
        is_pallet = np.array(scene.labels) == "pallet"
        scores = np.where(is_pallet, score_objects(scene), -np.inf)
        weights = np.exp(50 * (scores - scores.max()))
        match_indices, status = select_single_target(weights)
        return Prediction(
            scene=scene,
            probabilities=weights / weights.sum(),
            match_indices=np.flatnonzero(is_pallet).tolist() if is_plural else match_indices,
            status="found" if is_plural else status,
            landmark_probabilities={},
            best_index=int(weights.argmax()),
        )

    return SceneScorer(
        ground=lambda scenes, _: list(map(predict, scenes)),
        score_labels=lambda scene, _: 10.0 * (np.array([scene.labels]) == "pallet"),
        build_screener=lambda *_: lambda tiles: list(map(predict, tiles)),
    )


@pytest.mark.parametrize(
    ("text", "score_objects"),
    [
        ("the pallet nearest the forklift", lambda scene: -compute_forklift_distances(scene)),
        ("the pallet farthest from the Forklifts", compute_forklift_distances),
        ("the skid farthest from the forklift", compute_forklift_distances),  # only the label logits select the pallets
        ("the red one", lambda scene: np.nan_to_num(scene.colors[:, 0]) / 255),
    ],
)
def test_tiling_finds_the_top_scoring_object_of_the_entire_scene(warehouse, text, score_objects):
    prediction = ground_in_tiles(build_oracle_scorer(score_objects), warehouse, Utterance(text))
    assert prediction.match_indices == [score_objects(warehouse)[:FORKLIFT_INDEX].argmax()]


def test_plural_matches_in_all_tiles(warehouse):
    scorer = build_oracle_scorer(lambda scene: 0, is_plural=True)
    prediction = ground_in_tiles(scorer, warehouse, Utterance("all the pallets"))
    assert sorted(prediction.match_indices) == list(range(FORKLIFT_INDEX))


@torch.inference_mode()
def test_shortlist_label_logits_equal_those_of_the_forward_pass(model_bundle, office_scene, monkeypatch):
    predictor, relation_scorer = Grounder(model_bundle)._predictor, model_bundle.model.readout.relation_scorer
    scene = replace(office_scene.select_objects([1, 4, 11]), scores=np.array([0.9, 0.5, 0.2]))
    match_object_labels = Mock(wraps=relation_scorer.match_object_labels)
    monkeypatch.setattr(relation_scorer, "match_object_labels", match_object_labels)
    predictor.ground([scene], [Query(text="the seat by the desk")])
    expected = match_object_labels(*match_object_labels.call_args.args).logits[0, 0]
    actual = predictor._create_scene_scorer({}).score_labels(scene, Utterance("the seat by the desk"))[0]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@torch.inference_mode()
def test_screening_equals_exact_scoring_if_the_reference_has_the_tiles_slots_and_states(
    model_bundle, office_scene, monkeypatch
):
    model, utterance = model_bundle.model, Utterance("the chair on the left", heading=1.0, position=(1.0, 1.0))
    compute_features = model.compute_scene_features
    monkeypatch.setattr(
        model, "compute_scene_features", lambda scene, states: compute_features(scene, states.mean(0).expand_as(states))
    )
    scorer = Grounder(model_bundle)._predictor._create_scene_scorer({})
    (expected,) = scorer.ground([office_scene], [utterance])
    monkeypatch.setattr(model, "compute_scene_features", compute_features)
    screen_tiles = scorer.build_screener(office_scene, utterance)
    tiles = [office_scene, office_scene.select_objects([1, 4, 11]), ROOMS[0]]  # different sizes and labels
    predictions = screen_tiles(tiles)
    np.testing.assert_allclose(predictions[0].probabilities, expected.probabilities, atol=1e-4)
    for tile, prediction in zip(tiles, predictions, strict=True):
        np.testing.assert_allclose(prediction.probabilities, screen_tiles([tile])[0].probabilities, atol=1e-4)


@torch.inference_mode()
def test_label_logits_of_batched_utterances_equal_those_of_single_ones(grounder, office_scene):
    utterances = [Utterance("the seat by the desk"), Utterance("a lamp")]
    batching_scorer = grounder._predictor._create_scene_scorer({office_scene: utterances})
    for utterance in utterances:
        expected = grounder._predictor._create_scene_scorer({}).score_labels(office_scene, utterance)
        np.testing.assert_allclose(batching_scorer.score_labels(office_scene, utterance), expected, atol=1e-3)


@pytest.mark.parametrize("has_point_features", [False, True])
def test_tiles_are_screened_unless_the_scene_has_point_features(warehouse, has_point_features):
    scene = warehouse.select_objects(range(200))
    if has_point_features:
        scene = replace(scene, features=ObjectFeatures("test", np.ones((len(scene), 4), np.float32)))
    oracle = build_oracle_scorer(lambda tile: tile.centers[:, 0] + tile.centers[:, 1] / 10)
    ground = Mock(wraps=oracle.ground)
    prediction = ground_in_tiles(replace(oracle, ground=ground), scene, Utterance("the last pallet"))
    assert prediction.best_index == 139
    exact_tile_count = sum(len(call.args[0]) for call in ground.call_args_list)
    assert (exact_tile_count > 1) == has_point_features


def test_partition_contains_each_object_once(warehouse):
    partitions = partition_objects(warehouse, np.arange(1000), 48)
    assert (len(partitions), max(map(len, partitions))) == (21, 48)
    assert sorted(np.concatenate(partitions)) == list(range(1000))


@pytest.mark.parametrize(("missing_labels", "gap"), [((), 0), (("floor",), 0), (("floor", "wall"), 3)])
def test_room_at_a_position_excludes_adjacent_rooms(missing_labels, gap):
    scene = transform_scene(drop_labels(join_scenes_in_grid(ROOMS, gap), missing_labels), 0.7, (100, 0, 0))
    for room_index, room in enumerate(ROOMS):
        actual_room = scene.select_objects(find_room_objects(scene, compute_room_center(scene, room_index)))
        actual_ids = set(drop_labels(actual_room, ("wall", "floor")).ids)
        expected_ids = {f"{room_index}-{object_id}" for object_id in drop_labels(room, ("wall", "floor")).ids}
        assert len(actual_ids ^ expected_ids) <= 0.1 * len(expected_ids)


def test_window_behind_its_wall_stays_in_its_room_although_another_floor_is_nearer():
    boxes = [
        ("floor", 2, 4),
        ("table", 3.5, 1),
        ("wall", 4.5, 1),
        ("window", 5.1, 0.2),
        ("floor", 7.5, 4),
        ("bed", 7, 2),
    ]
    box_fields = {"y": 0, "z": 0.5, "size_y": 3, "size_z": 1}
    rows = [{"label": label, "x": x, "size_x": size_x} | box_fields for label, x, size_x in boxes]
    scene = Scene.from_rows(rows, units="m", up="z")
    assert [find_room_objects(scene, (x, 0)).tolist() for x in (2, 8)] == [[0, 1, 2, 3], [4, 5]]


def test_position_height_selects_the_story():
    two_rooms = join_scenes_in_grid(ROOMS[:1] * 2, 0)
    story_size = len(two_rooms) // 2
    lower_centers = two_rooms.centers[:story_size]
    house = replace(two_rooms, centers=np.vstack([lower_centers, lower_centers + np.array([0, 0, 2.8])]))
    x, y = compute_room_center(house, 0)
    assert find_room_objects(house, (x, y, 1.5)).tolist() == list(range(story_size))
    assert find_room_objects(house, (x, y, 4.3)).tolist() == list(range(story_size, 2 * story_size))


def test_room_in_a_multi_room_scene_gives_the_same_answer_as_in_isolation(grounder):
    scene = join_scenes_in_grid(ROOMS, 1)
    room, position = select_room(scene, 4), compute_room_center(scene, 4)
    text = f"the {drop_labels(room, ('wall', 'floor')).labels[0]} nearest me"
    assert grounder.ground(scene, text, position=position) == grounder.ground(room, text, position=position)


def test_grounding_in_a_maximum_size_scene_ranks_every_object(warehouse):
    pointer_grounder = Grounder(load_model("builtin")._replace(interpreter_directory=None))
    answer = pointer_grounder.ground(warehouse, "the forklift", top=MAX_OBJECTS)
    assert len({candidate.id for candidate in answer.objects}) == MAX_OBJECTS
    assert answer.objects[0].id == warehouse.ids[FORKLIFT_INDEX]


def test_caption_in_a_large_scene_equals_that_in_the_objects_neighborhood(grounder, warehouse):
    nearest_indices = np.argsort(compute_forklift_distances(warehouse), kind="stable")[:SUBSCENE_OBJECT_COUNT]
    neighborhood = warehouse.select_objects(np.sort(nearest_indices))
    assert grounder.caption(warehouse, FORKLIFT_INDEX) == grounder.caption(neighborhood, FORKLIFT_INDEX)


def test_question_in_a_large_scene_has_evidence_around_the_focus_and_the_speaker(model_bundle, warehouse, monkeypatch):
    grounder, position = Grounder(model_bundle), (10.9, 10.0)  # far from the forklift
    scorer = build_oracle_scorer(lambda scene: -compute_forklift_distances(scene))
    prediction = ground_in_tiles(scorer, warehouse, Utterance("the pallet nearest the forklift"))
    monkeypatch.setattr(grounder._predictor, "_ground_utterances", lambda *_: [prediction])
    build_generation_inputs = Mock(wraps=predictor_module.build_generation_inputs)
    monkeypatch.setattr(predictor_module, "build_generation_inputs", build_generation_inputs)

    grounder.ask(warehouse, "what is by the forklift?", heading=180, position=position)

    (sample,), _ = build_generation_inputs.call_args.args
    evidence, crop = sample.evidence, sample.evidence.relations.scene
    assert fits_in_one_pass(crop)
    assert [crop.ids[index] for index in evidence.focus_indices] == [warehouse.ids[prediction.best_index]]
    assert [crop.labels[neighbor.object_index] for neighbor in evidence.find_neighbors()] == ["forklift"]
    assert evidence.speaker_pose.heading == pytest.approx(math.pi)
    assert crop.centers[evidence.speaker_pose.find_prominent_object(0), :2].tolist() == [10, 10]  # directly ahead
