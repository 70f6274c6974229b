"""The sample tables in tests/inputs, each of which differs from room.csv in one way."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gevlm import InputError, Scene, Store
from gevlm.data.coordinate_frame import SOURCE_AXES_BY_UP_AXIS, FileFrame
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.scene_files import read_scene_file
from gevlm.text.labels import normalize_label
from tests.support.helpers import INPUT_DIRECTORY, assert_same_answer, assert_same_scene

ROOM = Scene.read(INPUT_DIRECTORY / "room.csv")
TEXT = "the chair on the left"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("room.json", {}),
        ("semicolons.csv", {}),
        ("titled.csv", {}),
        ("millimetres.csv", {"units": "mm"}),
        ("y-up.csv", {"up": "y"}),
    ],
)
def test_equivalent_file_gives_same_answer(run_command, model_directory, grounder, name, options):
    assert_same_scene(Scene.read(INPUT_DIRECTORY / name, **options), ROOM)
    flags = [argument for option, value in options.items() for argument in (f"--{option}", value)]
    answer = json.loads(
        run_command("ground", model_directory, INPUT_DIRECTORY / name, TEXT, "--heading", 90, "--json", *flags)
    )
    expected = grounder.ground(ROOM, TEXT, 90).objects
    assert [(box["id"], box["probability"]) for box in answer["objects"]] == [
        (box.id, pytest.approx(box.probability, abs=2e-5)) for box in expected
    ]


def test_missing_color_columns_give_nan():
    assert_same_scene(Scene.read(INPUT_DIRECTORY / "no-colour.tsv"), replace(ROOM, colors=ROOM.colors * np.nan))


def test_string_ids_are_preserved():
    scene = Scene.read(INPUT_DIRECTORY / "text-ids.csv")
    assert scene.ids[:3] == ("0007", "0042", "stühl-B")
    assert tuple(map(normalize_label, scene.labels)) == ROOM.labels


def test_large_coordinates_keep_precision(grounder):
    far_answer, near_answer = (
        grounder.ground(scene, TEXT, top=11).model_dump()
        for scene in (Scene.read(INPUT_DIRECTORY / "far-away.csv"), ROOM)
    )
    for box in (*far_answer["objects"], *far_answer["landmarks"]):
        box["center"] = tuple(np.subtract(box["center"], (452_000, 5_411_000, 31.5)).round(4).tolist())
    assert_same_answer(far_answer, near_answer)


def test_zero_size_box_and_markup_labels_are_preserved():
    assert Scene.read(INPUT_DIRECTORY / "flat-window.csv").sizes[3].tolist() == [0, 1.2, 1.2]
    assert Scene.read(INPUT_DIRECTORY / "markup.csv").labels[-2:] == ("<img src=x onerror=alert(1)>", "=1+1")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("millimetres.csv", "set --units to the file's units (m, cm, mm, in, ft), which look like mm"),
        ("y-up.csv", "pass --up y"),
        ("empty-cell.csv", "row 7: column y is empty"),
        ("repeated-id.csv", "rows 3 and 8: id 42 is repeated"),
    ],
)
def test_command_error_names_cause(run_failing_command, model_directory, name, message):
    assert message in run_failing_command("ground", model_directory, INPUT_DIRECTORY / name, TEXT)


def test_feet_are_not_read_as_meters():
    rows = convert_scene_to_rows(replace(ROOM, file_frame=FileFrame("ft")))
    with pytest.raises(InputError, match="look like ft"):
        Scene.from_rows(rows)
    np.testing.assert_allclose(Scene.from_rows(rows, units="ft").centers, ROOM.centers, atol=1e-6)


@pytest.mark.parametrize("up", [up for up in SOURCE_AXES_BY_UP_AXIS if up != "z"])
def test_every_up_axis_is_detected_and_converted_without_mirroring(up):
    floor = {"object_id": 0, "label": "floor", "x": 3, "y": 2.5, "z": -0.01, "size_x": 6, "size_y": 5, "size_z": 0.02}
    room = Scene.from_rows([*convert_scene_to_rows(ROOM), floor])
    rows = convert_scene_to_rows(replace(room, file_frame=FileFrame(up=up)))
    with pytest.raises(InputError, match=f"pass up='{up}',"):
        Scene.from_rows(rows)
    assert_same_scene(Scene.from_rows(rows, up=up), room)
    assert np.linalg.det(FileFrame(up=up).rotation) == 1


def test_no_real_room_fails_frame_validation(real_data_directory):
    names = ("annotated.parquet", "detected_val.parquet", "detected_val_extended.parquet")
    assert [len(read_scene_file(real_data_directory / "objects" / name).get_scenes()) for name in names] == [
        1513,
        312,
        312,
    ]


@pytest.mark.parametrize("name", ["room.csv", "room.json"])
def test_truncated_file_is_reported(tmp_path, name):
    (tmp_path / name).write_bytes((INPUT_DIRECTORY / name).read_bytes()[:-12])
    with pytest.raises(InputError, match="cut off"):
        Scene.read(tmp_path / name)


def test_other_labels_round_trip_through_store(tmp_path):
    rows = convert_scene_to_rows(ROOM)
    rows[0] |= {"score": 0.6, "label_2": "Dining_Table", "score_2": 0.3}
    Store(tmp_path, create=True).put_scenes("detected", "rows", [Scene.from_rows(rows)])
    scene = Store(tmp_path).scene("scene", "detected")
    assert convert_scene_to_rows(scene) == rows
    assert {"desk": 0.6, "dining table": 0.3} in merge_duplicate_boxes(scene).label_scores
