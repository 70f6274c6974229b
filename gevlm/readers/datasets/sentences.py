"""A user's table of referring expressions, each with the id of its target."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from gevlm.data.example import SPEAKER_POSITION_SUBSET, USER_TEXT_SUBSET, Example, ExampleRow, parse_text_column
from gevlm.data.pose import Pose
from gevlm.geometry.cameras import make_level_rotation
from gevlm.io.table_rows import TableRow, describe_unread_columns, find_unread_columns
from gevlm.io.tabular import read_rows

SENTENCES_DATASET = "sentences"
_TARGET_COLUMNS = ("target", "target_id", "object_id", "expected")  # in order of precedence
_POSITION_COLUMNS = ("position_x", "position_y", "position_z")


def read_sentences(path: Path, scene_ids: Collection[str]) -> list[ExampleRow]:
    """Read the table at `path`. Its `scene_id` column is optional if `scene_ids` has exactly one element."""
    rows = read_rows(path, ["text"])
    target_column = _find_target_column(rows)
    default_scene_id = next(iter(scene_ids)) if len(scene_ids) == 1 else None
    return [ExampleRow(row, _parse_example(row, target_column, default_scene_id)) for row in rows]


def describe_unread_sentence_columns(example_rows: list[ExampleRow]) -> list[str]:
    rows = [example_row.row for example_row in example_rows]
    read_columns = {"text", "scene_id", "heading", "position", *_POSITION_COLUMNS, _find_target_column(rows)}
    return describe_unread_columns(rows[0].source, find_unread_columns(rows, read_columns))


def _find_target_column(rows: list[TableRow]) -> str:
    return next((name for name in _TARGET_COLUMNS if any(row.has_value(name) for row in rows)), _TARGET_COLUMNS[0])


def _parse_example(row: TableRow, target_column: str, default_scene_id: str | None) -> Example:
    position = _parse_position(row)
    return Example(
        key=f"{Path(row.source).name}:{row.row_number}",
        scene_id=row.get_text("scene_id") if row.has_value("scene_id") or not default_scene_id else default_scene_id,
        text=parse_text_column(row, "text"),
        target=row.get_id(target_column),
        speaker_pose=Pose(rotation=_parse_rotation(row), position=np.array(position) if position else None),
        subsets=(USER_TEXT_SUBSET, SPEAKER_POSITION_SUBSET) if position else (USER_TEXT_SUBSET,),
    )


def _parse_rotation(row: TableRow) -> np.ndarray | None:
    return make_level_rotation(math.radians(row.get_finite_float("heading"))) if row.has_value("heading") else None


def _parse_position(row: TableRow) -> list[float]:
    """Parse the `position` list, or else `_POSITION_COLUMNS`. The result is empty if both are absent."""
    if row.has_value("position"):
        coordinates = row.get_value("position")
        if not isinstance(coordinates, list):
            raise row.make_error(
                f"column position must be a list; in a spreadsheet, use {', '.join(_POSITION_COLUMNS)}"
            )
        row = replace(row, cells=dict(zip(_POSITION_COLUMNS, coordinates, strict=False)))
    position = [row.get_finite_float(column) for column in _POSITION_COLUMNS if row.has_value(column)]
    if len(position) == 1:
        raise row.make_error("a position needs two or three numbers")
    return position
