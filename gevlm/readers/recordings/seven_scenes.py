"""The flat layout of 7-Scenes, 3DMatch and tsdf-fusion: three files per frame, and one intrinsic matrix."""

from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image

from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.geometry.projection import Camera
from gevlm.io.member_paths import find_member
from gevlm.readers.frame_files import find_numbered_files, read_depth_image, read_pose_matrix
from gevlm.readers.recordings.calibration import INTRINSICS_FILE, INTRINSICS_HINT, read_camera, read_image_size

_COLOR_INTRINSICS_FILE = "color-intrinsics.txt"
_COLOR_PATTERN = r"frame-(\d+)\.color\.(?:jpe?g|png)"
# The 7-Scenes dataset publishes only its depth camera's intrinsics, and its depth maps are not registered to its color
# images. The color camera and its offset were fitted by aligning depth edges with image gradients in 20 frames of the
# red kitchen.
_KINECT_DEPTH_CAMERA = Camera(fx=585, fy=585, cx=320, cy=240, width=640, height=480)
_KINECT_COLOR_CAMERA = Camera(fx=527.5, fy=527.5, cx=322.5, cy=237.7, width=640, height=480)
_KINECT_COLOR_FROM_DEPTH_TRANSLATION = (-0.03, 0.0, 0.0)


class SevenScenesFrames(FrameSequence):
    """`frame-N.color.jpg`, `frame-N.depth.png` in millimeters, and `frame-N.pose.txt`, camera to world."""

    @staticmethod
    def matches_directory(directory: Path) -> bool:
        return bool(find_numbered_files(directory, _COLOR_PATTERN))

    def __init__(self, directory: Path) -> None:
        self.source = str(directory)
        self._color_paths = find_numbered_files(directory, _COLOR_PATTERN)
        self._depth_paths = find_numbered_files(directory, r"frame-(\d+)\.depth\.(?:png|pgm)")
        if not (pose_paths := find_numbered_files(directory, r"frame-(\d+)\.pose\.txt")):
            raise InputError(f"{directory}: no poses, such as frame-000000.pose.txt")
        self.frame_numbers = sorted(self._color_paths)
        self.poses = np.array([read_pose_matrix(pose_paths.get(number)) for number in self.frame_numbers])

        if not (intrinsics_path := find_member(directory, INTRINSICS_FILE)).is_file():
            raise InputError(
                f"{directory}: the camera intrinsics are missing",
                hint=f"{INTRINSICS_HINT}. For the 7-Scenes dataset it is 585 0 320  0 585 240  0 0 1",
            )
        color_size = read_image_size(self._color_paths.values(), "colour", self.source)
        depth_size = read_image_size(self._depth_paths.values(), "depth", self.source)
        self.color_camera = self.depth_camera = read_camera(intrinsics_path, [depth_size, color_size])
        if (color_intrinsics_path := find_member(directory, _COLOR_INTRINSICS_FILE)).is_file():
            self.color_camera = read_camera(color_intrinsics_path, [color_size])
        elif self.depth_camera == _KINECT_DEPTH_CAMERA:
            self.color_camera = _KINECT_COLOR_CAMERA
            self.color_from_depth_translation = _KINECT_COLOR_FROM_DEPTH_TRANSLATION
            self.notes = [
                "the intrinsics are those of the 7-Scenes Kinect, so its colour camera's calibration is used; "
                f"if the depth is registered to the colour images, copy them to {_COLOR_INTRINSICS_FILE}"
            ]

    def _load_color(self, index: int) -> Image.Image:
        return Image.open(self._color_paths[self.frame_numbers[index]])

    def _load_depth(self, index: int) -> Float[np.ndarray, "height width"] | None:
        path = self._depth_paths.get(self.frame_numbers[index])
        return None if path is None else read_depth_image(path, self.depth_scale)
