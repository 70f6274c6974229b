"""Object tables in CSV, JSON, JSON Lines, Parquet and spreadsheet files."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from gevlm.errors import InputError
from gevlm.io.archives import ZipArchive
from gevlm.io.cell_grids import find_sheet_tables
from gevlm.io.content_types import ZIP_SIGNATURE, UnknownFormatError
from gevlm.io.table_rows import HeaderSpec, TableRow, describe_unread_columns, normalize_column_name
from gevlm.io.tabular import iter_record_rows, iter_rows
from gevlm.readers.column_aliases import ObjectHeaderSpec
from gevlm.readers.object_columns import REQUIRED_COLUMNS
from gevlm.readers.object_table import MAX_TABLE_ROWS, ObjectTable
from gevlm.readers.scene_format import SceneFile, SceneFormat
from gevlm.readers.table_conventions import CONVENTION_NAMES, parse_conventions
from gevlm.readers.table_normalization import NormalizedTable

_MAX_LISTED_NAMES = 8


class _RecordHeaderSpec(ObjectHeaderSpec):
    """Defers validation to `NormalizedTable`, which first expands nested values."""

    def validate_columns(self, columns: object, source: str) -> None:
        """Accept any `columns`."""


_RECORD_SPEC: HeaderSpec = _RecordHeaderSpec(REQUIRED_COLUMNS)


def read_object_table(file: SceneFile) -> ObjectTable:
    file.conventions.build_file_frame()  # validates the options before they are used
    if isinstance(file.json, dict):
        return _read_json_object(file)
    if file.encoding == "json":
        return read_object_records(file.json, file)
    if file.encoding == "workbook":
        return _read_workbook(file)
    if file.content.startswith(ZIP_SIGNATURE):
        listing = _list_names(ZipArchive(file.content, file.name).names)
        raise UnknownFormatError.from_description(file.name, f"a ZIP archive of {listing}")
    header_spec = _build_header_spec(file) if file.encoding == "csv" else _RECORD_SPEC
    rows = iter_rows(file.content, file.name, header_spec, MAX_TABLE_ROWS, file.max_uncompressed_bytes)
    return _build_table([_normalize_rows(rows, file)], file)


def read_object_records(records: Any, file: SceneFile) -> ObjectTable:
    """Read `records`, which should be a list with one dictionary per row, with the name and options of `file`."""
    return _build_table([_normalize_rows(iter_record_rows(records, file.name, _RECORD_SPEC), file)], file)


def _read_json_object(file: SceneFile) -> ObjectTable:
    """Read an object with a list of rows, and optionally `scene_id` and conventions, as the server returns it."""
    document = {normalize_column_name(key): value for key, value in file.json.items()}
    if not _build_header_spec(file).find_missing_columns(document):
        return read_object_records([file.json], file)  # JSON Lines with one row
    list_keys = [key for key, value in document.items() if isinstance(value, list) and _has_dictionary(value)]
    if len(list_keys) != 1 and "objects" not in document:
        description = f"JSON with the keys {_list_names(list(file.json))}" if document else "an empty JSON object"
        raise UnknownFormatError.from_description(file.name, description)
    rows_key = "objects" if "objects" in document else list_keys[0]
    try:
        stated = parse_conventions(document)
    except InputError as error:
        raise error.add_context(file.name) from None
    header_row = TableRow(file.name, 1, document)
    file = replace(
        file,
        conventions=file.conventions.merge_stated(stated, f"{file.name}: the file has"),
        default_scene_id=header_row.get_text("scene_id") if header_row.has_value("scene_id") else file.default_scene_id,
    )
    table = read_object_records(document[rows_key], file)
    unread_keys = (key for key in document if key not in (rows_key, "scene_id", *CONVENTION_NAMES))
    table.notes += describe_unread_columns(file.name, unread_keys, "keys")
    return table


def _read_workbook(file: SceneFile) -> ObjectTable:
    """Read each sheet that has a table. If there are several, a sheet's name is the default id of its scene."""
    sheets = find_sheet_tables(file.content, file.name, _build_header_spec(file), file.max_uncompressed_bytes)
    rows_by_sheet = {name: sheet_rows for name, rows in sheets.items() if (sheet_rows := list(rows))}
    if len(rows_by_sheet) > 1:
        for name, sheet_rows in rows_by_sheet.items():
            for row in sheet_rows:
                row.cells.setdefault("scene_id", name)
    return _build_table([_normalize_rows(iter(rows), file) for rows in rows_by_sheet.values() or [[]]], file)


def _build_header_spec(file: SceneFile) -> ObjectHeaderSpec:
    return ObjectHeaderSpec(heading_by_column=file.heading_by_column, up=file.conventions.up or "z")


def _normalize_rows(rows: Iterator[TableRow], file: SceneFile) -> NormalizedTable:
    return NormalizedTable(
        rows,
        source=file.name,
        header_spec=_build_header_spec(file),
        conventions=file.conventions,
        class_names=file.class_names,
    )


def _build_table(parts: list[NormalizedTable], file: SceneFile) -> ObjectTable:
    if any(part.conventions != parts[0].conventions for part in parts):
        raise InputError(f"{file.name}: the sheets have different units or axes", hint="save each in its own file")
    table = ObjectTable(
        chain(*parts), source=file.name, default_scene_id=file.default_scene_id, conventions=parts[0].conventions
    )
    table.notes += dict.fromkeys(note for part in parts for note in part.notes)
    return table


def _has_dictionary(items: list[Any]) -> bool:
    return any(isinstance(item, dict) for item in items)


def _list_names(names: list[str]) -> str:
    return ", ".join(f"{name:.40}" for name in names[:_MAX_LISTED_NAMES]) + ", ..." * (len(names) > _MAX_LISTED_NAMES)


TABLE_FORMAT = SceneFormat(name="table", read=read_object_table)
