"""Estimation of a recording's up direction, from its cameras' orientations and its horizontal planes."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from gevlm.data.coordinate_frame import SOURCE_AXES_BY_UP_AXIS, FileFrame, UpAxis
from gevlm.errors import InputError, Option
from gevlm.perception.rgbd.posed_frames import DepthFrame, RecordingConventions
from gevlm.perception.rgbd.validation import DISABLE_CHECKS

_ALIGNMENT_TOLERANCE = np.radians(5)  # a smaller tilt is not corrected, as it occurs in gravity-aligned scans
_CONE_ANGLES = np.radians([45, 30, 20, 15, 15, 10, 10, 10, 7, 7, 7])  # one per mean-shift iteration
_SUPPORT_CONE_ANGLE = np.radians(15)
_MIN_SUPPORT = 0.02  # the fraction of normals within that cone; random normals give 0.017
_MIN_IMAGE_UP_AGREEMENT = 0.3  # the length of the mean of the images' unit up vectors
_SIDEWAYS_AGREEMENT_MARGIN = 0.05
_MIN_SIDEWAYS_COSINE = 0.7

type _Vector = Float[np.ndarray, " 3"]


def estimate_file_frame(
    frames: Sequence[DepthFrame], conventions: RecordingConventions, declared_up: UpAxis | None, source: str
) -> FileFrame:
    """Return the frame that levels the recording.

    The mean up direction of the images selects among the scene's planes, and the planes' normals refine it.
    `declared_up` replaces the images' direction if that is ambiguous.

    Raises:
        InputError: If the direction is ambiguous and `declared_up` is None, or if it contradicts `declared_up`.
    """
    rotations = np.array([conventions.convert_pose(frame.recorded_pose)[:, :3] for frame in frames])
    image_right, image_up = rotations[:, :, 0].mean(0), -rotations[:, :, 1].mean(0)
    normals = np.concatenate([_compute_normals(frame, conventions) for frame in frames])
    direction = _fit_plane_normal(normals, image_up)
    if cause := _describe_ambiguity(direction, image_right, image_up):
        if declared_up is None:
            raise InputError(
                f"{source}: the up direction is ambiguous, because {cause}",
                hint=["pass the world's axis that is nearest to up as ", Option("up"), "; ARKit and ARCore use y"],
            )
        direction = _fit_plane_normal(normals, _get_axis_vector(declared_up))
    if direction is None:
        return FileFrame.from_options(None, declared_up)

    nearest_axis = _find_nearest_axis(direction)
    if declared_up not in (None, nearest_axis):
        raise InputError(
            f"{source}: the estimated up axis is {nearest_axis}",
            hint=["pass ", Option("up", nearest_axis), ", or ", DISABLE_CHECKS, " if that is wrong"],
        )
    return FileFrame(up=nearest_axis, up_vector=tuple(direction.round(6).tolist()) if _is_tilted(direction) else None)


def _describe_ambiguity(direction: _Vector | None, image_right: _Vector, image_up: _Vector) -> str | None:
    """Return why `direction`, which was fitted from `image_up`, may be the normal of a wall."""
    # A camera turns mostly about the vertical axis, so that axis varies least between frames.
    if np.linalg.norm(image_right) > np.linalg.norm(image_up) + _SIDEWAYS_AGREEMENT_MARGIN:
        return "the camera turns about the images' horizontal axis, as it does if the images are sideways"
    if np.linalg.norm(image_up) < _MIN_IMAGE_UP_AGREEMENT:
        return "the images have no common up direction"
    if direction is None:
        return "the depth maps show no horizontal surface"
    # A gravity-aligned world has y or z up. If the images' rows are parallel to that axis, `direction` is horizontal.
    is_perpendicular = np.abs(direction[1:]) < np.sin(_ALIGNMENT_TOLERANCE)
    if _is_tilted(direction) and (is_perpendicular & (np.abs(image_right[1:]) > _MIN_SIDEWAYS_COSINE)).any():
        return "either the world is tilted or the images are sideways"
    return None


def _fit_plane_normal(normals: Float[np.ndarray, "normals 3"], initial_direction: _Vector) -> _Vector | None:
    """Return the mode of `normals` that mean shift reaches from `initial_direction`, or None if it has no support."""
    direction = initial_direction / (np.linalg.norm(initial_direction) + 1e-12)
    for cone_angle in _CONE_ANGLES:
        if not len(inliers := normals[normals @ direction > np.cos(cone_angle)]):
            return None
        direction = inliers.sum(0) / np.linalg.norm(inliers.sum(0))
    return direction if np.mean(normals @ direction > np.cos(_SUPPORT_CONE_ANGLE)) >= _MIN_SUPPORT else None


def _get_axis_vector(axis: UpAxis) -> _Vector:
    return FileFrame(up=axis).rotation[2]


def _find_nearest_axis(direction: _Vector) -> UpAxis:
    return max(SOURCE_AXES_BY_UP_AXIS, key=lambda axis: float(_get_axis_vector(axis) @ direction))


def _is_tilted(direction: _Vector) -> bool:
    return bool(np.abs(direction).max() < np.cos(_ALIGNMENT_TOLERANCE))


def _compute_normals(frame: DepthFrame, conventions: RecordingConventions) -> Float[np.ndarray, "normals 3"]:
    """Return unit surface normals in world coordinates, oriented toward the camera."""
    points = frame.points_in_camera[::6, ::6]
    corner, right, below = points[:-1, :-1], points[:-1, 1:], points[1:, :-1]
    normals = np.cross(below - corner, right - corner)[corner[..., 2] * right[..., 2] * below[..., 2] > 0]
    rotation = conventions.convert_pose(frame.recorded_pose)[:, :3]
    return normals / np.linalg.norm(normals, axis=1, keepdims=True) @ rotation.T
