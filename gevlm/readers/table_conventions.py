"""The conventions that a table states itself: in a JSON table's top-level keys, or in the column of an export."""

import re
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import lru_cache
from typing import Any

from gevlm.data.coordinate_frame import format_up_vector
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.io.table_rows import TableRow
from gevlm.readers.column_aliases import parse_unit
from gevlm.readers.scene_format import FileConventions

# A column survives every table format and a spreadsheet's sorting, which a title row or metadata would not.
CONVENTIONS_COLUMN = "gevlm_conventions"
CONVENTION_NAMES = tuple(field.name for field in fields(FileConventions))
TEXT_PREFIX = "'"  # in a table with `CONVENTIONS_COLUMN`, it is removed from the start of each cell
_TEXT_IDS = "ids=text"


def format_conventions_cell(scene: Scene) -> str:
    frame = scene.file_frame
    cell = f"units={frame.units} up={frame.up} handedness={frame.handedness} angles=degrees"
    if frame.up_vector:
        cell += f" up_vector={format_up_vector(frame.up_vector)}"
    return f"{cell} {_TEXT_IDS}" if any(isinstance(object_id, str) for object_id in scene.ids) else cell


def parse_conventions_cell(row: TableRow) -> FileConventions | None:
    if not row.has_value(CONVENTIONS_COLUMN):
        return None
    try:
        return _parse_conventions_text(row.get_text(CONVENTIONS_COLUMN))
    except InputError as error:
        raise row.make_error(f"column {CONVENTIONS_COLUMN}: {error}") from None


def parse_conventions(values: Mapping[str, Any]) -> FileConventions:
    """Validate the items of `values` that are in `CONVENTION_NAMES`. None means not stated."""
    texts = {name: str(values[name]).strip().lower() for name in CONVENTION_NAMES if values.get(name) is not None}
    choices: dict[str, Any] = {name: parse_unit(text) or text[:80] for name, text in texts.items()}
    conventions = FileConventions(**choices)
    try:
        conventions.build_file_frame()
    except InputError as error:
        raise InputError(str(error)) from None  # the error names a key of the file here, not an option
    return conventions


def decode_exported_row(row: TableRow) -> TableRow:
    """Remove `CONVENTIONS_COLUMN` and each `TEXT_PREFIX` from `row`, and restore the type of its id."""
    cells = {
        name: cell.removeprefix(TEXT_PREFIX) if isinstance(cell, str) else cell for name, cell in row.cells.items()
    }
    has_text_ids = _TEXT_IDS in str(cells.pop(CONVENTIONS_COLUMN, "")).lower()
    row = replace(row, cells=cells)
    if not (has_text_ids and row.has_value("object_id")):
        return row
    return replace(row, cells=cells | {"object_id": row.get_text("object_id")}, is_typed=True)


@lru_cache(maxsize=16)
def _parse_conventions_text(text: str) -> FileConventions:
    items = re.split(r"\s+", text.lower().replace(_TEXT_IDS, "").strip())
    values = dict(item.partition("=")[::2] for item in items)
    if not values.keys() <= set(CONVENTION_NAMES):
        raise InputError(f"expected items such as units=m up=z, not {text!r:.80}")
    return parse_conventions(values)
