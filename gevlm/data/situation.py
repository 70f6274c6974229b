"""The pose of a speaker in a room, and the directions of objects from that pose."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from gevlm.data.spatial_relations import SpatialRelations
from gevlm.geometry.boxes import compute_aligned_sizes, rotate_about_z

SIDES = ("ahead", "left", "behind", "right")  # counterclockwise, 90 degrees apart
SEAT_LABELS = ("chair", "couch", "sofa", "bed", "stool", "bench", "ottoman", "toilet", "seat")  # label suffixes
_STANDING_DISTANCE = 0.3  # meters from the anchor object


def split_situation(text: str) -> tuple[str | None, str]:
    """Split `I am at the desk. What is behind me?` into `(situation, question)`. The situation is None if absent."""
    match = re.fullmatch(r"((?:I am|I'm|I stand|I sit)\b[^.?]*\.)\s+(\S.*)", text, re.IGNORECASE | re.DOTALL)
    return (match[1], match[2]) if match and any(map(str.isalnum, match[2])) else (None, text)


@dataclass(frozen=True)
class SpeakerPose:
    """A speaker's position and heading in the room frame."""

    relations: SpatialRelations
    room_position: Float[np.ndarray, "3"]
    room_heading: float  # radians
    seat_index: int | None  # the object that the speaker sits on

    @classmethod
    def from_situation(
        cls,
        relations: SpatialRelations,
        anchor_index: int | None,
        heading: float,
        position: tuple[float, ...] | None = None,
    ) -> Self:
        """Locate the speaker from `position` if it is set, else from `anchor_index`, else at the room's center.

        Args:
            relations: The scene's spatial relations.
            anchor_index: The object that the speaker sits on, if it is a seat, or stands facing.
            heading: The heading in the scene frame, in radians.
            position: The position in the scene frame.
        """
        room, room_heading = relations.room, heading - relations.room.yaw_in_scene
        if position:
            room_position = room.transform_to_room(np.array(position))
            nearest_index = find_anchor_object(relations, np.array(position))
            is_seat = relations.labels[nearest_index].endswith(SEAT_LABELS)
            is_seated = is_seat and not room.compute_horizontal_gaps(room_position)[nearest_index]
            return cls(relations, room_position, room_heading, seat_index=nearest_index if is_seated else None)
        if anchor_index is None:
            return cls(relations, np.zeros(3), room_heading, seat_index=None)
        if relations.labels[anchor_index].endswith(SEAT_LABELS):
            return cls(relations, room.centers[anchor_index], room_heading, seat_index=anchor_index)
        anchor_depth = compute_aligned_sizes(room.sizes, room.yaws - room_heading)[anchor_index, 0]
        offset_to_anchor = rotate_about_z(np.array([anchor_depth / 2 + _STANDING_DISTANCE, 0, 0]), room_heading)
        room_position = room.centers[anchor_index] - offset_to_anchor
        room_position[:2] = room_position[:2].clip(-room.half_extent, room.half_extent)
        return cls(relations, room_position, room_heading, seat_index=None)

    @property
    def heading(self) -> float:
        """The heading in the scene frame, in radians."""
        return self.room_heading + self.relations.room.yaw_in_scene

    @cached_property
    def bearings(self) -> Float[np.ndarray, " objects"]:
        """The angle of each object in radians from straight ahead, positive to the left."""
        return self.relations.compute_view_offsets(self.room_position, self.room_heading).bearings

    @cached_property
    def side_indices(self) -> Int[np.ndarray, " objects"]:
        """The index in `SIDES` of each object, or -1 for the speaker's seat."""
        side_indices = np.round(self.bearings / (np.pi / 2)).astype(int) % 4
        return np.where(np.arange(len(side_indices)) == self.seat_index, -1, side_indices)

    @cached_property
    def gaps(self) -> Float[np.ndarray, " objects"]:
        """The horizontal distance from the speaker to each box, in meters."""
        return self.relations.room.compute_horizontal_gaps(self.room_position)

    def find_prominent_object(self, side_index: int) -> int | None:
        """Return the index of the object on `SIDES[side_index]` that ranks best by size, distance and bearing."""
        alignment = np.cos(self.bearings - side_index * np.pi / 2).clip(min=0) ** 3
        weights = (self.side_indices == side_index) * self.relations.prominence * alignment * np.exp(-self.gaps / 0.8)
        return int(weights.argmax()) if weights.any() else None


def find_anchor_object(relations: SpatialRelations, position: Float[np.ndarray, " coordinates"]) -> int:
    """Return the index of the object that a speaker at `position`, in the scene frame, is on or closest to."""
    room, room_position = relations.room, relations.room.transform_to_room(position)
    center_distances = np.linalg.norm((room.centers - room_position)[:, :2], axis=1)
    costs = room.compute_horizontal_gaps(room_position) + 0.4 * center_distances - 0.3 * relations.prominence
    return int(np.argmin(costs + 9 * ~relations.is_describable))
