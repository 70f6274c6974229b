"""The names that a store writes are pinned here as literals. Changing one requires a new format version."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from gevlm import Store
from gevlm.data.coordinate_frame import FileFrame
from gevlm.data.example import SPEAKER_POSITION_SUBSET, Example
from gevlm.data.point_cloud import PointCloud
from gevlm.data.pose import Pose
from gevlm.data.scene import ObjectFeatures
from gevlm.readers.scannet.metadata import Scan
from gevlm.store import DatasetOrigin
from gevlm.store.content import compute_content_id
from tests.support.appearances import build_appearances

IDENTITY_ROTATION = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
ORIGIN_RECORD = {"dataset": "plain/val", "labelled_by": "annotator", "objects": "detected"}
SCENE_COLUMNS = "scene_id ids numeric_ids labels centers sizes yaws colors scores units up"
EXAMPLE_COLUMNS = "key scene_id text target target_name landmarks rotation position needs_heading subsets"
COLUMNS_BY_TABLE = {
    "objects/annotated": SCENE_COLUMNS,
    "objects/detected": f"{SCENE_COLUMNS} other_labels handedness rooms up_vector appearances",
    "datasets/plain/val": EXAMPLE_COLUMNS,
    "datasets/tagged/val": f"{EXAMPLE_COLUMNS} task targets answers situations",
    "features/annotated/test": "scene_id boxes values",
    "masks/annotated": "scene_id listing boxes",
    "clouds/annotated": "x y z red green blue owner",
    "scans": "scene_id folder split aligned_from_raw",
    "stops": "scene_id stops",
    "classes": "label nyu40_class",
}


@pytest.fixture(scope="module")
def store_path(tmp_path_factory, office_scene):
    """Return a store with one partition, from the source "source", in each table of `COLUMNS_BY_TABLE`."""
    path, scene = tmp_path_factory.mktemp("store"), office_scene
    file_frame = FileFrame(handedness="left", up_vector=(0, 0.6, 0.8))
    detected_scene = replace(scene, file_frame=file_frame, other_labels=((("box", 0.2),),) * 15)
    detected_scene = replace(detected_scene, rooms=("hall", None, "101") * 5, appearances=build_appearances(np.eye(15)))
    camera_example = Example("a", "office", "a chair", "5", camera_pose=Pose(rotation=np.eye(3), position=np.ones(3)))
    speaker_example = Example(
        key="b",
        scene_id="office",
        text="what is it?",
        target="5",
        target_name="chair",
        landmarks=("3",),
        speaker_pose=Pose(rotation=np.eye(3), position=np.array([1.0, 2.0])),
        subsets=(SPEAKER_POSITION_SUBSET,),
        task="answer",
        targets=("6",),
        answers=("a chair",),
        situations=("I am at the desk",),
    )
    origin = DatasetOrigin("plain/val", "annotator", "detected")

    def stage_all_tables(transaction):
        transaction.put_scenes("annotated", "source", [scene])
        transaction.put_scenes("detected", "source", [detected_scene])
        transaction.put_examples("plain", "val", "source", [camera_example])
        transaction.put_examples("tagged", "val", "source", [speaker_example], origin)
        features = ObjectFeatures("test", scene.centers)
        transaction.put_features("annotated", "test", "source", [replace(scene, features=features)])
        transaction.put_mask_listings("annotated", "source", {Path("office.txt"): scene})
        transaction.put_point_cloud(
            "annotated", "source", scene, PointCloud(scene.centers, scene.colors, np.arange(15))
        )
        transaction.put_scans("source", [Scan("office", "scans/office", "val", np.eye(4))])
        transaction.put_camera_stations("source", {"office": np.zeros((1, 4))})
        transaction.put_nyu40_classes("source", {"seat": "chair"})

    Store(path, create=True).commit(stage_all_tables)
    return path


def read_only_partition(store_path, table):
    (path,) = (store_path / table).iterdir()
    return pq.read_table(path)


@pytest.mark.parametrize("table", COLUMNS_BY_TABLE)
def test_column_names_are_stable_and_every_column_is_written(store_path, table):
    content = read_only_partition(store_path, table)
    assert content.column_names == COLUMNS_BY_TABLE[table].split()
    null_columns = [name for name in content.column_names if content[name].null_count]
    assert null_columns == (["landmarks"] if table == "datasets/plain/val" else [])


def test_example_fields_map_to_their_columns(store_path):
    (speaker_row,) = read_only_partition(store_path, "datasets/tagged/val").to_pylist()
    assert speaker_row == {
        "key": "b",
        "scene_id": "office",
        "text": "what is it?",
        "target": "5",
        "target_name": "chair",
        "landmarks": ["3"],
        "rotation": IDENTITY_ROTATION,
        "position": [1, 2],
        "needs_heading": True,
        "subsets": ["from a position"],
        "task": "answer",
        "targets": ["6"],
        "answers": ["a chair"],
        "situations": ["I am at the desk"],
    }
    (camera_row,) = read_only_partition(store_path, "datasets/plain/val").to_pylist()
    assert (camera_row["rotation"], camera_row["position"]) == (IDENTITY_ROTATION, [1, 1, 1])
    assert (camera_row["needs_heading"], camera_row["subsets"]) == (False, [])


def test_camera_pose_is_never_read_back_as_the_speaker_pose(store_path):
    (example,) = Store(store_path).read_examples("plain/val")
    assert (example.speaker_pose, example.camera_pose.position.tolist()) == (Pose(), [1, 1, 1])
    (example,) = Store(store_path).read_examples("tagged/val")
    assert (example.camera_pose, example.speaker_position) == (Pose(), (1, 2))


def test_identical_examples_with_poses_from_two_sources_do_not_conflict(store_path, tmp_path):
    store, examples = Store(tmp_path, create=True), Store(store_path).read_examples("plain/val")
    for source in ("first", "second"):
        store.put_examples("plain", "val", source, examples)
    assert len(store.read_examples("plain/val")) == 1


def test_file_metadata_keys_are_stable(store_path):
    metadata = read_only_partition(store_path, "datasets/tagged/val").schema.metadata
    assert metadata.keys() == {b"source", b"digest", b"order", b"origin"}
    assert json.loads(metadata[b"origin"]) == ORIGIN_RECORD


def test_manifest_and_catalog_records_are_stable(store_path, office_scene):
    manifest = json.loads((store_path / "store.json").read_text())
    assert (list(manifest), manifest["format_version"]) == (["format_version", "commit", "pages"], 2)
    ((_, page_path),) = manifest["pages"]
    records = {tuple(key): value for key, value in json.loads((store_path / page_path).read_text())}
    table, content_id = "datasets/tagged/val", compute_content_id(office_scene)
    partition_record = records["part", table, "source"]
    assert (list(partition_record), partition_record["origin"]) == (
        ["order", "file", "digest", "origin"],
        ORIGIN_RECORD,
    )
    assert records["table", table] == partition_record["order"]
    assert records["scene", "annotated", "office"] == [["source", content_id, 0]]
    assert records["member", "annotated", "source", "office"] is True
    assert records["reference", table, "source", "annotated", "office"] == content_id
    assert records["referrer", "office", "annotated", table, "source"] == content_id
