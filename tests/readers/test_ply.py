import json

import numpy as np
import pytest

from gevlm import InputError, Store, ingest
from gevlm.data.coordinate_frame import FileFrame
from gevlm.geometry.boxes import compute_aligned_sizes
from gevlm.io.ply import write_ply_elements
from gevlm.readers.scannet.mesh import MESH_SUFFIX, read_annotated_scene, read_instances, read_mesh
from gevlm.readers.scannet.metadata import read_scans
from gevlm.readers.scene_files import read_scene_file
from tests.support.helpers import assert_same_scene, transform_scene, write_ply, write_table


@pytest.fixture
def labels_path(tmp_path, office_scene):
    return write_table(
        tmp_path / "labels.csv", [["Instance ID", "Class"], *zip(office_scene.ids, office_scene.labels, strict=True)]
    )


def import_ply_scene(tmp_path, labels_path, **options):
    notes = ingest.import_ply(tmp_path / "room.ply", labels_path, tmp_path / "store", **options).notes
    return Store(tmp_path / "store").scene("room"), notes


def assert_same_boxes(actual, expected, atol=1e-5):
    assert (actual.ids, actual.labels) == (expected.ids, expected.labels)
    np.testing.assert_allclose(actual.centers, expected.centers, atol=atol)
    np.testing.assert_allclose(
        *(compute_aligned_sizes(scene.sizes, scene.yaws) for scene in (actual, expected)), atol=atol
    )


@pytest.mark.parametrize(
    "ply_options",
    [
        {"field": ("objectId", "u2"), "text": True},
        {"field": ("scalar_Instance_ID", "f4")},
        {"field": ("object_id", "i4"), "corners": 3},
        {"field": ("object_id", "u2"), "corners": 4},
    ],
    ids=["3RScan", "CloudCompare", "triangles", "Replica"],
)
def test_each_ply_variant_gives_boxes_and_points(tmp_path, office_scene, labels_path, ply_options):
    write_ply(tmp_path / "room.ply", office_scene, **ply_options)
    scene, notes = import_ply_scene(tmp_path, labels_path)
    assert_same_boxes(scene, office_scene)
    np.testing.assert_array_equal(scene.colors, office_scene.colors)
    object_points = Store(tmp_path / "store").read_captures({"room": scene})["room"].load_object_points()
    np.testing.assert_allclose(
        [object_points.points[indices].mean(0) for indices in object_points.point_indices],
        office_scene.centers,
        atol=1e-5,
    )
    assert notes == []


def test_labels_are_read_from_each_json_format(tmp_path, office_scene):
    write_ply(tmp_path / "room.ply", office_scene)
    pairs = list(zip(office_scene.ids, office_scene.labels, strict=True))
    groups = [{"objectId": object_id, "label": label, "segments": [0]} for object_id, label in pairs]
    scannetpp_groups = [
        group | {"segments": list(range(24 * index, 24 * index + 24))} for index, group in enumerate(groups)
    ]
    files = {
        "semseg.v2.json": {"segGroups": groups},
        "info_semantic.json": {"objects": [{"id": object_id, "class_name": label} for object_id, label in pairs]},
        "names.json": dict(pairs),
        "segments_anno.json": {"segGroups": scannetpp_groups},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
        assert_same_boxes(import_ply_scene(tmp_path, tmp_path / name)[0], office_scene)


def test_rotated_scan_gives_rotated_boxes(tmp_path, office_scene, labels_path):
    write_ply(tmp_path / "room.ply", rotated_scene := transform_scene(office_scene, np.radians(25), (100, 0, 0)))
    assert_same_boxes(import_ply_scene(tmp_path, labels_path)[0], rotated_scene, atol=1e-3)


@pytest.mark.parametrize(("options", "hint"), [({"units": "mm"}, "set units"), ({"up": "y"}, "up='y'")])
def test_other_frame_is_rejected_unless_declared(tmp_path, office_scene, labels_path, options, hint):
    write_ply(tmp_path / "room.ply", office_scene, frame=FileFrame(**options))
    with pytest.raises(InputError, match=hint):
        import_ply_scene(tmp_path, labels_path)
    assert not (tmp_path / "store").exists()
    assert_same_boxes(import_ply_scene(tmp_path, labels_path, **options)[0], office_scene)


def test_class_field_is_not_used_as_instance_ids(tmp_path, office_scene, labels_path, run_command, run_failing_command):
    command = ["import", "ply", tmp_path / "room.ply", "--labels", labels_path, "--store", tmp_path / "store"]
    write_ply(tmp_path / "room.ply", office_scene, field=("label", "u2"))
    assert "no field holds instance ids" in run_failing_command(*command)
    assert "15 objects" in run_command(*command, "--id-field", "label")
    assert "gevlm import ply" in run_failing_command("ground", "model", tmp_path / "room.ply", "the chair")


def test_ids_without_label_or_points_are_reported(tmp_path, office_scene):
    write_ply(tmp_path / "room.ply", office_scene)
    scene, notes = import_ply_scene(
        tmp_path, write_table(tmp_path / "two.csv", [["id", "label"], [3, "desk"], [77, "cat"]])
    )
    assert scene.ids == (3,)
    assert notes == ["14 ids, such as 1, have no label, and are background", "1 ids, such as 77, have no points"]


@pytest.mark.parametrize("text", [True, False])
def test_truncated_file_is_reported(tmp_path, office_scene, labels_path, text):
    path = write_ply(tmp_path / "room.ply", office_scene, text=text)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="cut off"):
        import_ply_scene(tmp_path, labels_path)


