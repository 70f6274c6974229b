"""The shipped tagger and matcher through the public interfaces. The pointer model is untrained."""

import json
import shutil
from dataclasses import replace

import httpx2
import numpy as np
import pytest

from benchmarks.spoken_commands import read_labelled_queries
from gevlm import Grounder, InputError, Query, Scene
from gevlm.data.example import Example
from gevlm.io.filesystem import Directory
from gevlm.models.interpreter_files import (
    CAPTION_WEIGHTS_FILE,
    INTERPRETER_DIRECTORY,
    INTERPRETER_FILES,
    VOCABULARY_FILE,
)
from gevlm.models.serialization import load_model, save_model
from gevlm.programs import encoder
from gevlm.programs.interpreter import Interpreter
from gevlm.programs.packaging import write_interpreter_files
from gevlm.programs.vocabulary import Vocabulary
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.train.config import TrainConfig
from tests.support.helpers import INPUT_DIRECTORY, start_server

ROOM_CSV = INPUT_DIRECTORY / "room.csv"
ROOM = Scene.read(ROOM_CSV)
COMMANDS = [
    ("walk over to the settee", [20]),
    ("is the moniter still on? switch it off", [11]),
    ("I have some rubbish to get rid of", [22]),
    ("get me the chair which is not black", [1000]),
    ("dust the shorter of the two lamps", [12]),
    ("unplug all the lamps", [12, 13]),
    ("the second closest chair to the window", [42]),
    ("the chair by the desk that has a monitor on it", [42]),
    ("a chair less than 2 meters from the window", [1000]),
    ("the lamp next to the piano", []),
    ("the green couch", []),
    ("the lamp on top of the couch", []),
]


@pytest.fixture(scope="module")
def grounder(interpreting_model_directory):
    return Grounder.load(interpreting_model_directory)


def relabel_scene(scene, new_labels):
    return replace(scene, labels=tuple(new_labels.get(label, label) for label in scene.labels))


@pytest.mark.parametrize(("text", "expected"), COMMANDS)
def test_command_gets_exact_matches(grounder, text, expected):
    answer = grounder.ground(ROOM, text)
    assert (answer.status, answer.matches) == ("found" if expected else "none", expected)
    assert (answer.reason is None) == bool(expected)
    assert len(answer.objects) == 5 and (expected or not answer.landmarks)
    assert sum(item.probability for item in answer.objects) == pytest.approx(len(expected), abs=0.6)


def test_verb_before_a_name_does_not_change_the_target(grounder):
    verbs = ["drive to", "walk over to", "go stand by", "amble across to", "vacuum", "find"]
    queries = [Query(text=f"{verb} the {name}") for verb in verbs for name in ("couch", "sofa")]
    assert [answer.matches for answer in grounder.ground_many(ROOM, queries)] == [[20]] * len(queries)


def test_batch_across_scenes_equals_single_queries(grounder, office_scene):
    texts = [text for text, _ in COMMANDS] + ["the chair in the corner", "the lamp"]
    scenes, queries = [ROOM, office_scene] * len(texts), [Query(text=text) for text in texts for _ in range(2)]
    for scene, query, answer in zip(scenes, queries, grounder.ground_each(scenes, queries), strict=True):
        single = grounder.ground(scene, query.text)
        assert (answer.status, answer.matches, answer.reason) == (single.status, single.matches, single.reason)
        assert grounder.ground_best_many(scene, [query])[0].id == single.objects[0].id


def test_int8_encoders_give_the_programs_of_float32(interpreting_model_directory, monkeypatch):
    items = read_labelled_queries("tuning")[::6]

    def parse_items():
        interpreter = Interpreter.load(interpreting_model_directory / INTERPRETER_DIRECTORY)
        results = interpreter.interpret([item.scene for item in items], [item.query for item in items])
        return [getattr(result.program, "target", None) for result in results]

    quantized = parse_items()
    monkeypatch.setattr(encoder, "can_quantize", lambda weight: False)
    assert np.mean([first == second for first, second in zip(quantized, parse_items(), strict=True)]) > 0.95


@pytest.mark.parametrize("text", ["good morning, how are you?", "bring mir bitte den Stuhl am Fenster", "椅子", "7"])
def test_text_without_a_program_is_not_found(grounder, text):
    answer = grounder.ground(ROOM, text)
    assert answer.status != "found" and answer.reason


