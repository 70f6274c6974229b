"""The `transforms.json` layout of nerfstudio and Instant NGP, with depth maps."""

import math
from pathlib import Path
from tokenize import TokenError
from typing import Annotated

import numpy as np
from jaxtyping import Float
from PIL import Image
from pydantic import AliasChoices, Field, ValidationError

from gevlm.data.frames import FrameSequence
from gevlm.data.queries import CaseInsensitiveModel
from gevlm.errors import InputError, format_validation_error
from gevlm.geometry.projection import Camera
from gevlm.io.member_paths import find_member, normalize_listed_path, resolve_listed_path
from gevlm.io.text_files import read_json
from gevlm.readers.frame_files import read_depth_image
from gevlm.readers.recordings.calibration import is_plausible_camera

_INDEX_FILE = "transforms.json"
_PINHOLE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL")
_REQUIRED_INTRINSICS = ("fl_x", "fl_y", "cx", "cy", "w", "h")
_MAX_RADIAL_DISTORTION = 0.05  # at the image corner, as a fraction of its distance from the principal point
_ASPECT_RATIO_TOLERANCE = 0.02

_Pixels = Annotated[float, Field(ge=1, le=1e6)]
_Coefficient = Annotated[float, Field(ge=-1e6, le=1e6)]
_MetersPerUnit = Annotated[float, Field(ge=1e-9, le=1e3)]


class _Intrinsics(CaseInsensitiveModel):
    """The keys that may be at the top level or in a frame. A frame's value takes precedence."""

    camera_model: str = "OPENCV"
    is_fisheye: bool = False
    fl_x: _Pixels | None = None
    fl_y: _Pixels | None = None
    cx: _Pixels | None = None
    cy: _Pixels | None = None
    w: _Pixels | None = None
    h: _Pixels | None = None
    k1: _Coefficient = 0
    k2: _Coefficient = 0
    k3: _Coefficient = 0


class _Frame(_Intrinsics):
    file_path: str
    depth_file_path: str | None = Field(default=None, validation_alias=AliasChoices("depth_file_path", "depth_path"))
    transform_matrix: list[Annotated[list[float], Field(min_length=4, max_length=4)]] = Field(
        min_length=3, max_length=4
    )


class _Transforms(_Intrinsics):
    frames: list[_Frame] = Field(min_length=1)
    depth_unit_scale_factor: _MetersPerUnit | None = None
    integer_depth_scale: _MetersPerUnit | None = None  # Instant NGP's name for the same value


