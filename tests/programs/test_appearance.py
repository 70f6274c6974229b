"""Grounding on a scene whose objects have embeddings. Each known phrase is one axis of the embedding space."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gevlm import Grounder, Scene
from gevlm.data.appearance import LOGIT_SCALE
from gevlm.programs import appearance_index
from tests.support.appearances import build_appearances

# Each row is a label, a center, a size, a score, and the logits that are not 0.
OBJECTS = [
    ("table", (2, 2, 0.35), (2, 1, 0.7), 0.95, {"table": 14}),
    ("mug", (1.3, 2, 0.75), (0.1, 0.1, 0.1), 0.95, {"mug": 14, "white object": 8}),
    ("mug", (2.7, 2, 0.75), (0.1, 0.1, 0.1), 0.95, {"mug": 14, "pink object": 8, "object with flowers": 5}),
    ("remote control", (2, 2, 0.93), (0.15, 0.1, 0.05), 0.8, {"game controller": 13.5}),  # its underside is hidden
    ("chair", (2, 3, 0.4), (0.5, 0.5, 0.8), 0.95, {"chair": 14}),
    ("chair", (4, 3, 0.4), (0.5, 0.5, 0.8), 0.9, {"chair": 14}),
    ("chair", (7, 3, 0.1), (0.3, 0.1, 0.2), 0.2, {"chair": 10}),  # spurious
]
PHRASES = sorted({phrase for *_, logits in OBJECTS for phrase in logits} | {"object"})


@pytest.fixture(scope="module")
def grounder():
    return Grounder.load("builtin")


@pytest.fixture
def scene(monkeypatch):
    embedder = SimpleNamespace(embed_phrases=lambda phrases: 1.0 * (np.array(phrases)[:, None] == np.array(PHRASES)))
    monkeypatch.setattr(appearance_index, "_get_embedder", lambda _: embedder)
    labels, centers, sizes, scores, logits = zip(*OBJECTS, strict=True)
    embeddings = np.array([[({"object": 4} | row).get(phrase, 0) for phrase in PHRASES] for row in logits])
    return Scene(
        name="kitchen",
        ids=tuple(range(len(labels))),
        labels=labels,
        centers=np.array(centers, float),
        sizes=np.array(sizes, float),
        yaws=np.zeros(len(labels)),
        colors=np.full((len(labels), 3), 120.0),
        scores=np.array(scores),
        appearances=build_appearances(embeddings / LOGIT_SCALE),
    )


@pytest.mark.parametrize(
    ("text", "status", "matches"),
    [
        ("the game controller on the table", "found", {3}),
        ("the pink mug", "found", {2}),
        ("the mug", "ambiguous", {1, 2}),
        ("the chair farthest from the table", "found", {5}),
        ("the mug with the flowers on it", "ambiguous", {2}),
        ("the green mug", "none", set()),
        ("the game controller on the chair", "none", set()),
        ("the umbrella", "none", set()),
    ],
)
def test_descriptions_are_matched_by_appearance(grounder, scene, text, status, matches):
    answer = grounder.ground(scene, text)
    assert (answer.status, set(answer.matches)) == (status, matches)


def test_appearance_ranks_the_candidates_that_a_program_leaves_undecided(grounder, scene):
    answer = grounder.ground(scene, "the game controller in the corner")
    assert (answer.objects[0].id, set(answer.matches)) == (3, {3})


def test_plural_includes_clear_objects_at_any_distance(grounder, scene):
    far_chair_scene = replace(scene, centers=scene.centers + 20 * (np.arange(len(scene)) == 5)[:, None] * [1, 0, 0])
    assert grounder.ground(far_chair_scene, "all the chairs in front of me", heading=0, position=(0, 3)).matches == [
        4,
        5,
    ]


def test_labels_alone_do_not_find_the_mislabelled_object(grounder, scene):
    assert grounder.ground(replace(scene, appearances=None), "the game controller on the table").status != "found"


@pytest.mark.parametrize(
    ("question", "expected"),
    [("how many chairs are there?", "two"), ("what color is the mug farthest from the chair?", "white")],
)
def test_questions_are_answered_by_appearance(grounder, scene, question, expected):
    assert (
        grounder.ask(scene.select_objects([0, 1, 2, 5, 6] if "color" in question else range(7)), question) == expected
    )
