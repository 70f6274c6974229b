import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gevlm import InputError, Store, ingest
from gevlm.geometry.projection import Camera
from gevlm.readers.scannet.exported_frames import ExportedFrames
from gevlm.readers.scannet.sens import SensFrames

COLOR_CAMERA, DEPTH_CAMERA = Camera(50, 51, 31.5, 23.5, 64, 48), Camera(24, 25, 15.5, 11.5, 32, 24)
SENS_HEADER_BYTES = 310


def build_intrinsic_matrix(camera):
    return np.block([[camera.matrix, np.zeros((3, 1))], [np.array([[0, 0, 0, 1]])]])


def build_pose(frame_number):
    return np.eye(4) + np.outer([frame_number, 0, 0, 0], [0, 0, 0, 1])


def build_color_image(frame_number):
    return Image.new("RGB", (64, 48), (10 * frame_number, 100, 200))


def build_depth_map(frame_number):
    return np.arange(24 * 32, dtype="<u2").reshape(24, 32) + 1000 + frame_number


def encode_sens(color_codec=2, depth_codec=1):
    """Encode 3 frames according to the format's specification, independently of `write_sens`."""
    matrices = [build_intrinsic_matrix(COLOR_CAMERA), np.eye(4), build_intrinsic_matrix(DEPTH_CAMERA), np.eye(4)]
    content = struct.pack("<IQ3s64f", 4, 3, b"cam", *np.ravel(matrices))
    content += struct.pack("<2i4IfQ", color_codec, depth_codec, 64, 48, 32, 24, 500, 3)
    for frame_number in range(3):
        image, buffer = build_color_image(frame_number), io.BytesIO()
        image.save(buffer, "PNG" if color_codec == 1 else "JPEG")
        color, depth = buffer.getvalue() if color_codec else image.tobytes(), build_depth_map(frame_number).tobytes()
        depth = zlib.compress(depth) if depth_codec else depth
        content += struct.pack("<16f4Q", *build_pose(frame_number).ravel(), 0, 0, len(color), len(depth))
        content += color + depth
    return content + struct.pack("<Q", 1) + bytes(128)  # one IMU record


def assert_frame_content(frames, index, frame_number, depth_scale=1000):
    assert frames.frame_numbers[index] == frame_number
    np.testing.assert_allclose(frames.poses[index], build_pose(frame_number))
    np.testing.assert_allclose(frames.read_depth(index), build_depth_map(frame_number) / depth_scale, rtol=1e-6)
    np.testing.assert_allclose(frames.read_color(index).getpixel((5, 5)), (10 * frame_number, 100, 200), atol=3)


@pytest.mark.parametrize("codecs", [(2, 1), (1, 0), (0, 1)])
def test_sens_frames_support_random_access(tmp_path, codecs):
    (tmp_path / "a.sens").write_bytes(encode_sens(*codecs))
    frames = SensFrames(tmp_path / "a.sens")
    assert (frames.color_camera, frames.depth_camera, frames.corruption_message) == (COLOR_CAMERA, DEPTH_CAMERA, None)
    for index in (2, 0, 1):
        assert_frame_content(frames, index, frame_number=index, depth_scale=500)


@given(st.integers(0, len(encode_sens()) - 1), st.integers(0, 255), st.booleans())
def test_corrupt_sens_file_gives_error_or_correct_depth(tmp_path_factory, offset, byte, truncate):
    path, content = tmp_path_factory.mktemp("sens") / "a.sens", bytearray(encode_sens())
    content[offset:] = b"" if truncate else bytes([byte]) + content[offset + 1 :]
    path.write_bytes(content)
    try:
        frames = SensFrames(path)
        assert len(frames.frame_numbers) == 3 or frames.corruption_message or offset < SENS_HEADER_BYTES
        for index in frames.get_tracked_indices():
            frames.read_color(index)
            depth = frames.read_depth(index)
            np.testing.assert_allclose(depth / depth[0, 0], build_depth_map(index) / (1000 + index), rtol=1e-6)
    except InputError as error:
        assert "a.sens" in str(error)


@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("downscale_factor", [1, 2])
def test_both_export_layouts_are_read_at_any_image_size(tmp_path, is_flat, downscale_factor):
    for name in ("color", "depth", "pose", "intrinsic"):
        (tmp_path / name).mkdir()
    for number in (0, 9, 10):
        flat_names = [f"frame-{number:06d}.{suffix}" for suffix in ("color.jpg", "depth.pgm", "pose.txt")]
        names = flat_names if is_flat else [f"color/{number}.JPG", f"depth/{number}.png", f"pose/{number}.txt"]
        color_path, depth_path, pose_path = (tmp_path / name for name in names)
        build_color_image(number).reduce(downscale_factor).save(color_path)
        if is_flat:
            depth_path.write_bytes(b"P5\n# a comment\n32 24\n65535\n" + build_depth_map(number).byteswap().tobytes())
        else:
            Image.fromarray(build_depth_map(number)).save(depth_path)
        np.savetxt(pose_path, build_pose(number) if number else np.full((4, 4), -np.inf))  # frame 0 is not tracked
    for modality, camera in (("color", COLOR_CAMERA), ("depth", DEPTH_CAMERA)):
        matrix = build_intrinsic_matrix(camera)
        if is_flat:
            with (tmp_path / "_info.txt").open("a") as file:
                file.write(f"m_calibration{modality.title()}Intrinsic = {' '.join(map(str, matrix.ravel()))}\n")
        else:
            np.savetxt(tmp_path / f"intrinsic/intrinsic_{modality}.txt", matrix)

    frames = ExportedFrames(tmp_path, {})
    assert (frames.color_camera, frames.depth_camera) == (COLOR_CAMERA, DEPTH_CAMERA)
    assert frames.get_tracked_indices().tolist() == [1, 2]
    assert_frame_content(frames, 1, frame_number=9)
    assert_frame_content(frames, 2, frame_number=10)


def test_generated_rooms_have_frames_unless_disabled(tmp_path):
    for has_frames in (True, False):
        ingest.generate_rooms(tmp_path, rooms=2, frames=has_frames)
        captures = Store(tmp_path).read_captures(Store(tmp_path).read_scenes()).values()
        assert [capture.open_frames() is not None for capture in captures] == [has_frames] * 2


def test_real_frames_have_separate_color_and_depth_resolutions(real_data_directory):
    frames = ExportedFrames(real_data_directory / "scannet/frames/scene0707_00", {})
    assert (frames.color_camera.width, frames.depth_camera.width, len(frames.get_tracked_indices())) == (1296, 640, 3)
    assert 0.5 < np.median(frames.read_depth(0)) < 4
