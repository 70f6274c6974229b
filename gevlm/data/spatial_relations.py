"""The definitions of spatial relations between the boxes of a scene.

Text generators, the evidence of the generation head and the rule-based annotator all use these definitions. Lengths
are in meters, and positions and headings are in the room frame. In a matrix, entry [i, j] states the relation of
object i to landmark j: `is_on[i, j]` means that i is on j.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from gevlm.data.scene import Scene
from gevlm.geometry.boxes import compute_aligned_sizes, compute_axis_overlaps, rotate_about_z
from gevlm.text.labels import STRUCTURAL_LABELS, is_same_category, normalize_label

type ObjectMask = Bool[np.ndarray, " objects"]
type RelationMask = Bool[np.ndarray, "objects landmarks"]

NEIGHBOR_RELATIONS = ("on", "under", "above", "next to", "near")
TABLE_NOUNS = ("table", "desk", "counter")
SEAT_NOUNS = ("chair", "stool")
MAX_NEXT_TO_GAP = 0.35
_MAX_NEAR_GAP = 0.9
_MAX_SEAT_TO_TABLE_GAP = 0.4
_MAX_DIRECTIONAL_GAP = 1.1
_MAX_BETWEEN_GAP = 1.2
_MAX_BETWEEN_COSINE = -0.7  # of the angle at the object between its two landmarks
_MAX_FLOOR_GAP = 0.15
_MAX_WALL_GAP = 0.25
_UNDESCRIBABLE_LABELS = STRUCTURAL_LABELS | {"object", "doorframe"}


@dataclass(frozen=True, kw_only=True)
class ViewOffsets:
    """The horizontal offsets of the box centers from a viewer, along the viewer's axes."""

    ahead: Float[np.ndarray, " objects"]
    left: Float[np.ndarray, " objects"]

    @property
    def bearings(self) -> Float[np.ndarray, " objects"]:
        """The angles in radians from straight ahead, positive to the left."""
        return np.arctan2(self.left, self.ahead)

    @property
    def distances(self) -> Float[np.ndarray, " objects"]:
        return np.hypot(self.ahead, self.left)


