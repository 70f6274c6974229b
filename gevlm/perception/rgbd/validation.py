"""Detection of a wrong depth scale or pose convention, from the consistency of a recording's frames."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np
from jaxtyping import Float

from gevlm.data.frames import CameraAxes
from gevlm.errors import InputError, Option
from gevlm.perception.rgbd.posed_frames import DepthFrame, PoseDirection, RecordingConventions

MIN_MEDIAN_DEPTH, MAX_MEDIAN_DEPTH = 0.2, 12.0  # in meters
DISABLE_CHECKS = Option("checks", False)
_COMMON_DEPTH_SCALES = (1, 100, 256, 1000, 4000, 5000, 6553.5, 10_000)  # depth map units per meter
_SAMPLES_PER_FRAME = 400
_RELATIVE_DEPTH_TOLERANCE = 0.03
_MIN_BASELINE = 0.3  # in meters, between two cameras
_MIN_IMPROVEMENT_RATIO = 1.4  # of the consistency, for other conventions to be suggested


def validate_conventions(
    frames: Sequence[DepthFrame], conventions: RecordingConventions, depth_scale: float, source: str
) -> None:
    """Raise an `InputError` that suggests options if `frames` are implausible or inconsistent under `conventions`.

    Args:
        frames: A sample of the recording.
        conventions: The conventions to validate.
        depth_scale: The depth map units per meter that `conventions.depth_factor` corresponds to.
        source: The recording's name, for the message.
    """
    scale_by_factor = {conventions.depth_factor * depth_scale / scale: scale for scale in _COMMON_DEPTH_SCALES}
    scale_by_factor[conventions.depth_factor] = depth_scale
    median_depth = float(np.median(np.concatenate([_sample_points(frame)[:, 2] for frame in frames])))
    plausible_factors = [
        factor for factor in scale_by_factor if MIN_MEDIAN_DEPTH <= factor * median_depth <= MAX_MEDIAN_DEPTH
    ]
    if conventions.depth_factor not in plausible_factors:
        best_factor = max(
            plausible_factors,
            key=lambda factor: _compute_consistency(frames, replace(conventions, depth_factor=factor)),
            default=None,
        )
        suggestion = f" and perhaps {scale_by_factor[best_factor]:g}" if best_factor else ""
        raise InputError(
            f"{source}: the median depth would be {conventions.depth_factor * median_depth:.3g} m",
            hint=[
                "set the depth map units per meter with ",
                Option("depth_scale"),
                f", now {depth_scale:g}{suggestion}",
            ],
        )

    alternatives = [
        RecordingConventions(pose_direction=direction, camera_axes=axes, depth_factor=factor)
        for direction, axes, factor in product(get_args(PoseDirection), get_args(CameraAxes), plausible_factors)
    ]
    scores = {alternative: _compute_consistency(frames, alternative) for alternative in alternatives}
    best = max(scores, key=scores.__getitem__)
    if scores[best] > _MIN_IMPROVEMENT_RATIO * scores[conventions] + 0.02:
        changed_options: list[str | Option] = []
        if best.pose_direction != conventions.pose_direction:
            changed_options += [" ", Option("poses", best.pose_direction)]
        if best.camera_axes != conventions.camera_axes:
            changed_options += [" ", Option("camera_axes", best.camera_axes)]
        if best.depth_factor != conventions.depth_factor:
            changed_options += [" ", Option("depth_scale", scale_by_factor[best.depth_factor])]
        raise InputError(
            [f"{source}: the frames are misaligned under the current options, and align with", *changed_options],
            hint=["pass that, or ", DISABLE_CHECKS, " if it is wrong"],
        )
    if len(frames) > 5 and scores[conventions] < 0.01:
        raise InputError(
            f"{source}: no two frames show the same surface. The poses must be in meters and belong to these frames",
            hint=["pass ", DISABLE_CHECKS, " if the frames do not overlap"],
        )


def _sample_points(frame: DepthFrame) -> Float[np.ndarray, "samples 3"]:
    """Return a deterministic sample of the points that have depth, in camera coordinates."""
    points = frame.points_in_camera[frame.has_depth]
    return points[np.random.default_rng(0).integers(len(points), size=_SAMPLES_PER_FRAME)]


def _compute_consistency(frames: Sequence[DepthFrame], conventions: RecordingConventions) -> float:
    """Return the fraction of sampled points whose reprojection matches the depth map of another frame.

    Frames from one position match at any depth scale, so half of the score requires a baseline of `_MIN_BASELINE`.
    """
    poses = np.array([conventions.convert_pose(frame.recorded_pose) for frame in frames])
    sampled_points = conventions.depth_factor * np.array([_sample_points(frame) for frame in frames])
    points_in_world = sampled_points @ poses[..., :3].mT + poses[:, None, :, 3]
    is_matched = np.zeros((2, *sampled_points.shape[:2]), bool)  # by any frame, and by a frame with a baseline
    for frame_index, (frame, pose) in enumerate(zip(frames, poses, strict=True)):
        points_in_camera = (points_in_world - pose[:, 3]) @ pose[:, :3] / conventions.depth_factor
        measured_depths = frame.sample_depth(points_in_camera)
        matches = np.abs(measured_depths - points_in_camera[..., 2]) < _RELATIVE_DEPTH_TOLERANCE * measured_depths
        matches[frame_index] = False
        has_baseline = np.linalg.norm(poses[..., 3] - pose[:, 3], axis=1) > _MIN_BASELINE
        is_matched |= [matches, matches & has_baseline[:, None]]
    return float(is_matched.mean())
