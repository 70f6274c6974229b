"""The candidate phrases of captions, their grammar, and the fitting of the scorer."""

from dataclasses import replace

import numpy as np
import pytest
from pycocoevalcap.cider.cider import Cider

from gevlm import Scene
from gevlm.data.example import Example
from gevlm.geometry.boxes import rotate_about_z
from gevlm.programs.caption_fitting import _CiderScorer
from gevlm.programs.caption_phrases import list_candidates
from gevlm.programs.captions import DEFAULT_WEIGHTS, compose_captions, read_caption_weights
from gevlm.programs.packaging import write_caption_weights
from tests.support.helpers import INPUT_DIRECTORY

ROOM = Scene.read(INPUT_DIRECTORY / "room.csv")
MONITOR_INDEX = ROOM.get_object_index(11)


def list_phrases(scene, object_id, slot=0):
    (candidates,) = list_candidates(scene, [scene.get_object_index(object_id)])
    return {phrase.text for phrase in candidates.slots[slot]}


def build_row_scene(labels):
    """Return 1 m cubes along the x axis, with gaps of 0.2 m."""
    box = {"y": 0, "z": 0.5, "size_x": 1, "size_y": 1, "size_z": 1}
    return Scene.from_rows([{"object_id": i, "label": label, "x": 1.2 * i} | box for i, label in enumerate(labels)])


@pytest.mark.parametrize(
    ("object_id", "expected"),
    [
        (11, {"on the desk", "on top of the desk", "near the chair", "behind the chair", "near the lamp",
              "to the left of the lamp"}),
        (42, {"at the desk", "next to the desk", "near the monitor", "near the lamp", "in front of the desk",
              "in front of the monitor"}),
        (22, {"next to the door", "to the right of the door", "against the wall", "on the floor"}),
        (13, {"next to the couch", "to the left of the couch", "to the left of the coffee table", "against the wall"}),
    ],
)  # fmt: skip
@pytest.mark.parametrize("yaw", [0, 2.0])
def test_candidate_locations_are_true_in_any_orientation(object_id, expected, yaw):
    scene = replace(ROOM, centers=rotate_about_z(ROOM.centers, yaw), yaws=ROOM.yaws + yaw)
    assert list_phrases(scene, object_id) == expected


def test_candidate_adjectives_are_true():
    assert {"", "tall"} <= (adjectives := list_phrases(ROOM, 13, slot=1)) and not adjectives & {"long", "black", "red"}
    assert list_phrases(replace(ROOM, colors=ROOM.colors * np.nan), 11, slot=1) == {""}
    assert list_phrases(replace(ROOM, colors=np.tile([255.0, 0, 0], (len(ROOM), 1))), 11, slot=1) == {"red"}


def test_landmark_and_walls_are_not_taken_from_another_room():
    scene = replace(ROOM, rooms=tuple("hall" if label == "door" else "study" for label in ROOM.labels))
    assert compose_captions(scene, [scene.get_object_index(22)]) == ["this is a trash can. it is in the study."]


def test_landmark_with_low_detector_score_is_avoided():
    scene = build_row_scene(["crate", "pallet", "drum"])
    for scores, landmark in [((0.9, 0.9, 0.3), "crate"), ((0.3, 0.9, 0.9), "drum")]:
        assert compose_captions(replace(scene, scores=np.array(scores)), [1])[0].endswith(f"next to the {landmark}.")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["Autoclave_2"], "this is an autoclave."),
        (["pallet"] * 200, "this is a pallet. the pallet is next to another pallet."),
        (["shelves", "shelves"], "these are shelves. the shelves are next to the other shelves."),
        (["lab equipment", "fume hood"], "this is lab equipment. the lab equipment is next to the fume hood."),
        (["chest of drawers", "bed"], "this is a chest of drawers. it is next to the bed."),
    ],
)
def test_caption_is_grammatical_for_any_label(labels, expected):
    assert compose_captions(build_row_scene(labels), [0]) == [expected]


def test_fitted_weights_change_the_wording_and_are_inherited(tmp_path):
    scenes, text = {str(index): ROOM for index in range(200)}, "this is a monitor. it is to the left of the lamp."
    examples = [Example(key=key, scene_id=key, text=text, target="11") for key in scenes]
    examples = [replace(item, text="a sofa.", target="20") if int(item.key) % 2 else item for item in examples]
    for datasets in ({"generated/train": examples}, {"scanrefer/train": examples[:20]}):
        write_caption_weights(tmp_path, scenes, datasets)
        assert read_caption_weights(tmp_path) == DEFAULT_WEIGHTS
    write_caption_weights(tmp_path, scenes, {"scanrefer/train": examples})
    (child := tmp_path / "child").mkdir()
    write_caption_weights(child, scenes, {}, parent=tmp_path)
    assert compose_captions(ROOM, [MONITOR_INDEX]) != [text]
    assert compose_captions(ROOM, [MONITOR_INDEX], read_caption_weights(child)) == [text]


def test_fitting_reward_is_close_to_reference_cider():
    references = [[f"a chair{i} by the desk{i % 7} .", f"the chair{i} is the red one ."] for i in range(100)]
    text = "the chair3 is by the desk3 ."
    tokenized = {index: [f"sos {item} eos" for item in texts] for index, texts in enumerate(references)}
    _, expected = Cider().compute_score(tokenized, {index: [f"sos {text} eos"] for index in tokenized})
    assert _CiderScorer(references).score_text(3, text) == pytest.approx(expected[3], rel=0.02)
