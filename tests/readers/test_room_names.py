"""Room names from an object table's columns and from RoomPlan's sections."""

import json

import numpy as np
import pytest

from gevlm import Scene
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.roomplan_sections import MAX_SECTIONS, PlanItem, Section, assign_rooms
from tests.support.helpers import INPUT_DIRECTORY, build_roomplan_capture, read_office_rows, write_table

CHAIR_ROW = {"label": "chair", "x": 0, "y": 0, "z": 0.5, "size_x": 0.5, "size_y": 0.5, "size_z": 1}
SECTIONS_PATH = INPUT_DIRECTORY / "roomplan-sections.json"
OBJECT_ROOMS = ("kitchen", "bedroom", "dining room") * 2


@pytest.fixture
def capture():
    return json.loads(SECTIONS_PATH.read_text())


@pytest.fixture
def read_json_scene(tmp_path):
    def read_scene(content):
        (tmp_path / "scene.json").write_text(json.dumps(content))
        return Scene.read(tmp_path / "scene.json")

    return read_scene


@pytest.mark.parametrize(("heading", "delimiter"), [("room", ","), ("Room Name", "\t"), ("roomLabel", ";")])
def test_room_column_names_rooms_and_does_not_split_the_scene(tmp_path, office_scene, caplog, heading, delimiter):
    header, *rows = read_office_rows()
    cells = ["Küche", "", "007", "2.10", "n/a"] * 3
    table = [[*header, heading], *([*row, cell] for row, cell in zip(rows, cells, strict=True))]
    scene = Scene.read(write_table(tmp_path / "office.csv", table, delimiter))
    assert scene.rooms == ("Küche", None, "007", "2.10", None) * 3
    assert (scene.name, scene.digest(), caplog.messages) == ("office", office_scene.digest(), [])


def test_typed_cells_are_names_and_survive_conversion_to_rows(read_json_scene):
    scene = read_json_scene([CHAIR_ROW | {"room": room} for room in (0, 101.0, 1.5, " den ", " ", None)] + [CHAIR_ROW])
    assert scene.rooms == ("0", "101", "1.5", "den", None, None, None)
    rows = convert_scene_to_rows(scene)
    assert ["room" in row for row in rows] == [True] * 4 + [False] * 3
    assert Scene.from_rows(rows).rooms == scene.rooms


def test_table_without_room_names_has_no_rooms(office_scene):
    assert (office_scene.rooms, Scene.from_rows([CHAIR_ROW | {"room": ""}]).rooms) == (None, None)


@pytest.mark.parametrize("cell", [["den"], {"name": "den"}, True, "x" * 201, "\ud83d"], ids=range(5))
def test_invalid_room_cell_is_reported_and_the_table_loads(caplog, cell):
    assert Scene.from_rows([CHAIR_ROW | {"room": "den"}, CHAIR_ROW | {"room": cell}]).rooms == ("den", None)
    (message,) = caplog.messages
    assert message.endswith("were not read, first in row 2")


def test_sections_name_rooms_and_leave_the_objects_unchanged(capture, read_json_scene, caplog):
    scene, scene_without_sections = Scene.read(SECTIONS_PATH), read_json_scene(capture | {"sections": []})
    assert scene.rooms[:6] == OBJECT_ROOMS
    assert (scene_without_sections.rooms, scene_without_sections.digest()) == (None, scene.digest())
    assert caplog.messages == []


def test_objects_of_an_unidentified_section_have_no_room(capture, read_json_scene):
    capture["sections"][1]["label"] = "unidentified"
    assert read_json_scene(capture).rooms[:3] == ("kitchen", None, "dining room")


@pytest.mark.parametrize("degrees", [0, 30, 115])
def test_wall_excludes_a_nearer_section(capture, read_json_scene, degrees):
    capture["sections"][0]["center"][0], capture["objects"][1]["transform"][12] = 2.5, 3.2  # the wall is at x = 3
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.array([[cos, 0, -sin, 0], [0, 1, 0, 0], [sin, 0, cos, 0], [0, 0, 0, 1]])
    for item in (*capture["objects"], *capture["walls"]):
        item["transform"] = (np.reshape(item["transform"], (4, 4)) @ rotation).ravel().tolist()
    for section in capture["sections"]:
        section["center"] = (section["center"] @ rotation[:3, :3]).tolist()
    assert read_json_scene(capture).rooms[1] == "bedroom"
    assert read_json_scene(capture | {"walls": []}).rooms[1] == "kitchen"


@pytest.mark.parametrize(
    ("wall_xs", "wall_z", "wall_story", "expected_room"),
    [([0.5], 0, 0, "far"), ([0.5], 2, 0, "near"), ([0.5], 0, 1, "near"), ([0.5, -1], 0, 0, "near")],
)
def test_only_an_intersecting_wall_of_the_story_occludes(wall_xs, wall_z, wall_story, expected_room):
    walls = [PlanItem("wall", (x, wall_z), 2, np.pi / 2, wall_story) for x in wall_xs]
    sections = [Section("far", (-3, 0), 0), Section("near", (1, 0), 0)]
    assert assign_rooms([PlanItem("chair", (0, 0), 1, 0, 0), *walls], sections)[0] == expected_room


def test_section_applies_only_to_its_story(capture, read_json_scene):
    capture["sections"].insert(0, {"label": "livingRoom", "center": [1, 4, -2], "story": 1})
    capture["objects"][1]["story"], capture["objects"][2]["story"] = 1, 2
    assert read_json_scene(capture).rooms[:3] == ("kitchen", "living room", None)


def test_floor_of_several_rooms_has_no_room(capture, read_json_scene):
    capture["floors"] = build_roomplan_capture()["floors"]
    assert read_json_scene(capture).rooms[-1] is None
    assert read_json_scene(capture | {"sections": capture["sections"][:1]}).rooms[-1] == "kitchen"


def test_structure_uses_the_sections_of_its_rooms(capture, read_json_scene):
    first_section, *other_sections = capture["sections"]
    structure = {"rooms": [capture | {"sections": [first_section]}, {"sections": other_sections}]}
    assert read_json_scene(structure).rooms[:6] == OBJECT_ROOMS


@pytest.mark.parametrize(
    "sections",
    [
        7,
        "kitchen",
        [None],
        [{"label": "kitchen"}],
        [{"label": [3], "center": [0, 0, 0]}],
        [{"label": "kitchen", "center": [float("nan"), 0, 0]}],
        [{"label": "kitchen", "center": [0, 0, 0]}] * (MAX_SECTIONS + 1),
    ],
)
def test_invalid_sections_are_reported_and_the_capture_loads(capture, read_json_scene, caplog, sections):
    scene = read_json_scene(capture | {"sections": sections})
    assert (len(scene), scene.rooms) == (12, None)
    (message,) = caplog.messages
    assert "rooms were not read" in message
