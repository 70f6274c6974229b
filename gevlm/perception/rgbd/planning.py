"""What an import decides before any model runs: its frames, and the transform from the recording to the scene."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from gevlm.data.coordinate_frame import FileFrame, UpAxis
from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError, Option
from gevlm.perception.rgbd.config import MAX_FRAMES, RgbdConfig
from gevlm.perception.rgbd.frame_selection import FrameScreener, select_frames
from gevlm.perception.rgbd.observations import FrameLifter
from gevlm.perception.rgbd.posed_frames import RecordingConventions, read_depth_frame
from gevlm.perception.rgbd.up_direction import estimate_file_frame
from gevlm.perception.rgbd.validation import validate_conventions

_MAX_VALIDATION_FRAMES = 24
_FLOOR_QUANTILE = 0.02  # of the points' heights


@dataclass(frozen=True, kw_only=True)
class LiftingPlan:
    frame_indices: list[int]
    frame_groups: list[list[int]]  # the argument of the next `plan_lifting` for this recording
    lifter: FrameLifter
    notes: list[str]


def plan_lifting(frames: FrameSequence, config: RgbdConfig, frame_groups: Sequence[Sequence[int]] = ()) -> LiftingPlan:
    """Validate the conventions in `config`, estimate the up direction and the floor height, and select frames.

    Args:
        frame_groups: The frame numbers that were new at each earlier import. Their selection does not change.
    """
    index_groups, screener = _group_tracked_frames(frames, frame_groups), FrameScreener(frames=frames)
    candidate_groups = [screener.sample_usable_indices(group, config.frames) for group in index_groups]
    if not (candidates := sorted(chain(*candidate_groups))):
        no_depth_message = f"{frames.source}: no frame with a pose has depth, such as depth/0.png"
        raise InputError(screener.read_errors[0] if screener.read_errors else no_depth_message)
    lifter = _estimate_lifter(frames, candidates[:: math.ceil(len(candidates) / _MAX_VALIDATION_FRAMES)], config)
    frame_indices = select_frames(frames, lifter.conventions, candidate_groups, config.frames)
    if len(frame_indices) > MAX_FRAMES:
        raise InputError(
            f"{frames.source}: with the frames of earlier imports, the scene would have over {MAX_FRAMES:,} frames",
            hint=["pass a lower ", Option("frames"), ", or start again after `gevlm remove`"],
        )
    return LiftingPlan(
        frame_indices=frame_indices,
        frame_groups=[[frames.frame_numbers[index] for index in group] for group in index_groups],
        lifter=lifter,
        notes=[*frames.notes, *screener.describe_skipped_frames(), *_describe_file_frame(lifter.file_frame, config.up)],
    )


def _group_tracked_frames(frames: FrameSequence, frame_groups: Sequence[Sequence[int]]) -> list[list[int]]:
    """Return the indices of the frames with a pose in each of `frame_groups`, and then those in none of them."""
    if not len(tracked_indices := frames.get_tracked_indices()):
        raise InputError(
            f"{frames.source}: no frame has a pose",
            hint="each needs a rigid transform, such as a 4 x 4 matrix in pose/N.txt",
        )
    group_by_number = {number: index for index, group in enumerate(frame_groups) for number in group}
    index_groups: list[list[int]] = [[] for _ in range(len(frame_groups) + 1)]
    for index in tracked_indices.tolist():
        index_groups[group_by_number.get(frames.frame_numbers[index], -1)].append(index)
    return list(filter(None, index_groups))


def _estimate_lifter(frames: FrameSequence, frame_indices: Sequence[int], config: RgbdConfig) -> FrameLifter:
    depth_frames = [frame for index in frame_indices if (frame := read_depth_frame(frames, index))]
    depth_scale = config.depth_scale or frames.depth_scale
    conventions = RecordingConventions(
        pose_direction=config.poses,
        camera_axes=config.camera_axes or frames.camera_axes,
        depth_factor=frames.depth_scale / depth_scale,
    )
    if config.checks:
        validate_conventions(depth_frames, conventions, depth_scale, frames.source)
    if config.up and not config.checks:
        file_frame = FileFrame(up=config.up)
    else:
        file_frame = estimate_file_frame(depth_frames, conventions, config.up, frames.source)
    lifter = FrameLifter(conventions=conventions, file_frame=file_frame)
    heights = np.concatenate([lifter.transform_to_scene(frame)[frame.has_depth, 2] for frame in depth_frames])
    return replace(lifter, floor_height=float(np.quantile(heights, _FLOOR_QUANTILE)))


def _describe_file_frame(file_frame: FileFrame, declared_up: UpAxis | None) -> list[str]:
    if file_frame.up_vector is None:
        return [] if declared_up else [f"the world has {file_frame.up} up, and answers are in its axes"]
    vector = ", ".join(f"{value:z.3f}" for value in file_frame.up_vector)
    return [
        f"the world's up direction is ({vector}), {math.degrees(file_frame.tilt):.0f}° from {file_frame.up}; "
        "the scene was levelled, and answers are in the world's axes"
    ]
