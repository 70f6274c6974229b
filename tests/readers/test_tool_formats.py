"""The RoomPlan and SpatialLM readers."""

import json
import math

import numpy as np
import pytest

from gevlm import InputError, Scene
from gevlm.geometry.boxes import compute_footprint
from tests.support.helpers import SPATIALLM_LAYOUT, assert_same_scene, build_roomplan_capture


def write_and_read_scene(tmp_path, name, content, **options):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), newline="")
    return Scene.read(tmp_path / name, **options)


def test_roomplan_boxes_match_transforms(tmp_path):
    capture = build_roomplan_capture()
    scene = write_and_read_scene(tmp_path, "room.json", capture)
    assert scene.labels == ("table", "storage", "chair", "wall", "door", "floor")
    assert [label for label, _ in scene.other_labels[1]] == ["shelf"]
    for item in (item for name in ("objects", "walls", "doors", "floors") for item in capture[name]):
        signs = np.array(np.meshgrid(*[[-0.5, 0.5]] * 3)).reshape(3, -1)
        x, y, z, _ = np.reshape(item["transform"], (4, 4)).T @ np.vstack(
            [signs.T.dot(np.diag(item["dimensions"])).T, [1] * 8]
        )
        index = scene.index_by_id[item["identifier"]]
        corners = compute_footprint(scene.centers[index], scene.sizes[index], scene.yaws[index])
        assert np.hypot(x[:, None] - corners[:, 0], -z[:, None] - corners[:, 1]).min(1).max() < 1e-9
        assert scene.sizes[index, 2] == pytest.approx(np.ptp(y))


def test_roomplan_answer_is_in_file_frame(tmp_path, run_command, model_directory):
    write_and_read_scene(tmp_path, "room.json", build_roomplan_capture())
    answer = json.loads(
        run_command("ground", model_directory, tmp_path / "room.json", "the table", "--top", 9, "--json")
    )
    (table,) = (box for box in answer["objects"] if box["id"] == "A-TABLE")
    assert (table["center"], table["size"], table["yaw"]) == ([1, -0.9, -2], [1.6, 0.8, 0.9], pytest.approx(30))


@pytest.mark.parametrize("has_top_level_lists", [True, False])
def test_roomplan_structure_has_no_duplicate_objects(tmp_path, has_top_level_lists):
    room = build_roomplan_capture()
    structure = {"rooms": [room, {"walls": room["walls"]}]} | (room if has_top_level_lists else {})
    assert_same_scene(
        write_and_read_scene(tmp_path, "a.json", structure), write_and_read_scene(tmp_path, "b.json", room)
    )


def test_invalid_roomplan_error_names_cause(tmp_path):
    capture = build_roomplan_capture()
    with pytest.raises(InputError, match="metres with y up"):
        write_and_read_scene(tmp_path, "a.json", capture, up="z")
    capture["doors"][0]["transform"].pop()
    with pytest.raises(InputError, match="item 1 of doors needs"):
        write_and_read_scene(tmp_path, "a.json", capture)
    with pytest.raises(InputError, match="no objects and no walls"):
        write_and_read_scene(tmp_path, "a.json", {"walls": [], "objects": []})


def test_spatiallm_walls_doors_and_boxes_are_parsed(tmp_path):
    scene = write_and_read_scene(tmp_path, "layout.txt", SPATIALLM_LAYOUT)
    assert scene.ids == ("wall_0", "wall_1", "door_0", "window_0", "bbox_0", "bbox_1")
    assert scene.labels[2:] == ("door", "window", "tv_cabinet", "floor-standing_lamp")
    np.testing.assert_allclose(scene.centers[1:3], [[4, 1.5, 1.4], [4, 1, 1.05]])
    np.testing.assert_allclose(scene.sizes[1:5], [[3, 0, 2.8], [0.9, 0, 2.1], [1.5, 0, 1.2], [1.8, 0.4, 0.5]])
    np.testing.assert_allclose(scene.yaws, [0, math.pi / 2, math.pi / 2, 0, -1.2, 0])


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + SPATIALLM_LAYOUT.replace("\n", "\r\n"),
        f"My flat\n\n{SPATIALLM_LAYOUT}\n\n",
        SPATIALLM_LAYOUT.replace(",", ", ").replace("=", " = "),
        "".join(f'"{line}",,\n' for line in SPATIALLM_LAYOUT.splitlines()),
        f"<|layout_s|>{SPATIALLM_LAYOUT}<|layout_e|>",
    ],
)
def test_spatiallm_formatting_variants_give_same_scene(tmp_path, content):
    assert_same_scene(
        write_and_read_scene(tmp_path, "saved.csv", content),
        write_and_read_scene(tmp_path, "clean.txt", SPATIALLM_LAYOUT),
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SPATIALLM_LAYOUT[:-9], "row 6: .* cut off"),
        (SPATIALLM_LAYOUT.replace("Door(wall_1", "Door(wall_7"), "row 3: this door is in 'wall_7'"),
        (SPATIALLM_LAYOUT.replace("0.9,", "wide,"), "row 3: column 5 holds 'wide'"),
        (SPATIALLM_LAYOUT.replace("bbox_1", "bbox_0"), "rows 5 and 6: id bbox_0 is repeated"),
        ("wall_0=Wall(0,0,0,80,0,0,56,0)", "raw output"),
    ],
)
def test_invalid_spatiallm_error_names_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        write_and_read_scene(tmp_path, "layout.txt", content)
