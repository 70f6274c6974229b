"""Column aliases, angle units, unread columns and size limits of object tables."""

import json
import math
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from gevlm import InputError, Scene
from gevlm.cli.main import main
from gevlm.data.coordinate_frame import SOURCE_AXES_BY_UP_AXIS
from gevlm.geometry.boxes import compute_aligned_sizes
from gevlm.io.text_files import MAX_FILE_BYTES
from gevlm.readers import object_table
from gevlm.readers.datasets.sentences import describe_unread_sentence_columns, read_sentences
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.scene_files import parse_scene_records, read_scene_file
from tests.support.helpers import INPUT_DIRECTORY, assert_same_scene, write_table

ROOM = Scene.read(INPUT_DIRECTORY / "room.csv")
CHAIR = {"label": "chair", "x": 1, "y": 2, "z": 0.45, "size_x": 0.5, "size_y": 0.6, "size_z": 0.9}


def build_quaternion_cells(rotation):
    return dict(zip(("qx", "qy", "qz", "qw"), rotation.as_quat().tolist(), strict=True))


@pytest.mark.parametrize("name", ["instance-id.csv", "rgb.csv"])
def test_instance_id_and_rgb_columns_are_read(name):
    table = read_scene_file(INPUT_DIRECTORY / name)
    assert (table.get_scene().digest(), table.notes) == (ROOM.digest(), [])


@pytest.mark.parametrize(
    ("name", "angles"), [("yaw-quaternion.csv", None), ("yaw-rotation.csv", None), ("yaw-radians.csv", "radians")]
)
def test_orientation_columns_are_read(name, angles):
    table = read_scene_file(INPUT_DIRECTORY / name, angles=angles)
    scene = table.get_scene()
    assert (math.degrees(scene.yaws[3]), table.notes) == (pytest.approx(90, abs=1e-3), [])
    np.testing.assert_allclose(compute_aligned_sizes(scene.sizes, scene.yaws), ROOM.sizes, atol=1e-4)


@pytest.mark.parametrize("name", ["yaw-in-radians.csv", "yaw-radians.csv"])
def test_possible_radians_are_rejected_with_flag_hint(run_failing_command, name):
    assert "--angles radians" in run_failing_command("ground", "model", INPUT_DIRECTORY / name, "the chair")


def test_angles_flag_converts_yaws_to_degrees(run_command, model_directory):
    output = run_command(
        "ground", model_directory, INPUT_DIRECTORY / "yaw-in-radians.csv", "the chair", "--angles=radians", "--json"
    )
    yaws = {box["id"]: box.get("yaw", 0) for box in json.loads(output)["objects"]}
    assert yaws == pytest.approx({1: 30, 2: 0, 3: 60, 4: 0}, abs=1e-3)


def test_angle_units_are_inferred_from_whole_file():
    rows = [CHAIR | {"scene_id": "a", "yaw": 1.5}, CHAIR | {"scene_id": "b", "yaw": 90}]
    assert parse_scene_records(rows).get_scene("a").yaws == [math.radians(1.5)]
    assert Scene.from_rows(rows[:1], angles="degrees").yaws == [math.radians(1.5)]
    assert Scene.from_rows([CHAIR | {"yaw": 5}]).yaws == [math.radians(5)]
    with pytest.raises(InputError, match="90 is too large for radians"):
        parse_scene_records(rows, angles="radians")


@settings(max_examples=40, derandomize=True)
@given(st.sampled_from(list(SOURCE_AXES_BY_UP_AXIS)), st.sampled_from(["right", "left"]), st.floats(-179, 179))
def test_quaternion_about_up_axis_equals_yaw(up, handedness, yaw):
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if up.startswith("-") else 1)
    cells = build_quaternion_cells(Rotation.from_rotvec(axis * yaw, degrees=True))
    options = {"up": up, "handedness": handedness, "angles": "degrees"}
    assert_same_scene(Scene.from_rows([CHAIR | cells], **options), Scene.from_rows([CHAIR | {"yaw": yaw}], **options))


