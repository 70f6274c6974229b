"""Retrieval of the frame nearest to a description's camera pose, with its visible objects marked."""

import math
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from gevlm.annotate.candidates import CandidateObjects
from gevlm.annotate.config import AnnotationRecipe
from gevlm.annotate.records import MarkedFrame, RejectionError, RejectionReason
from gevlm.annotate.visual_prompt import marks
from gevlm.annotate.visual_prompt.anchors import PixelsByTag, compute_centroids, compute_interior_anchors
from gevlm.annotate.visual_prompt.resizing import resize_bilinear, resize_supersampled
from gevlm.annotate.vlm import legacy_cache_key
from gevlm.captures.capture import Capture
from gevlm.data.example import Example
from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.geometry.boxes import rotate_about_z
from gevlm.geometry.cameras import make_camera_pose, make_pitched_rotation
from gevlm.geometry.meshes import rasterize_mesh
from gevlm.geometry.pose_retrieval import PoseRetriever
from gevlm.geometry.projection import Camera, find_visible_points, transform_to_camera

MAX_OCCLUDED_VIEWS = 30  # tried for one description, before it is rejected
# Two views are near-duplicates within this distance in meters and this angle between their optical axes.
_DUPLICATE_VIEW_DISTANCE, _DUPLICATE_VIEW_COSINE = 0.15, math.cos(math.radians(8))
_DEFAULT_CAMERA_DISTANCE, _DEFAULT_CAMERA_HEIGHT = 2.2, 1.5  # in meters, for a description without a camera pose


@dataclass(kw_only=True)
class SkippedFrames:
    """The unusable frames of one scene."""

    scene_id: str
    untracked_count: int = 0
    empty_depth_frames: set[int] = field(default_factory=set)
    read_errors: dict[int | None, str] = field(default_factory=dict)  # by frame number; None for the whole recording


@dataclass(frozen=True, kw_only=True)
class FrameLayout:
    marks: list[marks.Mark]
    target_tags: set[int]  # the marked objects with enough visible points to be a target