class SpatialRelations:
    """The pairwise geometry of `scene`.

    Attributes:
        labels: The normalized labels.
        same_category: Whether two labels share a name. The diagonal is True.
        is_other: False on the diagonal and True elsewhere.
        is_describable: Whether each object can be a target or a landmark.
        gaps: The distance between the surfaces of two boxes, which is 0 if they intersect.
        center_distances: The distance between the centers of two boxes.
        is_over: Whether the object is higher than the landmark, and their footprints overlap or nearly touch.
        is_on: Whether the object rests on or in the landmark.
        is_under: Whether the object is below the landmark without supporting it, or on the floor beneath its top.
        is_beside: Whether neither box is on or over the other, and the object is not inside the landmark's footprint.
        salience: The weight of each object as a landmark, which is high for large objects with a rare label.
        prominence: The weight of each object in answers, which is high for large objects with a high detector score.
    """

    def __init__(self, scene: Scene) -> None:
        self.scene, self.room = scene, scene.room_frame
        self.labels = [normalize_label(label) for label in scene.labels]
        unique_labels = sorted(set(self.labels))
        label_indices = np.array([unique_labels.index(label) for label in self.labels])
        label_matches = np.array([[is_same_category(a, b) for b in unique_labels] for a in unique_labels])
        self.same_category = label_matches[label_indices][:, label_indices]
        self.is_other = ~np.eye(len(scene), dtype=bool)
        self.is_describable = np.array([label not in _UNDESCRIBABLE_LABELS for label in self.labels])

        centers, extents = self.room.centers, self.room.extents
        overlaps = compute_axis_overlaps(centers[:, None], extents[:, None], centers, extents)
        self.gaps = np.linalg.norm(overlaps.clip(max=0), axis=-1)
        self.center_distances = np.linalg.norm(centers[:, None] - centers, axis=-1)
        bottoms = self.bottom_heights = centers[:, 2] - extents[:, 2] / 2
        tops = self.top_heights = centers[:, 2] + extents[:, 2] / 2

        areas = extents[:, :2].prod(1).clip(min=1e-3)
        coverage = overlaps[..., :2].clip(min=0).prod(-1) / areas[:, None]  # of the object's footprint
        footprints_meet = (overlaps[..., :2].min(-1) > -0.1) & (overlaps[..., :2].max(-1) > 0.1)
        is_higher = (centers[:, None, 2] > centers[:, 2] + 0.15) & (tops[:, None] > tops - 0.1)
        self.is_over = footprints_meet & is_higher & (bottoms[:, None] > centers[:, 2])
        is_at_resting_height = (bottoms[:, None] < tops + 0.1) & (bottoms[:, None] > bottoms + 0.2)
        self.is_on = (coverage > 0.6) & is_at_resting_height & (areas[:, None] < areas)
        is_on_floor_below = (coverage > 0.6) & (tops[:, None] < tops) & (bottoms[:, None] < _MAX_FLOOR_GAP)
        self.is_under = (self.is_over.T & ~self.is_on.T) | is_on_floor_below
        self.is_beside = ~(self.is_on_or_over | self.is_on_or_over.T) & (coverage < 0.9) & self.is_other

        size_weights = self.is_describable * np.sort(extents)[:, 1:].prod(1).clip(0.02, 1.5) ** 0.5
        self.salience = size_weights / self.same_category.sum(1) ** 0.5
        self.prominence = size_weights * np.nan_to_num(scene.scores, nan=1) ** 2

    @cached_property
    def is_on_or_over(self) -> RelationMask:
        return self.is_on | self.is_over

    @cached_property
    def is_under_or_supporting(self) -> RelationMask:
        return self.is_under | self.is_on.T

    @cached_property
    def is_above(self) -> RelationMask:
        return self.is_over & ~self.is_on

    @cached_property
    def is_next_to(self) -> RelationMask:
        return self.compute_beside_mask(MAX_NEXT_TO_GAP)

    @cached_property
    def is_near(self) -> RelationMask:
        return self.compute_beside_mask(_MAX_NEAR_GAP)

    @cached_property
    def is_at_table(self) -> RelationMask:
        return self.find_objects_named(*TABLE_NOUNS) & (self.gaps < _MAX_SEAT_TO_TABLE_GAP)

    @cached_property
    def is_flanked_by(self) -> RelationMask:
        """Whether the landmark can be one of the two that the object is between."""
        return self.compute_beside_mask(_MAX_BETWEEN_GAP)

    @cached_property
    def is_isolated(self) -> ObjectMask:
        """Whether each object is at least 1 m from every other object of its category."""
        return ~(self.same_category & self.is_other & (self.gaps < 1)).any(1)

    def find_objects_named(self, *head_nouns: str) -> ObjectMask:
        return np.array([label.endswith(head_nouns) for label in self.labels])

    def compute_beside_mask(self, max_gap: float) -> RelationMask:
        return self.is_beside & (self.gaps < max_gap)

    def find_opposite_landmarks(self, object_index: int, landmark_index: int) -> ObjectMask:
        """Return a mask of each j for which the object is between `landmark_index` and j."""
        directions = self._horizontal_directions[object_index]
        return self.is_flanked_by[object_index] & (directions @ directions[landmark_index] < _MAX_BETWEEN_COSINE)

    def find_objects_between(self, first_landmarks: ObjectMask, second_landmarks: ObjectMask) -> ObjectMask:
        """Return a mask of the objects between any of `first_landmarks` and any of `second_landmarks`."""
        directions, is_flanked_by = self._horizontal_directions, self.is_flanked_by
        is_opposite = directions[:, first_landmarks] @ directions[:, second_landmarks].mT < _MAX_BETWEEN_COSINE
        is_close = is_flanked_by[:, first_landmarks, None] & is_flanked_by[:, None, second_landmarks]
        return (is_opposite & is_close).any((1, 2))

    def compute_neighbor_masks(self, object_index: int) -> Bool[np.ndarray, "relations landmarks"]:
        """Return one row for each of `NEIGHBOR_RELATIONS`. The first True row of a landmark names its relation.

        The last two rows are broader than `is_next_to` and `is_near`. Saved models take them as input features.
        """
        is_touching = self.gaps[object_index] < MAX_NEXT_TO_GAP
        vertical = [mask[object_index] for mask in (self.is_on, self.is_under, self.is_over)]
        return np.stack([*vertical, is_touching, self.is_beside[object_index]])

    def compute_horizontal_box_gaps(self, object_index: int) -> Float[np.ndarray, " objects"]:
        """Return the distance in the xy plane from the box at `object_index` to each box."""
        bottoms, tops = self.bottom_heights, self.top_heights
        vertical_gaps = np.maximum(bottoms[object_index] - tops, bottoms - tops[object_index]).clip(min=0)
        return np.sqrt((self.gaps[object_index] ** 2 - vertical_gaps**2).clip(min=0))

    def compute_room_location_masks(self) -> dict[str, ObjectMask]:
        """Return the relations of objects to the walls and floor, by name."""
        room, wall_gaps = self.room, self.room.wall_gaps
        is_on_floor, is_at_wall = self.bottom_heights < _MAX_FLOOR_GAP, wall_gaps.min(1) < _MAX_WALL_GAP
        return {
            "in corner": wall_gaps.max(1) < 0.5,
            "in centre": (np.abs(room.centers[:, :2]) < 0.35 * room.half_extent).all(1),
            "against wall": is_on_floor & is_at_wall,
            "on wall": (self.bottom_heights > 0.6) & is_at_wall & ~self.is_on.any(1),
            "on floor": is_on_floor & (self.top_heights < 0.8),
        }

    def compute_view_offsets(self, room_position: Float[np.ndarray, "3"], room_heading: float) -> ViewOffsets:
        """Return the offset of each object from a viewer at `room_position` who faces `room_heading` (radians)."""
        ahead, left, _ = rotate_about_z(self.room.centers - room_position, -room_heading).T
        return ViewOffsets(ahead=ahead, left=left)

    def compute_directional_masks(self, room_heading: float) -> dict[str, RelationMask]:
        """Return "left of", "right of", "in front of" and "behind", for a viewer who faces `room_heading`."""
        offsets = self.compute_view_offsets(np.zeros(3), room_heading)
        ahead, left = offsets.ahead[:, None] - offsets.ahead, offsets.left[:, None] - offsets.left
        depths, widths, _ = compute_aligned_sizes(self.room.sizes, self.room.yaws - room_heading).T
        is_close = self.compute_beside_mask(_MAX_DIRECTIONAL_GAP)
        is_lateral = is_close & (np.abs(left) > widths / 2) & (np.abs(left) > np.abs(ahead) - depths / 2)
        is_in_line = is_close & (np.abs(ahead) > depths / 2) & (np.abs(left) < (widths[:, None] + widths) / 2)
        is_in_line &= ~is_lateral
        return {
            "left of": is_lateral & (left > 0.1),
            "right of": is_lateral & (left < -0.1),
            "in front of": is_in_line & (ahead < -0.1),
            "behind": is_in_line & (ahead > 0.1),
        }

    def compute_landmark_end_masks(self, room_heading: float) -> dict[str, RelationMask]:
        """Return "left side" and "right side": the object is at that end of a wider landmark, facing `room_heading`."""
        offsets = self.compute_view_offsets(np.zeros(3), room_heading)
        left = offsets.left[:, None] - offsets.left
        widths = compute_aligned_sizes(self.room.sizes, self.room.yaws - room_heading)[:, 1]
        is_attached = (self.gaps < 0.25) & (widths[:, None] < 0.7 * widths)
        return {"left side": is_attached & (left > 0.2 * widths), "right side": is_attached & (left < -0.2 * widths)}

    @cached_property
    def _horizontal_directions(self) -> Float[np.ndarray, "objects landmarks 2"]:
        """The unit vectors in the xy plane from each object to each landmark."""
        offsets = self.room.centers[:, :2] - self.room.centers[:, None, :2]
        return offsets / np.linalg.norm(offsets, axis=-1, keepdims=True).clip(min=1e-6)
