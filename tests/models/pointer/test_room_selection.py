"""A speaker's position favors the room that contains it, but excludes no other room."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from gevlm import Scene
from gevlm.data.floor_plan import may_have_multiple_rooms
from gevlm.models.pointer.room_selection import ground_from_position
from gevlm.models.pointer.shortlist import SceneScorer
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import Prediction

POSITION = (1.0, 1.0)  # in room 0


def build_apartment(table_labels):
    """Return one room of 5 m by 5 m for each of `table_labels`, with a cup on the table."""
    columns = ("object_id", "label", "x", "y", "z", "size_x", "size_y", "size_z")
    rows = []
    for index, table_label in enumerate(table_labels):
        x = 5 * index + 2.5
        rows.append((f"floor-{index}", "floor", x, 2.5, 0, 5, 5, 0.05))
        rows.append((f"table-{index}", table_label, x, 2.5, 0.4, 1.5, 0.8, 0.8))
        rows.append((f"cup-{index}", "cup", x, 2.5, 0.85, 0.1, 0.1, 0.1))
    return Scene.from_rows([dict(zip(columns, row, strict=True)) for row in rows], units="m", up="z")


def build_stub_scorer(evidence_by_id, is_plural=False):
    """Return a scorer that matches the cup with the highest evidence (6 by default), or every cup if `is_plural`."""

    def predict(scene):
        is_cup = np.array(scene.labels) == "cup"
        evidence = is_cup * np.array([evidence_by_id.get(object_id, 6.0) for object_id in scene.ids])
        best_index = int(evidence.argmax())
        if is_plural:
            match_indices = np.flatnonzero(is_cup).tolist()
        else:
            match_indices = [best_index] if evidence[best_index] > 0.7 else []
        return Prediction(
            scene=scene,
            probabilities=evidence / 10,
            match_indices=match_indices,
            status="found" if match_indices else "none",
            landmark_probabilities={},
            best_index=best_index,
            no_match_nll=evidence[best_index],
        )

    return SceneScorer(
        ground=lambda scenes, _: list(map(predict, scenes)),
        score_labels=lambda scene, _: 10.0 * (np.array([scene.labels]) == "cup"),
    )


def find_match_ids(scorer, scene, text):
    prediction = ground_from_position(scorer, scene, Utterance(text, position=POSITION))
    return [scene.ids[index] for index in prediction.match_indices]


@pytest.mark.parametrize("room_count", [2, 3, 60])
def test_room_with_the_landmark_outranks_the_speaker_room(room_count):
    scene = build_apartment(["coffee table"] * (room_count - 1) + ["dining table"])
    assert may_have_multiple_rooms(scene)
    assert find_match_ids(build_stub_scorer({}), scene, "the cup on the dining table") == [f"cup-{room_count - 1}"]


@pytest.mark.parametrize("text", ["the cup on the table", "the cup nearest me"])
def test_speaker_room_outranks_rooms_with_similar_evidence(text):
    scorer = build_stub_scorer({"cup-0": 3.5, "cup-1": 4, "cup-2": 4})
    assert find_match_ids(scorer, build_apartment(["table"] * 3), text) == ["cup-0"]


@pytest.mark.parametrize("speaker_room_evidence", [0.1, 2.0])
def test_room_with_much_higher_evidence_outranks_the_speaker_room(speaker_room_evidence):
    scorer = build_stub_scorer({"cup-0": speaker_room_evidence, "cup-1": 1, "cup-2": 9})
    assert find_match_ids(scorer, build_apartment(["table"] * 3), "the red cup") == ["cup-2"]


def test_only_match_is_found_beyond_the_limit_on_compared_rooms():
    scorer = build_stub_scorer({f"cup-{index}": 0.1 for index in range(59)})
    assert find_match_ids(scorer, build_apartment(["table"] * 60), "the red cup") == ["cup-59"]


@pytest.mark.parametrize("room_count", [3, 60])
@pytest.mark.parametrize("text", ["the cups", "every cup"])
def test_plural_matches_in_all_rooms(text, room_count):
    match_ids = find_match_ids(build_stub_scorer({}, is_plural=True), build_apartment(["table"] * room_count), text)
    assert sorted(match_ids) == sorted(f"cup-{index}" for index in range(room_count))


def test_speaker_relative_plural_matches_only_in_the_speaker_room():
    scorer = build_stub_scorer({}, is_plural=True)
    assert find_match_ids(scorer, build_apartment(["table"] * 3), "the cups near me") == ["cup-0"]


@pytest.mark.parametrize(("relation", "expected_id"), [("nearest me", "cup-1"), ("farthest from me", "cup-59")])
def test_speaker_relative_text_searches_other_rooms_for_a_missing_landmark(relation, expected_id):
    scorer, scene = build_stub_scorer({"cup-1": 8, "cup-59": 9}), build_apartment(["coffee table"] + ["desk"] * 59)
    assert find_match_ids(scorer, scene, f"the cup on the desk {relation}") == [expected_id]


@pytest.mark.parametrize(
    ("text", "expected_position"),
    [("the cup closest to the table", None), ("the cup that is closest", POSITION), ("die Tasse neben mir", POSITION)],
)
def test_model_receives_the_position_only_if_the_text_may_use_it(text, expected_position):
    scorer = build_stub_scorer({})
    ground = Mock(wraps=scorer.ground)
    find_match_ids(replace(scorer, ground=ground), build_apartment(["table"] * 2), text)
    _, (utterance,) = ground.call_args_list[0].args
    assert utterance.position == expected_position


def test_two_other_rooms_with_equal_evidence_are_ambiguous():
    scene = build_apartment(["coffee table", "desk", "desk"])
    prediction = ground_from_position(build_stub_scorer({}), scene, Utterance("the cup on the desk", position=POSITION))
    assert prediction.status == "ambiguous"
    assert [scene.ids[index] for index in prediction.match_indices] == ["cup-1", "cup-2"]
