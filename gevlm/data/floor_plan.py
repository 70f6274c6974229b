"""Segmentation of the speaker's room from a scene that has several rooms. All lengths are in meters."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gevlm.data.scene import Scene
from gevlm.data.subscenes import MAX_OBJECTS_PER_PASS
from gevlm.geometry.boxes import rotate_about_z
from gevlm.text.labels import normalize_label

_MAX_NEARBY_OBJECTS = 3 * MAX_OBJECTS_PER_PASS
_MAX_SPEAKER_FLOOR_DISTANCE = 0.5
_MAX_OBJECT_FLOOR_DISTANCE = 1.5  # larger, because a scanned floor ends where furniture occludes it
_SHARED_WALL_DISTANCE = 0.12  # a wall this close to a floor belongs to its room, even if another floor is closer
_MAX_CONTACT_GAP = 0.1  # between two boxes, in plan view
# The longest edge of the connectivity graph, which is used if there is no floor box.
_MAX_EDGE_LENGTH, _MAX_EDGE_LENGTH_WITH_WALLS = 2.5, 4.0
_IN_WALL_DISTANCE = 0.2  # from a wall's center plane
_STORY_HEIGHT = 2.2


def may_have_multiple_rooms(scene: Scene) -> bool:
    return len(scene) > MAX_OBJECTS_PER_PASS or sum(normalize_label(label) == "floor" for label in scene.labels) > 1


def find_room_objects(scene: Scene, position: tuple[float, ...]) -> Int[np.ndarray, " room_objects"] | None:
    """Return the sorted indices of the objects in the room that contains `position`.

    The room is delimited by its floor box, else by connectivity between objects, else by line of sight.

    Args:
        scene: The scene to segment.
        position: The speaker's (x, y) in the scene frame, or (x, y, z) to select a story too.

    Returns:
        None if no method gives between 2 and `MAX_OBJECTS_PER_PASS` objects, as in an open hall.
    """
    room_frame, labels = scene.room_frame, np.array(list(map(normalize_label, scene.labels)))
    speaker_position = room_frame.transform_to_room(np.array(position))
    speaker_gaps = room_frame.compute_horizontal_gaps(speaker_position)
    if len(position) == 3:
        is_nearby_floor = (labels == "floor") & (speaker_gaps < _MAX_SPEAKER_FLOOR_DISTANCE)
        speaker_gaps = np.where(_find_story_objects(scene, is_nearby_floor, speaker_position[2]), speaker_gaps, np.inf)
    nearby_count = min(_MAX_NEARBY_OBJECTS, np.isfinite(speaker_gaps).sum())
    if not nearby_count:
        return None
    nearby_indices = np.argsort(speaker_gaps, kind="stable")[:nearby_count]
    plan = _FloorPlan(scene, nearby_indices, labels[nearby_indices], speaker_position, speaker_gaps[nearby_indices])
    for segment_room in (plan.segment_by_floor, plan.segment_by_connectivity, plan.segment_by_visibility):
        if 1 < len(room_indices := nearby_indices[segment_room()]) <= MAX_OBJECTS_PER_PASS:
            return np.sort(room_indices)
    return None


def _find_story_objects(
    scene: Scene, is_nearby_floor: Bool[np.ndarray, " objects"], speaker_height: float
) -> Bool[np.ndarray, " objects"]:
    """Mask the objects on the speaker's story. With no floor box, the ground is assumed to be 1 m below the speaker."""
    bottoms = scene.room_frame.centers[:, 2] - scene.room_frame.sizes[:, 2] / 2
    floor_heights = bottoms[is_nearby_floor & (bottoms < speaker_height + 0.5)]
    ground_height = floor_heights.max() if len(floor_heights) else speaker_height - 1
    min_height = ground_height - 0.8 - 0.4 * (not len(floor_heights))
    return (bottoms > min_height) & (bottoms < ground_height + _STORY_HEIGHT)


class _ConnectivityGraph(NamedTuple):
    """Edges are short and cross no wall."""

    speaker_edges: Bool[np.ndarray, " objects"]
    object_edges: Bool[np.ndarray, "objects objects"]  # [from, to]
    is_traversable: Bool[np.ndarray, " objects"]  # False for structure and for objects in a wall, such as doors


