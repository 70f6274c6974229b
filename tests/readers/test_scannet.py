import json

import numpy as np
import pytest

from gevlm import InputError, Scene, Store, ingest
from gevlm.io.ply import write_ply_elements
from gevlm.readers.scannet.mesh import read_annotated_scene
from gevlm.readers.scannet.metadata import read_scans

SCENE_ID = "scene0004_00"
ALIGNMENT = "0 -1 0 10 1 0 0 0 0 0 1 0 0 0 0 1"  # 90 degrees about z, then 10 m along x


def write_download(root, groups, segments=(5, 5, 9, 9, 70), alignment=ALIGNMENT):
    directory = root / "scans" / SCENE_ID
    directory.mkdir(parents=True)
    (root / "scannetv2_val.txt").write_text(f"{SCENE_ID}\r\n")
    (directory / f"{SCENE_ID}.txt").write_text(
        "appVersionId = 1\n" + (f"axisAlignment = {alignment}\n" if alignment else "")
    )
    points = [(0, 0, 0, 10, 0, 0), (2, 1, 1, 30, 0, 0), (3, 3, 0, 0, 0, 0), (4, 4, 2, 0, 0, 0), (9, 9, 9, 0, 0, 0)]
    columns = [(axis, "f4") for axis in "xyz"] + [(color, "u1") for color in ("red", "green", "blue")]
    write_ply_elements(directory / f"{SCENE_ID}_vh_clean_2.ply", {"vertex": np.array(points, columns)})
    (directory / f"{SCENE_ID}_vh_clean_2.0.010000.segs.json").write_text(json.dumps({"segIndices": segments}))
    segment_groups = [
        {"objectId": object_id, "label": label, "segments": segment_ids}
        for object_id, (label, segment_ids) in enumerate(groups)
    ]
    (directory / f"{SCENE_ID}.aggregation.json").write_text(json.dumps({"segGroups": segment_groups}))
    return root


def test_mesh_is_aligned_and_shared_segment_is_assigned_to_later_object(tmp_path):
    (scan,) = read_scans(write_download(tmp_path, [("desk", [5, 9]), ("chair", [9])]))
    scene = read_annotated_scene(scan)
    assert (scan.split, scene.labels) == ("val", ("desk", "chair"))
    assert scene.centers.tolist() == [[9.5, 1, 0.5], [6.5, 3.5, 1]]
    assert scene.sizes.tolist() == [[1, 2, 1], [1, 1, 2]]
    assert scene.colors[0].tolist() == [20, 0, 0]


def test_object_listed_twice_keeps_its_box(tmp_path):
    scene = read_annotated_scene(*read_scans(write_download(tmp_path, [("desk", [5]), ("desk", [5])])))
    assert scene.sizes.tolist() == [[1, 2, 1]] * 2


@pytest.mark.parametrize("subdirectory", ["scans", f"scans/{SCENE_ID}"])
def test_split_lists_are_found_from_subdirectory(tmp_path, subdirectory):
    assert [scan.split for scan in read_scans(write_download(tmp_path, []) / subdirectory)] == ["val"]


def test_mismatched_segments_are_rejected_and_nothing_is_stored(tmp_path):
    with pytest.raises(InputError, match=r"segs\.json has 2 vertices but .*_2\.ply has 5"):
        ingest.import_scannet(write_download(tmp_path, [("desk", [5])], segments=(5, 5)), tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_truncated_mesh_is_reported(tmp_path):
    (mesh_path,) = write_download(tmp_path, [("desk", [5])]).rglob("*.ply")
    mesh_path.write_bytes(mesh_path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"_2\.ply: not a readable PLY file .* cut off"):
        read_annotated_scene(*read_scans(tmp_path))


def test_missing_alignment_defaults_to_identity_with_one_note(tmp_path):
    result = ingest.import_scannet(write_download(tmp_path, [], alignment=None), tmp_path / "store")
    assert sum("identity" in note for note in result.notes) == 1
    np.testing.assert_array_equal(Store(tmp_path / "store").read_scans()[SCENE_ID].alignment, np.eye(4))


def test_real_mesh_boxes_match_published_boxes(real_data_directory):
    scene = read_annotated_scene(*read_scans(real_data_directory / "scannet/scans/scene0000_00"))
    expected = Scene.read(real_data_directory / "objects/annotated.parquet", "scene0000_00")
    expected = expected.select_objects([expected.index_by_id[str(object_id)] for object_id in scene.ids])
    assert scene.labels == expected.labels
    np.testing.assert_allclose([scene.centers, scene.sizes], [expected.centers, expected.sizes], atol=1e-3)