class FrameSelector:
    """Selects and renders the frames of one scene, and records unusable ones in `skipped_frames`.

    A `pose_index` counts only the frames that have a valid pose.
    """

    def __init__(
        self,
        frames: FrameSequence,
        capture: Capture,
        candidates: CandidateObjects,
        recipe: AnnotationRecipe,
        skipped_frames: SkippedFrames,
        needs_legacy_jpeg: bool = False,
    ) -> None:
        self._frames, self._candidates, self._recipe = frames, candidates, recipe
        self._skipped_frames, self._needs_legacy_jpeg = skipped_frames, needs_legacy_jpeg
        self._frame_indices = frames.get_tracked_indices()
        skipped_frames.untracked_count = len(frames.poses) - len(self._frame_indices)

        world_from_camera = capture.alignment @ frames.poses[self._frame_indices]
        self._camera_from_world = np.linalg.inv(world_from_camera)[:, :3]
        self._camera_positions = world_from_camera[:, :3, 3]
        self._object_points = capture.load_object_points(candidates.scene)
        self._retriever = PoseRetriever(self._object_points.points, self._camera_from_world)
        points_by_object = self._object_points.points[np.concatenate(self._object_points.point_indices)]
        self._points_by_object = np.asfortranarray(points_by_object)  # `transform_to_camera` reads the transpose
        point_counts = [len(indices) for indices in self._object_points.point_indices]
        self._object_end_offsets = np.cumsum(point_counts)
        self._point_count_by_tag = dict(zip(candidates.tag_numbers, point_counts, strict=True))

        self._image_size = marks.compute_image_size(frames.color_camera.width, frames.color_camera.height)
        self._camera = frames.color_camera.scale_to_resolution(*self._image_size)
        self._get_poses_facing_object = cache(self._find_poses_facing_object)
        self._get_layout = lru_cache(1024)(self.compute_layout)
        self._get_rendered_frame = lru_cache(256)(self._render_frame)

    def select_frame(self, example: Example, target_index: int, render: bool) -> MarkedFrame:
        """Return the nearest usable frame for the candidate `target_index`, with its JPEG if `render` is set.

        Raises:
            RejectionError: If no frame is usable.
        """
        pose_count, target_tag = len(self._camera_from_world), self._candidates.tag_numbers[target_index]
        require_visible = self._recipe.require_visible_target
        pose_indices = self._get_poses_facing_object(target_index) if require_visible else np.arange(pose_count)
        query_pose, is_out_of_view = self._get_query_pose(example, target_index), len(pose_indices) < pose_count
        occluded_count = 0
        while len(pose_indices) and occluded_count < MAX_OCCLUDED_VIEWS:
            pose_index = self._retriever.find_nearest_frame(query_pose, pose_indices)
            pose_indices = pose_indices[pose_indices != pose_index]
            if (layout := self._get_layout(pose_index)) is None:
                continue
            if require_visible and target_tag not in layout.target_tags:
                occluded_count += 1
                pose_indices = self._remove_duplicate_views(pose_indices, pose_index)  # occluded in those too
            elif not render:
                return self._create_marked_frame(pose_index, layout)
            elif rendered_frame := self._get_rendered_frame(pose_index):
                return rendered_frame
        is_occluded = occluded_count or is_out_of_view
        raise RejectionError(RejectionReason.TARGET_OCCLUDED if is_occluded else RejectionReason.NO_FRAME)

    def compute_layout(self, pose_index: int) -> FrameLayout | None:
        """Return the marks of the visible objects, or None if the frame is unreadable or has empty depth."""
        pose, refine_marks = self._camera_from_world[pose_index], self._recipe.refine_marks
        try:
            depth = self._frames.read_depth(self._frame_indices[pose_index])
            needs_color = depth is None and refine_marks
            image = resize_bilinear(self._read_image(pose_index), self._image_size) if needs_color else None
        except InputError as error:
            self._skipped_frames.read_errors[self._get_frame_number(pose_index)] = str(error)
            return None
        depth_camera = self._frames.depth_camera
        if depth is None:
            depth_camera = self._camera.scale_to_resolution(self._image_size[0] // 3, self._image_size[1] // 3)
            depth = rasterize_mesh(self._object_points.mesh, pose, depth_camera).depth
        if not depth.any():
            self._skipped_frames.empty_depth_frames.add(self._get_frame_number(pose_index))
            return None

        pixels_by_tag = self._project_visible_points(pose, depth, depth_camera)
        if refine_marks:
            colors_by_tag = dict(zip(self._candidates.tag_numbers, self._candidates.scene.colors, strict=True))
            anchors = compute_interior_anchors(pixels_by_tag, self._image_size, image, colors_by_tag)
        else:
            anchors = compute_centroids(pixels_by_tag)
        object_sizes = {tag_number: np.ptp(pixels, axis=0) for tag_number, pixels in pixels_by_tag.items()}
        frame_marks = marks.layout_marks(anchors, object_sizes, self._image_size)
        target_tags = {
            mark.tag_number
            for mark in frame_marks
            if len(pixels_by_tag[mark.tag_number]) > min(300, self._point_count_by_tag[mark.tag_number] / 7)
        }
        return FrameLayout(marks=frame_marks, target_tags=target_tags)

    def _project_visible_points(
        self, camera_from_world: Float[np.ndarray, "3 4"], depth: Float[np.ndarray, "rows columns"], camera: Camera
    ) -> PixelsByTag:
        """Return the image pixels of the points that pass the depth test. `camera` has the intrinsics of `depth`."""
        points_in_camera = transform_to_camera(self._points_by_object, camera_from_world)
        visible_indices = find_visible_points(points_in_camera, depth, camera)
        columns, rows, in_image = self._camera.project_points(points_in_camera[:, visible_indices])
        # The transpose keeps each coordinate contiguous in memory, which makes NumPy's reductions much faster.
        pixels_by_object = np.split(
            np.stack([columns[in_image], rows[in_image]]).T,
            np.searchsorted(visible_indices[in_image], self._object_end_offsets[:-1]),
        )
        # Where two objects touch, a few points of an occluded one pass the depth test.
        return {
            tag_number: pixels
            for tag_number, pixels in zip(self._candidates.tag_numbers, pixels_by_object, strict=True)
            if len(pixels) > (min(12, self._point_count_by_tag[tag_number] / 4) if self._recipe.refine_marks else 0)
        }

    def _remove_duplicate_views(
        self, pose_indices: Int[np.ndarray, " poses"], reference_index: int
    ) -> Int[np.ndarray, " distinct_poses"]:
        """Return `pose_indices` without the near-duplicates of the pose `reference_index`."""
        positions, optical_axes = self._camera_positions, self._camera_from_world[:, 2, :3]
        distances = np.linalg.norm(positions[pose_indices] - positions[reference_index], axis=1)
        cosines = optical_axes[pose_indices] @ optical_axes[reference_index]
        return pose_indices[(distances >= _DUPLICATE_VIEW_DISTANCE) | (cosines <= _DUPLICATE_VIEW_COSINE)]

    def _get_query_pose(self, example: Example, target_index: int) -> Float[np.ndarray, "3 4"]:
        """Return the description's camera pose, or else a default pose that looks at the target."""
        pose, scene = example.known_pose, self._candidates.scene
        if pose.rotation is not None and pose.position is not None:
            return make_camera_pose(pose.position, pose.rotation)
        x, y, target_height = scene.room_frame.centers[target_index]
        if (heading := pose.heading) is None:
            heading = scene.room_frame.yaw_in_scene + math.atan2(y, x)
        height_above_target = _DEFAULT_CAMERA_HEIGHT - target_height
        offset = rotate_about_z(np.array([-_DEFAULT_CAMERA_DISTANCE, 0, height_above_target]), heading)
        downward_pitch = math.atan2(height_above_target, _DEFAULT_CAMERA_DISTANCE)
        return make_camera_pose(scene.centers[target_index] + offset, make_pitched_rotation(heading, downward_pitch))

    def _find_poses_facing_object(self, object_index: int) -> Int[np.ndarray, " poses"]:
        """Return the poses whose frustum contains part of the object. No frame is read."""
        point_indices = self._object_points.point_indices[object_index]
        sampled_points = self._object_points.points[point_indices[:: len(point_indices) // 16 + 1]]
        points_in_cameras = transform_to_camera(sampled_points, self._camera_from_world).swapaxes(0, 1)
        _, _, in_image = self._camera.project_points(points_in_cameras)
        return np.flatnonzero(in_image.sum(1) > len(sampled_points) // 16)

    def _create_marked_frame(self, pose_index: int, layout: FrameLayout) -> MarkedFrame:
        return MarkedFrame(
            frame_number=self._get_frame_number(pose_index),
            marked_tags=frozenset(mark.tag_number for mark in layout.marks),
            size=self._image_size,
        )

    def _render_frame(self, pose_index: int) -> MarkedFrame | None:
        layout = self._get_layout(pose_index)
        assert layout is not None
        try:
            source_image = self._read_image(pose_index)
            frame_digest = self._frames.compute_color_digest(self._frame_indices[pose_index])
        except InputError as error:
            self._skipped_frames.read_errors[self._get_frame_number(pose_index)] = str(error)
            return None
        image, legacy_jpeg = resize_supersampled(source_image, self._image_size), b""
        marks.draw_marks(image, layout.marks)
        if self._needs_legacy_jpeg:
            legacy_image = resize_bilinear(source_image, self._image_size)
            marks.draw_marks(legacy_image, layout.marks)
            legacy_jpeg = legacy_cache_key.encode_jpeg(legacy_image)
        return replace(
            self._create_marked_frame(pose_index, layout),
            jpeg=marks.encode_jpeg(image),
            digest=marks.compute_marked_frame_digest(frame_digest, self._image_size, layout.marks),
            legacy_jpeg=legacy_jpeg,
        )

    def _read_image(self, pose_index: int) -> Image.Image:
        return self._frames.read_color(self._frame_indices[pose_index])

    def _get_frame_number(self, pose_index: int) -> int:
        return self._frames.frame_numbers[self._frame_indices[pose_index]]
