"""Validation of a table's angle units, and conversion of quaternions to upright boxes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gevlm.data.coordinate_frame import AngleUnits, FileFrame
from gevlm.errors import InputError, Option

MAX_RADIANS = 4 * math.pi  # two revolutions, since some tools do not wrap their angles
_NEGLIGIBLE_RADIANS = math.radians(1)


class UprightBoxes(NamedTuple):
    sizes: Float[np.ndarray, "objects 3"]
    yaws: Float[np.ndarray, " objects"]  # radians


def validate_angle_units(scene_yaws: Iterable[Float[np.ndarray, " _"]], source: str, angles: AngleUnits | None) -> None:
    """Raise `InputError` if the unconverted yaws contradict `angles`, or may be radians while `angles` is None."""
    if angles == "degrees":
        return
    yaws, radians_option = np.abs(np.concatenate([[0.0], *scene_yaws])), Option("angles", "radians")
    if angles == "radians" and yaws.max() > MAX_RADIANS:
        raise InputError(f"{source}: a yaw of {yaws.max():g} is too large for radians", hint=["omit ", radians_option])
    if angles is None and _NEGLIGIBLE_RADIANS < yaws.max() <= MAX_RADIANS and (yaws % 1).any():
        raise InputError(
            f"{source}: no yaw exceeds {yaws.max():g}, so they may be radians",
            hint=["pass ", radians_option, ", or ", Option("angles", "degrees"), " if they are not"],
        )


def fit_upright_boxes(
    sizes: Float[np.ndarray, "objects 3"], quaternions: Float[np.ndarray, "objects 4"], file_frame: FileFrame
) -> UprightBoxes:
    """Fit an enclosing upright box to each rotated box.

    `sizes` are in the scene frame, and `quaternions` are (x, y, z, w) in `file_frame`.
    """
    from scipy.spatial.transform import Rotation  # slow to import

    rotations = file_frame.rotation @ Rotation.from_quat(quaternions).as_matrix() @ file_frame.axis_permutation.T
    # The yaw is that of the box's local x axis, or of its y axis if x is closer to vertical than to horizontal.
    horizontal_axes = np.where(np.abs(rotations[:, 2, :1]) < math.sqrt(0.5), rotations[:, :, 0], rotations[:, :, 1])
    yaws = np.arctan2(horizontal_axes[:, 1], horizontal_axes[:, 0])
    tilts = Rotation.from_rotvec(yaws[:, None] * [0, 0, -1]).as_matrix() @ rotations
    return UprightBoxes(sizes=np.einsum("nij,nj->ni", np.abs(tilts).round(12), sizes), yaws=yaws)
