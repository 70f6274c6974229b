"""Selection of the frames that cover a recording's surfaces best."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.perception.rgbd.posed_frames import RecordingConventions, read_depth_frame
from gevlm.perception.rgbd.voxels import voxelize_points

_MIN_CANDIDATE_COUNT = 300  # evenly spaced frames, among which coverage selects
_VOXEL_SIZE = 0.15  # in meters
_PIXEL_STRIDE = 37  # a prime, so that the sampled pixels do not form columns
_FIRST_VIEW_GAIN = 0.7  # relative to the second view, without which fusion drops a mask
_MIN_BASELINE = 0.4  # in meters; the gain of a frame that is nearer to a selected one is reduced
_MAX_VIEWS_PER_VOXEL = 30  # bounds the cost of fusion, which is quadratic in the views of a surface
_MIN_UNSATURATED_FRACTION = 0.05  # of a frame's pixels, whose voxels have fewer views than that


@dataclass(kw_only=True)
class FrameScreener:
    """Finds usable frames, and records why the others are not."""

    frames: FrameSequence
    read_errors: list[str] = field(default_factory=list)
    no_depth_count: int = 0

    def sample_usable_indices(self, frame_indices: Sequence[int], max_count: int) -> list[int]:
        """Split `frame_indices` into segments, and return the first usable frame of each."""
        segments = np.array_split(np.array(frame_indices, int), max(max_count, _MIN_CANDIDATE_COUNT))
        return [
            index
            for segment in segments
            if (index := next(filter(self._is_usable, segment.tolist()), None)) is not None
        ]

    def describe_skipped_frames(self) -> list[str]:
        notes = [self.frames.corruption_message] if self.frames.corruption_message else []
        no_pose_count = len(self.frames.poses) - len(self.frames.get_tracked_indices())
        skipped_counts = {"no pose": no_pose_count, "no depth": self.no_depth_count}
        notes += [f"skipped {count:,} frames with {cause}" for cause, count in skipped_counts.items() if count]
        if self.read_errors:
            notes.append(f"skipped {len(self.read_errors):,} unreadable frames, the first being {self.read_errors[0]}")
        return notes

    def _is_usable(self, frame_index: int) -> bool:
        try:
            has_depth = read_depth_frame(self.frames, frame_index) is not None
            self.frames.read_color(frame_index)  # verifies that it decodes
        except InputError as error:
            self.read_errors.append(str(error))
            return False
        self.no_depth_count += not has_depth
        return has_depth


def select_frames(
    frames: FrameSequence, conventions: RecordingConventions, candidate_groups: Sequence[Sequence[int]], max_count: int
) -> list[int]:
    """Greedily select up to `max_count` frames of each group, given those of the earlier groups.

    A frame's gain is its pixels' sum of depth / views, where views counts the selected frames that show the pixel's
    voxel. Weighting by depth lies between counting pixels, which favors close-ups, and counting area, which favors
    distant views.
    """
    candidates = [index for group in candidate_groups for index in group]
    weights = _compute_voxel_weights(frames, conventions, candidates)
    view_counts, total_weights = np.zeros(weights.shape[1]), weights.sum(1)
    # Each pose is a position and a viewing direction, so a radian of rotation counts as about a meter.
    poses = np.array([conventions.convert_pose(frames.poses[index])[:, 2:].ravel() for index in candidates])
    pose_distances = np.full(len(candidates), np.inf)  # to the nearest selected frame
    selected_rows, start = list[int](), 0
    for group in candidate_groups:
        group_weights, is_available = weights[start : start + len(group)], np.ones(len(group), bool)
        for _ in range(max_count):
            is_unsaturated = view_counts < _MAX_VIEWS_PER_VOXEL
            min_weights = _MIN_UNSATURATED_FRACTION * total_weights[start : start + len(group)]
            is_available &= group_weights @ is_unsaturated >= min_weights
            if not is_available.any():
                break
            gains = group_weights @ np.where(view_counts, is_unsaturated / view_counts.clip(min=1), _FIRST_VIEW_GAIN)
            novelties = (pose_distances[start : start + len(group)] / _MIN_BASELINE).clip(max=1)
            row = int(np.where(is_available, gains * novelties, -1).argmax())
            pose_distances = np.minimum(pose_distances, np.linalg.norm(poses - poses[start + row], axis=1))
            is_available[row] = False
            view_counts[group_weights[[row]].indices] += 1
            selected_rows.append(start + row)
        start += len(group)
    return sorted(candidates[row] for row in selected_rows)


def _compute_voxel_weights(
    frames: FrameSequence, conventions: RecordingConventions, frame_indices: Sequence[int]
) -> csr_array:
    """Return a [frames, voxels] matrix with the summed depth of the pixels in each voxel."""
    point_sets: list[Float[np.ndarray, "points 4"]] = []  # XYZ and depth
    for frame_index in frame_indices:
        frame = read_depth_frame(frames, frame_index)
        assert frame is not None
        points = np.concatenate([frame.transform_to_world(conventions), frame.points_in_camera[..., 2:]], -1)
        point_sets.append(points[frame.has_depth][::_PIXEL_STRIDE].copy())
    points = np.concatenate(point_sets)
    rows: Int[np.ndarray, " points"] = np.repeat(np.arange(len(point_sets)), list(map(len, point_sets)))
    return csr_array((points[:, 3], (rows, voxelize_points(points, _VOXEL_SIZE).voxel_indices)))
