"""Builders of multi-room scenes."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gevlm.data.scene import Scene
from gevlm.geometry.boxes import compute_aligned_sizes


def join_scenes_in_grid(rooms: Sequence[Scene], gap: float) -> Scene:
    """Arrange `rooms` in a grid, `gap` metres apart. Object ids become `<room index>-<original id>`."""
    column_count, corner, row_depth, centers = int(np.ceil(len(rooms) ** 0.5)), np.zeros(3), 0.0, []
    for room_index, room in enumerate(rooms):
        half_sizes = compute_aligned_sizes(room.sizes, room.yaws) / 2
        low, high = (room.centers - half_sizes).min(0), (room.centers + half_sizes).max(0)
        if room_index and room_index % column_count == 0:
            corner, row_depth = np.array([0, corner[1] + row_depth + gap, 0]), 0
        centers.append(room.centers + (corner - low) * [1, 1, 0])
        corner, row_depth = corner + np.array([high[0] - low[0] + gap, 0, 0]), max(row_depth, high[1] - low[1])
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(room, name) for room in rooms]) for name in ("sizes", "yaws", "colors", "scores")
    }
    ids = tuple(f"{room_index}-{object_id}" for room_index, room in enumerate(rooms) for object_id in room.ids)
    labels = tuple(label for room in rooms for label in room.labels)
    return Scene(rooms[0].name, ids, labels, np.vstack(centers), **arrays)


def sample_position(joined: Scene, room_index: int, rng: random.Random) -> tuple[float, ...]:
    """Return a random x and y on the floor of one room of a scene from `join_scenes_in_grid`."""
    indices = [index for index, object_id in enumerate(joined.ids) if str(object_id).startswith(f"{room_index}-")]
    indices = [index for index in indices if joined.labels[index] == "floor"] or indices
    low, high = ((joined.centers + sign * joined.sizes / 2)[indices, :2] for sign in (-1, 1))
    return tuple(map(rng.uniform, low.min(0), high.max(0), strict=True))


def pad_with_scenes(first_room: Scene, sample_room: Callable[[], Scene], object_count: int, gap: float) -> Scene:
    """Append sampled rooms and truncate to `object_count`. The objects of `first_room` keep their indices."""
    rooms = [first_room]
    while sum(map(len, rooms)) < object_count:
        rooms.append(sample_room())
    return join_scenes_in_grid(rooms, gap).select_objects(range(object_count))
