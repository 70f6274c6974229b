"""The TUM RGB-D layout: lists of color images, depth maps and poses, each with its own timestamps."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.geometry.projection import Camera
from gevlm.io.member_paths import find_member, normalize_listed_path, resolve_listed_path
from gevlm.io.text_files import read_text
from gevlm.readers.frame_files import read_depth_image
from gevlm.readers.recordings.calibration import INTRINSICS_FILE, INTRINSICS_HINT, read_camera, read_image_size

_INDEX_FILES = ("rgb.txt", "depth.txt", "groundtruth.txt")
_MAX_TIME_DIFFERENCE = 0.02  # seconds
_MAX_TIMESTAMP = 1e20  # admits nanoseconds since 1970, and keeps squared differences finite
_QUATERNION_NORM_TOLERANCE = 0.05
# The dataset's authors recommend these intrinsics, with no undistortion, for all of its sequences.
_FREIBURG_CAMERA = Camera(fx=525, fy=525, cx=319.5, cy=239.5, width=640, height=480)
_FREIBURG_PATTERN = re.compile(r"freiburg_?[123]|\bfr[123](?!\d)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class _IndexRow:
    location: str  # the file and line, for error messages
    timestamp: float
    value: str  # the rest of the line


class TumFrames(FrameSequence):
    """One frame per color image, with the depth map nearest in time, and the pose nearest to that depth map."""

    depth_scale = 5000.0

    @staticmethod
    def matches_directory(directory: Path) -> bool:
        return any(find_member(directory, name).is_file() for name in _INDEX_FILES)

    def __init__(self, directory: Path) -> None:
        self.source, self._directory = str(directory), directory
        color_rows, depth_rows, pose_rows = (_read_index(find_member(directory, name)) for name in _INDEX_FILES)
        self._color_names = [normalize_listed_path(row.value, row.location) for row in color_rows]
        self._depth_names = [normalize_listed_path(row.value, row.location) for row in depth_rows]
        self.frame_numbers = range(len(color_rows))

        self._depth_indices = _associate_rows(color_rows, depth_rows, f"{directory}: rgb.txt and depth.txt")
        # The pose places the depth map's points, so it is matched to that map's timestamp.
        reference_rows = [
            depth_rows[depth_index] if depth_index >= 0 else color_row
            for color_row, depth_index in zip(color_rows, self._depth_indices.tolist(), strict=True)
        ]
        pose_indices = _associate_rows(reference_rows, pose_rows, f"{directory}: depth.txt and groundtruth.txt")
        self.poses = _parse_poses(pose_rows)[pose_indices]
        self.poses[pose_indices < 0] = np.nan
        self.color_camera = self.depth_camera = self._read_camera()

    def _load_color(self, index: int) -> Image.Image:
        return Image.open(resolve_listed_path(self._directory, self._color_names[index]))

    def _load_depth(self, index: int) -> Float[np.ndarray, "height width"] | None:
        if (depth_index := self._depth_indices[index]) < 0:
            return None
        return read_depth_image(resolve_listed_path(self._directory, self._depth_names[depth_index]), self.depth_scale)

    def _read_camera(self) -> Camera:
        """Read `INTRINSICS_FILE`. The layout has no intrinsics, so only a Freiburg sequence has a default."""
        resolve_path = partial(resolve_listed_path, self._directory)
        color_size = read_image_size(map(resolve_path, self._color_names), "colour", self.source)
        depth_size = read_image_size(map(resolve_path, self._depth_names), "depth", self.source)
        if (path := find_member(self._directory, INTRINSICS_FILE)).is_file():
            return read_camera(path, [color_size, depth_size])
        index_text = read_text(find_member(self._directory, "rgb.txt"))  # its header names the sequence
        if not _FREIBURG_PATTERN.search(f"{self._directory.name} {index_text}"):
            raise InputError(
                f"{self.source}: the camera intrinsics are missing, and neither the directory's name nor rgb.txt "
                "names a Freiburg sequence",
                hint=INTRINSICS_HINT,
            )
        if {color_size, depth_size} != {(_FREIBURG_CAMERA.width, _FREIBURG_CAMERA.height)}:
            raise InputError(f"{self.source}: the Freiburg intrinsics need 640 x 480 images", hint=INTRINSICS_HINT)
        self.notes = [f"there is no {INTRINSICS_FILE}, so TUM's default intrinsics are used (focal length 525)"]
        return _FREIBURG_CAMERA


def _read_index(path: Path) -> list[_IndexRow]:
    """Return the rows of an index file, sorted by timestamp."""
    if not (rows := sorted(_iterate_index_rows(path), key=lambda row: row.timestamp)):
        raise InputError(f"{path}: no rows")
    return rows


def _iterate_index_rows(path: Path) -> Iterator[_IndexRow]:
    for line_number, line in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        location, fields = f"{path}, line {line_number}", re.split(r"[\s,]+", line, maxsplit=1)
        try:
            timestamp = float(fields[0])
        except ValueError:
            timestamp = math.nan
        if len(fields) < 2 or not abs(timestamp) < _MAX_TIMESTAMP:
            raise InputError(f"{location}: expected a timestamp and a value, not {line!r:.80}")
        yield _IndexRow(location=location, timestamp=timestamp, value=fields[1])


def _associate_rows(rows: list[_IndexRow], candidates: list[_IndexRow], source: str) -> Int[np.ndarray, " rows"]:
    """Return the index of the candidate nearest in time to each row, or -1 beyond `_MAX_TIME_DIFFERENCE`."""
    differences, indices = KDTree([[row.timestamp] for row in candidates]).query([[row.timestamp] for row in rows])
    if (min_difference := np.min(differences)) > _MAX_TIME_DIFFERENCE:
        raise InputError(
            f"{source} have no timestamps within {_MAX_TIME_DIFFERENCE} s of each other; "
            f"the smallest difference is {min_difference:.3g}",
            hint="write all timestamps in seconds, from one clock",
        )
    return np.where(differences <= _MAX_TIME_DIFFERENCE, indices, -1)


def _parse_poses(rows: list[_IndexRow]) -> Float[np.ndarray, "rows 4 4"]:
    """Return camera-to-world matrices, with NaN for a row whose quaternion does not have unit length."""
    values = np.empty((len(rows), 7))
    for index, row in enumerate(rows):
        try:
            values[index] = np.array(row.value.replace(",", " ").split(), dtype=float).reshape(7)
        except ValueError:
            raise InputError(f"{row.location}: expected 'timestamp tx ty tz qx qy qz qw'") from None
    is_valid = np.abs(np.linalg.norm(values[:, 3:].clip(-2, 2), axis=1) - 1) < _QUATERNION_NORM_TOLERANCE
    poses = np.tile(np.eye(4), (len(rows), 1, 1))
    poses[:, :3, :3] = Rotation.from_quat(np.where(is_valid[:, None], values[:, 3:], 1)).as_matrix()
    poses[:, :3, 3] = values[:, :3]
    poses[~is_valid] = np.nan
    return poses
