"""Object tables: rows with the standard column names and one labeled box each, which every box format produces."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from gevlm.data.scene import MAX_OBJECTS, Scene
from gevlm.errors import InputError
from gevlm.io.table_rows import TableRow, describe_unread_columns
from gevlm.io.tabular import limit_rows
from gevlm.readers.frame_validation import validate_file_frame, validate_scene_frame
from gevlm.readers.object_columns import (
    CENTER_COLUMNS,
    COLOR_COLUMNS,
    MAX_ROOM_CHARACTERS,
    OTHER_LABEL_RANKS,
    REQUIRED_COLUMNS,
    SIZE_COLUMNS,
    SceneColumns,
    find_populated_columns,
)
from gevlm.readers.orientations import fit_upright_boxes, validate_angle_units
from gevlm.readers.scene_format import FileConventions, SceneCollection

MAX_TABLE_ROWS = 5_000_000
MAX_TABLE_SCENES = 500_000
_MAX_SAMPLED_SCENES = 200  # for validating the units and up axis of the whole file


class ObjectTable(SceneCollection):
    """The scenes of a table. File-level errors are raised on construction, and a row's when its scene is loaded.

    Args:
        rows: The rows, which are consumed once and not retained.
        source: The file name for error messages.
        default_scene_id: The scene id if the table has no `scene_id` column.
        conventions: The units and axes of the rows.
    """

    def __init__(
        self, rows: Iterable[TableRow], *, source: str, default_scene_id: str, conventions: FileConventions
    ) -> None:
        self.source, self._conventions, self._file_frame = source, conventions, conventions.build_file_frame()
        self._columns_by_scene: dict[str, SceneColumns] = defaultdict(SceneColumns)
        read_columns, populated_columns = {*REQUIRED_COLUMNS, "scene_id", "score"}, dict[str, None]()
        self._has_scene_ids, first_row_without_id = False, None
        for row in limit_rows(rows, source, MAX_TABLE_ROWS):
            if row.has_value("scene_id"):
                self._has_scene_ids, scene_id = True, row.get_text("scene_id")
            else:
                first_row_without_id, scene_id = first_row_without_id or row, default_scene_id
            self._columns_by_scene[scene_id].append(row, read_columns)
            new_columns = [name for name in row.cells if name not in read_columns and name not in populated_columns]
            if new_columns:
                populated_columns |= dict.fromkeys(find_populated_columns(row, new_columns))
            if len(self._columns_by_scene) > MAX_TABLE_SCENES:
                raise InputError(f"{source}: more scenes than the limit of {MAX_TABLE_SCENES:,}", hint="split the file")
        if self._has_scene_ids and first_row_without_id:
            raise first_row_without_id.make_error("column scene_id is empty")
        self.notes = describe_unread_columns(source, (name for name in populated_columns if name not in read_columns))
        self.notes += self._describe_invalid_rooms()
        self._validate_conventions()

    def __len__(self) -> int:
        return len(self._columns_by_scene)

    def __contains__(self, scene_id: str) -> bool:
        return scene_id in self._columns_by_scene

    def list_scene_ids(self) -> list[str]:
        return list(self._columns_by_scene)

    def load_scene(self, scene_id: str) -> Scene:
        scene, conventions = self._build_scene(scene_id), self._conventions
        validate_scene_frame(scene, self._format_location(scene_id), conventions.units, conventions.up, len(self))
        return scene

    def _describe_invalid_rooms(self) -> list[str]:
        """Return one warning that names the first ignored room cell, or an empty list if there is none."""
        row_numbers = (columns.invalid_room_row_number for columns in self._columns_by_scene.values())
        if (row_number := min(filter(None, row_numbers), default=None)) is None:
            return []
        requirement = f"a number or text of at most {MAX_ROOM_CHARACTERS} characters"
        return [f"{self.source}: rooms that are not {requirement} were not read, first in row {row_number}"]

    def _validate_conventions(self) -> None:
        """Validate the angle units, length units and up axis against the whole file."""
        valid_columns = (columns for columns in self._columns_by_scene.values() if columns.error_message is None)
        scene_yaws = (columns.get_values().yaws for columns in valid_columns)
        validate_angle_units(scene_yaws, self.source, self._conventions.angles)
        if len(self) == 1:
            return  # `load_scene` validates it
        sampled_scenes = []
        for scene_id in islice(self._columns_by_scene, 0, None, math.ceil(len(self) / _MAX_SAMPLED_SCENES)):
            with contextlib.suppress(InputError):  # raised when that scene is loaded
                sampled_scenes.append(self._build_scene(scene_id))
        if sampled_scenes:
            validate_file_frame(sampled_scenes, self.source, self._conventions.units, self._conventions.up)

    def _format_location(self, scene_id: str) -> str:
        return f"{self.source}, scene {scene_id}" if self._has_scene_ids else self.source

    def _build_scene(self, scene_id: str) -> Scene:
        columns, file_frame = self._columns_by_scene[scene_id], self._file_frame
        if (row_count := columns.row_count) > MAX_OBJECTS:
            raise InputError(
                f"{self._format_location(scene_id)}: {row_count:,} objects, and the limit is {MAX_OBJECTS:,} per scene"
            )
        if columns.error_message:
            raise InputError(columns.error_message)
        values = columns.get_values()
        centers, sizes = file_frame.convert_boxes_from_file(values.centers, values.sizes)
        # The fields of `values` are views of one array, which the scene would keep alive unless they are copied.
        file_yaws = values.yaws.copy() if self._conventions.angles == "radians" else np.radians(values.yaws)
        yaws = file_frame.convert_angle_from_file(file_yaws)
        if indices := list(columns.quaternion_indices):
            quaternions = np.reshape(columns.quaternions, (-1, 4))
            sizes[indices], yaws[indices] = fit_upright_boxes(sizes[indices], quaternions, file_frame)
        colors = values.colors.copy()
        if np.any((colors > 0) & (colors < 1)) and np.nanmax(colors) <= 1:
            colors = colors * 255  # the file uses the range 0 to 1
        return Scene(
            name=scene_id,
            ids=columns.get_ids(self.source),
            labels=tuple(columns.labels),
            centers=centers,
            sizes=sizes,
            yaws=yaws,
            colors=colors,
            scores=values.scores.copy(),
            file_frame=file_frame,
            other_labels=columns.get_other_labels(),
            rooms=columns.get_rooms(),
        )


def convert_scene_to_rows(scene: Scene) -> list[dict[str, Any]]:
    """Convert `scene` to object table rows in its file frame, omitting NaN values and unknown rooms."""
    centers, sizes = scene.file_frame.convert_boxes_to_file(scene.centers, scene.sizes)
    yaws = np.degrees(scene.file_frame.convert_angle_to_file(scene.yaws)).round(9)
    values = np.column_stack([centers, sizes, yaws, scene.colors, scene.scores]).tolist()
    columns = (*CENTER_COLUMNS, *SIZE_COLUMNS, "yaw", *COLOR_COLUMNS, "score")
    rows: list[dict[str, Any]] = [
        {"object_id": object_id, "label": label, **dict(zip(columns, row_values, strict=True))}
        for object_id, label, row_values in zip(scene.ids, scene.labels, values, strict=True)
    ]
    for row, other_labels in zip(rows, scene.other_labels or (), strict=False):
        for rank, (label, score) in zip(OTHER_LABEL_RANKS, other_labels, strict=False):
            row |= {f"label_{rank}": label, f"score_{rank}": score}
    for row, room in zip(rows, scene.rooms or (), strict=False):
        if room is not None:
            row["room"] = room
    return [{column: value for column, value in row.items() if value == value} for row in rows]
