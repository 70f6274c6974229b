"""Answers name each object's room, in Python and on the command line."""

import json
from dataclasses import replace

from gevlm.cli.ground import _print_answer
from tests.support.helpers import INPUT_DIRECTORY, OFFICE_CSV, get_probabilities

ROOMS = ("hall", None, "101") * 5


def test_answer_has_the_rooms_of_its_scene_and_equal_probabilities(grounder, office_scene):
    expected_probabilities = get_probabilities(grounder.ground(office_scene, "the couch", top=15))
    for rooms in (ROOMS, ROOMS[::-1], None):  # the scene cache must distinguish these
        scene = replace(office_scene, rooms=rooms)
        answer = grounder.ground(scene, "the couch", top=15)
        assert get_probabilities(answer) == expected_probabilities
        for record in json.loads(answer.model_dump_json())["objects"]:
            expected_room = scene.get_room(scene.get_object_index(record["id"]))
            assert (record.get("room"), "room" in record) == (expected_room, expected_room is not None)


def test_command_prints_rooms_only_if_the_scene_has_them(run_command, model_directory):
    arguments = ["ground", model_directory, INPUT_DIRECTORY / "roomplan-sections.json", "the chair", "--top", 12]
    records = json.loads(run_command(*arguments, "--json"))["objects"]
    room_by_id_suffix = {record["id"][-4:]: record["room"] for record in records}
    assert (room_by_id_suffix["0006"], room_by_id_suffix["0002"]) == ("dining room", "bedroom")
    assert "0006 chair dining room" in " ".join(run_command(*arguments).split())
    assert "room" not in run_command("ground", model_directory, OFFICE_CSV, "the couch").split()


def test_summary_names_the_room_without_control_characters(grounder, office_scene, capsys):
    scene = replace(office_scene, rooms=("[b]den\x1b",) * 15)
    answer = grounder.ground(scene, "the couch")
    fields = {"status": "found", "reason": None, "matches": [12], "landmarks": answer.objects}
    _print_answer(scene, answer.model_copy(update=fields))
    output = capsys.readouterr().out
    summary, landmarks, *_ = output.splitlines()
    assert (summary, landmarks.count(", [b]den )")) == ("Found: couch (id 12, [b]den )", 5)
    assert "\x1b" not in output
