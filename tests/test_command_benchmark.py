"""The scorer and the data of `python -m benchmarks commands`."""

from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.spoken_commands import LabelledQuery, is_correct_answer, is_correct_text, read_labelled_queries
from gevlm.data.queries import Query


@pytest.mark.parametrize(
    ("kind", "expected", "correct_text", "wrong_text"),
    [
        ("count question", 2, "two", "twelve"),
        ("length question", 0.76, "0.8 m", "0.85 m"),
        ("length question", 2.0, "2 meters", "2 mm"),
        ("object question", [8, 9, 10], "a lamp, laptop and monitor", "lamp and monitor"),
        ("object question", [5, 6], "chair", "chair and desk"),
        ("room question", "Living Room", "the living room", "room"),
    ],
)
def test_question_scoring(office_scene, kind, expected, correct_text, wrong_text):
    item = LabelledQuery(kind=kind, scene=office_scene, query=Query(text="what?"), expected=expected)
    assert is_correct_text(item, correct_text)
    assert not is_correct_text(item, wrong_text)


@pytest.mark.parametrize(
    ("expected", "status", "matches", "is_correct"),
    [
        ([5, 6], "found", [6, 5], True),
        ([5, 6], "found", [5], False),
        ([5, 6], "ambiguous", [5, 6], False),
        ([], "none", [], True),
        ([], "found", [5], False),
    ],
)
def test_command_scoring(office_scene, expected, status, matches, is_correct):
    item = LabelledQuery(kind="plural", scene=office_scene, query=Query(text="the chairs"), expected=expected)
    assert is_correct_answer(item, SimpleNamespace(status=status, matches=matches)) == is_correct


@pytest.mark.parametrize("split", ["tuning", "held-out"])
def test_split_is_balanced_and_refers_to_existing_objects(split):
    items = read_labelled_queries(split)
    assert list(Counter(item.kind for item in items if not item.is_question).values()) == [30] * 15
    for item in items:
        if isinstance(item.expected, list):
            assert set(item.expected) <= set(item.scene.ids), item.query.text
