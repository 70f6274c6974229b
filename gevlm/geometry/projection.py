"""Pinhole projection and depth-map visibility. Pixel centers have integer coordinates."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

DEPTH_TOLERANCE = 0.1  # meters, as in the GeVLM paper


class ProjectedPoints(NamedTuple):
    columns: Float[np.ndarray, "*points"]
    rows: Float[np.ndarray, "*points"]
    is_in_image: Bool[np.ndarray, "*points"]


@dataclass(frozen=True)
class Camera:
    """Pinhole intrinsics and image size, in pixels."""

    fx: float
    fy: float
    cx: float
    cy: float
    width: int
    height: int

    def __post_init__(self) -> None:
        if not (np.isfinite(self.matrix).all() and min(self.fx, self.fy, self.width, self.height) > 0):
            raise ValueError("camera intrinsics must be finite, and fx, fy, width and height must be positive")

    @classmethod
    def from_matrix(cls, intrinsic: Float[np.ndarray, "size size"], width: int, height: int) -> Self:
        """Read fx, fy, cx and cy from a 3 x 3 or 4 x 4 intrinsic matrix."""
        fx, fy, cx, cy = intrinsic[[0, 1, 0, 1], [0, 1, 2, 2]].tolist()
        return cls(fx, fy, cx, cy, width, height)

    @property
    def matrix(self) -> Float[np.ndarray, "3 3"]:
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    def scale_to_resolution(self, width: int, height: int) -> Self:
        """Return the intrinsics of this camera's images after resizing to `width` x `height`."""
        scale_x, scale_y = width / self.width, height / self.height
        cx, cy = (self.cx + 0.5) * scale_x - 0.5, (self.cy + 0.5) * scale_y - 0.5
        return type(self)(self.fx * scale_x, self.fy * scale_y, cx, cy, width, height)

    def project_points(self, camera_points: Float[np.ndarray, "3 ..."]) -> ProjectedPoints:
        """Project points from the camera frame to pixel coordinates."""
        x, y, z = camera_points
        inverse_depth = 1 / np.maximum(z, 1e-6)
        columns, rows = x * inverse_depth * self.fx + self.cx, y * inverse_depth * self.fy + self.cy
        is_in_image = (z > 0) & (columns >= -0.5) & (columns < self.width - 0.5) & (rows >= -0.5)
        return ProjectedPoints(columns, rows, is_in_image & (rows < self.height - 0.5))


def transform_to_camera(
    points: Float[np.ndarray, "points 3"], camera_from_world: Float[np.ndarray, "*poses 3 4"]
) -> Float[np.ndarray, "*poses 3 points"]:
    """Transform world `points` to each camera's frame. The result has the coordinate axis before the point axis."""
    return camera_from_world[..., :3] @ points.T + camera_from_world[..., 3:]


def find_visible_points(
    camera_points: Float[np.ndarray, "3 points"],
    depth: Float[np.ndarray, "height width"],
    camera: Camera,
    tolerance: float = DEPTH_TOLERANCE,
) -> Int[np.ndarray, " visible_points"]:
    """Return the indices of the points within `tolerance` of the `depth` map, in which 0 is a missing value."""
    columns, rows, is_in_image = camera.scale_to_resolution(depth.shape[1], depth.shape[0]).project_points(
        camera_points
    )
    indices = np.flatnonzero(is_in_image)
    measured_depth = depth[(rows[indices] + 0.5).astype(int), (columns[indices] + 0.5).astype(int)]
    return indices[(measured_depth > 0) & (np.abs(camera_points[2, indices] - measured_depth) <= tolerance)]
