"""Conversion of oriented boxes to an object table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from gevlm.data.scene import MAX_OBJECTS, ObjectId
from gevlm.errors import InputError
from gevlm.io.table_rows import TableRow
from gevlm.readers.object_columns import CENTER_COLUMNS, QUATERNION_COLUMNS, SIZE_COLUMNS
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_format import FileConventions, SceneFile

METRIC_Z_UP = FileConventions(units="m", up="z", handedness="right")
_MAX_ORTHONORMALITY_ERROR = 0.05

type Axes = Float[np.ndarray, "3 3"]  # each column is one of a box's axes, in the file frame


@dataclass(frozen=True, kw_only=True)
class OrientedBox:
    """A box in its file's units and axes."""

    object_id: ObjectId
    label: str
    center: ArrayLike
    size: ArrayLike  # along `axes`
    axes: Axes
    optional_cells: Mapping[str, Any] = field(default_factory=dict)  # by object table column


def convert_quaternion_to_axes(quaternion: Sequence[float]) -> Axes:
    """Convert (x, y, z, w). A quaternion whose norm is not 1 gives scaled axes, which `build_box_table` rejects."""
    from scipy.spatial.transform import Rotation  # slow to import

    norm = float(np.linalg.norm(quaternion))
    return np.zeros((3, 3)) if norm < 0.5 else Rotation.from_quat(quaternion).as_matrix() * norm


def convert_euler_angles_to_axes(sequence: str, degrees: Sequence[float]) -> Axes:
    """Convert rotations about the fixed axes in `sequence`, such as "xyz", which are applied in that order."""
    from scipy.spatial.transform import Rotation  # slow to import

    return Rotation.from_euler(sequence, degrees, degrees=True).as_matrix()


def build_box_table(
    boxes: Iterable[OrientedBox], file: SceneFile, format_title: str, format_conventions: FileConventions
) -> ObjectTable:
    """Build the scene of `file`. A tilted box becomes the upright box that encloses it.

    Args:
        boxes: The file's objects.
        file: The file, for its name and options.
        format_title: The format's name in error messages.
        format_conventions: The conventions that the format fixes. The others are the caller's.
    """
    conventions = file.conventions.merge_stated(format_conventions, f"{file.name}: this {format_title} file has")
    rows = [
        _convert_box_to_row(box, TableRow(file.name, row_number, {}))
        for row_number, box in enumerate(islice(boxes, MAX_OBJECTS + 1), 1)
    ]
    if not rows:
        raise InputError(f"{file.name}: this {format_title} file has no objects")
    if len(rows) > MAX_OBJECTS:
        raise InputError(f"{file.name}: more objects than the limit of {MAX_OBJECTS:,} per scene")
    return ObjectTable(rows, source=file.name, default_scene_id=file.default_scene_id, conventions=conventions)


def describe_skipped_items(source: str, count: int, description: str) -> list[str]:
    """Return one warning about `count` skipped items, or an empty list if there are none."""
    return [f"{source}: skipped {description}: {count:,}"] if count else []


def _convert_box_to_row(box: OrientedBox, row: TableRow) -> TableRow:
    from scipy.spatial.transform import Rotation  # slow to import

    if not np.allclose(box.axes.T @ box.axes, np.eye(3), rtol=0, atol=_MAX_ORTHONORMALITY_ERROR):
        raise InputError(f"{row.source}: the orientation of object {box.object_id!r:.60} is not a rotation")
    rotation = box.axes * [1, 1, np.sign(np.linalg.det(box.axes))]  # a box is symmetric about each axis
    lengths = np.array([box.center, box.size]).round(9)
    values = np.append(lengths, Rotation.from_matrix(rotation).as_quat())
    cells = dict(zip((*CENTER_COLUMNS, *SIZE_COLUMNS, *QUATERNION_COLUMNS), values.tolist(), strict=True))
    return replace(row, cells={"object_id": box.object_id, "label": box.label, **cells, **box.optional_cells})
