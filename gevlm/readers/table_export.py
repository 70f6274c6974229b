"""Encoding of scenes as an object table that reads back to the same scenes."""

import csv
import io
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.io.text_files import MAX_FILE_BYTES
from gevlm.readers.object_columns import COLOR_COLUMNS, LABEL_COLUMNS, REQUIRED_COLUMNS
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.scene_files import parse_scene_file
from gevlm.readers.table_conventions import CONVENTIONS_COLUMN, TEXT_PREFIX, format_conventions_cell

type _Rows = list[dict[str, Any]]

_COLUMN_ORDER = (
    *("object_id", *REQUIRED_COLUMNS, "yaw", *COLOR_COLUMNS, "score", "room"),
    *(name for column in LABEL_COLUMNS[1:] for name in (column, column.replace("label", "score"))),
    *("scene_id", CONVENTIONS_COLUMN),
)
# Text that a spreadsheet may evaluate, or convert to a number, a date or a boolean, when it opens a CSV file.
_CONVERTIBLE_TEXT = re.compile(
    r"(?![0-9a-f]{8}(-[0-9a-f]{4}){3}-)[\W\d]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W*\d",
    re.IGNORECASE,
)
_MAX_ROUNDING_ERROR = 1e-6  # meters, radians or color levels


def encode_scenes(scenes: Sequence[Scene], name: str) -> bytes:
    """Return a table of `scenes` in their file frame. The extension of the file name `name` selects the format.

    Raises:
        InputError: If the extension is not supported, or the table would not read back to `scenes`.
    """
    if (suffix := PurePath(name).suffix.lower()) not in _ENCODERS:
        raise InputError(f"{name}: the extension must be one of {', '.join(_ENCODERS)}")
    rows = []
    for scene in scenes:
        scene_cells = {"scene_id": scene.name, CONVENTIONS_COLUMN: format_conventions_cell(scene)}
        rows += [row | scene_cells for row in convert_scene_to_rows(scene)]
    columns = [column for column in _COLUMN_ORDER if any(column in row for row in rows)]
    is_delimited = suffix in (".csv", ".tsv")
    content = _ENCODERS[suffix]([{name: _escape(row.get(name), is_delimited) for name in columns} for row in rows])
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{name}: the table would exceed the limit of {MAX_FILE_BYTES >> 20} MiB", hint="use .parquet")
    for scene, decoded_scene in zip(scenes, parse_scene_file(content, name).get_scenes(), strict=True):
        if field_name := _find_changed_field(scene, decoded_scene):
            raise InputError(f"{name}: this format cannot preserve the {field_name} of {scene.name}")
    return content


def _escape(cell: Any, is_delimited: bool) -> Any:
    if not isinstance(cell, str):
        return cell
    needs_prefix = (
        cell.startswith(TEXT_PREFIX) or cell[:1].isspace() or (is_delimited and _CONVERTIBLE_TEXT.match(cell))
    )
    return TEXT_PREFIX + cell if needs_prefix else cell


def _find_changed_field(scene: Scene, decoded_scene: Scene) -> str | None:
    for name in ("name", "ids", "labels"):
        if getattr(scene, name) != getattr(decoded_scene, name):
            return name
    for name in ("centers", "sizes", "yaws", "colors", "scores"):
        values, decoded_values = getattr(scene, name), getattr(decoded_scene, name)
        if not np.allclose(values, decoded_values, rtol=1e-14, atol=_MAX_ROUNDING_ERROR, equal_nan=True):
            return name
    if any(scene.get_room(index) != decoded_scene.get_room(index) for index in range(len(scene))):
        return "rooms"
    return None if _list_other_labels(scene) == _list_other_labels(decoded_scene) else "lower-ranked labels"


def _list_other_labels(scene: Scene) -> list[tuple[int, str]]:
    return [(index, label) for index, labels in enumerate(scene.other_labels or ()) for label, _ in labels]


def _encode_delimited(rows: _Rows, delimiter: str) -> bytes:
    """Quote all text, since a spreadsheet may also split cells at another delimiter. Excel needs the BOM."""
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerow(rows[0])
    csv.writer(output, delimiter=delimiter, quoting=csv.QUOTE_STRINGS).writerows(row.values() for row in rows)
    return output.getvalue().encode("utf-8-sig")


def _encode_json(rows: _Rows) -> bytes:
    return ("[\n" + ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\n]\n").encode()


def _encode_parquet(rows: _Rows) -> bytes:
    if len({type(row["object_id"]) for row in rows}) > 1:
        raise InputError("a Parquet column cannot hold both the numeric ids and the text ids of these scenes")
    pq.write_table(pa.Table.from_pylist(rows), output := io.BytesIO())
    return output.getvalue()


def _encode_xlsx(rows: _Rows) -> bytes:
    import xlsxwriter

    with xlsxwriter.Workbook(output := io.BytesIO(), {"in_memory": True}) as workbook:
        sheet, text_format = workbook.add_worksheet("objects"), workbook.add_format({"num_format": "@"})
        sheet.freeze_panes(1, 0)
        for row_index, cells in enumerate([list(rows[0]), *(row.values() for row in rows)]):
            for column_index, cell in enumerate(cells):
                if isinstance(cell, str):  # `write` would convert formulas and URLs
                    sheet.write_string(row_index, column_index, cell, text_format)
                elif cell is not None:
                    sheet.write_number(row_index, column_index, cell)
    return output.getvalue()


_ENCODERS: dict[str, Callable[[_Rows], bytes]] = {
    ".csv": partial(_encode_delimited, delimiter=","),
    ".tsv": partial(_encode_delimited, delimiter="\t"),
    ".xlsx": _encode_xlsx,
    ".json": _encode_json,
    ".parquet": _encode_parquet,
}