def test_point_cloud_is_discarded_when_boxes_change(tmp_path, office_scene, labels_path):
    for shift in (0, 9):
        write_ply(tmp_path / "room.ply", transform_scene(office_scene, shift=(shift, 0, 0)))
        scene, _ = import_ply_scene(tmp_path, labels_path)
    assert len(list((tmp_path / "store/clouds/annotated").iterdir())) == 1
    assert not Store(tmp_path / "store").read_captures({"room": transform_scene(scene, 1.0)})["room"].has_points


def test_real_mesh_gives_same_boxes_as_scannet_reader(tmp_path, real_data_directory):
    (scan,) = read_scans(real_data_directory / "scannet/scans/scene0000_00")
    mesh, colors = read_mesh(scan)
    ids, instances = np.full(len(colors), -1), read_instances(scan, mesh)
    for instance in instances:
        ids[instance.vertex_indices] = instance.object_id
    vertices = np.rec.fromarrays([*mesh.vertices.T, *colors.T, ids.astype("i4")], names="x,y,z,red,green,blue,instance")
    write_ply_elements(tmp_path / "room.ply", {"vertex": vertices})
    labels_path = write_table(
        tmp_path / "labels.csv", [["id", "label"], *((instance.object_id, instance.label) for instance in instances)]
    )
    assert_same_scene(import_ply_scene(tmp_path, labels_path)[0], read_annotated_scene(scan))
    with pytest.raises(InputError, match="no field holds instance ids"):
        ingest.import_ply(scan.get_file_path(MESH_SUFFIX), labels_path, tmp_path / "store")


@pytest.mark.parametrize(
    ("name", "key", "background_labels"),
    [
        ("segments_anno.json", "segGroups", ["REMOVE", "SPLIT", "split"]),
        ("info_semantic.json", "objects", ["anonymize_text", "non-plane", "undefined"]),
    ],
)
def test_background_labels_are_skipped_with_note(tmp_path, office_scene, name, key, background_labels):
    path = write_ply(tmp_path / "room.ply", office_scene)
    items = [
        {"id": object_id, "label": label, "segments": list(range(24 * index, 24 * index + 24))}
        for index, (object_id, label) in enumerate(
            zip(office_scene.ids, [*background_labels, *office_scene.labels[3:]], strict=True)
        )
    ]
    (tmp_path / name).write_text(json.dumps({key: items}))
    scenes = read_scene_file(path, labels_path=tmp_path / name)
    assert scenes.get_scene().ids == office_scene.ids[3:]
    assert scenes.point_cloud.object_indices[: 24 * 3 + 1].tolist() == [-1] * 24 * 3 + [0]
    assert scenes.notes == [f"3 ids, such as 1, are labelled {', '.join(background_labels)}, and are background"]


def test_left_handed_ply_is_not_mirrored_and_unread_label_columns_are_reported(tmp_path, office_scene):
    path = write_ply(tmp_path / "room.ply", office_scene, frame=FileFrame(up="y", handedness="left"))
    rows = ([object_id, label, "Ann"] for object_id, label in zip(office_scene.ids, office_scene.labels, strict=True))
    labels_path = write_table(tmp_path / "labels.csv", [["id", "label", "owner"], *rows])
    scenes = read_scene_file(path, labels_path=labels_path, up="y", handedness="left")
    assert_same_boxes(scenes.get_scene(), office_scene)
    assert scenes.notes == [f"{labels_path}: columns that were not read: owner"]
