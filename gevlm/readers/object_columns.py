"""Parsing of object table rows into compact per-scene columns."""

import math
import re
import sys
from array import array
from collections.abc import Iterable
from itertools import chain
from numbers import Number
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import MAX_COORDINATE, MAX_OBJECTS, ObjectId, OtherLabels
from gevlm.errors import InputError
from gevlm.io.table_rows import TableRow, is_valid_unicode, normalize_id

CENTER_COLUMNS = ("x", "y", "z")
SIZE_COLUMNS = ("size_x", "size_y", "size_z")
COLOR_COLUMNS = ("red", "green", "blue")
REQUIRED_COLUMNS = ("label", *CENTER_COLUMNS, *SIZE_COLUMNS)
MAX_LABEL_CHARACTERS = 200
MAX_ROOM_CHARACTERS = 200
OTHER_LABEL_RANKS = range(2, 6)  # the columns label_2 and score_2 to label_5 and score_5

ID_COLUMNS = ("object_id", "id", "instance_id")  # in order of precedence
YAW_COLUMNS = ("yaw", "rotation")  # in order of precedence
_ROOM_COLUMNS = ("room", "room_name", "room_label")  # in order of precedence
_SHORT_COLOR_COLUMNS = ("r", "g", "b")
QUATERNION_COLUMNS = ("qx", "qy", "qz", "qw")
_OTHER_LABEL_COLUMNS = [(f"label_{rank}", f"score_{rank}") for rank in OTHER_LABEL_RANKS]
OPTIONAL_COLUMNS = (
    *("scene_id", "score", *ID_COLUMNS, *YAW_COLUMNS, *QUATERNION_COLUMNS, *_ROOM_COLUMNS, *COLOR_COLUMNS),
    *(*_SHORT_COLOR_COLUMNS, *chain.from_iterable(_OTHER_LABEL_COLUMNS)),
)
LABEL_COLUMNS = ("label", *(label_column for label_column, _ in _OTHER_LABEL_COLUMNS))
_NULL_STRINGS = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-"}
_MAX_QUATERNION_NORM_ERROR = 0.05
# An id remains a string if it has leading zeros, or too many digits for a JSON number to represent exactly.
_INTEGER_ID = re.compile(r"0|-?[1-9][0-9]{0,14}")


class NumericColumns(NamedTuple):
    """A scene's numeric values, in the file's units and axes."""

    centers: Float[np.ndarray, "objects 3"]
    sizes: Float[np.ndarray, "objects 3"]
    yaws: Float[np.ndarray, " objects"]
    colors: Float[np.ndarray, "objects 3"]
    scores: Float[np.ndarray, " objects"]


