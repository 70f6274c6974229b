from dataclasses import replace

import numpy as np
import pytest

from gevlm.data.example import USER_TEXT_SUBSET, Example
from gevlm.geometry.cameras import make_level_rotation
from gevlm.training_data.augmentation import mirror_heading, mirror_scene
from gevlm.training_data.text_mirroring import TextMirror


def test_mirroring_negates_only_the_viewers_horizontal_axis(office_scene):
    view_centers = office_scene.centers @ make_level_rotation(0.7).T
    mirrored_view_centers = mirror_scene(office_scene).centers @ make_level_rotation(mirror_heading(0.7)).T
    np.testing.assert_allclose(mirrored_view_centers, view_centers * [-1, 1, 1])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Left chair, on the right.", "the right chair, on the left."),
        ("the leftmost one, right next to the piano", "the rightmost one, right next to the piano"),
        ("the one on the right next to the bed", "the one on the left next to the bed"),
        ("the bright lamp right in the corner", "the bright lamp right in the corner"),
        ("the AGV just right of the docks", "the agv just left of the docks"),
        ("the chair at my 3 o'clock", None),
        ("the chair at my three", None),
        ("the east dock", None),
        ("der Stuhl links vom Tisch", None),
        ("la silla a la derecha de la mesa", None),
        ("左边的椅子", None),
        ("the next chair counter-clockwise", None),
        ("the chair on the rigth", None),
        ("the bag left on the table", None),
        ("the door that was left open", None),
        ("the box of the right size", None),
        ("the chair in the back right next to the door", None),
    ],
)
@pytest.mark.parametrize("subsets", [(), (USER_TEXT_SUBSET,)])
def test_only_unambiguous_text_is_mirrored(text, expected, subsets):
    mirrored = TextMirror(["AGV", "dock", "piano"]).mirror_example(Example("0", "room", text, subsets=subsets))
    assert (mirrored and mirrored.text) == expected


def test_unknown_word_or_side_in_a_label_prevents_mirroring_user_text():
    assert TextMirror(["chair"]).mirror_text("the chair on the offside of the table") is None
    assert TextMirror(["Left_Door", "Right_Door"]).mirror_text("the left door") is None


def test_question_is_mirrored_with_its_situations_and_answers():
    example = Example("0", "room", "Which way?", task="answer", answers=("left",), situations=("A bed is on my right",))
    mirrored = TextMirror([]).mirror_example(example)
    assert (mirrored.answers, mirrored.situations) == (("right",), ("a bed is on my left",))
    assert TextMirror([]).mirror_example(replace(example, answers=("3 o'clock",))) is None
