"""Programs are written in the corpus's markup and names are matched literally, so no network is involved."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gevlm import Scene
from gevlm.data.queries import Query
from gevlm.programs import executor
from gevlm.programs.answers import compute_answer
from gevlm.programs.commands import evaluate_command
from gevlm.programs.compiler import WordingError
from gevlm.programs.interpreter import Interpreter
from gevlm.programs.spans import parse_markup
from gevlm.programs.training_text import read_sentences
from gevlm.programs.vocabulary import Vocabulary
from tests.support.helpers import transform_scene

RED, BLUE, BROWN = (200, 30, 30), (30, 60, 200), (120, 80, 40)
COLUMNS = ("object_id", "label", "x", "y", "z", "size_x", "size_y", "size_z", "red", "green", "blue", "room")
ROWS = [
    (1, "door", 0, 0, 1, 0.1, 0.9, 2, *BROWN, "office"),
    (2, "chair", 1, 0, 0.45, 0.5, 0.5, 0.9, *RED, "office"),
    (3, "chair", 3, 0, 0.45, 0.5, 0.5, 0.9, *BLUE, "office"),
    (4, "office chair", 5, 0, 0.6, 0.5, 0.5, 1.2, *BLUE, "office"),
    (5, "desk", 5, 1, 0.38, 1.6, 0.8, 0.76, *BROWN, "office"),
    (6, "lamp", 5, 1, 0.96, 0.2, 0.2, 0.4, *RED, "office"),
    (7, "lamp", 9, 4, 0.8, 0.3, 0.3, 1.6, *RED, "kitchen"),
    (8, "desk", 9, 0, 0.38, 1.2, 0.6, 0.76, *BLUE, "kitchen"),
    (9, "mug", 9, 0, 0.81, 0.1, 0.1, 0.1, *RED, "kitchen"),
    (10, "mug", 5.5, 1, 0.81, 0.1, 0.1, 0.1, *RED, "office"),
]
SCENE = Scene.from_rows([dict(zip(COLUMNS, row, strict=True)) for row in ROWS])
COMMANDS = [
    ("[second|ordinal] [chair|target] from the [door|closest]", [3]),
    ("[second|ordinal] [nearest|me-closest] [chair|target] to the [door|closest]", [3]),
    ("[fourth|ordinal] [chair|target] from the [door|closest]", []),
    ("[two|count] [chairs|target all] farthest from the [door|farthest]", [3, 4]),
    ("[five|count] [chairs|target all]", []),
    ("both [lamps|target all]", [6, 7]),
    ("[taller|tallest] [lamp|target]", [7]),
    ("[lamp|target] taller than the [desk|taller]", [7]),
    ("[lamp|target] not on the [desk|on not]", [7]),
    ("[lamp|target] on the [floor|on]", [7]),
    ("[chair|target] that isn't [blue|color not]", [2]),
    ("[crimson|color] [chair|target]", [2]),
    ("[yellow|color] [chair|target]", []),
    ("[chair|target] over [4 m|gap more >distance] from the [door|distance]", [4]),
    ("[lamp|target] within [1 m|gap less >distance] of the [door|distance]", []),
    ("[desk|target] about [four feet|width about] wide", [8]),
    ("[mug|target] on the [desk|on] with the [lamp|supports >on]", [10]),
    ("[mug|target] on the [door|on]", []),
    ("[lamp|target] by the [piano|near]", []),
    ("[chair|target] between the [door|between] and the [blue|color >between2] [chair|between2]", [2]),
    ("[kitchen|room] [mug|target]", [9]),
    ("[kitchen mug|target]", [9]),
    ("[mug|target] in the [kitchen|in]", [9]),
    ("[chair|target] in the [kitchen|room]", []),
    ("[desk|target] wider than the [blue|color >wider] [one|wider]", [5]),
    ("[lamp|target] taller than the [door|taller]", []),
    ("[door|target] between the [mug|between] and the [lamp|between2]", []),
    ("[shortest|shortest] [desk|target]", [8]),
    ("[runner-up|ordinal] [chair|target] from the [door|closest]", [3]),
]


class MarkupTagger:
    def tag(self, texts):
        return [[parse_markup(text)] for text in texts]


class SuffixScorer:
    def prefetch_texts(self, texts):
        pass

    def compute_logits(self, phrases, names, is_purpose=False):
        suffixes = (f" {phrases[0]}s", f" {phrases[0]}")
        return np.array([[5.0 if f"{name}s".endswith(suffixes) else -9 for name in names]])


INTERPRETER = Interpreter(MarkupTagger(), SuffixScorer(), Vocabulary())


def ground(markup, scene=SCENE, **pose):
    (interpretation,) = INTERPRETER.interpret([scene], [Query(text=f"command: {markup}", **pose)])
    result, ids = (
        evaluate_command(interpretation.program, interpretation.executor),
        interpretation.executor.index.scene.ids,
    )
    return SimpleNamespace(
        status=result.verdict,
        matches=[ids[index] for index in result.indices],
        reason=result.reason,
        landmarks=[ids[index] for index in result.landmark_indices],
    )


def answer_question(markup, scene=SCENE, **pose):
    (interpretation,) = INTERPRETER.interpret([scene], [Query(text=markup, **pose)])
    return compute_answer(interpretation.executor, interpretation.program, markup)


@pytest.mark.parametrize(("markup", "expected"), COMMANDS)
def test_command_selects_expected_objects(markup, expected):
    result = ground(markup)
    assert (result.status, result.matches) == ("found" if expected else "none", expected)
    assert (result.reason is None) == bool(expected)


@pytest.mark.parametrize("seed", range(3))
def test_commands_are_invariant_to_rigid_motion_object_order_and_chunking(seed, monkeypatch):
    monkeypatch.setattr(executor, "_MAX_CHUNK_PAIRS", 2)
    rng = np.random.default_rng(seed)
    scene = transform_scene(SCENE, rng.uniform(0, 2 * math.pi), rng.uniform(-100, 100, 3))
    scene = scene.select_objects(rng.permutation(len(scene)))
    assert [sorted(ground(markup, scene).matches) for markup, _ in COMMANDS] == [expected for _, expected in COMMANDS]


@pytest.mark.parametrize(
    ("markup", "status", "reason"),
    [
        ("[lamp|target] by the [piano|near]", "none", 'nothing in the scene matches "piano"'),
        ("[mug|target] on the [door|on]", "none", 'no "mug" satisfies on("door")'),
        ("[mug|target]", "ambiguous", "2 objects fit"),
        ("[mug|target] [in the corner|other] by the [piano|near]", "doubtful", 'nothing in the scene matches "piano"'),
    ],
)
def test_reason_names_the_failed_phrase(markup, status, reason):
    result = ground(markup)
    assert result.status == status and reason in result.reason


@pytest.mark.parametrize("markup", ["[brown|color] [door|target]", "[door|target] in the [office|room]"])
def test_constraint_that_the_scene_cannot_verify_is_ambiguous(markup):
    result = ground(markup, replace(SCENE, colors=SCENE.colors * np.nan, rooms=None))
    assert (result.status, result.matches) == ("ambiguous", [1])


@pytest.mark.parametrize(("heading", "expected"), [(90, [2]), (270, [3])])
def test_speaker_direction_depends_on_heading(heading, expected):
    assert ground("[chair|target] on my [left|me-left]", position=(2, 0), heading=heading).matches == expected


@pytest.mark.parametrize("markup", ["[nearest|me-closest]", "[left|leftmost]", "[middle|other]", "[plaid|color]"])
def test_constraint_that_cannot_be_evaluated_leaves_every_candidate(markup):
    result = ground(f"{markup} [chair|target]")
    assert (result.status, result.matches) == ("undecided", [2, 3, 4])


def test_near_miss_is_not_a_certain_mismatch():
    result = ground("[red|color] [chair|target] by the [blue|color >near] [chair|near]")
    assert (result.status, result.matches) == ("undecided", [2])


def test_dim_color_of_a_scan_is_not_a_certain_mismatch():
    scan = replace(SCENE, colors=np.full((len(SCENE), 3), (150.0, 140, 125)))
    assert ground("[white|color] [door|target]", scan).status == "undecided"
    assert ground("[red|color] [door|target]", scan).status == "none"
    assert answer_question("count: [white|color] [chairs|target]", scan) is None
    assert answer_question("count: [red|color] [chairs|target]", scan).text == "zero"
    assert answer_question("color: [door|target]", scan) is None


def test_duplicate_and_doubtful_detections_are_not_counted():
    scene = replace(SCENE.select_objects([1, 1, 2, 3]), ids=(1, 2, 3, 4), scores=np.array([0.9, 0.8, 0.7, 0.05]))
    assert answer_question("count: [chairs|target]", scene).text == "two"


def test_second_label_matches_unless_its_score_is_much_lower():
    other_labels = ((("exit", np.nan),), (("stool", 0.1),), *[()] * (len(SCENE) - 2))
    scene = replace(SCENE, other_labels=other_labels)
    assert (ground("[exit|target]", scene).status, ground("[exit|target]", scene).matches) == ("found", [1])
    assert ground("[stool|target]", scene).status == "ambiguous"


def test_unserved_need_that_names_an_object_has_no_program():
    queries = [Query(text=f"command: [{text}|target purpose]") for text in ("a beeline for the door", "i am cold")]
    named, unnamed = INTERPRETER.interpret([SCENE] * 2, queries)
    assert isinstance(named.program, WordingError)
    assert unnamed.program.task == "need"


def test_landmarks_are_those_that_satisfy_the_relation():
    assert ground("[kitchen|room] [mug|target] on the [desk|on]").landmarks == [8]
    assert ground("[red|color] [chair|target] right of the [door|right]", heading=90).landmarks == [1]


@pytest.mark.parametrize(
    "markup",
    [
        "open: where is the [mug|target]",
        "count: [mugs|target] [in a row|other]",
        "command: can i reach the [door|target]",
        "objects: what is the [chair|target] facing",
        "objects: what is the [tall|tallest] [lamp|target] facing",
    ],
)
def test_question_without_a_program_is_left_to_the_model(markup):
    assert answer_question(markup) is None


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("count: [chairs|target]", "three"),
        ("count: [printers|target]", "zero"),
        ("exists: [mug|target] on the [desk|on]", "yes"),
        ("exists: [mug|target] on the [door|on]", "no"),
        ("color: [door|target]", "brown"),
        ("color: [desk|target]", "unknown"),
        ("height: [desk|target]", "0.76 m"),
        ("height: [piano|target]", "unknown"),
        ("distance: [kitchen|room] [mug|target] to the [kitchen|room >distance] [lamp|distance]", "4.00 m"),
        ("objects: [what|target any] is on the [brown|color >on] [desk|on]", "lamp and mug"),
        ("objects: [what|target any] is on the [door|on]", "nothing"),
        ("objects: [what|target any] is on the [green|color >on] [desk|on]", "unknown"),
        ("objects: [what|target any] is on the [piano|on]", "unknown"),
        ("objects: which [lamp|target] is [tallest|tallest]", "lamp"),
        ("room: [tall|tallest] [lamp|target]", "kitchen"),
        ("open: where is the [piano|target]", "unknown"),
        ("unknown: is the [door|target] locked", "unknown"),
    ],
)
def test_question_is_computed_from_the_boxes(markup, expected):
    answer = answer_question(markup)
    assert answer.text == expected
    assert (answer.reason is not None) == (expected == "unknown")


@pytest.mark.parametrize(("mug_clearance", "expected"), [(0, "mug"), (0.25, None), (1, "nothing")])
def test_question_about_an_object_that_nearly_fits_is_left_to_the_model(mug_clearance, expected):
    scene = SCENE.select_objects([SCENE.get_object_index(8), SCENE.get_object_index(9)])
    scene = replace(scene, centers=scene.centers + np.array([[0, 0, 0], [0, 0, mug_clearance]]))
    answer = answer_question("objects: [what|target any] is on the [desk|on]", scene)
    assert (answer and answer.text) == expected


@pytest.mark.parametrize(("heading", "expected"), [(90, "lamp"), (-90, None)])
def test_model_chooses_among_several_labels_in_the_speakers_direction(heading, expected):
    answer = answer_question("objects: [what|target any] is [ahead|me-front]", position=(9, 2), heading=heading)
    assert (answer and answer.text) == expected


def test_color_question_without_colors_is_unknown():
    answer = answer_question("color: [door|target]", replace(SCENE, colors=SCENE.colors * np.nan))
    assert (answer.text, answer.reason) == ("unknown", "the scene records no color")


class RandomScorer(SuffixScorer):
    def __init__(self):
        self._rng = np.random.default_rng(0)

    def compute_logits(self, phrases, names, is_purpose=False):
        return self._rng.normal(0, 2, (len(phrases), len(names))) - self._rng.choice([0, 0, 0, 9])


def test_every_construction_of_the_corpus_evaluates_on_any_scene():
    sentences = {sentence.text: sentence for sentence in read_sentences()[::2]}
    tagger = SimpleNamespace(tag=lambda texts: [[sentences[text]] for text in texts])
    interpreter = Interpreter(tagger, RandomScorer(), Vocabulary())
    flat_scene = replace(SCENE, colors=SCENE.colors * np.nan, rooms=None, sizes=SCENE.sizes * [1, 0, 0])
    scenes, poses = [SCENE, flat_scene, SCENE.select_objects([1])], [{}, {"position": (1, 0), "heading": 0}]
    for row, text in enumerate(sentences):
        (item,) = interpreter.interpret([scenes[row % 3]], [Query(text=text, **poses[row % 2])])
        if isinstance(item.program, WordingError):
            continue
        result = evaluate_command(item.program, item.executor)
        assert (len(result.indices) == 0) == (result.verdict in ("none", "doubtful")), text
        answer = compute_answer(item.executor, item.program, text)
        assert answer is None or (answer.text == "unknown") == bool(answer.reason), text
