"""A format version 1 store opens with every table intact."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gevlm import Store
from gevlm.data.point_cloud import PointCloud
from gevlm.store.schemas import serialize_example
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import OFFICE_CSV, snapshot_directory

SCAN_ID = "scene0001_00"


def convert_to_json(value):
    """Serialize `value` as the fixtures were, so that tuples, arrays and NaN compare equal."""
    return json.dumps(value, default=lambda array: array.tolist(), sort_keys=True)


def test_every_scene_has_its_released_content(released, expected):
    store = Store("store")
    assert store.list_object_sets() == list(expected["store"]["objects"])
    for object_set, expected_scenes in expected["store"]["objects"].items():
        scenes = store.read_scenes(object_set)
        assert scenes.keys() == expected_scenes.keys()
        for scene_id, fields in expected_scenes.items():
            scene = scenes[scene_id]
            actual = {name: getattr(scene.file_frame if name in ("units", "up") else scene, name) for name in fields}
            assert convert_to_json(actual) == convert_to_json(fields)


def test_every_dataset_has_its_released_rows(released, expected):
    store = Store("store")
    assert store.list_datasets() == list(expected["store"]["datasets"])
    for dataset, rows in expected["store"]["datasets"].items():
        actual = [serialize_example(example) for example in store.read_examples(dataset)]
        rows = [row | {"rotation": row["rotation"] and np.ravel(row["rotation"])} for row in rows]
        assert convert_to_json(actual) == convert_to_json(rows)
    assert store.get_origin("generated-by-gpt-4o/train") == ("generated/train", "gpt-4o", "annotated")


def test_tables_keyed_by_scene_digest_are_still_current(released):
    store = Store("store")
    proposals = store.read_scenes("mask3d")
    features = store.attach_features("mask3d", "uni3d-ti", proposals)[SCAN_ID].features
    np.testing.assert_array_equal(features.values, np.arange(8).reshape(2, 4))
    assert store.read_mask_listings("mask3d", proposals)[SCAN_ID].name == f"{SCAN_ID}.txt"
    captures = store.read_captures(store.read_scenes())
    assert len(PointCloud.read(*captures["cloud"].point_cloud_file).points) > 0
    assert captures["generated-00000"].has_frames


def test_scan_metadata_is_intact(released):
    store = Store("store")
    scan = store.read_scans()[SCAN_ID]
    assert (scan.split, scan.aligned_from_raw.shape) == ("val", (4, 4))
    assert store.read_nyu40_classes() == {"seat": "chair"}


def list_cache_keys(scenes):
    return [(scene_id, scene.compute_cache_key()) for scene_id, scene in scenes.items()]


def read_contents(store):
    scenes = {name: store.read_scenes(name) for name in store.list_object_sets()}
    captures = store.read_captures(scenes["annotated"])
    return {
        "scenes": {name: list_cache_keys(scene_by_id) for name, scene_by_id in scenes.items()},
        "datasets": {
            name: (store.get_dataset_digest(name), len(store.read_examples(name))) for name in store.list_datasets()
        },
        "clouds": {
            key: len(PointCloud.read(*capture.point_cloud_file).points)
            for key, capture in captures.items()
            if capture.point_cloud_file
        },
        "features": store.attach_features("mask3d", "uni3d-ti", scenes["mask3d"])[SCAN_ID].compute_cache_key(),
    }


def test_reading_writes_nothing_and_reports_nothing_stale(released, run_command):
    before = snapshot_directory(released / "store")
    report = json.loads(run_command("info", "--store", "store", "--json"))
    assert (report["format_version"], report["stale"], report["stray_files"]) == (1, [], [])
    assert snapshot_directory(released / "store") == before


def test_first_write_upgrades_the_store_and_keeps_every_digest(released, run_command):
    before, abandoned_file = read_contents(Store("store")), released / f"store/scans/.{'0' * 32}.tmp"
    abandoned_file.touch()
    run_command("import", "objects", OFFICE_CSV, "--store", "store", "--set", "new")
    after = read_contents(Store("store"))
    assert [scene_id for scene_id, _ in after["scenes"].pop("new")] == ["office"]
    assert (after, Store("store").format_version, abandoned_file.exists()) == (before, 2, False)


def test_released_scenes_have_no_rooms_and_adding_them_makes_nothing_stale(released, run_command):
    store = Store("store")
    assert {scene.rooms for name in store.list_object_sets() for scene in store.read_scenes(name).values()} == {None}
    scenes = [replace(scene, rooms=("hall",) * len(scene)) for scene in store.read_scenes().values()]
    store.put_scenes("annotated", "rooms.csv", scenes)
    assert {room for scene in store.read_scenes().values() for room in scene.rooms} == {"hall"}
    assert json.loads(run_command("info", "--store", "store", "--json"))["stale"] == []


def test_released_dataset_digests_equal_those_of_the_same_rows_stored_now(released, tmp_path):
    old_store, new_store = Store("store"), Store(tmp_path / "new", create=True)
    for dataset in old_store.list_datasets():
        new_store.put_examples(*dataset.split("/"), "test", old_store.read_examples(dataset))
        assert new_store.get_dataset_digest(dataset) == old_store.get_dataset_digest(dataset)


def test_released_datasets_protect_their_scenes(released, run_failing_command):
    before = snapshot_directory(released / "store")
    assert "generated-by-geometry/train" in run_failing_command(
        "generate", "--store", "store", "--rooms", 2, "--seed", 9
    )
    assert snapshot_directory(released / "store") == before


def test_stray_and_damaged_files_are_reported(released, run_failing_command):
    path = released / "store/objects/annotated/mine.parquet"
    pq.write_table(pa.table({"a": [1]}), path)
    assert f"{path}: gevlm did not write this file" in run_failing_command("info", "--store", "store")
    path.write_bytes(b"not Parquet")
    assert f"{path}: damaged" in run_failing_command("info", "--store", "store")


def test_released_run_finds_its_data_unchanged_after_the_upgrade(released, run_command):
    run_command("import", "objects", OFFICE_CSV, "--store", "store", "--scene-id", "new")
    corpus = load_corpus(Store("store"), ["generated/train", "generated-by-geometry/train"], feature_kind="none")
    assert corpus.digest == json.loads((released / "runs/small/run.json").read_text())["asked"]["data"]
