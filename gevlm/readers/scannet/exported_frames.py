"""Frames written by ScanNet's two exporters: in color/, depth/ and pose/ subdirectories, or in one flat directory."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image

from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.geometry.projection import Camera
from gevlm.io.member_paths import find_member
from gevlm.io.text_files import read_text
from gevlm.readers.frame_files import (
    find_numbered_files,
    parse_intrinsic_matrix,
    read_depth_image,
    read_first_image_size,
    read_pose_matrix,
)
from gevlm.readers.scannet.metadata import read_settings

FLAT_SETTINGS_FILE = "_info.txt"
_EXTENSION_PATTERNS = {"color": "jpe?g|png", "depth": "png|pgm", "pose": "txt"}
_MAX_PRINCIPAL_POINT_OFFSET = 0.15  # from the image center, as a fraction of half the image size


def has_exported_frames(directory: Path) -> bool:
    return (directory / FLAT_SETTINGS_FILE).is_file() or find_member(directory, "color").is_dir()


class ExportedFrames(FrameSequence):
    """Frames with one file per color image, depth map and pose.

    Args:
        directory: The exporter's output directory.
        scan_settings: The settings in the scan's `.txt` file, if any. Those in `_info.txt` override them.
    """

    def __init__(self, directory: Path, scan_settings: dict[str, str]) -> None:
        self.source, self._directory = str(directory), directory
        self._is_flat = (directory / FLAT_SETTINGS_FILE).is_file()
        export_settings = read_settings(directory / FLAT_SETTINGS_FILE) if self._is_flat else {}
        self._settings = scan_settings | {key.removeprefix("m_"): value for key, value in export_settings.items()}
        self._color_paths, self._depth_paths, pose_paths = map(self._find_files, ("color", "depth", "pose"))
        if not self._color_paths:
            raise InputError(f"{directory}: no colour frames, such as color/0.jpg or frame-000000.color.jpg")
        self.frame_numbers = sorted(self._color_paths)
        self.poses = np.array([read_pose_matrix(pose_paths.get(number)) for number in self.frame_numbers])
        try:
            self.depth_scale = float(self._settings.get("depthShift", 1000))
            self.color_camera = self.depth_camera = self._read_camera("color", self._color_paths.values())
            if self._depth_paths:
                self.depth_camera = self._read_camera("depth", self._depth_paths.values())
        except ValueError as error:
            raise InputError(f"{directory}: the camera settings cannot be read ({error})") from None

    def _read_color_bytes(self, index: int) -> bytes:
        return self._color_paths[self.frame_numbers[index]].read_bytes()

    def _load_color(self, index: int) -> Image.Image:
        return Image.open(self._color_paths[self.frame_numbers[index]])

    def _load_depth(self, index: int) -> Float[np.ndarray, "height width"] | None:
        if (path := self._depth_paths.get(self.frame_numbers[index])) is None:
            return None
        return read_depth_image(path, self.depth_scale)

    def _find_files(self, modality: str) -> dict[int, Path]:
        """Return the files of `modality` by frame number."""
        stem_pattern = rf"frame-(\d+)\.{modality}" if self._is_flat else r"(\d+)"
        directory = self._directory if self._is_flat else find_member(self._directory, modality)
        return find_numbered_files(directory, rf"{stem_pattern}\.(?:{_EXTENSION_PATTERNS[modality]})")

    def _read_camera(self, modality: str, image_paths: Iterable[Path]) -> Camera:
        """Read the intrinsics and infer their resolution.

        The exporters resize images without scaling the intrinsics, so use the size that centers the principal point.
        """
        intrinsics, settings = self._read_intrinsics(modality), self._settings
        centered_size = 2 * intrinsics[:2, 2] + 1
        candidate_sizes = [read_first_image_size(image_paths)]
        if f"{modality}Width" in settings and f"{modality}Height" in settings:
            candidate_sizes.append((int(settings[f"{modality}Width"]), int(settings[f"{modality}Height"])))
        offset, size = min((np.abs(centered_size / size - 1).max(), size) for size in candidate_sizes)
        width, height = size if offset < _MAX_PRINCIPAL_POINT_OFFSET else map(round, centered_size.tolist())
        return Camera.from_matrix(intrinsics, width, height)

    def _read_intrinsics(self, modality: str) -> Float[np.ndarray, "size size"]:
        """Return the 3 x 3 or 4 x 4 intrinsic matrix, from its file or else from the settings."""
        path, settings = find_member(self._directory, f"intrinsic/intrinsic_{modality}.txt"), self._settings
        if modality == "depth" and not path.is_file() and not settings:  # depth is registered to the color camera
            path = find_member(self._directory, "intrinsic/intrinsic_color.txt")
        if text := read_text(path) if path.is_file() else settings.get(f"calibration{modality.title()}Intrinsic"):
            return parse_intrinsic_matrix(text)
        try:
            fx, fy, cx, cy = (float(settings[f"{name}_{modality}"]) for name in ("fx", "fy", "mx", "my"))
        except KeyError:
            raise InputError(f"{path}: no such file, and the settings have no {modality} intrinsics") from None
        return Camera(fx, fy, cx, cy, 1, 1).matrix
