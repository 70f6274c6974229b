import json
import os

import numpy as np
import pytest
from pyarrow import fs

from gevlm import InputError, Scene, Store, ingest
from gevlm.io.filesystem import Directory
from gevlm.readers.scannet.metadata import Scan
from tests.support.helpers import OFFICE_CSV, assert_same_scene, read_office_rows, snapshot_directory, write_table

HEADER, *ROWS = read_office_rows()
REFERIT3D_COLUMNS = ["scan_id", "target_id", "instance_type", "utterance", "stimulus_id"]
SCANREFER_RECORD = {
    "scene_id": "office",
    "object_id": "5",
    "object_name": "chair",
    "ann_id": "0",
    "description": "a chair",
}


def build_scene_rows(*scene_ids):
    return [["scene_id", *HEADER], *([scene_id, *row] for scene_id in scene_ids for row in ROWS)]


def test_scene_round_trips_with_its_file_frame(tmp_path):
    table = write_table(tmp_path / "room.csv", [HEADER, ["007", *ROWS[0][1:]], *ROWS[1:]])
    ingest.import_objects(table, f"file://{tmp_path}/store", units="ft")
    stored = Store(tmp_path / "store").scene("room")
    assert_same_scene(stored, Scene.read(table, units="ft"))
    assert stored.file_frame.units == "ft"


def test_importing_twice_changes_nothing(tmp_path):
    assert ingest.import_objects(OFFICE_CSV, tmp_path).changed
    assert ingest.generate_rooms(tmp_path, rooms=3).changed
    before = snapshot_directory(tmp_path)
    assert not ingest.import_objects(OFFICE_CSV, tmp_path).changed
    assert not ingest.generate_rooms(tmp_path, rooms=3).changed
    assert snapshot_directory(tmp_path) == before


def test_reimport_replaces_only_the_scenes_of_that_source(tmp_path):
    store = tmp_path / "store"
    ingest.import_objects(OFFICE_CSV, store)
    ingest.import_objects(write_table(tmp_path / "floor.csv", build_scene_rows("a", "b")), store)
    ingest.import_objects(write_table(tmp_path / "floor.csv", build_scene_rows("b", "c")[:-1]), store)
    assert {name: len(scene) for name, scene in Store(store).read_scenes().items()} == {"office": 15, "b": 15, "c": 14}


def test_copied_dataset_adds_no_rows_and_edited_copy_needs_replace(tmp_path):
    def import_description(file_name, text, replace=False):
        (tmp_path / file_name).write_text(json.dumps([SCANREFER_RECORD | {"description": text}]))
        ingest.import_dataset("scanrefer", tmp_path / file_name, tmp_path, "val", replace=replace)
        return [example.text for example in Store(tmp_path).read_examples("scanrefer/val")]

    ingest.import_objects(OFFICE_CSV, tmp_path)
    assert import_description("a.json", "a chair") == import_description("copy.json", "a chair") == ["a chair"]
    with pytest.raises(InputError, match=r"b\.json has other content than .*copy\.json .* replace=True"):
        import_description("b.json", "a black chair")
    assert import_description("b.json", "a black chair", replace=True) == ["a black chair"]
    assert import_description("b.json", "a dark chair") == ["a dark chair"]
    assert import_description("a.json", "a chair", replace=True) == ["a chair"]


def test_missing_target_is_reported_with_its_row_number(tmp_path):
    store, path = tmp_path / "store", tmp_path / "descriptions.json"
    ingest.import_objects(OFFICE_CSV, store)
    before = snapshot_directory(store)
    path.write_text(
        json.dumps([SCANREFER_RECORD, SCANREFER_RECORD | {"object_id": "99"}, SCANREFER_RECORD | {"scene_id": "attic"}])
    )
    with pytest.raises(InputError, match=r"descriptions\.json, row 2: scene office has no object 99"):
        ingest.import_dataset("scanrefer", path, store, "val")
    assert snapshot_directory(store) == before
    notes = ingest.import_dataset("scanrefer", path, store, "val", skip_missing=True).notes
    assert ["row 2" in notes[0], "row 3" in notes[1]] == [True, True]
    assert len(Store(store).read_examples("scanrefer/val")) == 1


