"""labelCloud's `centroid_abs`, `centroid_rel` and `vertices` formats."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field

from gevlm.data.coordinate_frame import AngleUnits
from gevlm.io.text_files import read_json
from gevlm.readers.box_formats.boxes import OrientedBox, build_box_table, convert_euler_angles_to_axes
from gevlm.readers.box_formats.records import Items, Length, Number, Record, Vector, get_member, has_item_member
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.orientations import MAX_RADIANS, validate_angle_units
from gevlm.readers.scene_format import FileConventions, SceneFile, SceneFormat

_CLASSES_FILE_NAME = "_classes.json"
_ANGLES_BY_FORMAT: dict[str, AngleUnits] = {"centroid_abs": "degrees", "centroid_rel": "radians"}
_EDGE_VERTEX_INDICES = [3, 1, 4]  # the neighbors of vertex 0 along the length, width and height


class _Coordinates(Record):
    x: Number
    y: Number
    z: Number

    def to_list(self) -> list[float]:
        return [self.x, self.y, self.z]


class _Dimensions(Record):
    length: Length
    width: Length
    height: Length


class _CentroidObject(Record):
    name: str
    centroid: _Coordinates
    dimensions: _Dimensions
    rotations: _Coordinates

    def to_box(self, index: int, angles: AngleUnits) -> OrientedBox:
        degrees = [math.degrees(angle) if angles == "radians" else angle for angle in self.rotations.to_list()]
        return OrientedBox(
            object_id=index,
            label=self.name,
            center=self.centroid.to_list(),
            size=(self.dimensions.length, self.dimensions.width, self.dimensions.height),
            axes=convert_euler_angles_to_axes("xyz", degrees),
        )


class _VertexObject(Record):
    name: str
    vertices: Annotated[list[Vector], Field(min_length=8, max_length=8)]

    def to_box(self, index: int) -> OrientedBox:
        vertices = np.array(self.vertices)
        edges = vertices[_EDGE_VERTEX_INDICES] - vertices[0]
        size = np.linalg.norm(edges, axis=1)
        axes = edges.T / size.clip(min=1e-12)
        return OrientedBox(object_id=index, label=self.name, center=vertices.mean(0), size=size, axes=axes)


class _CentroidLabels(Record):
    objects: Items[_CentroidObject]


class _VertexLabels(Record):
    objects: Items[_VertexObject]


def is_labelcloud_file(file: SceneFile) -> bool:
    return has_item_member(file, "objects", "centroid", "rotations") or _has_vertices(file)


def read_labelcloud(file: SceneFile) -> ObjectTable:
    """Read boxes in the units and axes of the labeled point cloud, which the file does not state."""
    location = f"{file.name} (labelCloud)"
    if _has_vertices(file):
        vertex_objects = _VertexLabels.parse_value(file.json, location).objects
        boxes = (item.to_box(index) for index, item in enumerate(vertex_objects))
    else:
        objects = _CentroidLabels.parse_value(file.json, location).objects
        angles = _resolve_angle_units(objects, file)
        boxes = (item.to_box(index, angles) for index, item in enumerate(objects))
    return build_box_table(boxes, file, "labelCloud", FileConventions())


def _has_vertices(file: SceneFile) -> bool:
    return has_item_member(file, "objects", "name", "vertices")


def _resolve_angle_units(objects: list[_CentroidObject], file: SceneFile) -> AngleUnits:
    """Return the declared unit, or else that of `_CLASSES_FILE_NAME`. Reject rotations that may be either."""
    angles, rotations = file.conventions.angles, np.ravel([item.rotations.to_list() for item in objects])
    classes_path = file.path and file.path.with_name(_CLASSES_FILE_NAME)
    if angles is None and np.abs(rotations).max() <= MAX_RADIANS and classes_path and classes_path.is_file():
        angles = _ANGLES_BY_FORMAT.get(str(get_member(read_json(classes_path), "format")).lower())
    validate_angle_units([rotations], file.name, angles)
    return angles or "degrees"


LABELCLOUD_FORMAT = SceneFormat(name="labelcloud", read=read_labelcloud, matches_content=is_labelcloud_file)