class NerfstudioFrames(FrameSequence):
    """The frames in file order. A depth map covers the same view as its color image, at any resolution."""

    camera_axes = "opengl"

    @staticmethod
    def matches_directory(directory: Path) -> bool:
        return find_member(directory, _INDEX_FILE).is_file()

    def __init__(self, directory: Path) -> None:
        self.source, self._directory, path = str(directory), directory, find_member(directory, _INDEX_FILE)
        try:
            document = _Transforms.model_validate(read_json(path))
        except ValidationError as error:
            raise InputError(f"{path}: {format_validation_error(error)}") from None
        if not any(frame.depth_file_path for frame in document.frames):
            raise InputError(f"{path}: no frame has a depth_file_path", hint="export the capture with its depth maps")
        stated_scales = [scale for scale in (document.depth_unit_scale_factor, document.integer_depth_scale) if scale]
        if stated_scales and not math.isclose(stated_scales[0], stated_scales[-1], rel_tol=1e-3):
            raise InputError(f"{path}: depth_unit_scale_factor and integer_depth_scale differ", hint="remove one")
        self.depth_scale = 1 / stated_scales[0] if stated_scales else 1000.0

        self.frame_numbers = range(len(document.frames))
        self.poses = np.array([[*frame.transform_matrix[:3], [0, 0, 0, 1]] for frame in document.frames])
        self._cameras, self._color_names, self._depth_names = list[Camera](), list[str](), list[str | None]()
        for index, frame in enumerate(document.frames):
            location, depth_name = f"{path}, frame {index}", frame.depth_file_path
            self._cameras.append(_build_camera(document, frame, location))
            self._color_names.append(normalize_listed_path(frame.file_path, location))
            self._depth_names.append(normalize_listed_path(depth_name, location) if depth_name else None)
        self.color_camera = self.depth_camera = self._cameras[0]

    def get_color_camera(self, index: int) -> Camera:
        return self._cameras[index]

    def get_depth_camera(self, index: int) -> Camera:
        return self._cameras[index]

    def _load_color(self, index: int) -> Image.Image:
        name = self._color_names[index]
        # Instant NGP's exporters may omit the extension.
        paths = (resolve_listed_path(self._directory, name + extension) for extension in ("", ".png", ".jpg"))
        if (path := next(filter(Path.is_file, paths), None)) is None:
            raise ValueError(f"{name}: no such file")
        with Image.open(path) as image:
            self._validate_aspect_ratio(index, *image.size)
            image.load()
            return image

    def _load_depth(self, index: int) -> Float[np.ndarray, "height width"] | None:
        if (name := self._depth_names[index]) is None:
            return None
        path = resolve_listed_path(self._directory, name)
        read_depth = _read_depth_array if path.suffix.lower() == ".npy" else read_depth_image
        depth = read_depth(path, self.depth_scale)
        self._validate_aspect_ratio(index, depth.shape[1], depth.shape[0])
        return depth

    def _validate_aspect_ratio(self, index: int, width: int, height: int) -> None:
        """Reject an image that was cropped or rotated, since the intrinsics then do not apply to it."""
        camera = self._cameras[index]
        if not math.isclose(width * camera.height, height * camera.width, rel_tol=_ASPECT_RATIO_TOLERANCE):
            raise ValueError(f"{width} x {height} is not proportional to w x h, {camera.width} x {camera.height}")


def _build_camera(document: _Transforms, frame: _Frame, location: str) -> Camera:
    values = {
        name: getattr(frame if name in frame.model_fields_set else document, name) for name in _Intrinsics.model_fields
    }
    if missing_names := [name for name in _REQUIRED_INTRINSICS if values[name] is None]:
        raise InputError(f"{location}: the intrinsics {', '.join(missing_names)} are missing")
    if values["is_fisheye"] or values["camera_model"].upper() not in _PINHOLE_MODELS:
        model_name = "fisheye" if values["is_fisheye"] else values["camera_model"]
        raise InputError(f"{location}: camera_model {model_name!r:.40} is not supported", hint="undistort the images")
    fx, fy, cx, cy, width, height = (values[name] for name in _REQUIRED_INTRINSICS)
    camera = Camera(fx, fy, cx - 0.5, cy - 0.5, round(width), round(height))  # the file's pixel centers are at +0.5
    if not is_plausible_camera(camera):
        raise InputError(f"{location}: fl_x, fl_y, cx and cy do not fit w x h, {camera.width} x {camera.height}")
    squared_radius = (cx / fx) ** 2 + (cy / fy) ** 2
    distortion = sum(values[f"k{order}"] * squared_radius**order for order in (1, 2, 3))
    if abs(distortion) > _MAX_RADIAL_DISTORTION:
        raise InputError(
            f"{location}: k1, k2 and k3 displace the image corner by {abs(distortion):.0%}, "
            f"and the limit is {_MAX_RADIAL_DISTORTION:.0%}",
            hint="undistort the images",
        )
    return camera


def _read_depth_array(path: Path, depth_scale: float) -> Float[np.ndarray, "height width"]:
    """Read a `.npy` file. Memory mapping validates its shape against the file's size, and cannot unpickle."""
    try:
        values = np.lib.format.open_memmap(path, mode="r").squeeze()
    except (TokenError, OverflowError, TypeError) as error:
        raise ValueError(f"{path.name} has an invalid header: {error}") from None
    if values.ndim != 2 or values.dtype.kind not in "fiu":
        raise ValueError(f"{path.name} is not a two-dimensional array of numbers")
    return np.where(np.isfinite(values) & (values > 0), values, 0).astype(float) / depth_scale