def test_mixed_file_is_filtered_by_the_official_scannet_splits(tmp_path):
    ingest.import_objects(write_table(tmp_path / "floor.csv", build_scene_rows("a", "b")), tmp_path)
    Store(tmp_path).put_scans("lists", [Scan("a", "", "train", None), Scan("b", "", "val", None)])
    rows = [[scene_id, 5, "chair", "a chair", f"{scene_id}-chair-2-5-6"] for scene_id in "aab"]
    path = write_table(tmp_path / "nr3d.csv", [REFERIT3D_COLUMNS, *rows])
    for split, expected_scene_ids, skipped_count in (("train", ["a", "a"], 1), ("test", ["b"], 2)):
        (note,) = ingest.import_dataset("nr3d", path, tmp_path, split).notes
        assert f"skipped {skipped_count} rows" in note
        assert [example.scene_id for example in Store(tmp_path).read_examples(f"nr3d/{split}")] == expected_scene_ids


def test_nr3d_training_split_needs_scannet_split_lists(tmp_path):
    ingest.import_objects(
        write_table(tmp_path / "floor.csv", build_scene_rows("scene0000_00", "scene0011_00")), tmp_path
    )
    rows = [
        [scene_id, 5, "chair", "a chair", f"{scene_id}-chair-2-5-6"] for scene_id in ("scene0000_00", "scene0011_00")
    ]
    path = write_table(tmp_path / "nr3d.csv", [REFERIT3D_COLUMNS, *rows])
    for known_scans in ([], [Scan("scene0000_00", "", "train", None)]):
        Store(tmp_path).put_scans("lists", known_scans)
        with pytest.raises(InputError, match=r"scannetv2_train\.txt and scannetv2_val\.txt"):
            ingest.import_dataset("nr3d", path, tmp_path, "train")
    assert Store(tmp_path).list_datasets() == []


def test_examples_round_trip_with_landmarks_and_rotation(store_directory):
    store = Store(store_directory)
    examples = store.read_examples("generated/val")
    example = next(example for example in examples if example.speaker_pose.rotation is not None and example.landmarks)
    rotation = example.speaker_pose.rotation
    assert example.landmarks[0] in store.scene(example.scene_id).index_by_id
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-12)


def test_failed_write_keeps_the_previous_file(tmp_path):
    directory = Directory.from_location(tmp_path)
    directory.write("a", b"old")
    with pytest.raises(TypeError):
        directory.write("a", "not bytes")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"old")]


def test_write_deletes_only_abandoned_temporary_files(tmp_path):
    for name, mtime in ((".gevlm-old.tmp", 0), (".other-program.tmp", 0), (".gevlm-active.tmp", None)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, None if mtime is None else (mtime, mtime))
    Directory.from_location(tmp_path).write("a", b"new")
    assert {path.name for path in tmp_path.iterdir()} == {"a", ".other-program.tmp", ".gevlm-active.tmp"}


def test_store_works_on_any_pyarrow_file_system(monkeypatch, office_scene):
    mock_directory = Directory(fs._MockFileSystem(), "bucket/store")
    monkeypatch.setattr(Directory, "from_location", lambda _: mock_directory)
    ingest.import_objects(OFFICE_CSV, "mock://bucket/store")
    assert_same_scene(Store("mock://bucket/store").scene("office"), office_scene)


def test_unknown_format_version_and_non_store_directory_are_rejected(tmp_path):
    with pytest.raises(InputError, match="not a store"):
        Store(tmp_path)
    (tmp_path / "store.json").write_text('{"format_version": 3}')
    with pytest.raises(InputError, match="a store of format 3"):
        ingest.import_objects(OFFICE_CSV, tmp_path)


def test_object_set_name_with_a_path_separator_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot be a name"):
        ingest.import_objects(OFFICE_CSV, tmp_path / "store", "../outside")
    assert not list(tmp_path.iterdir())
