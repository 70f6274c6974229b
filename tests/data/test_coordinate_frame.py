"""Queries and answers are expressed in the file's frame, including a left-handed frame and a ScanNet mesh's."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gevlm import InputError, Scene, ingest
from gevlm.captures.scannet_export import write_scan
from gevlm.data.coordinate_frame import METERS_PER_UNIT, SOURCE_AXES_BY_UP_AXIS, FileFrame
from gevlm.geometry.boxes import rotate_about_z
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.scannet.metadata import Scan, select_scan_frame
from tests.support.helpers import INPUT_DIRECTORY, assert_same_scene

ROOM = Scene.read(INPUT_DIRECTORY / "room.csv")
TEXT = "the chair on the left"
FILE_FRAMES = st.builds(
    FileFrame,
    units=st.sampled_from(list(METERS_PER_UNIT)),
    up=st.sampled_from(list(SOURCE_AXES_BY_UP_AXIS)),
    handedness=st.sampled_from(["right", "left"]),
)


def get_unit_vector(axis):
    return np.eye(3)["xyz".index(axis[-1])] * (-1 if axis.startswith("-") else 1)


@settings(max_examples=60, derandomize=True)
@given(FILE_FRAMES, st.floats(-179, 179))
def test_heading_uses_same_file_axes_for_either_handedness(frame, degrees):
    first_axis, second_axis, up_axis = map(get_unit_vector, SOURCE_AXES_BY_UP_AXIS[frame.up])
    direction = math.cos(math.radians(degrees)) * first_axis + math.sin(math.radians(degrees)) * second_axis
    heading = frame.convert_heading_from_file(degrees)
    np.testing.assert_allclose(frame.rotation @ direction, [math.cos(heading), math.sin(heading), 0], atol=1e-9)
    assert (frame.rotation @ up_axis).tolist() == [0, 0, 1]
    assert np.linalg.det(frame.rotation) == (1 if frame.handedness == "right" else -1)
    assert math.remainder(frame.convert_yaw_to_file(heading) - degrees, 360) == pytest.approx(0, abs=1e-6)


@settings(max_examples=30, derandomize=True)
@given(FILE_FRAMES)
def test_rows_round_trip_in_any_frame(frame):
    expected = replace(ROOM, yaws=np.linspace(-3, 3, len(ROOM)), file_frame=frame)
    actual = Scene.from_rows(
        convert_scene_to_rows(expected), units=frame.units, up=frame.up, handedness=frame.handedness
    )
    for name in ("centers", "sizes", "yaws"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6)


def test_unity_file_is_not_mirrored():
    path = INPUT_DIRECTORY / "unity-left-handed.csv"
    with pytest.raises(InputError, match=r"up='y'.*handedness='left'"):
        Scene.read(path)
    scene = Scene.read(path, up="y", handedness="left")
    offset = rotate_about_z(scene.centers[2] - scene.centers[1], -scene.file_frame.convert_heading_from_file(-90))
    assert offset.round(9).tolist() == [0, -2.8, 0]  # facing +z, chair 3 is to the right of chair 2


def test_left_handed_file_gives_same_answer_in_file_frame(tmp_path, run_command, model_directory, grounder):
    room = replace(ROOM, yaws=np.full(len(ROOM), math.radians(20)))
    rows = convert_scene_to_rows(replace(room, file_frame=FileFrame(up="y", handedness="left")))
    (tmp_path / "unity.json").write_text(json.dumps(rows))
    assert_same_scene(Scene.from_rows(rows, up="y", handedness="left"), room)

    flags = ["--up=y", "--handedness=left", "--heading=-60", "--position", 2, 3, "--json"]
    answer = json.loads(run_command("ground", model_directory, tmp_path / "unity.json", TEXT, *flags))
    assert answer["frame"] == "file"
    for actual, expected in zip(
        answer["objects"], grounder.ground(room, TEXT, 60, position=(2, 3)).objects, strict=True
    ):
        x, y, z = expected.center
        assert (actual["id"], actual["center"], actual["yaw"]) == (expected.id, [x, z, y], -20)
        assert actual["probability"] == pytest.approx(expected.probability, abs=2e-5)


def test_scannet_answer_is_in_aligned_or_mesh_frame(tmp_path, run_command, run_failing_command, model_directory):
    scan = write_scan(tmp_path, replace(ROOM, name="scene9000_00"), None, subdivisions=1)
    scan.get_file_path(".txt").write_text("axisAlignment = 0 -1 0 10 1 0 0 -2 0 0 1 0 0 0 0 1\n")
    ingest.import_scannet(tmp_path, tmp_path / "store")
    command = ["ground", model_directory, "scene9000_00", TEXT, "--store", tmp_path / "store"]
    aligned_answer = json.loads(run_command(*command, "--json", "--heading", 120, "--position", 7, 0))
    mesh_answer = json.loads(run_command(*command, "--json", "--heading", 30, "--position", 2, 3, "--frame", "mesh"))

    assert (aligned_answer["frame"], mesh_answer["frame"]) == ("aligned", "mesh")
    for mesh_box, aligned_box in zip(mesh_answer["objects"], aligned_answer["objects"], strict=True):
        index = ROOM.ids.index(mesh_box["id"])
        x, y, z = ROOM.centers[index]
        assert mesh_box["id"] == aligned_box["id"]
        assert mesh_box["probability"] == pytest.approx(aligned_box["probability"], abs=2e-5)
        assert mesh_box["center"] == pytest.approx([x, y, z])
        assert aligned_box["center"] == pytest.approx([10 - y, x - 2, z])
        assert (mesh_box["yaw"], mesh_box["size"]) == (-90, pytest.approx(ROOM.sizes[index, [1, 0, 2]], abs=1e-5))
    assert "aligned frame; --frame mesh" in run_command(*command)
    message = run_failing_command(*command[:-2], "--frame", "mesh")
    assert "--frame" in message and "--store" in message


def test_mesh_frame_requires_scan_aligned_about_z():
    assert select_scan_frame(ROOM, None) is ROOM
    with pytest.raises(InputError, match="has no mesh frame"):
        select_scan_frame(ROOM, None, "mesh")
    with pytest.raises(InputError, match="not a rotation about z"):
        select_scan_frame(ROOM, Scan("room", "", None, np.eye(4)[[0, 2, 1, 3]]), "mesh")
