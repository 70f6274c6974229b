"""A frame's class-agnostic masks, with the geometry that maps scene points to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from gevlm.data.frames import FrameSequence
from gevlm.geometry.projection import Camera, find_visible_points, transform_to_camera
from gevlm.perception.rgbd.detectors import Detection
from gevlm.perception.rgbd.observations import FrameLifter
from gevlm.perception.rgbd.voxels import ColoredPoints, downsample_by_voxel

_DEPTH_TOLERANCE = 0.05  # in meters; a larger one adds the surface behind an object to its mask


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskedFrame:
    frame_index: int
    quarter_turns: int  # counterclockwise, to make the image upright
    points: ColoredPoints
    camera_from_scene: Float[np.ndarray, "3 4"]  # of the depth camera
    depth: Float[np.ndarray, "rows columns"]  # in meters
    depth_camera: Camera
    color_from_depth_translation: Float[np.ndarray, " 3"]
    mask_camera: Camera
    packed_masks: UInt8[np.ndarray, "height width bytes"]  # one bit per mask
    embeddings: Float[np.ndarray, "masks hidden"]

    @classmethod
    def build(
        cls, frames: FrameSequence, frame_index: int, lifter: FrameLifter, detections: Sequence[Detection]
    ) -> Self:
        """The masks of `detections` must have one resolution."""
        frame, conventions = lifter.register_frame(frames, frame_index), lifter.conventions
        world_from_camera = conventions.convert_pose(frame.depth_frame.recorded_pose)
        rotation = (lifter.file_frame.rotation @ world_from_camera[:, :3]).T
        position = lifter.file_frame.convert_points_from_file(world_from_camera[:, 3])
        masks = np.stack([detection.mask for detection in detections], -1) if detections else np.zeros((1, 1, 0), bool)
        return cls(
            frame_index=frame_index,
            quarter_turns=lifter.count_quarter_turns(frames, frame_index),
            points=downsample_by_voxel(frame.colored_points[frame.is_in_image]),
            camera_from_scene=np.column_stack([rotation, -rotation @ position]),
            depth=(conventions.depth_factor * frame.depth_frame.points_in_camera[..., 2]).astype(np.float32),
            depth_camera=frame.depth_frame.camera,
            color_from_depth_translation=np.array(frames.color_from_depth_translation),
            mask_camera=frames.get_color_camera(frame_index).scale_to_resolution(masks.shape[1], masks.shape[0]),
            packed_masks=np.packbits(masks, -1, bitorder="little"),
            embeddings=np.array([detection.embedding for detection in detections]),
        )

    @property
    def mask_count(self) -> int:
        return len(self.embeddings)

    def get_mask(self, mask_index: int) -> Bool[np.ndarray, "height width"]:
        return self.packed_masks[..., mask_index // 8] & (1 << mask_index % 8) > 0

    def compute_depths(self, points: Float[np.ndarray, "points channels"]) -> Float[np.ndarray, " points"]:
        return transform_to_camera(points[:, :3], self.camera_from_scene)[2]

    def sample_masks(
        self, points: Float[np.ndarray, "points 3"]
    ) -> tuple[Int[np.ndarray, " visible"], Bool[np.ndarray, "masks visible"]]:
        """Return the indices of the `points` that this frame shows, and whether each mask contains each of those."""
        camera_points = transform_to_camera(points, self.camera_from_scene)
        indices = find_visible_points(camera_points, self.depth, self.depth_camera, _DEPTH_TOLERANCE)
        color_points = camera_points[:, indices] + self.color_from_depth_translation[:, None]
        columns, rows, is_in_image = self.mask_camera.project_points(color_points)
        pixels = self.packed_masks[(rows[is_in_image] + 0.5).astype(int), (columns[is_in_image] + 0.5).astype(int)]
        return indices[is_in_image], np.unpackbits(pixels, 1, self.mask_count, bitorder="little").T > 0
