"""`gevlm export`."""

import csv
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest

from gevlm import InputError, Scene, Store
from gevlm.data.coordinate_frame import FileFrame
from gevlm.readers.scene_files import parse_scene_file
from gevlm.readers.table_export import encode_scenes
from tests.support.archives import encode_workbook
from tests.support.helpers import INPUT_DIRECTORY, assert_same_scene

ROOM = Scene.read(INPUT_DIRECTORY / "room.csv")
LABELS = ("=1+1", "+A1", "-2", "@SUM(A1)", "'quoted", "1-2", "TRUE", "MAR 1", 'a;=1,"b"\nc', "stühl", "0,5")
UNUSUAL_SCENE = replace(
    ROOM,
    name="007",
    ids=tuple(map(str, ROOM.ids)),
    labels=LABELS,
    yaws=np.radians(np.linspace(0, 2.5, len(ROOM))),  # would be rejected as possible radians
    scores=np.array([0.5, *[np.nan] * 10]),
    file_frame=FileFrame("mm", "-y", "left"),
    other_labels=((("=seat", 0.25),), *[()] * 10),
    rooms=("=den", "101", *[None] * 9),
)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".json", ".parquet"])
def test_export_reads_back_without_options(suffix):
    table = parse_scene_file(encode_scenes([UNUSUAL_SCENE], f"a{suffix}"), "upload")
    scene = table.get_scene()
    assert_same_scene(scene, UNUSUAL_SCENE)
    for name in ("name", "file_frame", "other_labels", "rooms"):
        assert getattr(scene, name) == getattr(UNUSUAL_SCENE, name)
    assert table.notes == []


def test_csv_text_is_inert_and_survives_conversion_to_workbook():
    rows = list(csv.reader(io.StringIO(encode_scenes([UNUSUAL_SCENE], "a.csv").decode("utf-8-sig"))))
    assert [row[1] for row in rows[1:9]] == [f"'{label}" for label in LABELS[:8]]
    assert_same_scene(parse_scene_file(encode_workbook({"a": rows}), "upload").get_scene(), UNUSUAL_SCENE)


def test_added_row_may_omit_conventions_but_not_contradict_them():
    content = encode_scenes([ROOM], "a.csv")
    assert parse_scene_file(content + b"99,lamp,1,1,1,1,1,1,0,,,,room,\n", "a").get_scene().ids[-1] == 99
    with pytest.raises(InputError, match="row 13: column gevlm_conventions differs"):
        parse_scene_file(content + b"99,lamp,1,1,1,1,1,1,0,,,,room,units=cm\n", "a")


def test_lossy_export_is_rejected():
    with pytest.raises(InputError, match="cannot preserve the lower-ranked labels"):
        encode_scenes([replace(ROOM, other_labels=((("seat", 0.1),) * 5, *[()] * 10))], "a.csv")


def test_all_scenes_of_file_are_exported(tmp_path, run_command):
    (tmp_path / "a.json").write_bytes(encode_scenes([ROOM, replace(ROOM, name="hall")], "a.json"))
    assert parse_scene_file(run_command("export", tmp_path / "a.json").encode(), "a").list_scene_ids() == [
        "room",
        "hall",
    ]


def test_stored_scene_is_exported_outside_store_only(tmp_path, run_command, run_failing_command):
    Store(store := tmp_path / "store", create=True).put_scenes("annotated", "rows", [UNUSUAL_SCENE])
    run_command("export", "007", "--store", store, "--out", tmp_path / "a.csv")
    assert_same_scene(Scene.read(tmp_path / "a.csv"), UNUSUAL_SCENE)
    assert "inside the store" in run_failing_command("export", "007", "--store", store, "--out", store / "a.csv")


def test_export_overwrites_only_with_replace_and_never_its_input(tmp_path, run_command, run_failing_command):
    path, output_path = shutil.copy(INPUT_DIRECTORY / "room.csv", tmp_path), tmp_path / "b.csv"
    (tmp_path / "link.csv").symlink_to(path)
    assert "is an input" in run_failing_command("export", path, "--out", tmp_path / "link.csv", "--replace")
    output_path.write_text("corrections")
    assert "pass --replace" in run_failing_command("export", path, "--out", output_path)
    assert output_path.read_text() == "corrections"
    run_command("export", path, "--out", output_path, "--replace")
    assert Scene.read(output_path).digest() == ROOM.digest()
