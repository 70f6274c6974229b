"""Assignment of RoomPlan's items to its sections, which have a room name and a center but no extent."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from gevlm.data.scene import MAX_COORDINATE
from gevlm.io.table_rows import normalize_column_name

MAX_SECTIONS = 1000
_CANDIDATE_SECTION_COUNT = 8  # the nearest sections of an item, which are tested for occlusion
_COPLANAR_TOLERANCE = 0.01  # meters; a wall does not occlude itself, its doors or its windows


class Section(NamedTuple):
    room: str | None  # None for the label "unidentified"
    center: tuple[float, float]  # x and z
    story: int | None


class PlanItem(NamedTuple):
    """An object or a surface, projected onto the horizontal plane."""

    label: str
    center: tuple[float, float]  # x and z
    length: float
    yaw: float  # radians, from +x towards -z
    story: int | None


def parse_sections(capture: dict[str, Any]) -> list[Section]:
    """Return the top-level `sections` of `capture`, or else those of its `rooms`.

    Raises:
        ValueError: If a section is malformed, or there are more than `MAX_SECTIONS`.
    """
    parents = [capture] if capture.get("sections") else capture.get("rooms") or []
    try:
        sections = [_parse_section(record) for parent in parents for record in parent.get("sections") or []]
    except KeyError, TypeError, ValueError, OverflowError:
        raise ValueError("each item of sections needs a label and a center of 3 numbers") from None
    if len(sections) > MAX_SECTIONS:
        raise ValueError(f"there are {len(sections):,} sections, and the limit is {MAX_SECTIONS:,}")
    return sections


def parse_story(record: dict[str, Any]) -> int | None:
    story = record.get("story")
    return story if isinstance(story, int) else None


def assign_rooms(items: Sequence[PlanItem], sections: Sequence[Section]) -> list[str | None]:
    """Return the room of each of `items`: that of the nearest section on its story that no wall occludes.

    If walls occlude every candidate section, the nearest is used. A floor spans its story, so it has a room only if
    all sections of that story have the same one.
    """
    rooms: list[str | None] = [None] * len(items)
    for story in {item.story for item in items}:
        story_sections = [section for section in sections if _is_same_story(section.story, story)]
        if not story_sections:
            continue
        section_centers = np.array([section.center for section in story_sections])
        walls = _Walls([item for item in items if item.label == "wall" and _is_same_story(item.story, story)])
        has_several_rooms = len({section.room for section in story_sections}) > 1
        for index, item in enumerate(items):
            if item.story == story and not (item.label == "floor" and has_several_rooms):
                rooms[index] = story_sections[_select_section(np.array(item.center), section_centers, walls)].room
    return rooms


class _Walls:
    """Walls as line segments in the horizontal plane."""

    def __init__(self, walls: Sequence[PlanItem]) -> None:
        self._centers = np.reshape([wall.center for wall in walls], (-1, 2))
        self._half_lengths = np.array([wall.length / 2 for wall in walls])
        self._directions = np.reshape([(math.cos(wall.yaw), -math.sin(wall.yaw)) for wall in walls], (-1, 2))

    def find_occluded_points(
        self, origin: Float[np.ndarray, " 2"], points: Float[np.ndarray, "points 2"]
    ) -> Bool[np.ndarray, " points"]:
        """Return whether the segment from `origin` to each of `points` intersects a wall."""
        (cos, sin), all_points = self._directions.T, np.vstack([origin, points])
        x_offsets, z_offsets = (all_points[:, axis, None] - self._centers[:, axis] for axis in range(2))
        tangential, normal = x_offsets * cos + z_offsets * sin, z_offsets * cos - x_offsets * sin
        crosses_line = (normal[0] * normal[1:] < 0) & (np.abs(normal[0]) > _COPLANAR_TOLERANCE)
        fractions = normal[0] / np.where(crosses_line, normal[0] - normal[1:], 1)
        intersections = tangential[0] + fractions * (tangential[1:] - tangential[0])
        return (crosses_line & (np.abs(intersections) <= self._half_lengths)).any(axis=1)


def _select_section(
    center: Float[np.ndarray, " 2"], section_centers: Float[np.ndarray, "sections 2"], walls: _Walls
) -> int:
    distances = np.linalg.norm(section_centers - center, axis=1)
    candidate_indices = np.argsort(distances, kind="stable")[:_CANDIDATE_SECTION_COUNT]
    is_occluded = walls.find_occluded_points(center, section_centers[candidate_indices])
    return int(candidate_indices[is_occluded.argmin()])  # the first False, or index 0 if all are True


def _parse_section(record: dict[str, Any]) -> Section:
    (label,) = [record["label"]] if isinstance(record["label"], str) else record["label"]
    x, _, z = map(float, record["center"])
    if not (abs(x) <= MAX_COORDINATE and abs(z) <= MAX_COORDINATE):
        raise ValueError(f"center must be within {MAX_COORDINATE:g} of the origin")
    room = None if label == "unidentified" else normalize_column_name(label).replace("_", " ")
    return Section(room=room, center=(x, z), story=parse_story(record))


def _is_same_story(story: int | None, other_story: int | None) -> bool:
    """Return whether the stories are equal. None means unknown, and matches any story."""
    return story is None or other_story is None or story == other_story