@pytest.mark.parametrize(
    ("euler_angles", "expected_sizes"),
    [((90, 0, 30), (0.5, 0.9, 0.6)), ((0, 90, 30), (0.6, 0.9, 0.5)), ((45, 0, 0), (0.5, 1.5 / 2**0.5, 1.5 / 2**0.5))],
)
def test_tilted_box_becomes_enclosing_upright_box(euler_angles, expected_sizes):
    cells = build_quaternion_cells(Rotation.from_euler("xyz", euler_angles, degrees=True))
    np.testing.assert_allclose(Scene.from_rows([CHAIR | cells], up="z").sizes, [expected_sizes])


def test_non_unit_quaternion_is_rejected():
    with pytest.raises(InputError, match="row 1: columns qx, qy, qz, qw have the norm 0"):
        Scene.from_rows([CHAIR | dict.fromkeys(("qx", "qy", "qz", "qw"), 0)])


def test_unread_columns_are_logged_once(caplog):
    extra_cells = {"Pitch": 4, "r": 0.3, "yaw": 30, "rotation": 45, "blank": None, "score_2": 0.1}
    scene = Scene.from_rows([CHAIR | extra_cells, CHAIR | extra_cells | {"owner": "Ada"}])
    assert caplog.messages == ["objects: columns that were not read: pitch, r, rotation, score_2, owner"]
    assert np.isnan(scene.colors).all()


def test_command_prints_unread_columns_and_keys_to_stderr(tmp_path, capsys, model_directory):
    table_path, queries_path = tmp_path / "a.json", tmp_path / "q.jsonl"
    table_path.write_text(json.dumps([CHAIR | {"owner": "Ann"}]))
    queries_path.write_text(2 * '{"text": "the chair", "Heading": 0, "facing": 90}\n')
    assert main(["ground", str(model_directory), str(table_path), "--queries", str(queries_path)]) == 0
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith("Note")] == [
        f"Note: {table_path}: columns that were not read: owner",
        f"Note: {queries_path}: keys that were not read: facing",
    ]


def test_unread_sentence_columns_are_reported(tmp_path):
    path = write_table(tmp_path / "sentences.csv", [["text", "target", "heading", "Facing"], ["the desk", 7, 0, 90]])
    notes = describe_unread_sentence_columns(read_sentences(path, ["room"]))
    assert notes == [f"{path}: columns that were not read: facing"]


def test_invalid_row_fails_only_its_scene():
    table = parse_scene_records([CHAIR | {"scene_id": "a"}, CHAIR | {"scene_id": "b", "x": "?"}])
    assert len(table.get_scene("a")) == 1
    with pytest.raises(InputError, match="row 2: column x"):
        table.get_scene("b")
    with pytest.raises(InputError, match="row 1: column scene_id is empty"):
        parse_scene_records([CHAIR, CHAIR | {"scene_id": "b"}])


def test_csv_peak_memory_is_under_ten_times_file_size(tmp_path):
    rows = [{"scene_id": f"room{index}", **row} for index in range(150) for row in convert_scene_to_rows(ROOM)]
    path = write_table(tmp_path / "many.csv", [list(rows[0]), *(row.values() for row in rows)])
    tracemalloc.start()
    try:
        scene_count = len(read_scene_file(path, units="m", up="z").get_scenes())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert scene_count == 150
    assert peak_bytes < 10 * path.stat().st_size


def test_table_size_limits_are_enforced(tmp_path, monkeypatch):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit of 128 MiB"):
        Scene.read(tmp_path / "large.csv")
    monkeypatch.setattr(object_table, "MAX_TABLE_ROWS", 2)
    pq.write_table(pa.Table.from_pylist([CHAIR] * 3), tmp_path / "a.parquet")
    write_table(tmp_path / "a.csv", [CHAIR, *[CHAIR.values()] * 3])
    for name in ("a.parquet", "a.csv"):
        with pytest.raises(InputError, match="more rows than the limit of 2"):
            Scene.read(tmp_path / name)
    monkeypatch.setattr(object_table, "MAX_TABLE_SCENES", 1)
    with pytest.raises(InputError, match="more scenes than the limit of 1"):
        parse_scene_records([CHAIR | {"scene_id": name} for name in "ab"])
