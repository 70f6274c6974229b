"""Hydra's scene graphs, as spark_dsg saves them in JSON."""

import re
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from gevlm.readers.box_formats.boxes import (
    METRIC_Z_UP,
    OrientedBox,
    build_box_table,
    convert_quaternion_to_axes,
    describe_skipped_items,
)
from gevlm.readers.box_formats.records import Items, Number, Record, Size, Vector, get_member, has_item_member
from gevlm.readers.class_names import get_class_name
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_format import SceneFile, SceneFormat

_OBJECT_TYPES = ("objectnodeattributes", "khronosobjectattributes")
_INDEX_BITS = 56  # of a node id; the 8 bits above them are a letter
_NO_SEMANTIC_LABEL = 2**32 - 1
_GENERATED_NAME = re.compile(r"[A-Za-z]?\(?[0-9]*\)?")  # such as O(12)


class _Quaternion(Record):
    x: Number
    y: Number
    z: Number
    w: Number


class _BoundingBox(Record):
    type: str
    world_p_center: Vector
    world_r_center: _Quaternion
    dimensions: Size | None = None
    min: Vector | None = None  # with `max`, instead of `dimensions` before version 1.0.3
    max: Vector | None = None

    @model_validator(mode="after")
    def _require_size(self) -> Self:
        if self.dimensions is None and (self.min is None or self.max is None):
            raise ValueError("needs dimensions, or min and max")
        return self


class _Attributes(Record):
    name: str = ""
    semantic_label: int
    bounding_box: _BoundingBox


class _ObjectNode(Record):
    id: Annotated[int, Field(ge=0, lt=2**64)]
    layer: int = 2
    partition: int = 0
    attributes: _Attributes

    @field_validator("id", mode="before")
    @classmethod
    def _reject_rounded_id(cls, value: Any) -> Any:
        if isinstance(value, float):
            raise ValueError("was saved as a floating-point number, which loses the index")
        return value

    def format_symbol(self) -> str:
        """Return the id as a letter and an index, such as `O12`, because JavaScript cannot represent 64 bits."""
        letter, index = chr(self.id >> _INDEX_BITS), self.id % (1 << _INDEX_BITS)
        return f"{letter}{index}" if letter.isascii() and letter.isalpha() else str(self.id)


class _Metadata(Record):
    labelspaces: dict[str, Items[tuple[int, str]] | dict[int, str]] = Field(default_factory=dict)


def is_hydra_file(file: SceneFile) -> bool:
    return has_item_member(file, "nodes", "layer", "attributes")


def read_hydra(file: SceneFile) -> ObjectTable:
    location = f"{file.name} (Hydra)"
    records = {index: node for index, node in enumerate(get_member(file.json, "nodes")) if _is_object(node)}
    nodes = [
        _ObjectNode.parse_value(record, f"{location}, node {index}")
        for index, record in records.items()
        if _has_valid_box(record)
    ]
    metadata = _Metadata.parse_value(get_member(file.json, "metadata") or {}, f"{location}, metadata")
    labelspaces = {key.lower(): dict(pairs) | dict(file.class_names) for key, pairs in metadata.labelspaces.items()}
    table = build_box_table((_convert_node(node, labelspaces, file) for node in nodes), file, "Hydra", METRIC_Z_UP)
    table.notes += describe_skipped_items(file.name, len(records) - len(nodes), "objects with no valid bounding box")
    return table


def _is_object(node: Any) -> bool:
    return str(get_member(get_member(node, "attributes"), "type")).strip().lower() in _OBJECT_TYPES


def _has_valid_box(node: Any) -> bool:
    box_type = get_member(get_member(get_member(node, "attributes"), "bounding_box"), "type")
    return box_type is not None and str(box_type).upper() != "INVALID"


def _convert_node(node: _ObjectNode, labelspaces: dict[str, dict[int, str]], file: SceneFile) -> OrientedBox:
    attributes, box = node.attributes, node.attributes.bounding_box
    class_names = labelspaces.get(f"_l{node.layer}p{node.partition}") or labelspaces.get("objects") or file.class_names
    if attributes.semantic_label not in class_names and not _GENERATED_NAME.fullmatch(attributes.name):
        label = attributes.name
    elif attributes.semantic_label == _NO_SEMANTIC_LABEL:
        label = "object"
    else:
        label = get_class_name(class_names, attributes.semantic_label, f"{file.name}, node {node.format_symbol()}")
    rotation = box.world_r_center
    quaternion = (0, 0, 0, 1) if box.type.upper() == "AABB" else (rotation.x, rotation.y, rotation.z, rotation.w)
    return OrientedBox(
        object_id=node.format_symbol(),
        label=label,
        center=box.world_p_center,
        size=box.dimensions or np.array(box.max) - np.array(box.min),
        axes=convert_quaternion_to_axes(quaternion),
    )


HYDRA_FORMAT = SceneFormat(name="hydra", read=read_hydra, matches_content=is_hydra_file)
