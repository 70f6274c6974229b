"""The JSON encoding of Apple RoomPlan's `CapturedRoom` and `CapturedStructure`."""

import math
from typing import Any

import numpy as np

from gevlm.data.scene import MAX_OBJECTS
from gevlm.errors import InputError, Option
from gevlm.io.table_rows import TableRow
from gevlm.readers.object_columns import CENTER_COLUMNS, SIZE_COLUMNS
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.roomplan_sections import PlanItem, assign_rooms, parse_sections, parse_story
from gevlm.readers.scene_format import FileConventions, SceneFile, SceneFormat

_CONVENTIONS = FileConventions(units="m", up="y", angles="degrees")  # of the converted rows
_SURFACE_KEYS = ("walls", "doors", "windows", "openings", "floors")
_LABEL_TEMPLATE_BY_ATTRIBUTE = {"StorageType": "{}", "ChairType": "{} chair", "TableType": "{} table"}


def is_roomplan_file(file: SceneFile) -> bool:
    return isinstance(file.json, dict) and any(key in file.json for key in (*_SURFACE_KEYS, "rooms"))


def read_roomplan(file: SceneFile) -> ObjectTable:
    return build_capture_table(file.json, file)


def build_capture_table(capture: dict[str, Any], file: SceneFile) -> ObjectTable:
    """Convert `capture`, which has the structure of RoomPlan's JSON and was read from `file`."""
    declared = file.conventions
    is_frame_compatible = declared.units in (None, "m") and declared.up in (None, "y")
    if not is_frame_compatible or declared.handedness not in (None, "right") or declared.angles:
        raise InputError(
            f"{file.name}: RoomPlan writes right-handed metres with y up",
            hint=["omit ", Option("units"), ", ", Option("up"), ", ", Option("handedness"), " and ", Option("angles")],
        )
    rows, stories = _convert_capture_to_rows(capture, file.name)
    notes = _add_room_cells(rows, stories, capture, file.name)
    table = ObjectTable(rows, source=file.name, default_scene_id=file.default_scene_id, conventions=_CONVENTIONS)
    table.notes += notes
    return table


def _convert_capture_to_rows(capture: dict[str, Any], source: str) -> tuple[list[TableRow], list[int | None]]:
    """Return the row and the story of each item of `capture`."""
    rows: list[TableRow] = []
    stories: list[int | None] = []
    for key in ("objects", *_SURFACE_KEYS):
        for item_number, item in enumerate(_collect_items(capture, key, source), 1):
            try:
                rows.append(TableRow(source, len(rows) + 1, _convert_item_to_cells(item)))
            except KeyError, TypeError, ValueError, OverflowError:
                required_fields = "an identifier, a category, 3 dimensions and a transform of 16 numbers"
                raise InputError(f"{source}: item {item_number} of {key} needs {required_fields}") from None
            stories.append(parse_story(item))
    if not rows:
        raise InputError(f"{source}: this RoomPlan capture has no objects and no walls")
    return rows, stories


def _add_room_cells(rows: list[TableRow], stories: list[int | None], capture: dict[str, Any], source: str) -> list[str]:
    """Set the `room` cell of `rows` from the sections of `capture`. Return a warning if the sections are invalid."""
    try:
        sections = parse_sections(capture)
    except ValueError as error:  # not fatal, since gevlm 0.1.0 accepted any value of `sections`
        return [f"{source}: rooms were not read: {error}"]
    if sections and len(rows) <= MAX_OBJECTS:  # `ObjectTable` rejects a larger scene
        items = [_project_row(row.cells, story) for row, story in zip(rows, stories, strict=True)]
        with np.errstate(over="ignore", invalid="ignore"):  # `ObjectTable` rejects coordinates that overflow
            rooms = assign_rooms(items, sections)
        for row, room in zip(rows, rooms, strict=True):
            row.cells["room"] = room
    return []


def _project_row(cells: dict[str, Any], story: int | None) -> PlanItem:
    center, yaw = (cells["x"], cells["z"]), math.radians(cells["yaw"])
    return PlanItem(label=cells["label"], center=center, length=cells["size_x"], yaw=yaw, story=story)


def _collect_items(capture: dict[str, Any], key: str, source: str) -> list[dict[str, Any]]:
    """Return the top-level list `key`, or else the union of the rooms' lists, which a top-level list duplicates."""
    items, rooms = _get_list(capture, key, source), _get_list(capture, "rooms", source)
    if items:
        return items
    return list({str(item.get("identifier")): item for room in rooms for item in _get_list(room, key, source)}.values())


def _get_list(parent: dict[str, Any], key: str, source: str) -> list[dict[str, Any]]:
    items = parent.get(key) or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{source}: {key} must be a list of JSON objects")
    return items


def _convert_item_to_cells(item: dict[str, Any]) -> dict[str, Any]:
    *axes, center = np.asarray_chkfinite(item["transform"], dtype=float).reshape(4, 4)[:, :3]  # column-major
    sizes = np.asarray_chkfinite(item["dimensions"], dtype=float).reshape(3)
    vertical_axis = int(np.abs(np.array(axes)[:, 1]).argmax())  # local z for a floor, otherwise local y
    length_axis, width_axis = (axis for axis in range(3) if axis != vertical_axis)
    (label,) = [item["category"]] if isinstance(item["category"], str) else item["category"]
    return {
        "object_id": item["identifier"],
        "label": label,
        "label_2": _find_attribute_label(item.get("attributes")),
        **dict(zip(CENTER_COLUMNS, center.tolist(), strict=True)),
        **dict(zip(SIZE_COLUMNS, sizes[[length_axis, vertical_axis, width_axis]].tolist(), strict=True)),
        "yaw": math.degrees(math.atan2(-axes[length_axis][2], axes[length_axis][0])),
    }


def _find_attribute_label(attributes: Any) -> str | None:
    """Return a label that is more specific than the category, such as "shelf" for `{"StorageType": "shelf"}`."""
    for name, value in attributes.items() if isinstance(attributes, dict) else ():
        if name in _LABEL_TEMPLATE_BY_ATTRIBUTE and value != "unidentified":
            return "stool" if value == "stool" else _LABEL_TEMPLATE_BY_ATTRIBUTE[name].format(value)
    return None


ROOMPLAN_FORMAT = SceneFormat(name="roomplan", read=read_roomplan, matches_content=is_roomplan_file)
