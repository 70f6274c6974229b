"""`SpeakerRoom`: the spatial relations of a scene, with the conventions that speakers add to them."""

import math
from functools import cached_property

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import SEAT_NOUNS, TABLE_NOUNS, ObjectMask, RelationMask, SpatialRelations
from gevlm.geometry.boxes import compute_axis_overlaps
from gevlm.synthetic.free_form.colors import compute_color_log_probs

type ObjectValues = Float[np.ndarray, " objects"]

_RIGHT_ANGLE = math.pi / 2
# Factors on the salience, for landmarks that speakers mention more often than their size suggests.
_SALIENCE_FACTORS = {"door": 2.5, "doors": 2.5, "window": 2.5, "sink": 3, "toilet": 2.5, "tv": 2.5, "bed": 1.5}


class SpeakerRoom(SpatialRelations):
    """Headings are in the room frame, in radians.

    Args:
        scene: The boxes.
        scene_facing_headings: The direction of each object's front in the scene frame, or NaN if it has none.

    Attributes:
        same_label: Whether two normalized labels are equal. The diagonal is True.
        horizontal_gaps: The distance between the footprints of two boxes.
        front_view_headings: The heading, along an axis of the room, of a speaker who looks at each object.
    """

    def __init__(self, scene: Scene, scene_facing_headings: ObjectValues) -> None:
        super().__init__(scene)
        room, labels = self.room, np.array(self.labels)
        self.same_label: RelationMask = labels[:, None] == labels
        self.salience = self.salience * np.array([_SALIENCE_FACTORS.get(label, 1) for label in self.labels])
        self.facing_headings: ObjectValues = scene_facing_headings - room.yaw_in_scene
        self.positions, self.wall_gaps = room.centers[:, :2], room.wall_gaps
        self.color_log_probs = compute_color_log_probs(scene.colors)
        self.is_table, self.is_seat = self.find_objects_named(*TABLE_NOUNS), self.find_objects_named(*SEAT_NOUNS)
        overlaps = compute_axis_overlaps(room.centers[:, None], room.extents[:, None], room.centers, room.extents)
        self.horizontal_gaps = np.linalg.norm(overlaps[..., :2].clip(max=0), axis=-1)

        wall_axes = (self.wall_gaps + 0.4 * room.extents[:, :2]).argmin(1)
        is_negative = self.positions[np.arange(len(scene)), wall_axes] < 0
        self.wall_indices = wall_axes + 2 * is_negative  # of the wall behind each object: +x, +y, -x or -y
        self.is_at_wall: ObjectMask = self.wall_gaps[np.arange(len(scene)), wall_axes] < 0.45
        # Speakers see chairs and tables from the room's interior, whichever way those face.
        has_front = np.isfinite(self.facing_headings) & ~self.is_seat & ~self.find_objects_named("table")
        front_indices = np.round(np.nan_to_num(self.facing_headings) / _RIGHT_ANGLE + 2) % 4
        self.front_view_headings: ObjectValues = np.where(has_front, front_indices, self.wall_indices) * _RIGHT_ANGLE

    @cached_property
    def location_masks(self) -> dict[str, ObjectMask]:
        return self.compute_room_location_masks()

    @cached_property
    def is_loosely_above(self) -> RelationMask:
        """Whether the object is entirely higher than the landmark and within 0.25 m of its footprint."""
        is_higher = self.bottom_heights[:, None] > self.top_heights - 0.05
        return self.is_above | (is_higher & (self.horizontal_gaps < 0.25) & ~self.is_on & (self.gaps > 0.12))

    @cached_property
    def distances(self) -> Float[np.ndarray, "objects landmarks"]:
        """The perceived distance: mostly the gap between two boxes, and partly the distance between their centers."""
        return 0.4 * self.gaps + 0.3 * self.horizontal_gaps + 0.3 * self.center_distances

    @cached_property
    def is_loosely_on(self) -> RelationMask:
        """Whether the object is on the landmark, or smaller and touching it from above."""
        areas = self.room.extents[:, :2].prod(1)
        return self.is_on | (self.is_over & (self.gaps < 0.06) & (areas[:, None] < 0.6 * areas))

    @cached_property
    def is_loosely_under(self) -> RelationMask:
        """Also true of an object that is partly under a table or bed, and of the furniture that holds a sink."""
        is_lower = (self.top_heights[:, None] < self.top_heights) & (self.bottom_heights[:, None] < 0.3)
        is_tucked = is_lower & (self.horizontal_gaps == 0) & (self.is_table | self.find_objects_named("bed"))
        holds_sink = (self.gaps < 0.1) & is_lower & self.find_objects_named("sink")
        return self.is_under | self.is_loosely_above.T | (is_tucked & ~self.is_on) | holds_sink

    @cached_property
    def local_wall_gaps(self) -> Float[np.ndarray, "objects 2"]:
        """`wall_gaps`, reduced where a wall box that is perpendicular to the axis is closer, as in an alcove."""
        is_wall, normal_axes = self.find_objects_named("wall"), self.room.extents[:, :2].argmin(1)
        gaps = [self.horizontal_gaps[:, is_wall & (normal_axes == axis)].min(1, initial=np.inf) for axis in (0, 1)]
        return np.minimum(self.wall_gaps, np.stack(gaps, 1))

    @cached_property
    def corner_distances(self) -> ObjectValues:
        wall_gaps = (2 * self.local_wall_gaps + self.wall_gaps) / 3
        return np.linalg.norm(wall_gaps + self.room.extents[:, :2] / 4, axis=1)
