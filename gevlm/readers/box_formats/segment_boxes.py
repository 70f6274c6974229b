"""The annotations of ARKitScenes and 3RScan, which encode a box in the same way."""

from typing import Annotated

import numpy as np
from pydantic import AliasChoices, Field

from gevlm.data.scene import ObjectId
from gevlm.errors import InputError
from gevlm.readers.box_formats.boxes import METRIC_Z_UP, OrientedBox, build_box_table, describe_skipped_items
from gevlm.readers.box_formats.records import (
    Identifier,
    Items,
    Number,
    Record,
    Size,
    Vector,
    get_member,
    has_item_member,
)
from gevlm.readers.instance_labels import is_background_label
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_format import SceneFile, SceneFormat


class _Obb(Record):
    centroid: Vector
    axes_lengths: Size
    normalized_axes: Annotated[list[Number], Field(min_length=9, max_length=9)]  # three numbers per axis

    def to_box(self, object_id: ObjectId, label: str) -> OrientedBox:
        axes = np.reshape(self.normalized_axes, (3, 3)).T
        return OrientedBox(object_id=object_id, label=label, center=self.centroid, size=self.axes_lengths, axes=axes)


class _ArkitSegments(Record):
    obb_aligned: _Obb  # `obb` is in the annotation tool's frame


class _ArkitObject(Record):
    uid: Identifier  # `objectId` is not unique
    label: str
    segments: _ArkitSegments


class _ArkitAnnotation(Record):
    data: Items[_ArkitObject]


class _SegmentGroup(Record):
    object_id: int = Field(validation_alias=AliasChoices("objectid", "id"))
    label: str
    obb: _Obb


class _SemanticSegmentation(Record):
    seg_groups: Items[_SegmentGroup]


def is_arkitscenes_file(file: SceneFile) -> bool:
    return has_item_member(file, "data", "segments") or get_member(file.json, "skipped") is True


def read_arkitscenes(file: SceneFile) -> ObjectTable:
    annotation = _ArkitAnnotation.parse_value(file.json, f"{file.name} (ARKitScenes)")
    boxes = (item.segments.obb_aligned.to_box(item.uid, item.label) for item in annotation.data)
    return build_box_table(boxes, file, "ARKitScenes", METRIC_Z_UP)


def is_3rscan_file(file: SceneFile) -> bool:
    return get_member(file.json, "seg_groups") is not None


def read_3rscan(file: SceneFile) -> ObjectTable:
    if not has_item_member(file, "seg_groups", "obb"):
        raise InputError(
            f"{file.name}: the file labels the segments of a mesh, and has no boxes",
            hint="run `gevlm import ply` or `gevlm import scannet` on the scan",
        )
    groups = _SemanticSegmentation.parse_value(file.json, f"{file.name} (3RScan)").seg_groups
    objects = [group for group in groups if not is_background_label(group.label, is_scannetpp=True)]
    boxes = (group.obb.to_box(group.object_id, group.label) for group in objects)
    table = build_box_table(boxes, file, "3RScan", METRIC_Z_UP)
    table.notes += describe_skipped_items(file.name, len(groups) - len(objects), "regions with a background label")
    return table


ARKITSCENES_FORMAT = SceneFormat(name="arkitscenes", read=read_arkitscenes, matches_content=is_arkitscenes_file)
THREE_RSCAN_FORMAT = SceneFormat(name="3rscan", read=read_3rscan, matches_content=is_3rscan_file)