def test_free_description_with_absent_landmark_is_not_found(grounder):
    answer = grounder.ground(ROOM, "the lamp in the corner, next to the piano")
    assert answer.status != "found" and "piano" in answer.reason


def test_changed_scene_is_not_answered_from_the_cache(grounder):
    scene = replace(ROOM, sizes=ROOM.sizes.copy())
    assert grounder.ground(scene, "the tallest lamp").matches == [13]
    scene.sizes[scene.get_object_index(12), 2] = 3
    assert grounder.ground(replace(scene), "the tallest lamp").matches == [12]
    assert grounder.ground(ROOM, "the tallest lamp").matches == [13]


def test_large_scene_with_duplicates_is_counted_and_grounded(grounder):
    rows = [
        {"object_id": f"{copy}-{index}", "label": "crate", "x": index % 20, "y": index // 20, "z": 0.25}
        | {"size_x": 0.5, "size_y": 0.5, "size_z": 0.5}
        for index in range(200)
        for copy in "ab"
    ]
    scene = Scene.from_rows(rows)
    assert grounder.ask(scene, "how many crates are there?") == "200"
    assert grounder.ground(scene, "the crate nearest me", position=(3.1, 2)).matches == ["a-43"]
    assert grounder.ground(scene, "the crate in the corner").objects[0].id.startswith("a-")


@pytest.mark.parametrize(
    ("text", "expected", "object_ids"),
    [
        ("how many chairs do we have?", "two", [42, 1000]),
        ("is there a lamp on the desk?", "yes", [12]),
        ("what color is the sofa", "blue", [20]),
        ("how tall is the door?", "2.00 m", [21]),
        ("what's on the desk", "monitor and lamp", [11, 12]),
        ("how much does the couch weigh?", "unknown", [20]),
        ("which room is the couch in?", "unknown", [20]),
    ],
)
def test_question_gives_text_objects_and_confidence(grounder, text, expected, object_ids):
    answer = grounder.answer_question(ROOM, text)
    assert (answer.text, [item.id for item in answer.objects]) == (expected, object_ids)
    assert 0.5 < answer.confidence <= 1 and (answer.reason is None) == (expected != "unknown")
    assert grounder.ask(ROOM, text) == expected


def test_evaluation_guesses_only_where_the_answer_is_unknown(grounder):
    queries = [Query(text="how many chairs do we have?"), Query(text="how much does the couch weigh?")]
    count, guess = grounder.ask_best_many(ROOM, queries)
    assert count == "two" and guess != "unknown"


def test_caption_states_only_recorded_facts(grounder):
    assert grounder.caption(ROOM, 11).startswith("this is a black monitor. the monitor is on top of the desk")
    assert grounder.caption(ROOM, 22).startswith("this is a trash can.")  # a scan's gray may be any neutral color
    scene = replace(ROOM, colors=ROOM.colors * np.nan, rooms=("study",) * len(ROOM))
    caption = grounder.caption(scene, 11)
    assert caption.startswith("this is a monitor. the monitor is on top of the desk")
    assert caption.endswith("it is in the study.")


def test_caption_weights_file_is_optional_saved_and_validated(interpreting_model_directory, grounder, tmp_path):
    bundle = load_model(interpreting_model_directory)
    assert not (bundle.interpreter_directory / CAPTION_WEIGHTS_FILE).exists()
    assert "on top of the desk" in grounder.caption(ROOM, 11)
    directory = shutil.copytree(
        bundle.interpreter_directory, tmp_path / "source", copy_function=lambda a, b: (tmp_path / b).symlink_to(a)
    )
    (directory / CAPTION_WEIGHTS_FILE).write_text('{"on": 1}')
    save_model(bundle._replace(interpreter_directory=directory), Directory.from_location(tmp_path / "model"))
    assert Grounder.load(tmp_path / "model").caption(ROOM, 11) == "this is a monitor. it is on the desk."
    (directory / CAPTION_WEIGHTS_FILE).write_text('{"on": NaN}')
    with pytest.raises(InputError, match="damaged"):
        Interpreter.load(directory)


def test_unfamiliar_label_gets_a_class_but_is_reported_unchanged(grounder, interpreting_model_directory):
    scene, query = relabel_scene(ROOM, {"chair": "Chiar_2"}), Query(text="the chair in the corner")
    interpreter = Interpreter.load(interpreting_model_directory / INTERPRETER_DIRECTORY)
    model_scene = interpreter.interpret([scene], [query])[0].executor.index.model_scene
    index = scene.get_object_index(42)
    assert (model_scene.labels[index], model_scene.other_labels[index][0]) == ("chair", ("Chiar_2", 0.3))
    assert {item.label for item in grounder.ground(scene, query.text, top=20).objects} == set(scene.labels)


def test_names_are_learned_from_user_sentences_and_inherited(interpreting_model_directory, grounder, tmp_path):
    scene, text = relabel_scene(ROOM, {"trash can": "WB"}), "go to the hopper"
    assert grounder.ground(scene, text).status == "none"
    examples = [Example(key="0", scene_id="room", text="empty the hopper by the door", target="22")]
    for name in ("child", "grandchild"):
        (tmp_path / name).mkdir()
    write_interpreter_files(tmp_path / "child", {"room": scene}, examples)
    write_interpreter_files(tmp_path / "grandchild", {"room": ROOM}, parent=tmp_path / "child")
    vocabulary = Vocabulary.model_validate_json((tmp_path / "grandchild" / VOCABULARY_FILE).read_bytes())
    assert vocabulary.learned_names == {"hopper": ["wb"]}
    bundle = load_model(interpreting_model_directory)._replace(interpreter_directory=tmp_path / "grandchild")
    assert Grounder(bundle).ground(scene, text).matches == [22]


@pytest.mark.parametrize("name", INTERPRETER_FILES)
def test_missing_or_truncated_file_is_reported(interpreting_model_directory, tmp_path, name):
    model = shutil.copytree(
        interpreting_model_directory, tmp_path / "model", copy_function=lambda a, b: (tmp_path / b).symlink_to(a)
    )
    (path := model / INTERPRETER_DIRECTORY / name).unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        Grounder.load(model)
    path.write_text("{")
    with pytest.raises(InputError, match="damaged"):
        Grounder.load(model)


def test_default_adds_interpreter_unless_the_run_downloads_nothing(
    backbone_directory, model_directory, interpreting_model_directory
):
    def resolve_interpreter(**options):
        config = TrainConfig(store="S", out="RUN", **options)
        return config.resolve_interpreter(config.resolve_recipe())

    assert resolve_interpreter() and resolve_interpreter(from_model=str(interpreting_model_directory))
    assert resolve_interpreter(from_model=str(model_directory), interpreter=True)
    assert not resolve_interpreter(interpreter=False) and not resolve_interpreter(recipe="paper")
    assert not resolve_interpreter(backbone=str(backbone_directory))
    assert not resolve_interpreter(from_model=str(model_directory))
    with pytest.raises(InputError, match="interpreter requires recipe small or large"):
        resolve_interpreter(recipe="paper", interpreter=True)


def test_command_line_prints_reason_pose_and_answer_objects(interpreting_model_directory, run_command):
    arguments = [interpreting_model_directory, ROOM_CSV]
    output = run_command("ground", *arguments, "the lamp next to the piano", "--position", 1, 1, "--heading", 0)
    assert 'Reason: nothing in the scene matches "piano"' in output and "distance" in output and "bearing" in output
    answer = json.loads(run_command("ask", *arguments, "how many lamps are in here?", "--json"))
    assert (answer["text"], [item["id"] for item in answer["objects"]]) == ("two", [12, 13])


@pytest.mark.cluster
def test_trained_model_is_served_with_its_interpreter(store_directory, backbone_directory, run_command, tmp_path):
    options = ["--backbone", backbone_directory, "--steps", 2, "--workers", 1, "--interpreter"]
    run_command("train", "--store", store_directory, "--out", tmp_path, *options)
    with start_server("serve", tmp_path / "model", "--port", 0, "--max-replicas", 1) as url:

        def post_text(task, text):
            body = {"objects": convert_scene_to_rows(ROOM), "text": text}
            return httpx2.post(f"{url}/v1/{task}", json=body, timeout=60, trust_env=False).json()

        assert [post_text("ground", text)["matches"] for text, _ in COMMANDS] == [ids for _, ids in COMMANDS]
        assert post_text("ask", "what color is the sofa")["text"] == "blue"
