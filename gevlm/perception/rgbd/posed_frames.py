"""Back-projection of a recording's depth maps, under given pose and depth conventions."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float

from gevlm.data.frames import CameraAxes, FrameSequence
from gevlm.geometry.projection import Camera

PoseDirection = Literal["camera-to-world", "world-to-camera"]
MAX_DEPTH_COLUMNS = 320  # wider depth maps are subsampled, since a higher resolution does not improve the boxes


@dataclass(frozen=True, kw_only=True)
class RecordingConventions:
    pose_direction: PoseDirection = "camera-to-world"
    camera_axes: CameraAxes = "opencv"
    depth_factor: float = 1.0  # meters per unit of `FrameSequence.read_depth`

    def convert_pose(self, pose: Float[np.ndarray, "4 4"]) -> Float[np.ndarray, "3 4"]:
        """Convert a recorded pose to a camera-to-world transform with OpenCV axes (right, down, forward)."""
        if self.pose_direction == "world-to-camera":
            pose = np.column_stack([pose[:3, :3].T, -pose[:3, :3].T @ pose[:3, 3]])
        return pose[:3] * ([1, -1, -1, 1] if self.camera_axes == "opengl" else 1)


@dataclass(frozen=True, kw_only=True)
class DepthFrame:
    recorded_pose: Float[np.ndarray, "4 4"]
    points_in_camera: Float[np.ndarray, "rows columns 3"]  # in the units of `read_depth`; 0 where depth is missing
    camera: Camera  # the intrinsics of the subsampled grid

    @property
    def has_depth(self) -> Bool[np.ndarray, "rows columns"]:
        return self.points_in_camera[..., 2] > 0

    def transform_to_world(self, conventions: RecordingConventions) -> Float[np.ndarray, "rows columns 3"]:
        world_from_camera = conventions.convert_pose(self.recorded_pose)
        return conventions.depth_factor * self.points_in_camera @ world_from_camera[:, :3].T + world_from_camera[:, 3]

    def sample_depth(self, points_in_camera: Float[np.ndarray, "*points 3"]) -> Float[np.ndarray, "*points"]:
        """Return the measured depth at the pixel nearest to each point's projection, or 0 outside the image."""
        columns, rows, in_image = self.camera.project_points(np.moveaxis(points_in_camera, -1, 0))
        row_indices = np.where(in_image, rows + 0.5, 0).astype(int)
        column_indices = np.where(in_image, columns + 0.5, 0).astype(int)
        return np.where(in_image, self.points_in_camera[row_indices, column_indices, 2], 0)


def read_depth_frame(frames: FrameSequence, frame_index: int) -> DepthFrame | None:
    """Return None if the frame has no depth map, or if the subsampled map is all zero."""
    if (depth := frames.read_depth(frame_index)) is None:
        return None
    camera = frames.get_depth_camera(frame_index).scale_to_resolution(*depth.shape[::-1])
    stride = math.ceil(depth.shape[1] / MAX_DEPTH_COLUMNS)
    depth = depth[::stride, ::stride]
    if not depth.any():
        return None
    camera = Camera(camera.fx / stride, camera.fy / stride, camera.cx / stride, camera.cy / stride, *depth.shape[::-1])
    rows, columns = np.indices(depth.shape)
    rays = np.stack([(columns - camera.cx) / camera.fx, (rows - camera.cy) / camera.fy, np.ones(rows.shape)], -1)
    return DepthFrame(recorded_pose=frames.poses[frame_index], points_in_camera=rays * depth[..., None], camera=camera)