class _FloorPlan:
    """A plan view of the objects near the speaker, nearest first, in the room frame."""

    def __init__(
        self,
        scene: Scene,
        object_indices: Int[np.ndarray, " objects"],
        labels: np.ndarray,
        speaker_position: Float[np.ndarray, " 3"],
        speaker_gaps: Float[np.ndarray, " objects"],
    ) -> None:
        self._centers = scene.room_frame.centers[object_indices]
        self._sizes = scene.sizes[object_indices]
        self._yaws = scene.room_frame.yaws[object_indices]
        self._is_floor, self._is_wall, self._is_ceiling = (labels == label for label in ("floor", "wall", "ceiling"))
        self._speaker_gaps = speaker_gaps
        self._points = np.vstack([speaker_position, self._centers])  # row 0 is the speaker
        half_extents = scene.room_frame.extents[object_indices, :2] / 2
        center_offsets = np.abs(self._centers[:, None, :2] - self._centers[:, :2])
        self._axis_gaps = center_offsets - half_extents[:, None] - half_extents  # negative where two boxes overlap
        self._box_gaps = np.linalg.norm(self._axis_gaps.clip(min=0), axis=-1)

    def segment_by_floor(self) -> Bool[np.ndarray, " objects"]:
        """Mask the objects that belong to the floor box under the speaker."""
        floor_indices = np.flatnonzero(self._is_floor)
        distances = np.array([self._compute_signed_distances(index) for index in floor_indices.tolist()])
        if not len(floor_indices) or distances[:, 0].min() > _MAX_SPEAKER_FLOOR_DISTANCE:
            return np.zeros(len(self._centers), bool)
        speaker_floor = floor_indices[distances[:, 0].argmin()]
        # A scan may split one room's floor into several overlapping boxes.
        is_room_floor = self._axis_gaps[speaker_floor, floor_indices].max(-1) < -0.5
        is_room_floor |= floor_indices == speaker_floor
        room_distances = distances[is_room_floor, 1:].min(0)
        other_distances = distances[~is_room_floor, 1:].min(0, initial=np.inf)
        is_shared = (room_distances < _SHARED_WALL_DISTANCE) & ~self._is_floor
        return self._grow_room(room_distances, other_distances) | is_shared

    def segment_by_connectivity(self) -> Bool[np.ndarray, " objects"]:
        """Mask the objects that are reachable from the speaker in the connectivity graph."""
        graph = self._graph
        is_reached = graph.speaker_edges
        while True:
            is_reached_next = is_reached | graph.object_edges[is_reached & graph.is_traversable].any(0)
            if (is_reached_next == is_reached).all():
                return is_reached
            is_reached = is_reached_next

    def segment_by_visibility(self) -> Bool[np.ndarray, " objects"]:
        """Mask the speaker's direct neighbors if they include 3 or more walls. This tolerates gaps in the walls."""
        is_visible = self._graph.speaker_edges
        return is_visible & (self._is_wall[is_visible].sum() > 2)

    def _grow_room(
        self, room_distances: Float[np.ndarray, " objects"], other_distances: Float[np.ndarray, " objects"]
    ) -> Bool[np.ndarray, " objects"]:
        """Mask the room's objects, from each center's signed distance to the room's floor and to the other floors.

        A wall or window outside every floor joins the room whose boxes it touches, even if another floor is closer.
        """
        is_in_room = room_distances <= other_distances
        is_assigned = np.minimum(room_distances, other_distances) <= 0
        while True:
            touches = self._box_gaps[:, is_assigned] < _MAX_CONTACT_GAP
            touches_room, touches_other = (touches[:, mask[is_assigned]].any(1) for mask in (is_in_room, ~is_in_room))
            is_reached = ~is_assigned & (touches_room | touches_other)
            if not is_reached.any():
                max_distances = np.where(is_assigned, 2 * _MAX_OBJECT_FLOOR_DISTANCE, _MAX_OBJECT_FLOOR_DISTANCE)
                return is_in_room & (room_distances < max_distances)
            is_in_room = np.where(is_reached & (touches_room != touches_other), touches_room, is_in_room)
            is_assigned |= is_reached

    @cached_property
    def _graph(self) -> _ConnectivityGraph:
        max_length = _MAX_EDGE_LENGTH_WITH_WALLS if self._is_wall.any() else _MAX_EDGE_LENGTH
        edges = np.vstack([self._speaker_gaps, self._box_gaps]) < max(max_length, self._speaker_gaps[0] + 0.5)
        is_traversable = ~(self._is_floor | self._is_wall | self._is_ceiling)
        for wall_index in np.flatnonzero(self._is_wall & (self._sizes[:, :2].min(1) < 0.6)).tolist():
            along, across = self._transform_to_box_axes(wall_index)
            half_thickness, half_length = np.sort(self._sizes[wall_index, :2]) / 2
            is_traversable &= ((np.abs(across) > _IN_WALL_DISTANCE) | (np.abs(along) > half_length))[1:]
            crosses_plane = across[:, None] * across[1:] < 0
            crossing_fractions = np.divide(
                across[:, None], across[:, None] - across[1:], out=np.zeros(edges.shape), where=crosses_plane
            )
            hits_wall = np.abs(along[:, None] + crossing_fractions * (along[1:] - along[:, None])) < half_length
            edges &= ~(crosses_plane & hits_wall & (np.abs(across[1:]) > half_thickness + 0.05))
        return _ConnectivityGraph(speaker_edges=edges[0], object_edges=edges[1:], is_traversable=is_traversable)

    def _transform_to_box_axes(self, box_index: int) -> Float[np.ndarray, "2 points"]:
        """Return the coordinates of `_points` along and across the longer horizontal side of a box."""
        offsets = rotate_about_z(self._points - self._centers[box_index], -self._yaws[box_index]).T[:2]
        return offsets if self._sizes[box_index, 0] >= self._sizes[box_index, 1] else offsets[::-1]

    def _compute_signed_distances(self, box_index: int) -> Float[np.ndarray, " points"]:
        """Return the distance of `_points` outside a box's footprint, which is negative inside it."""
        half_sizes = np.sort(self._sizes[box_index, :2])[::-1] / 2
        return (np.abs(self._transform_to_box_axes(box_index)).T - half_sizes).max(1)
