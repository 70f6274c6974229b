"""The predictions that mmdetection3d's inferencers save as JSON."""

import math
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from gevlm.errors import InputError
from gevlm.readers.box_formats.boxes import OrientedBox, build_box_table, convert_euler_angles_to_axes
from gevlm.readers.box_formats.records import Items, Number, Record, get_member
from gevlm.readers.class_names import get_class_name, make_unnamed_class_error
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_format import FileConventions, SceneFile, SceneFormat


class _Predictions(Record):
    labels_3d: Items[int]
    scores_3d: Items[Number]
    bboxes_3d: Items[Annotated[list[Number], Field(min_length=6)]]  # any values after the yaw are velocities
    box_type_3d: str = "Depth"


def is_mmdetection3d_file(file: SceneFile) -> bool:
    return get_member(file.json, "bboxes_3d") is not None


def read_mmdetection3d(file: SceneFile) -> ObjectTable:
    predictions = _Predictions.parse_value(file.json, f"{file.name} (mmdetection3d)")
    if predictions.box_type_3d.lower() not in ("depth", "lidar"):
        raise InputError(f"{file.name}: box_type_3d is {predictions.box_type_3d!r:.40}, and must be Depth or LiDAR")
    if not len(predictions.labels_3d) == len(predictions.scores_3d) == len(predictions.bboxes_3d):
        raise InputError(f"{file.name}: labels_3d, scores_3d and bboxes_3d have different lengths")
    if predictions.labels_3d and not file.class_names:
        raise make_unnamed_class_error(f"{file.name}: mmdetection3d writes class numbers and not names")
    conventions = FileConventions(up="z", handedness="right", angles="radians")
    return build_box_table(_iter_boxes(predictions, file), file, "mmdetection3d", conventions)


def _iter_boxes(predictions: _Predictions, file: SceneFile) -> Iterator[OrientedBox]:
    for index, values in enumerate(predictions.bboxes_3d):
        x, y, bottom, size_x, size_y, size_z, yaw = [*values, 0][:7]
        yield OrientedBox(
            object_id=index,
            label=get_class_name(file.class_names, predictions.labels_3d[index], file.name),
            center=(x, y, bottom + size_z / 2),
            size=(size_x, size_y, size_z),
            axes=convert_euler_angles_to_axes("xyz", (0, 0, math.degrees(yaw))),
            optional_cells={"score": predictions.scores_3d[index]},
        )


MMDETECTION3D_FORMAT = SceneFormat(name="mmdetection3d", read=read_mmdetection3d, matches_content=is_mmdetection3d_file)
