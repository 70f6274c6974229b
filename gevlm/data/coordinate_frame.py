"""Conversion between a file's coordinate frame and the scene frame (meters, right-handed, z up)."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
from jaxtyping import Float

from gevlm.errors import InputError, Option
from gevlm.geometry.boxes import FloatArray, rotate_about_z

Units = Literal["m", "cm", "mm", "in", "ft"]
UpAxis = Literal["z", "y", "x", "-z", "-y", "-x"]
Handedness = Literal["right", "left"]
AngleUnits = Literal["degrees", "radians"]
ScanFrame = Literal["aligned", "mesh"]  # a ScanNet scan's frame after and before its axisAlignment is applied
FrameName = Literal["file", "aligned", "mesh"]

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254, "ft": 0.3048}
_MAX_TILT = math.radians(60)  # every direction is within 55 degrees of an axis
# The signed axes of a right-handed file that map to the scene's x, y and z. Each mapping is a proper rotation, because
# swapping two axes would mirror the scene.
SOURCE_AXES_BY_UP_AXIS: dict[UpAxis, tuple[str, str, str]] = {
    "z": ("x", "y", "z"),
    "y": ("x", "-z", "y"),
    "x": ("y", "z", "x"),
    "-z": ("x", "-y", "-z"),
    "-y": ("x", "z", "-y"),
    "-x": ("y", "-z", "-x"),
}


class ConvertedBoxes(NamedTuple):
    centers: Float[np.ndarray, "*objects 3"]
    sizes: Float[np.ndarray, "*objects 3"]


def validate_choice(parameter: str, value: str | None, choices: object) -> None:
    """Raise `InputError` unless `value` is None or a member of the Literal type `choices`."""
    if value is not None and value not in get_args(choices):
        raise InputError([Option(parameter), f" must be one of {', '.join(get_args(choices))}, not {value!r}"])


def parse_up_vector(text: str) -> tuple[float, ...]:
    """Parse the result of `format_up_vector`."""
    with contextlib.suppress(ValueError):
        vector = tuple(map(float, text.split(",")))
        if len(vector) == 3 and math.isclose(math.hypot(*vector), 1, abs_tol=0.01):
            return vector
    raise InputError(f"up_vector must be a unit vector such as 0,0.6,0.8, not {text!r:.80}")


def format_up_vector(vector: Sequence[float] | None) -> str | None:
    return ",".join(map(str, vector)) if vector else None


@dataclass(frozen=True)
class FileFrame:
    """The coordinate frame in which a scene's file, its queries and its answers are expressed."""

    units: Units = "m"
    up: UpAxis = "z"
    handedness: Handedness = "right"
    name: FrameName = "file"
    # Used if `name` is "mesh": scene_point = rotate_about_z(mesh_point, alignment_yaw) + alignment_offset.
    alignment_yaw: float = 0.0
    alignment_offset: tuple[float, ...] = (0.0, 0.0, 0.0)
    # The up direction in the file's axes, if it is not exactly `up`. The scene is levelled by the smallest rotation.
    # It is not in the repr, from which evaluation derives report names.
    up_vector: tuple[float, ...] | None = field(default=None, repr=False)

    @classmethod
    def from_options(
        cls, units: Units | None, up: UpAxis | None, handedness: Handedness | None = None, up_vector: str | None = None
    ) -> Self:
        """Validate user-supplied options and build the frame. None selects the default."""
        validate_choice("units", units, Units)
        validate_choice("up", up, UpAxis)
        validate_choice("handedness", handedness, Handedness)
        vector = None if up_vector is None else parse_up_vector(up_vector)
        frame = cls(units or "m", up or "z", handedness or "right", up_vector=vector)
        if frame.tilt > _MAX_TILT:
            raise InputError([Option("up"), f" ({frame.up}) must be the axis nearest to up_vector"])
        return frame

    @property
    def axes(self) -> tuple[str, str, str]:
        """The signed file axes that map to the scene's x, y and z."""
        x, y, z = SOURCE_AXES_BY_UP_AXIS[self.up]
        return (x, y, z) if self.handedness == "right" else (x, f"-{y}".removeprefix("--"), z)

    @cached_property
    def axis_permutation(self) -> Float[np.ndarray, "3 3"]:
        """The matrix of `axes`. It includes a reflection if the file is left-handed."""
        return np.array([[(signed == axis) - (signed == f"-{axis}") for axis in "xyz"] for signed in self.axes], float)

    @cached_property
    def rotation(self) -> Float[np.ndarray, "3 3"]:
        """The scene-from-file matrix: `axis_permutation`, then the smallest rotation that takes `up_vector` to z."""
        if self.up_vector is None:
            return self.axis_permutation
        x, y, z = self.axis_permutation @ self.up_vector / math.hypot(*self.up_vector)
        cross_matrix = np.array([[0, 0, -x], [0, 0, -y], [x, y, 0]])  # of (x, y, z) x (0, 0, 1)
        return (np.eye(3) + cross_matrix + cross_matrix @ cross_matrix / (1 + z)) @ self.axis_permutation

    @property
    def tilt(self) -> float:
        """The angle between `up_vector` and `up`, in radians."""
        if self.up_vector is None:
            return 0.0
        x, y, z = self.axis_permutation @ self.up_vector
        return math.atan2(math.hypot(x, y), z)

    def compute_box_axes(self, yaw: float) -> Float[np.ndarray, "3 3"]:
        """Return, as rows, the file-frame directions of the three sizes that `convert_boxes_to_file` gives a box."""
        return self.axis_permutation.T @ rotate_about_z(np.eye(3), yaw) @ self.rotation

    def convert_points_from_file(self, points: Float[np.ndarray, "*points 3"]) -> Float[np.ndarray, "*points 3"]:
        points = points @ self.rotation.T * METERS_PER_UNIT[self.units]
        return rotate_about_z(points, self.alignment_yaw) + self.alignment_offset if self.name == "mesh" else points

    def convert_boxes_from_file(
        self, centers: Float[np.ndarray, "*objects 3"], sizes: Float[np.ndarray, "*objects 3"]
    ) -> ConvertedBoxes:
        scene_sizes = np.abs(sizes @ self.axis_permutation.T * METERS_PER_UNIT[self.units])
        return ConvertedBoxes(self.convert_points_from_file(centers), scene_sizes)

    def convert_boxes_to_file(
        self, centers: Float[np.ndarray, "*objects 3"], sizes: Float[np.ndarray, "*objects 3"]
    ) -> ConvertedBoxes:
        """Invert `convert_boxes_from_file`, rounding away the floating-point error of the round trip."""
        if self.name == "mesh":
            centers = rotate_about_z(centers - self.alignment_offset, -self.alignment_yaw).round(9)
        centers, sizes = centers @ self.rotation, sizes @ np.abs(self.axis_permutation)
        if self.up_vector:
            centers = centers.round(9)
        if self.units == "m":
            return ConvertedBoxes(centers, sizes)
        meters_per_unit = METERS_PER_UNIT[self.units]
        return ConvertedBoxes((centers / meters_per_unit).round(6), (sizes / meters_per_unit).round(6))

    def convert_position_from_file(self, position: Sequence[float]) -> tuple[float, ...]:
        """Convert `position`, which has either three coordinates or only the two horizontal ones."""
        point = list(position)
        if len(point) == 2:
            if self.up_vector:
                raise InputError(
                    f"needs all three coordinates, because the scene is tilted by {math.degrees(self.tilt):.0f}°",
                    field="position",
                )
            point.insert("xyz".index(self.up[-1]), 0)
        return tuple(self.convert_points_from_file(np.array(point))[: len(position)].tolist())

    def convert_angle_from_file[Angle: (float, FloatArray)](self, radians: Angle) -> Angle:
        """Convert a heading or yaw to the scene frame.

        In a file, an angle runs from the first axis of `SOURCE_AXES_BY_UP_AXIS[up]` towards the second. In a
        tilted file, both axes are levelled first.
        """
        if self.name == "mesh":
            return radians + self.alignment_yaw
        return radians if self.handedness == "right" else 0 - radians  # subtraction avoids -0.0

    def convert_angle_to_file[Angle: (float, FloatArray)](self, radians: Angle) -> Angle:
        """Invert `convert_angle_from_file`."""
        return radians - self.alignment_yaw if self.name == "mesh" else self.convert_angle_from_file(radians)

    def convert_heading_from_file(self, degrees: float) -> float:
        """Convert a query's heading to radians in the scene frame."""
        return self.convert_angle_from_file(math.radians(degrees % 360))

    def convert_yaw_to_file(self, radians: float) -> float:
        """Convert a yaw or heading in the scene frame to degrees in the file frame."""
        return round(math.degrees(self.convert_angle_to_file(radians)), 9)
