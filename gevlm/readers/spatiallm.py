"""SpatialLM's layout format, which has one `name=Kind(fields)` item per line."""

import math
import re
from dataclasses import dataclass, replace

from gevlm.errors import InputError, Option
from gevlm.io.content_types import ZIP_SIGNATURE
from gevlm.io.table_rows import TableRow
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_format import SceneFile, SceneFormat

# A spreadsheet may quote a line, or pad it with delimiters.
_ITEM_START = re.compile(r'^[ \t"]*(?:<\|layout_s\|>)?[a-z]+_\d+ *= *(?:wall|door|window|bbox) *\(', re.I | re.M)
_PADDING_CHARACTERS = ' \t",;'
_ITEM = re.compile(r"(?P<name>\w+) *= *(?P<kind>\w+) *\((?P<fields>.*)\)")
_FIELD_COUNTS = {"wall": 8, "door": 6, "window": 6, "bbox": 8}
_DETECTION_CHARACTERS = 10_000


@dataclass(frozen=True, kw_only=True)
class _LayoutItem:
    row: TableRow  # has no cells; it locates the item in error messages
    name: str
    kind: str  # a key of _FIELD_COUNTS
    text_field: str  # the class of a bbox, or the wall name of a door or window
    values: list[float]


def is_spatiallm_file(file: SceneFile) -> bool:
    if file.encoding != "csv" or file.content.startswith(ZIP_SIGNATURE):
        return False
    return _ITEM_START.search(file.decode_text(), 0, _DETECTION_CHARACTERS) is not None


def read_spatiallm(file: SceneFile) -> ObjectTable:
    declared = file.conventions
    if declared.angles not in (None, "radians"):
        raise InputError(f"{file.name}: SpatialLM writes radians", hint=["omit ", Option("angles")])
    items = _parse_items(file.decode_text(), file.name)
    if declared.units is None and all(value.is_integer() for item in items for value in item.values):
        raise InputError(
            f"{file.name}: every value is an integer, as in SpatialLM's raw output, which is in bins and not metres",
            hint=["use the layout that its inference.py saves, or pass ", Option("units", "m")],
        )
    wall_by_name = {item.name.lower(): item for item in items if item.kind == "wall"}
    rows = [_convert_item_to_row(item, wall_by_name) for item in items]
    conventions = replace(declared, up=declared.up or "z", angles="degrees")
    return ObjectTable(rows, source=file.name, default_scene_id=file.default_scene_id, conventions=conventions)


def _parse_items(text: str, source: str) -> list[_LayoutItem]:
    """Skip any lines before the first item. Each later line must be an item, a comment or blank."""
    items: list[_LayoutItem] = []
    for line_number, raw_line in enumerate(text.split("\n"), 1):
        line = re.sub(r"<\|layout_[se]\|>", "", raw_line).strip(_PADDING_CHARACTERS)
        if line and not line.startswith("#") and (items or _ITEM_START.match(line)):
            items.append(_parse_item(line, TableRow(source, line_number, {})))
    return items


def _parse_item(line: str, row: TableRow) -> _LayoutItem:
    match = _ITEM.fullmatch(line)
    if match is None or (kind := match["kind"].lower()) not in _FIELD_COUNTS:
        raise row.make_error(f"{line!r:.60} is not a complete Wall, Door, Window or Bbox; is the file cut off?")
    fields = [field.strip(" \"'") for field in re.split("[,;\t]", match["fields"])]
    if len(fields) != _FIELD_COUNTS[kind]:
        raise row.make_error(f"a {match['kind']} has {_FIELD_COUNTS[kind]} fields, and this has {len(fields)}")
    text_field = "" if kind == "wall" else fields.pop(0)
    numeric_row = replace(row, cells={str(column): field for column, field in enumerate(fields, 1 + bool(text_field))})
    values = list(map(numeric_row.get_finite_float, numeric_row.cells))
    return _LayoutItem(row=row, name=match["name"], kind=kind, text_field=text_field, values=values)


def _convert_item_to_row(item: _LayoutItem, wall_by_name: dict[str, _LayoutItem]) -> TableRow:
    if item.kind == "bbox":
        x, y, z, yaw, size_x, size_y, size_z = item.values
    else:
        if (wall := item if item.kind == "wall" else wall_by_name.get(item.text_field.lower())) is None:
            raise item.row.make_error(f"this {item.kind} is in {item.text_field!r:.40}, and there is no such wall")
        start_x, start_y, start_z, end_x, end_y, end_z, wall_height, size_y = wall.values
        yaw = math.atan2(end_y - start_y, end_x - start_x)
        if item.kind == "wall":
            x, y, z = (start_x + end_x) / 2, (start_y + end_y) / 2, (start_z + end_z + wall_height) / 2
            size_x, size_z = math.hypot(end_x - start_x, end_y - start_y), wall_height
        else:
            x, y, z, size_x, size_z = item.values
    label = item.text_field if item.kind == "bbox" else item.kind
    box = {"x": x, "y": y, "z": z, "yaw": math.degrees(yaw), "size_x": size_x, "size_y": size_y, "size_z": size_z}
    return replace(item.row, cells={"object_id": item.name, "label": label, **box})


SPATIALLM_FORMAT = SceneFormat(name="spatiallm", read=read_spatiallm, matches_content=is_spatiallm_file)
