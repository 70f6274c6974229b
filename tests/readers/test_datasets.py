import json
import math

import numpy as np
import pytest

from gevlm import InputError
from gevlm.readers.datasets.referit3d import UNSCORED_SUBSET, read_referit3d
from gevlm.readers.datasets.scanrefer import attach_cameras, read_scanrefer
from gevlm.readers.scannet.metadata import Scan, read_scans
from tests.support.helpers import write_table

SCANREFER_ROW = {
    "scene_id": "s",
    "object_id": "3",
    "object_name": "office_chair",
    "ann_id": "0",
    "description": "a chair.",
}


def parse_scanrefer_rows(directory, *rows):
    (directory / "scanrefer.json").write_text(json.dumps(rows))
    return read_scanrefer(directory / "scanrefer.json")


def test_cameras_are_transformed_to_aligned_frame(tmp_path):
    camera_facing_y = {"position": [1, 0, 2], "rotation": [math.pi / 2, 0, 0], "lookat": [1, 5, 2]}
    (tmp_path / "s.anns.json").write_text(json.dumps([SCANREFER_ROW | {"camera": camera_facing_y}]))
    alignment = np.array([[0, -1, 0, 10], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])  # 90 degrees about z
    scans = {"s": Scan("s", "", "val", alignment)}
    (example,) = attach_cameras(parse_scanrefer_rows(tmp_path, SCANREFER_ROW), tmp_path, scans)
    assert (example.key, example.target, example.target_name) == ("s-3_0", "3", "office chair")
    assert abs(example.camera_pose.heading) == pytest.approx(math.pi)
    assert example.camera_pose.position.tolist() == [10, 1, 2]
    assert (example.speaker_pose.heading, example.speaker_position) == (None, None)
    with pytest.raises(InputError, match=r"row 1: .* has no camera for s-3_1"):
        attach_cameras(parse_scanrefer_rows(tmp_path, SCANREFER_ROW | {"ann_id": "1"}), tmp_path, scans)


@pytest.mark.parametrize(
    ("invalid_row", "message"),
    [
        (SCANREFER_ROW, "rows 1 and 2: id s-3_0 is repeated"),
        (SCANREFER_ROW | {"description": " "}, "row 2: column description is empty"),
        (SCANREFER_ROW | {"description": "a " * 600}, "row 2: column description: the text has 1199 characters"),
        ("chair", "row 2: expected an object"),
    ],
)
def test_invalid_description_error_has_row_number(tmp_path, invalid_row, message):
    with pytest.raises(InputError, match=message):
        parse_scanrefer_rows(tmp_path, SCANREFER_ROW, invalid_row)


def test_referit3d_rows_get_subsets_landmarks_and_unique_keys(tmp_path):
    rows = [
        ["scan_id", "target_id", "instance_type", "utterance", "stimulus_id", "mentions_target_class", "anchor_ids"],
        ["s", 4, "chair", "The chair, on the Left", "s-chair-2-4-5", "True", "[7, 12]"],
        ["s", 4, "chair", "The chair, on the Left", "s-chair-2-4-5", "TRUE", ""],
        ["s", 4, "t-shirt", "the bright t-shirt", "s-t-shirt-3-4-5-6", "True", ""],
        ["s", 4, "chair", "the red one", "s-chair-2-4-5", "FALSE", ""],
        ["s", 4, "chair", "chair " * 25, "s-chair-2-4-5", "True", ""],
    ]
    examples = [row.example for row in read_referit3d(write_table(tmp_path / "a.csv", rows))]
    assert [example.subsets for example in examples[1:]] == [
        ("easy", "view-dependent"),
        ("hard", "view-independent"),
        (UNSCORED_SUBSET,),
        (UNSCORED_SUBSET,),
    ]
    assert [example.landmarks for example in examples[:2]] == [("7", "12"), None]
    assert len({example.key for example in examples}) == 5


def test_real_camera_rotations_match_lookat_points(real_data_directory):
    scans = {scan.name: scan for scan in read_scans(real_data_directory / "scannet")}
    rows = read_scanrefer(real_data_directory / "scanrefer/ScanRefer_filtered_train_sample.json")[:40]
    camera_directory = real_data_directory / "scanrefer/cameras"
    for example in attach_cameras(rows, camera_directory, scans):
        camera_rows = json.loads((camera_directory / f"{example.scene_id}.anns.json").read_text())
        camera = next(row["camera"] for row in camera_rows if row["id"] == example.key)
        forward = scans[example.scene_id].alignment[:3, :3] @ np.subtract(camera["lookat"], camera["position"])
        np.testing.assert_allclose(example.camera_pose.rotation[2], forward / np.linalg.norm(forward), atol=1e-4)
