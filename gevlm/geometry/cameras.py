"""Camera rotations and poses.

A rotation maps world directions to the camera's (right, down, forward) axes. A heading is in radians from +x
towards +y.
"""

import numpy as np
from jaxtyping import Float


def make_level_rotation(heading: float) -> Float[np.ndarray, "3 3"]:
    """Return the rotation of a camera that faces `heading` with zero pitch and roll."""
    cos, sin = np.cos(heading), np.sin(heading)
    return np.array([[sin, -cos, 0], [0, 0, -1], [cos, sin, 0]])


def make_pitched_rotation(heading: float, downward_pitch: float) -> Float[np.ndarray, "3 3"]:
    """Return the rotation of a camera that faces `heading`, `downward_pitch` radians below the horizontal."""
    cos, sin = np.cos(downward_pitch), np.sin(downward_pitch)
    return np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]) @ make_level_rotation(heading)


def make_camera_pose(position: Float[np.ndarray, "3"], rotation: Float[np.ndarray, "3 3"]) -> Float[np.ndarray, "3 4"]:
    """Return the camera-from-world transform of a camera at the world coordinates `position`."""
    return np.column_stack([rotation, -rotation @ position])


def compute_heading(camera_from_world: Float[np.ndarray, "3 3"]) -> float:
    """Return the heading from the camera's right axis, which is horizontal even at a pitch of 90 degrees."""
    right_axis = camera_from_world[0]
    return float(np.arctan2(right_axis[0], -right_axis[1]))


def convert_threejs_to_rotation(euler_xyz: Float[np.ndarray, "3"]) -> Float[np.ndarray, "3 3"]:
    """Convert the Euler angles of a three.js camera, which looks along -z with +y up."""
    (cos_x, cos_y, cos_z), (sin_x, sin_y, sin_z) = np.cos(euler_xyz), np.sin(euler_xyz)
    rotation_x = np.array([[1, 0, 0], [0, cos_x, -sin_x], [0, sin_x, cos_x]])
    rotation_y = np.array([[cos_y, 0, sin_y], [0, 1, 0], [-sin_y, 0, cos_y]])
    rotation_z = np.array([[cos_z, -sin_z, 0], [sin_z, cos_z, 0], [0, 0, 1]])
    return (rotation_x @ rotation_y @ rotation_z * [1, -1, -1]).T


def convert_rotation_to_threejs(camera_from_world: Float[np.ndarray, "3 3"]) -> Float[np.ndarray, "3"]:
    """Invert `convert_threejs_to_rotation`."""
    from scipy.spatial.transform import Rotation  # deferred, because SciPy is slow to import

    return Rotation.from_matrix(camera_from_world.T * [1, -1, -1]).as_euler("XYZ", suppress_warnings=True)
