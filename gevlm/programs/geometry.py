"""Measurements of boxes, and the relations that a program can test, in meters and in the room frame.

The thresholds accept whatever a speaker could mean. Those of `data/spatial_relations.py` are stricter, because
generated text must be beyond doubt, and they are computed for every pair of a scene.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from gevlm.geometry.boxes import compute_axis_overlaps, rotate_about_z
from gevlm.geometry.room_frame import RoomFrame

type Indices = Int[np.ndarray, " selected"]
type PairMask = Bool[np.ndarray, "objects landmarks"]
type PairValues = Float[np.ndarray, "objects landmarks"]

MAX_DIRECTION_ANGLE = np.radians(75)
_MAX_NEAR_GAP = 1.2
_MIN_FAR_GAP = 2.0
_CONTACT_TOLERANCE = 0.1
_MAX_OVERHANG_GAP = 0.25  # a mirror on the wall is above the sink, although their footprints may not overlap
_MAX_DIRECTIONAL_GAP = 3.0
_MAX_LENIENT_CONTACT_GAP = 0.3
_MAX_LENIENT_NEAR_GAP = 2.0
_MAX_THIN_SIZE = 0.2
_MAX_BETWEEN_COSINE = -0.6  # of the angle at the object between its two landmarks


def measure_boxes(room: RoomFrame, dimension: str) -> Float[np.ndarray, " objects"]:
    """Return one dimension of each box. Boxes have no front, so width and length are both the longer side."""
    match dimension:
        case "height":
            return room.sizes[:, 2]
        case "width" | "length":
            return room.sizes[:, :2].max(1)
        case "volume":
            return room.sizes.prod(1)
        case "elevation":
            return room.centers[:, 2]
    raise ValueError(f"unknown dimension {dimension!r}")


def compute_direction_angles(offsets: Float[np.ndarray, "*shape 3"], heading: float, direction: str) -> np.ndarray:
    """Return the horizontal angle between each of `offsets` and `direction`, for a viewer who faces `heading`."""
    ahead, left, _ = np.moveaxis(rotate_about_z(offsets, -heading), -1, 0)
    component = {"front": ahead, "behind": -ahead, "left": left, "right": -left}[direction]
    return np.arccos((component / np.hypot(ahead, left).clip(min=1e-9)).clip(-1, 1))


@dataclass(frozen=True)
class BoxPairs:
    """The relations of each of `object_indices` to each of `landmark_indices`. No box is related to itself."""

    room: RoomFrame
    object_indices: Indices
    landmark_indices: Indices

    @cached_property
    def is_distinct(self) -> PairMask:
        return self.object_indices[:, None] != self.landmark_indices

    @cached_property
    def offsets(self) -> Float[np.ndarray, "objects landmarks 3"]:
        return self.room.centers[self.object_indices, None] - self.room.centers[self.landmark_indices]

    @cached_property
    def center_distances(self) -> PairValues:
        return np.linalg.norm(self.offsets, axis=-1)

    @cached_property
    def gaps(self) -> PairValues:
        """The distances between the surfaces of the boxes."""
        return np.linalg.norm(self._overlaps.clip(max=0), axis=-1)

    def compute_relation_mask(self, relation: str) -> PairMask:
        """Evaluate a relation that is independent of the viewpoint."""
        match relation:
            case "on":
                mask = self._is_on
            case "in":
                mask = self._is_on | (self._overlaps > self.room.extents[self.object_indices, None] / 2).all(-1)
            case "above":
                mask = self._is_over
            case "under":
                mask = self._transposed._is_over.T | (self._is_covered & ~self._is_on & (self.offsets[..., 2] < 0))
            case "supports" | "contains":
                mask = self._transposed.compute_relation_mask("on" if relation == "supports" else "in").T
            case "near":
                mask = self.gaps < _MAX_NEAR_GAP
            case "far":
                mask = self.gaps > _MIN_FAR_GAP
            case _:
                raise ValueError(f"unknown relation {relation!r}")
        return mask & self.is_distinct

    def compute_lenient_mask(self, relation: str) -> PairMask:
        """Return False only where `relation` cannot hold, even if the boxes of a scan are incomplete or too large."""
        match relation:
            case "on" | "in":  # a picture on a wall may be beside the wall's box
                sizes = self.room.sizes[self.object_indices]
                is_panel = (sizes[:, :2].min(1) < _MAX_THIN_SIZE) & (sizes[:, 2] > _MAX_THIN_SIZE)
                is_aligned = is_panel[:, None] | (self._overlaps[..., :2].min(-1) > 0)
                mask = is_aligned & (self.gaps < _MAX_LENIENT_CONTACT_GAP)
            case "supports" | "contains":
                mask = self._transposed.compute_lenient_mask("on").T
            case "above" | "under":
                is_aligned = self._overlaps[..., :2].min(-1) > -_MAX_LENIENT_CONTACT_GAP
                mask = is_aligned & ((self.offsets[..., 2] > 0) == (relation == "above"))
            case _:
                mask = self.gaps < _MAX_LENIENT_NEAR_GAP
        return mask & self.is_distinct

    def compute_directional_mask(self, direction: str, heading: float) -> PairMask:
        """Evaluate "left", "right", "front" or "behind". In front of a landmark means on the viewer's side of it."""
        direction = {"front": "behind", "behind": "front"}.get(direction, direction)
        angles = compute_direction_angles(self.offsets, heading, direction)
        return (angles < MAX_DIRECTION_ANGLE) & (self.gaps < _MAX_DIRECTIONAL_GAP)

    def compute_between_mask(self, other: BoxPairs, max_cosine: float = _MAX_BETWEEN_COSINE) -> PairMask:
        """Return whether each object is between each landmark and the nearest opposite landmark of `other`."""
        mask = np.zeros(self.gaps.shape, bool)
        for row, (directions, other_directions) in enumerate(zip(self._directions, other._directions, strict=True)):
            nearest = np.argsort(other.gaps[row])[:8]  # keeps the cost linear in the number of pairs
            mask[row] = (directions @ other_directions[nearest].T < max_cosine).any(1)
        return mask

    @cached_property
    def _directions(self) -> Float[np.ndarray, "objects landmarks 2"]:
        offsets = self.offsets[..., :2]
        return offsets / np.linalg.norm(offsets, axis=-1, keepdims=True).clip(min=1e-6)

    @cached_property
    def _transposed(self) -> BoxPairs:
        return BoxPairs(self.room, self.landmark_indices, self.object_indices)

    @cached_property
    def _overlaps(self) -> Float[np.ndarray, "objects landmarks 3"]:
        extents = self.room.extents
        return compute_axis_overlaps(
            self.offsets, extents[self.object_indices, None], np.zeros(3), extents[self.landmark_indices]
        )

    @cached_property
    def _is_covered(self) -> PairMask:
        """Whether most of the object's footprint is inside the landmark's."""
        areas = self.room.extents[self.object_indices, :2].prod(1)
        return self._overlaps[..., :2].clip(min=0).prod(-1) > areas[:, None] / 2

    @cached_property
    def _clearances(self) -> PairValues:
        """The height of the object's bottom above the landmark's top."""
        heights = self.room.extents[:, 2]
        return self.offsets[..., 2] - (heights[self.object_indices, None] + heights[self.landmark_indices]) / 2

    @cached_property
    def _is_on(self) -> PairMask:
        """Includes resting inside the landmark's box, as on the seat of a couch or the middle of a shelf."""
        landmark_heights = self.room.extents[self.landmark_indices, 2]
        min_rise = np.minimum(_CONTACT_TOLERANCE, landmark_heights / 2)
        is_at_resting_height = (self._clearances < _CONTACT_TOLERANCE) & (
            self._clearances + landmark_heights >= min_rise
        )
        is_centered = (np.abs(self.offsets) < self.room.extents[self.landmark_indices] / 2)[..., :2].all(-1)
        is_on_top = is_centered & (np.abs(self._clearances) < _CONTACT_TOLERANCE)
        return is_at_resting_height & (self._is_covered | is_on_top)

    @cached_property
    def _is_over(self) -> PairMask:
        footprint_overlaps = self._overlaps[..., :2]
        is_aligned = (footprint_overlaps.min(-1) > -_MAX_OVERHANG_GAP) & (footprint_overlaps.max(-1) > 0)
        return is_aligned & (self._clearances > -2 * _CONTACT_TOLERANCE) & (self.offsets[..., 2] > 0)
