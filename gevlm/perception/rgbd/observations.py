"""Lifting of one frame's 2D detections to 3D points in the scene's coordinate frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from gevlm.data.coordinate_frame import FileFrame
from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.perception.rgbd.detectors import Detection
from gevlm.perception.rgbd.outliers import select_main_components
from gevlm.perception.rgbd.posed_frames import DepthFrame, RecordingConventions, read_depth_frame
from gevlm.perception.rgbd.voxels import ColoredPoints, downsample_by_voxel
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label

_CONNECTIVITY_VOXEL_SIZE = 0.06  # in meters
_MIN_COMPONENT_RATIO = 0.05
_MIN_POINTS_PER_DETECTION = 6
_MAX_VERTICAL_VIEW_COSINE = 0.95  # the image of a camera that points straight down or up has no upright orientation
_FLOOR_MARGIN = 0.07  # in meters; lower points are removed from a box detection

type _GridMask = Bool[np.ndarray, "rows columns"]  # at the resolution of `DepthFrame`


@dataclass(frozen=True, kw_only=True)
class InstanceObservation:
    """The 3D points of one detection."""

    label: str
    score: float
    is_box: bool
    points: ColoredPoints


@dataclass(frozen=True, kw_only=True)
class FrameObservations:
    instances: list[InstanceObservation]
    all_points: ColoredPoints  # including the background


@dataclass(frozen=True, kw_only=True)
class RegisteredFrame:
    """A depth map's points in the scene's frame, and their projections into the color image."""

    depth_frame: DepthFrame
    colored_points: Float[np.ndarray, "rows columns 6"]
    is_in_image: _GridMask
    neighbor_pixels: list[tuple[Int[np.ndarray, "rows columns"], Int[np.ndarray, "rows columns"]]]  # four per point


@dataclass(frozen=True, kw_only=True)
class FrameLifter:
    """The transform from a recording to its scene."""

    conventions: RecordingConventions
    file_frame: FileFrame
    floor_height: float = 0.0  # in the scene's frame

    def transform_to_scene(self, frame: DepthFrame) -> Float[np.ndarray, "rows columns 3"]:
        return self.file_frame.convert_points_from_file(frame.transform_to_world(self.conventions))

    def count_quarter_turns(self, frames: FrameSequence, frame_index: int) -> int:
        """Return the counterclockwise rotation that makes a frame's image upright."""
        rotation = self.conventions.convert_pose(frames.poses[frame_index])[:, :3]
        x, y, z = (self.file_frame.rotation[2] @ rotation).tolist()
        return 0 if abs(z) > _MAX_VERTICAL_VIEW_COSINE else round(math.atan2(x, -y) / (math.pi / 2)) % 4

    def register_frame(self, frames: FrameSequence, frame_index: int) -> RegisteredFrame:
        if (frame := read_depth_frame(frames, frame_index)) is None:
            raise InputError(f"{frames.source}, frame {frames.frame_numbers[frame_index]}: no depth")
        image = frames.read_color(frame_index)
        color_camera = frames.get_color_camera(frame_index).scale_to_resolution(*image.size)
        color_points = self.conventions.depth_factor * frame.points_in_camera + frames.color_from_depth_translation
        columns, rows, is_in_image = color_camera.project_points(np.moveaxis(color_points, -1, 0))
        top, bottom = ((rows + offset).clip(0, image.height - 1).astype(int) for offset in (0, 1))
        left, right = ((columns + offset).clip(0, image.width - 1).astype(int) for offset in (0, 1))
        return RegisteredFrame(
            depth_frame=frame,
            colored_points=np.concatenate([self.transform_to_scene(frame), np.asarray(image)[top, left]], -1),
            is_in_image=is_in_image & frame.has_depth,
            neighbor_pixels=[(top, left), (top, right), (bottom, left), (bottom, right)],
        )

    def lift_detections(
        self, frames: FrameSequence, frame_index: int, detections: Sequence[Detection]
    ) -> FrameObservations:
        """Return the points of one frame's `detections`, whose masks have the color image's resolution."""
        frame, detections = self.register_frame(frames, frame_index), _remove_duplicate_boxes(detections)
        # A mask must contain all four pixels around a point, or else its boundary would include background points.
        grid_masks = [
            np.all([detection.mask[pixels] for pixels in frame.neighbor_pixels], 0) for detection in detections
        ]
        colored_points, in_image, instances = frame.colored_points, frame.is_in_image, []
        points = colored_points[..., :3]
        for index, (detection, grid_mask) in enumerate(zip(detections, grid_masks, strict=True)):
            is_selected, center_weights = grid_mask & in_image, None
            if detection.is_box:  # the floor is removed since it would connect all objects in the box
                is_selected &= ~_find_occluded_points(index, detections, grid_masks)
                is_selected &= points[..., 2] > self.floor_height + _FLOOR_MARGIN
                center_weights = ndimage.distance_transform_cdt(np.pad(grid_mask, 1))[1:-1, 1:-1][is_selected]
            if is_selected.sum() < _MIN_POINTS_PER_DETECTION:
                continue
            instance_points = colored_points[is_selected]
            if normalize_label(detection.label) not in STRUCTURAL_LABELS:
                # An occluder can split a mask, but only one component of a box is the object.
                min_ratio = 1 if detection.is_box else _MIN_COMPONENT_RATIO
                instance_points = instance_points[
                    select_main_components(points[is_selected], center_weights, _CONNECTIVITY_VOXEL_SIZE, min_ratio)
                ]
            instances.append(
                InstanceObservation(
                    label=detection.label,
                    score=detection.score,
                    is_box=detection.is_box,
                    points=downsample_by_voxel(instance_points),
                )
            )
        return FrameObservations(instances=instances, all_points=downsample_by_voxel(colored_points[in_image]))


def _remove_duplicate_boxes(detections: Sequence[Detection]) -> list[Detection]:
    """Remove each box that mostly overlaps a higher-scoring detection of its label, such as a part or a group."""

    def is_duplicate(detection: Detection, other: Detection) -> bool:
        if not (detection.is_box and detection.label == other.label and detection.score < other.score):
            return False
        return bool((detection.mask & other.mask).sum() > 0.75 * min(detection.mask.sum(), other.mask.sum()))

    return [detection for detection in detections if not any(is_duplicate(detection, other) for other in detections)]


def _find_occluded_points(index: int, detections: Sequence[Detection], grid_masks: Sequence[_GridMask]) -> _GridMask:
    """Return the union of the confident, much smaller detections, which are on or in front of `detections[index]`."""
    max_area = 0.15 * grid_masks[index].sum()
    is_occluded = np.zeros_like(grid_masks[index])
    for other, other_mask in zip(detections, grid_masks, strict=True):
        if other.label != detections[index].label and other.score > 0.7 and other_mask.sum() < max_area:
            is_occluded |= other_mask
    return is_occluded
