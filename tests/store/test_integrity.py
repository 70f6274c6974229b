"""Conflicts are rejected, references to scenes are checked, and imports can be undone."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gevlm import Scene, Store, ingest
from gevlm.data.example import Example
from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import ObjectFeatures
from gevlm.ingest.user_data import import_scene_with_cloud
from gevlm.io.ply import write_ply_elements
from gevlm.store import ConflictError, DatasetOrigin, StaleDataError
from tests.support.helpers import OFFICE_CSV, assert_same_scene, read_office_rows, snapshot_directory, write_table

HEADER, *ROWS = read_office_rows()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_csv(tmp_path):
    def write(relative_path, rows):
        (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        return write_table(tmp_path / relative_path, rows)

    return write


@pytest.fixture
def list_stale_tables(run_command):
    return lambda: [row["table"] for row in json.loads(run_command("info", "--store", "S", "--json"))["stale"]]


def shift_rows(offset):
    return [HEADER, *([*row[:2], float(row[2]) + offset, *row[3:]] for row in ROWS)]


def get_label(scene, object_id):
    return scene.labels[scene.get_object_index(object_id)]


def read_target_labels(dataset):
    store = Store("S")
    scenes = store.read_scenes()
    return [get_label(scenes[example.scene_id], example.target) for example in store.read_examples(dataset)]


def test_edit_that_renumbers_described_objects_is_rejected_or_marks_them_stale(
    run_command, run_failing_command, write_csv, list_stale_tables, tmp_path
):
    rows = [row[1:] for row in (HEADER, *ROWS)]  # without ids, so row numbers are the ids
    run_command("import", "objects", write_csv("room.csv", rows), "--store", "S")
    run_command(
        "import", "sentences", write_csv("sentences.csv", [["text", "target"], ["the couch", 11]]), "--store", "S"
    )
    before = snapshot_directory(tmp_path / "S")
    write_csv("room.csv", [rows[0], rows[-1], *rows[1:]])
    message = run_failing_command("import", "objects", "room.csv", "--store", "S")
    assert all(text in message for text in ("'room'", "sentences/train", "sentences.csv", "--replace"))
    assert (snapshot_directory(tmp_path / "S"), read_target_labels("sentences/train")) == (before, ["couch"])

    run_command("import", "objects", "room.csv", "--store", "S", "--replace")
    assert list_stale_tables() == ["datasets/sentences/train"]
    assert "sentences.csv" in run_command("info", "--store", "S")
    assert "is stale" in run_failing_command("evaluate", "model", "--store", "S", "--dataset", "sentences/train")
    assert "earlier version of scene 'room'" in run_failing_command(
        "import", "sentences", "sentences.csv", "--store", "S"
    )
    run_command(
        "import", "sentences", write_csv("sentences.csv", [["text", "target"], ["the couch", 12]]), "--store", "S"
    )
    assert (list_stale_tables(), read_target_labels("sentences/train")) == ([], ["couch"])


def test_regenerating_rooms_is_rejected_only_if_other_datasets_describe_them(
    run_command, run_failing_command, list_stale_tables
):
    command = ["generate", "--store", "S", "--rooms", 2, "--descriptions", 2, "--no-frames"]
    run_command(*command)
    run_command(*command, "--seed", 1)
    store = Store("S")
    store.put_examples(
        "tagged", "train", "test", store.read_examples("generated/train"), DatasetOrigin("generated/train", "me")
    )
    assert "tagged/train" in run_failing_command(*command, "--seed", 2)
    run_command(*command, "--seed", 2, "--replace")
    assert list_stale_tables() == ["datasets/tagged/train"]
    run_command("remove", "--store", "S", "--dataset", "tagged")
    assert (list_stale_tables(), "tagged/train" in store.list_datasets()) == ([], False)


def test_tables_with_equal_names_conflict_until_replaced_or_renamed(run_command, run_failing_command, write_csv):
    kitchen, study = write_csv("kitchen/scan.csv", [HEADER, *ROWS]), write_csv("study/scan.csv", [HEADER, *ROWS[1:]])
    run_command("import", "objects", kitchen, "--store", "S")
    message = run_failing_command("import", "objects", study, "--store", "S")
    assert all(str(text) in message for text in (kitchen, study, "--replace", "--scene-id"))
    run_command("import", "objects", study, "--store", "S", "--scene-id", "study")
    assert {name: len(scene) for name, scene in Store("S").read_scenes().items()} == {"scan": 15, "study": 14}

    run_command("import", "objects", study, "--store", "S", "--replace")
    assert str(study) in run_failing_command("import", "objects", kitchen, "--store", "S")
    assert "Stored" in run_command("import", "objects", kitchen, "--store", "S", "--replace")
    assert len(Store("S").scene("scan")) == 15
    run_command("remove", "kitchen/scan.csv", "--store", "S")
    assert len(Store("S").scene("scan")) == 14
    run_command("remove", study, "--store", "S", "--scene-id", "study")
    assert list(Store("S").read_scenes()) == ["scan"]


def test_clouds_with_equal_names_conflict_and_keep_their_points(
    run_command, run_failing_command, write_csv, office_scene, tmp_path
):
    corners = np.array([[x, y, z] for x in (-0.5, 0.5) for y in (-0.5, 0.5) for z in (-0.5, 0.5)])
    commands = []
    for directory, count in (("a", 15), ("b", 14)):
        labels = write_csv(f"{directory}/labels.csv", [["id", "label"], *(row[:2] for row in ROWS[:count])])
        points = (office_scene.centers[:count, None] + corners * office_scene.sizes[:count, None]).reshape(-1, 3)
        ids = np.repeat(office_scene.ids[:count], 8).astype("i4")
        vertices = np.rec.fromarrays([*points.T, ids], names="x,y,z,instance")
        write_ply_elements(tmp_path / directory / "mesh.ply", {"vertex": vertices})
        commands.append(["import", "ply", f"{directory}/mesh.ply", "--labels", labels, "--store", "S"])

    def count_points():
        return len(PointCloud.read(*Store("S").read_captures(Store("S").read_scenes())["mesh"].point_cloud_file).points)

    run_command(*commands[0])
    assert "Unchanged" in run_command(*commands[0])
    assert "a/mesh.ply" in run_failing_command(*commands[1])
    assert count_points() == 15 * 8
    run_command(*commands[1], "--replace")
    assert count_points() == 14 * 8
    run_command("remove", "b/mesh.ply", "--store", "S")
    assert count_points() == 15 * 8


@pytest.mark.parametrize(
    ("field", "offset", "is_conflict"),
    [
        ("centers", 0.001, False),
        ("centers", 0.002, True),
        ("sizes", 0.002, True),
        ("colors", 1, False),
        ("colors", 2, True),
        ("yaws", 2 * np.pi, False),
        ("yaws", 0.01, True),
    ],
)
def test_only_differences_beyond_rounding_conflict(office_scene, field, offset, is_conflict):
    store = Store("S", create=True)
    store.put_scenes("annotated", "first", [office_scene])
    other = replace(office_scene, **{field: getattr(office_scene, field) + offset}).select_objects(range(14, -1, -1))
    if is_conflict:
        with pytest.raises(ConflictError, match="second has other content than first"):
            store.put_scenes("annotated", "second", [other])
    else:
        store.put_scenes("annotated", "second", [other])
        ingest.remove_imports("S", "first")
    assert store.scene("office").digest() == office_scene.digest()


def test_rgbd_scene_never_replaces_ground_truth_and_its_points_follow_the_stored_row_order(office_scene, tmp_path):
    ingest.import_objects(OFFICE_CSV, "S")
    store, reordered_scene = Store("S"), office_scene.select_objects(range(14, -1, -1))
    cloud = PointCloud(reordered_scene.centers, reordered_scene.colors, np.arange(15))
    with pytest.raises(ConflictError, match="object_set"):
        import_scene_with_cloud(store, "annotated", tmp_path, replace(reordered_scene, labels=("box",) * 15), cloud, [])
    import_scene_with_cloud(store, "annotated", tmp_path, reordered_scene, cloud, [])
    stored_cloud = PointCloud.read(*store.read_captures(store.read_scenes())["office"].point_cloud_file)
    np.testing.assert_array_equal(stored_cloud.points, office_scene.centers[stored_cloud.object_indices])


def test_sentence_files_with_equal_names_are_merged_and_a_copy_adds_no_rows(run_command, write_csv):
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    alice, bob = [["a chair", 5], ["a couch", 12], ["a desk", 3]], [["the chair", 6], ["the couch", 12]]
    for directory, rows in (("alice", alice), ("bob", bob), ("backup", alice)):
        path = write_csv(f"{directory}/export/sentences.csv", [["text", "target"], *rows])
        run_command("import", "sentences", path, "--store", "S")
    assert "Unchanged" in run_command("import", "sentences", "bob/export/sentences.csv", "--store", "S")
    assert sorted(
        [example.text, int(example.target)] for example in Store("S").read_examples("sentences/train")
    ) == sorted(alice + bob)


def test_scene_id_selects_the_scene_of_sentences(run_command, run_failing_command, write_csv):
    for scene_id in ("a", "b"):
        run_command("import", "objects", OFFICE_CSV, "--store", "S", "--scene-id", scene_id)
    command = ["import", "sentences", write_csv("sentences.csv", [["text", "target"], ["a chair", 5]]), "--store", "S"]
    assert "scene_id" in run_failing_command(*command)
    run_command(*command, "--scene-id", "b")
    assert [example.scene_id for example in Store("S").read_examples("sentences/train")] == ["b"]


def test_unread_sentence_column_is_reported(write_csv):
    ingest.import_objects(OFFICE_CSV, "S")
    path = write_csv("sentences.csv", [["text", "target", "weather"], ["a chair", 5, "rain"]])
    (note,) = ingest.import_sentences(path, "S", "train").notes
    assert "weather" in note


def test_upload_and_import_never_shadow_each_other(run_command, run_failing_command, office_scene):
    store, upload = Store("S", create=True), office_scene.select_objects(range(5))
    store.put_upload(upload)
    assert "upload:office" in run_failing_command("import", "objects", OFFICE_CSV, "--store", "S")
    run_command("import", "objects", OFFICE_CSV, "--store", "S", "--replace")
    assert store.list_object_sets() == ["annotated"]
    with pytest.raises(ConflictError, match="imported into the set annotated"):
        store.put_upload(upload)
    store.put_upload(upload, served_set="detected")
    assert store.find_upload_conflicts("annotated") == {"office": str(OFFICE_CSV)}
    assert "nothing matches" in run_failing_command("remove", "upload", "--store", "S")
    run_command("remove", "upload:office", "--store", "S")
    assert store.find_upload_conflicts("annotated") == {}


def test_predicted_labels_become_stale_with_their_boxes(run_command, run_failing_command, write_csv, list_stale_tables):
    labels = write_csv("labels.csv", [["scene_id", "object_id", "label_1"], *(["room", row[0], "box"] for row in ROWS)])
    run_command("import", "objects", write_csv("room.csv", shift_rows(0)), "--store", "S")
    run_command("import", "labels", labels, "--store", "S")
    assert "the set predicted" in run_failing_command(
        "import", "objects", write_csv("room.csv", shift_rows(1)), "--store", "S"
    )
    run_command("import", "objects", "room.csv", "--store", "S", "--replace")
    assert list_stale_tables() == ["objects/predicted"]
    with pytest.raises(StaleDataError, match=r"labels\.csv"):
        Store("S").scene("room", "predicted")
    run_command("import", "labels", labels, "--store", "S")
    np.testing.assert_array_equal(Store("S").scene("room", "predicted").centers, Store("S").scene("room").centers)


def test_stale_features_are_reported_and_valid_again_after_an_undo(office_scene, list_stale_tables):
    store, shifted_scene = Store("S", create=True), replace(office_scene, centers=office_scene.centers + 1)
    for source, scene in (("first", office_scene), ("second", shifted_scene)):
        store.put_scenes("annotated", source, [scene], replace=True)
        assert list_stale_tables() == ([] if scene is office_scene else ["features/annotated/test"])
        store.put_features(
            "annotated", "test", source, [replace(scene, features=ObjectFeatures("test", scene.centers))]
        )
    ingest.remove_imports("S", "second")
    features = store.attach_features("annotated", "test", store.read_scenes())["office"].features
    np.testing.assert_allclose(features.values, office_scene.centers, atol=1e-6)


def test_dropped_scenes_are_reported_or_rejected_if_described(write_csv):
    def import_site(*scene_ids):
        rows = [["scene_id", *HEADER], *([scene_id, *row] for scene_id in scene_ids for row in ROWS)]
        return ingest.import_objects(write_csv("site.csv", rows), "S")

    import_site("a", "b")
    assert "removed scene 'a' (and 1 more)" in import_site("c", "d").notes[0]
    Store("S").put_examples("custom", "val", "test", [Example("1", "c", "a chair", "5")])
    with pytest.raises(ConflictError, match="scene 'c', which the dataset custom/val"):
        import_site("d")


def test_rows_are_never_in_both_a_training_and_a_held_out_split(run_command, run_failing_command, write_csv):
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    path, copy = (write_csv(name, [["text", "target"], ["a chair", 5]]) for name in ("sentences.csv", "copy.csv"))
    run_command("import", "sentences", path, "--store", "S")
    for file in (path, copy):
        assert "already in the dataset sentences/train" in run_failing_command(
            "import", "sentences", file, "--store", "S", "--split", "val"
        )
    run_command("import", "sentences", path, "--store", "S", "--split", "val", "--replace")
    assert Store("S").list_datasets() == ["sentences/val"]


def test_remove_protects_described_scenes_and_needs_a_match(run_command, run_failing_command, list_stale_tables):
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    run_command("import", "objects", OFFICE_CSV, "--store", "S", "--set", "copy")
    Store("S").put_examples("custom", "val", "test", [Example("1", "office", "a chair", "5")])
    assert str(OFFICE_CSV) in run_command("info", "--store", "S", "--sources")
    assert "pass the path" in run_failing_command("remove", "--store", "S")
    assert "nothing matches" in run_failing_command("remove", OFFICE_CSV.parent, "--store", "S")
    assert "--force" in run_failing_command("remove", OFFICE_CSV, "--store", "S")
    run_command("remove", OFFICE_CSV, "--store", "S", "--set", "copy")
    assert Store("S").list_object_sets() == ["annotated"]
    run_command("remove", OFFICE_CSV, "--store", "S", "--force")
    assert (Store("S").list_object_sets(), list_stale_tables()) == ([], ["datasets/custom/val"])
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    assert read_target_labels("custom/val") == ["chair"]


def test_examples_computed_from_a_replaced_scene_are_rejected(office_scene):
    store = Store("S", create=True)
    store.put_scenes("annotated", "test", [office_scene.select_objects(range(5))])
    with pytest.raises(ConflictError, match="changed while this command ran"):
        store.put_examples(
            "custom",
            "val",
            "test",
            [Example("1", "office", "a chair", "5")],
            required_scenes={"annotated": [office_scene]},
        )


def test_stray_file_is_reported_and_never_read(run_command, tmp_path):
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    pq.write_table(pa.table({"a": [1]}), stray_path := tmp_path / "S/objects/annotated/mine.parquet")
    assert f"{stray_path}: a stray file" in run_command("info", "--store", "S")
    assert list(Store("S").read_scenes()) == ["office"]


@pytest.mark.parametrize("damage", ["truncated", "corrupt page", "deleted"])
def test_damaged_file_is_reported_and_repaired_by_importing_again(
    run_command, run_failing_command, office_scene, tmp_path, damage
):
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    (path,) = (tmp_path / "S/objects/annotated").iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:100] if damage == "truncated" else content[:20] + bytes(500) + content[520:])
    if damage == "deleted":
        path.unlink()
    assert str(path) in run_failing_command("info", "--store", "S")
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    assert_same_scene(Store("S").scene("office"), office_scene)


def test_damaged_file_blocks_only_imports_that_must_be_compared_with_it(
    run_command, run_failing_command, write_csv, office_scene, tmp_path
):
    run_command("import", "objects", OFFICE_CSV, "--store", "S")
    (damaged_path,) = (tmp_path / "S/objects/annotated").iterdir()
    damaged_path.write_bytes(b"")
    edited_path = write_csv("edited/office.csv", [HEADER, *ROWS[1:]])
    assert str(damaged_path) in run_failing_command("import", "objects", edited_path, "--store", "S")
    run_command("import", "objects", write_csv("copy/office.csv", [HEADER, *ROWS]), "--store", "S")
    assert_same_scene(Store("S").scene("office"), office_scene)


def test_handedness_and_angle_units_are_applied_and_stored(run_command, write_csv):
    path = write_csv("room.csv", [[*HEADER[:8], "yaw"], *([*row[:8], 0.5] for row in ROWS)])
    run_command("import", "objects", path, "--store", "S", "--handedness", "left", "--angles", "radians")
    stored = Store("S").scene("room")
    assert_same_scene(stored, Scene.read(path, handedness="left", angles="radians"))
    assert (stored.file_frame.handedness, stored.yaws[0]) == ("left", -0.5)
    sentences = write_csv("sentences.csv", [["text", "target", "heading"], ["the left chair", 5, 90]])
    run_command("import", "sentences", sentences, "--store", "S")
    assert np.sin(Store("S").read_examples("sentences/train")[0].speaker_pose.heading) == pytest.approx(-1)
