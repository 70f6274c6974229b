"""The scene JSON of Meta Quest's Mixed Reality Utility Kit (MRUK)."""

from typing import Annotated

import numpy as np
from jaxtyping import Float
from pydantic import Field

from gevlm.errors import InputError
from gevlm.readers.box_formats.boxes import (
    OrientedBox,
    build_box_table,
    convert_euler_angles_to_axes,
    describe_skipped_items,
)
from gevlm.readers.box_formats.records import Items, Number, Record, Vector, get_member, has_item_member
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_format import FileConventions, SceneFile, SceneFormat

_CONVENTIONS_BY_SYSTEM = {
    "unity": FileConventions(units="m", up="y", handedness="left"),
    "unreal": FileConventions(units="cm", up="z", handedness="left"),
}
_UNREAL_FROM_UNITY = np.eye(3)[[2, 0, 1]]
_MIN_UNREAL_EXTENT = 30  # centimeters, of a file's largest box
_LABEL_BY_CLASSIFICATION = {
    "WALL_FACE": "wall",
    "INNER_WALL_FACE": "wall",
    "DOOR_FRAME": "door",
    "WINDOW_FRAME": "window",
}


class _Transform(Record):
    translation: Vector
    rotation: Vector  # Euler angles in degrees
    scale: Vector = (1, 1, 1)


class _PlaneBounds(Record):
    min: tuple[Number, Number]
    max: tuple[Number, Number]


class _VolumeBounds(Record):
    min: Vector
    max: Vector


class _Anchor(Record):
    uuid: str
    semantic_classifications: Annotated[list[str], Field(fail_fast=True)]
    transform: _Transform
    plane_bounds: _PlaneBounds | None = None
    volume_bounds: _VolumeBounds | None = None

    @property
    def is_invisible(self) -> bool:
        """Whether this is a boundary that divides an open space."""
        return "INVISIBLE_WALL_FACE" in map(str.upper, self.semantic_classifications)

    def get_local_corners(self, is_unreal: bool) -> Float[np.ndarray, "2 3"]:
        """Return two opposite corners, on the local axes that Unity uses."""
        if self.volume_bounds:
            corners = np.array([self.volume_bounds.min, self.volume_bounds.max])
            return corners[:, [1, 2, 0]] * [1, 1, -1] if is_unreal else corners
        assert self.plane_bounds is not None
        return np.array([(*self.plane_bounds.min, 0), (*self.plane_bounds.max, 0)]) * [-1 if is_unreal else 1, 1, 1]

    def to_box(self, room: str | None, is_unreal: bool) -> OrientedBox:
        x_angle, y_angle, z_angle = self.transform.rotation
        axes = convert_euler_angles_to_axes("zxy", (z_angle, x_angle, y_angle - 180 * is_unreal))
        axes = _UNREAL_FROM_UNITY @ axes if is_unreal else axes
        corners = self.get_local_corners(is_unreal) * self.transform.scale
        classification = next(iter(self.semantic_classifications), "OTHER").upper()
        return OrientedBox(
            object_id=self.uuid,
            label=_LABEL_BY_CLASSIFICATION.get(classification, classification.lower().replace("_", " ")),
            center=axes @ corners.mean(0) + self.transform.translation,
            size=np.ptp(corners, axis=0),
            axes=axes,
            optional_cells={"room": room},
        )


class _Room(Record):
    room_label: str | None = None
    anchors: Items[_Anchor]


class _Scene(Record):
    coordinate_system: str | None = None
    rooms: Items[_Room]


def is_meta_quest_file(file: SceneFile) -> bool:
    has_empty_scene = get_member(file.json, "rooms") == [] and get_member(file.json, "coordinate_system") is not None
    return has_empty_scene or has_item_member(file, "rooms", "anchors")


def read_meta_quest(file: SceneFile) -> ObjectTable:
    """Read the anchors of all rooms as one scene. An anchor with no bounds, such as the global mesh, is no object."""
    system = str(get_member(file.json, "coordinate_system")).strip()
    if system.lower() not in _CONVENTIONS_BY_SYSTEM:
        raise InputError(f"{file.name}: this Meta Quest file's CoordinateSystem is {system:.40}, not Unity or Unreal")
    is_unreal, rooms = system.lower() == "unreal", _Scene.parse_value(file.json, f"{file.name} (Meta Quest)").rooms
    anchors = [
        (anchor, room) for room in rooms for anchor in room.anchors if anchor.volume_bounds or anchor.plane_bounds
    ]
    extents = (np.ptp(anchor.get_local_corners(is_unreal), axis=0).max() for anchor, _ in anchors)
    if is_unreal and anchors and all(extent < _MIN_UNREAL_EXTENT for extent in extents):
        raise InputError(f"{file.name}: CoordinateSystem is Unreal, but the lengths are too small to be centimeters")
    boxes = (anchor.to_box(room.room_label, is_unreal) for anchor, room in anchors if not anchor.is_invisible)
    table = build_box_table(boxes, file, "Meta Quest", _CONVENTIONS_BY_SYSTEM[system.lower()])
    table.notes += describe_skipped_items(
        file.name, sum(anchor.is_invisible for anchor, _ in anchors), "invisible walls"
    )
    return table


META_QUEST_FORMAT = SceneFormat(name="meta-quest", read=read_meta_quest, matches_content=is_meta_quest_file)