class SceneColumns:
    """One scene's parsed rows, at about 120 bytes per row.

    Parsing stops at the first invalid row and sets `error_message`, so that the table's other scenes remain usable.
    """

    __slots__ = (
        "_has_string_ids", "_id_column_indices", "_id_texts", "_other_labels", "_rooms", "_row_numbers", "_values",
        "error_message", "invalid_room_row_number", "labels", "quaternion_indices", "quaternions", "row_count",
    )  # fmt: skip

    def __init__(self) -> None:
        self.row_count = 0
        self.error_message: str | None = None
        self.invalid_room_row_number: int | None = None  # the first row whose room cell was ignored
        self.labels: list[str] = []
        self.quaternion_indices, self.quaternions = array("i"), array("d")
        self._other_labels: dict[int, OtherLabels] = {}
        self._rooms: dict[int, str] = {}
        self._values, self._row_numbers = array("d"), array("q")
        self._id_texts: list[str] = []
        self._id_column_indices = bytearray()  # per row, an index into ID_COLUMNS, or len(ID_COLUMNS) for no id
        self._has_string_ids = False

    def append(self, row: TableRow, read_columns: set[str]) -> None:
        """Parse `row`, and add the optional columns that it uses to `read_columns`."""
        self.row_count += 1
        if self.error_message is None and self.row_count <= MAX_OBJECTS:
            try:
                self._append_box(row, read_columns)
                self._append_color_and_score(row, read_columns)
                self._append_id(row, read_columns)
                self._append_labels(row, read_columns)
                self._append_room(row, read_columns)
            except InputError as error:
                self.error_message = str(error)  # the exception's traceback would keep the whole file in memory

    def get_values(self) -> NumericColumns:
        values = np.array(self._values).reshape(-1, 11)
        return NumericColumns(
            centers=values[:, 0:3],
            sizes=values[:, 3:6],
            yaws=values[:, 6],
            colors=values[:, 7:10],
            scores=values[:, 10],
        )

    def get_other_labels(self) -> tuple[OtherLabels, ...] | None:
        if not self._other_labels:
            return None
        return tuple(self._other_labels.get(index, ()) for index in range(self.row_count))

    def get_rooms(self) -> tuple[str | None, ...] | None:
        return tuple(map(self._rooms.get, range(self.row_count))) if self._rooms else None

    def get_ids(self, source: str) -> tuple[ObjectId, ...]:
        """Return the ids as written, or the row indices if the table has no id column."""
        if (column_index := min(self._id_column_indices)) == len(ID_COLUMNS):
            return tuple(range(self.row_count))
        normalized_ids = list(map(normalize_id, self._id_texts))
        are_integers = not self._has_string_ids and all(map(_INTEGER_ID.fullmatch, normalized_ids))
        ids = normalized_ids if are_integers else self._id_texts
        first_row_numbers: dict[str, int] = {}
        rows = zip(self._row_numbers, ids, self._id_column_indices, strict=True)
        for row_number, object_id, row_column_index in rows:
            if row_column_index != column_index:
                raise InputError(f"{source}, row {row_number}: column {ID_COLUMNS[column_index]} is empty")
            if (first_row_number := first_row_numbers.setdefault(object_id, row_number)) != row_number:
                raise InputError(f"{source}, rows {first_row_number} and {row_number}: id {object_id} is repeated")
        return tuple(map(int, ids)) if are_integers else tuple(ids)

    def _append_box(self, row: TableRow, read_columns: set[str]) -> None:
        self._values.extend([_parse_float(row, column, -MAX_COORDINATE, MAX_COORDINATE) for column in CENTER_COLUMNS])
        self._values.extend([_parse_float(row, column, 0, MAX_COORDINATE) for column in SIZE_COLUMNS])
        yaw_column = next((column for column in YAW_COLUMNS if _is_populated(row, column)), None)
        self._values.append(row.get_finite_float(yaw_column) if yaw_column else 0.0)
        if yaw_column:
            read_columns.add(yaw_column)
        elif _has_column_group(row, QUATERNION_COLUMNS):
            read_columns.update(QUATERNION_COLUMNS)
            self.quaternion_indices.append(self.row_count - 1)
            self.quaternions.extend(_parse_quaternion(row))

    def _append_color_and_score(self, row: TableRow, read_columns: set[str]) -> None:
        color_columns: tuple[str, ...] = ()
        if any(_is_populated(row, column) for column in COLOR_COLUMNS):
            color_columns = COLOR_COLUMNS
        elif _has_column_group(row, _SHORT_COLOR_COLUMNS):
            color_columns = _SHORT_COLOR_COLUMNS
        read_columns.update(color_columns)
        self._values.extend([_parse_float(row, column, 0, 255) for column in color_columns] or [math.nan] * 3)
        self._values.append(_parse_score(row, "score"))

    def _append_id(self, row: TableRow, read_columns: set[str]) -> None:
        id_column = next(filter(row.has_value, ID_COLUMNS), None)
        self._id_column_indices.append(ID_COLUMNS.index(id_column) if id_column else len(ID_COLUMNS))
        self._id_texts.append(sys.intern(row.get_text(id_column)) if id_column else "")
        self._row_numbers.append(row.row_number)
        if id_column:
            read_columns.add(id_column)
            self._has_string_ids |= row.is_typed and isinstance(row.cells[id_column], str)

    def _append_labels(self, row: TableRow, read_columns: set[str]) -> None:
        self.labels.append(sys.intern(parse_label(row)))
        other_labels = []
        for label_column, score_column in _OTHER_LABEL_COLUMNS:
            if label_column in row.cells and _is_populated(row, label_column):
                read_columns.update((label_column, score_column))
                other_labels.append((sys.intern(parse_label(row, label_column)), _parse_score(row, score_column)))
        if other_labels:
            self._other_labels[self.row_count - 1] = tuple(other_labels)

    def _append_room(self, row: TableRow, read_columns: set[str]) -> None:
        """Record the room of `row`. An invalid cell is not an error, since gevlm 0.1.0 accepted any value there."""
        column = next((column for column in _ROOM_COLUMNS if column in row.cells and _is_populated(row, column)), None)
        if column is None:
            return
        read_columns.add(column)
        if _is_room_name(row.cells[column]):
            self._rooms[self.row_count - 1] = sys.intern(row.get_text(column))
        elif self.invalid_room_row_number is None:
            self.invalid_room_row_number = row.row_number


def find_populated_columns(row: TableRow, columns: Iterable[str]) -> list[str]:
    """Return those of `columns` in which `row` has a value other than a null string, such as "n/a"."""
    return [column for column in columns if _is_populated(row, column)]


def parse_label(row: TableRow, column: str = "label") -> str:
    label = row.get_text(column)
    if len(label) > MAX_LABEL_CHARACTERS:
        raise row.make_error(f"the label has {len(label)} characters, and the limit is {MAX_LABEL_CHARACTERS}")
    return label


def _is_room_name(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | Number):
        return False
    return len(text := str(value)) <= MAX_ROOM_CHARACTERS and is_valid_unicode(text)


def _parse_score(row: TableRow, column: str) -> float:
    return _parse_float(row, column, 0, 1) if _is_populated(row, column) else math.nan


def _parse_float(row: TableRow, column: str, min_value: float, max_value: float) -> float:
    value = row.get_finite_float(column)
    if min_value <= value <= max_value:
        return value
    heading = row.get_heading(column)
    if value < min_value:
        raise row.make_error(f"column {heading} is {value:g}, which is {'negative' if min_value == 0 else 'too low'}")
    raise row.make_error(f"column {heading} is {value:g}, and can be at most {max_value:g}")


def _parse_quaternion(row: TableRow) -> list[float]:
    quaternion = [row.get_finite_float(column) for column in QUATERNION_COLUMNS]
    if abs((norm := math.hypot(*quaternion)) - 1) > _MAX_QUATERNION_NORM_ERROR:
        raise row.make_error(f"columns {', '.join(QUATERNION_COLUMNS)} have the norm {norm:g}, and it must be 1")
    return quaternion


def _is_populated(row: TableRow, column: str) -> bool:
    return row.has_value(column) and str(row.cells[column]).lower() not in _NULL_STRINGS


def _has_column_group(row: TableRow, columns: tuple[str, ...]) -> bool:
    """Return whether the table has all of `columns` and `row` populates any. A column `r` alone may be a radius."""
    return all(column in row.cells for column in columns) and any(_is_populated(row, column) for column in columns)
