"""Handling of mismatched scene ids, invalid Unicode and control characters in user input."""

import json
from xml.etree import ElementTree

from gevlm import Scene
from gevlm.readers.object_table import convert_scene_to_rows
from tests.support.helpers import INPUT_DIRECTORY

ROOM_CSV = INPUT_DIRECTORY / "room.csv"


def test_query_for_another_scene_is_rejected(tmp_path, run_command, run_failing_command, model_directory):
    message = "has no scene 'kitchen'; its only scene is 'room'"
    assert message in run_failing_command(
        "ground", model_directory, ROOM_CSV, "--queries", INPUT_DIRECTORY / "other-scene.jsonl"
    )
    assert message in run_failing_command("ground", model_directory, ROOM_CSV, "the bin", "--scene-id", "kitchen")
    (tmp_path / "q.jsonl").write_text('{"text": "the bin", "scene_id": "room"}')
    assert "objects" in json.loads(run_command("ground", model_directory, ROOM_CSV, "--queries", tmp_path / "q.jsonl"))


def test_invalid_unicode_fails_only_its_line(tmp_path, run_failing_command, model_directory):
    queries_path, output_path = tmp_path / "q.jsonl", tmp_path / "out.jsonl"
    queries_path.write_text(
        (INPUT_DIRECTORY / "half-emoji.jsonl").read_text() + '\n{"text": "the bin", "scene_id": "\\ud83e"}'
    )
    assert "2 of 4 queries failed" in run_failing_command(
        "ground", model_directory, ROOM_CSV, "--queries", queries_path, "--out", output_path
    )
    errors = [json.loads(line).get("error", "") for line in output_path.read_text().splitlines()]
    assert [("not valid Unicode" in error, bool(error)) for error in errors] == [(False, False), (True, True)] * 2


def test_latin_1_argument_is_rejected(run_failing_command):
    text = "the café chair".encode("latin-1").decode(errors="surrogateescape")
    assert "not valid Unicode" in run_failing_command("ground", "model", ROOM_CSV, text)
    assert "not valid Unicode" in run_failing_command("ask", "model", ROOM_CSV, "what is here?", "--situation", text)


def test_control_characters_in_errors_are_escaped(run_failing_command):
    message = run_failing_command("ground", "model", INPUT_DIRECTORY / "escape-scene-id.csv", "the chair")
    assert r"\x1b[31mroom" in message
    assert message.rstrip("\n").isprintable()


def test_control_characters_give_well_formed_svg(tmp_path, run_command, model_directory):
    rows = [row | {"label": row["label"] + "\x1b[0m"} for row in convert_scene_to_rows(Scene.read(ROOM_CSV))]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    run_command(
        "ground", model_directory, tmp_path / "a.json", "the \x1b[31m-- chair\uffff", "--picture", tmp_path / "a.svg"
    )
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
