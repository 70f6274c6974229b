"""Rooms are stored with a scene, and are not part of the content that other data refers to."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from gevlm import Store, ingest
from gevlm.store.audit import list_stale_data
from tests.support.helpers import OFFICE_CSV, read_office_rows, snapshot_directory, write_table

HEADER, *ROWS = read_office_rows()
ROOMS = ("hall", None, "101") * 5
# Written by commit 7dbfb21, which has no `rooms` column: the office, an upload of it, and one sentence.
FORMAT_2_ARCHIVE = Path(__file__).with_name("format-2-without-rooms.tar.xz")


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", create=True)


def import_rooms(store, rooms, file_name="office.csv", row_step=1):
    rows = [[*row, room] for row, room in zip(ROWS, rooms, strict=True)]
    path = write_table(Path(store.location).with_name(file_name), [[*HEADER, "room"], *rows[::row_step]])
    return ingest.import_objects(path, store.location, scene_id="office")


def test_reimport_adds_changes_and_removes_rooms_and_makes_nothing_stale(store, tmp_path):
    import_rooms(store, [None] * 15)
    sentences_path = write_table(tmp_path / "sentences.csv", [["text", "target"], ["the couch", 12]])
    ingest.import_sentences(sentences_path, store.location, "val")
    for rooms in (ROOMS, ROOMS[::-1], (None,) * 15):
        assert [import_rooms(store, rooms).changed for _ in range(2)] == [True, False]
        assert store.scene("office").rooms == (rooms if any(rooms) else None)
        assert store.read(list_stale_data) == []


def test_reordered_rows_update_the_rooms_of_the_stored_scene(store, office_scene):
    import_rooms(store, ["old"] * 15)
    import_rooms(store, ROOMS, row_step=-1)
    assert (store.scene("office").digest(), store.scene("office").rooms) == (office_scene.digest(), ROOMS)


def test_last_edited_source_provides_the_rooms(store):
    import_rooms(store, ["first"] * 15)
    import_rooms(store, ["second"] * 15, "copy.csv")
    assert not import_rooms(store, ["first"] * 15).changed
    assert store.scene("office").rooms == ("second",) * 15
    import_rooms(store, ROOMS)
    assert store.scene("office").rooms == ROOMS


def test_partition_holds_scenes_with_and_without_rooms(store, office_scene):
    store.put_scenes("annotated", "source", [office_scene, replace(office_scene, name="named", rooms=ROOMS)])
    assert [scene.rooms for scene in store.read_scenes().values()] == [None, ROOMS]


def test_import_reports_an_upload_that_has_other_rooms(store, office_scene):
    store.put_upload(office_scene)
    (note,) = import_rooms(store, ROOMS).notes
    assert note.startswith("upload:office has other rooms")


def test_format_2_store_without_rooms_opens_and_accepts_rooms(tmp_path, office_scene):
    shutil.unpack_archive(FORMAT_2_ARCHIVE, tmp_path)
    store, files = Store(tmp_path / "store"), snapshot_directory(tmp_path)
    for scene in (store.scene("office"), store.scene("upload", "uploaded")):
        assert (scene.digest(), scene.rooms) == (office_scene.digest(), None)
    assert not store.put_scenes("annotated", OFFICE_CSV.name, [office_scene])
    assert snapshot_directory(tmp_path) == files
    assert store.put_scenes("annotated", OFFICE_CSV.name, [replace(office_scene, rooms=ROOMS)])
    assert store.scene("office").rooms == ROOMS
    assert [example.text for example in store.read_examples("sentences/val")] == ["the couch"]
