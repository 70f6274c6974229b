"""Replica's `info_semantic.json`."""

from dataclasses import replace

import numpy as np

from gevlm.data.coordinate_frame import SOURCE_AXES_BY_UP_AXIS, FileFrame
from gevlm.readers.box_formats.boxes import (
    METRIC_Z_UP,
    OrientedBox,
    build_box_table,
    convert_quaternion_to_axes,
    describe_skipped_items,
)
from gevlm.readers.box_formats.records import Items, Number, Record, Size, Vector, has_item_member
from gevlm.readers.instance_labels import is_background_label
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_format import SceneFile, SceneFormat


class _LocalBox(Record):
    center: Vector  # in the box's own frame
    sizes: Size


class _Pose(Record):
    rotation: tuple[Number, Number, Number, Number]  # x, y, z, w
    translation: Vector


class _PosedBox(Record):
    abb: _LocalBox
    orientation: _Pose


class _Object(Record):
    id: int
    class_name: str
    oriented_bbox: _PosedBox

    def to_box(self) -> OrientedBox:
        local_box, pose = self.oriented_bbox.abb, self.oriented_bbox.orientation
        axes = convert_quaternion_to_axes(pose.rotation)
        center = axes @ local_box.center + pose.translation
        return OrientedBox(object_id=self.id, label=self.class_name, center=center, size=local_box.sizes, axes=axes)


class _SemanticInfo(Record):
    objects: Items[_Object]
    gravity_dir: Vector = (0, 0, -1)


def is_replica_file(file: SceneFile) -> bool:
    return has_item_member(file, "objects", "oriented_bbox")


def read_replica(file: SceneFile) -> ObjectTable:
    document = _SemanticInfo.parse_value(file.json, f"{file.name} (Replica)")
    objects = [item for item in document.objects if not is_background_label(item.class_name.lower())]
    up = min(SOURCE_AXES_BY_UP_AXIS, key=lambda up: np.dot(FileFrame(up=up).rotation[2], document.gravity_dir))
    table = build_box_table(map(_Object.to_box, objects), file, "Replica", replace(METRIC_Z_UP, up=up))
    skipped_count = len(document.objects) - len(objects)
    table.notes += describe_skipped_items(file.name, skipped_count, "regions with a background label")
    return table


REPLICA_FORMAT = SceneFormat(name="replica", read=read_replica, matches_content=is_replica_file)
