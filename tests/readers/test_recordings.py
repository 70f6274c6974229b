"""The 7-Scenes, TUM RGB-D and nerfstudio readers."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from gevlm import InputError
from gevlm.geometry.projection import Camera
from gevlm.readers.recordings.layouts import open_rgbd_recording
from tests.support.recordings import CAMERA, render_frame, write_nerfstudio, write_seven_scenes, write_tum

WRITERS = [write_seven_scenes, write_tum, write_nerfstudio]


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def assert_first_frame_is_correct(directory):
    frames, expected = open_rgbd_recording(directory), render_frame(0)
    axis_signs = [1, -1, -1, 1] if frames.camera_axes == "opengl" else 1
    np.testing.assert_allclose(frames.poses[0] * axis_signs, expected.pose, atol=1e-5)
    np.testing.assert_allclose(frames.read_depth(0), expected.depth, atol=0.001)
    assert frames.get_depth_camera(0).scale_to_resolution(CAMERA.width, CAMERA.height) == CAMERA
    assert np.asarray(frames.read_color(0)).max() == expected.color.max()


@pytest.mark.parametrize("write_recording", WRITERS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_encoding_line_endings_and_letter_case_do_not_change_frames(tmp_path, write_recording, encoding, newline):
    directory = write_recording(tmp_path / "room")
    assert_first_frame_is_correct(directory)
    for path in sorted(directory.rglob("*"), reverse=True):
        if path.suffix in (".txt", ".json"):
            path.write_text(re.sub(r"(?<=\w)/", r"\\\\", path.read_text()).title(), encoding, newline=newline)
        path.rename(path.with_name(path.name.upper()))
    assert_first_frame_is_correct(directory)


@pytest.mark.parametrize(
    ("write_recording", "file_name", "old", "new", "expected_message"),
    [
        (write_seven_scenes, "camera-intrinsics.txt", "48.5", "320", "do not fit images of 96 x 72"),
        (write_seven_scenes, "camera-intrinsics.txt", "70 ", "", "not 8 numbers"),
        (write_tum, "rgb.txt", "rgb/3", "../rgb/3", "line 5: .* inside the directory"),
        (write_tum, "depth.txt", "depth/3", "C:\\3", "inside the directory"),
        (write_tum, "depth.txt", "1305031", "1305032", "rgb.txt and depth.txt have no timestamps within"),
        (write_tum, "groundtruth.txt", " 0 1\n", " 1\n", "line 2: expected 'timestamp tx"),
        (write_nerfstudio, "transforms.json", "./images/3", "/images/3", "frame 3: .* inside the directory"),
        (write_nerfstudio, "transforms.json", "depth/3", "depth/../../3", "inside the directory"),
        (write_nerfstudio, "transforms.json", "depth_file_path", "mask_path", "no frame has a depth_file_path"),
        (write_nerfstudio, "transforms.json", "fl_y", "focal", "intrinsics fl_y are missing"),
        (write_nerfstudio, "transforms.json", "OPENCV", "OPENCV_FISHEYE", "OPENCV_FISHEYE' is not supported"),
        (write_nerfstudio, "transforms.json", '"k1": 0.0', '"k1": -0.3', "displace the image corner by 22%"),
        (write_nerfstudio, "transforms.json", '"w": 192', '"w": 1920', "do not fit w x h"),
    ],
)
def test_invalid_index_error_names_the_cause(tmp_path, write_recording, file_name, old, new, expected_message):
    directory = write_recording(tmp_path / "room")
    replace_text(directory / file_name, old, new)
    with pytest.raises(InputError, match=expected_message):
        open_rgbd_recording(directory)


@pytest.mark.parametrize("write_recording", [write_seven_scenes, write_tum])
def test_missing_intrinsics_are_rejected(tmp_path, write_recording):
    directory = write_recording(tmp_path / "room")
    (directory / "camera-intrinsics.txt").unlink()
    with pytest.raises(InputError, match=r"intrinsics are missing.*camera-intrinsics\.txt"):
        open_rgbd_recording(directory)


def test_unknown_layout_error_lists_the_layouts(tmp_path):
    with pytest.raises(InputError, match=r"ScanNet.*nerfstudio.*7-Scenes.*TUM"):
        open_rgbd_recording(tmp_path)


@pytest.mark.parametrize("write_recording", [write_tum, write_nerfstudio])
def test_symbolic_link_out_of_the_directory_is_not_read(tmp_path, write_recording):
    directory = write_recording(tmp_path / "room")
    (directory / "depth/3.png").symlink_to((directory / "depth/3.png").rename(tmp_path / "outside.png"))
    with pytest.raises(InputError, match="leads out of the directory"):
        open_rgbd_recording(directory).read_depth(3)


def test_tum_frame_without_a_near_timestamp_has_no_depth_or_pose(tmp_path):
    directory = write_tum(tmp_path / "room")
    replace_text(directory / "depth.txt", "103.015", "103.030")
    replace_text(directory / "groundtruth.txt", "104.0160", "104.5")
    replace_text(directory / "groundtruth.txt", "103.9960", "103.5")
    frames = open_rgbd_recording(directory)
    assert frames.read_depth(1) is None
    assert frames.get_tracked_indices().tolist() == [0, 1, 3, 4, 5, 6, 7]


def test_freiburg_sequence_has_default_intrinsics_at_its_resolution(tmp_path):
    directory = write_tum(tmp_path / "room")
    (directory / "camera-intrinsics.txt").unlink()
    replace_text(directory / "rgb.txt", "# timestamp", "# file: 'rgbd_dataset_freiburg1_desk.bag'\n# timestamp")
    with pytest.raises(InputError, match="need 640 x 480 images"):
        open_rgbd_recording(directory)
    for name in ("rgb/0.png", "depth/0.png"):
        Image.new("I;16", (640, 480)).save(directory / name)
    assert open_rgbd_recording(directory).depth_camera == Camera(525, 525, 319.5, 239.5, 640, 480)


def test_seven_scenes_kinect_has_a_separate_color_camera_unless_overridden(tmp_path):
    for name in ("color", "depth"):
        Image.new("I;16", (640, 480)).save(tmp_path / f"frame-000000.{name}.png")
    np.savetxt(tmp_path / "frame-000000.pose.txt", np.eye(4))
    for name, expected in [("camera", (527.5, -0.03)), ("color", (585, 0))]:
        (tmp_path / f"{name}-intrinsics.txt").write_text("585 0 320  0 585 240  0 0 1")
        frames = open_rgbd_recording(tmp_path)
        assert (frames.color_camera.fx, frames.color_from_depth_translation[0]) == expected


def test_instant_ngp_keys_and_depth_array_are_read(tmp_path):
    directory = write_nerfstudio(tmp_path / "room")
    document, depth = json.loads((directory / "transforms.json").read_text()), render_frame(0).depth
    np.save(directory / "0.npy", np.where(depth > 0, 100 * depth, np.nan))
    del document["frames"][0]["depth_file_path"]
    document["frames"][0] |= {"file_path": "images/0", "depth_path": "0.npy"}
    (directory / "transforms.json").write_text(json.dumps(document | {"fl_x": 500, "integer_depth_scale": 0.01}))
    assert_first_frame_is_correct(directory)
    np.save(directory / "0.npy", depth.T)
    with pytest.raises(InputError, match="72 x 96 is not proportional"):
        open_rgbd_recording(directory).read_depth(0)
