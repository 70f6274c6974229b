"""The labels of a PLY file's instance ids, from a table or from 3RScan's, Replica's or ScanNet++'s JSON."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gevlm.errors import InputError
from gevlm.io.table_rows import HeaderSpec, TableRow, describe_unread_columns, find_unread_columns
from gevlm.io.tabular import MAX_IN_MEMORY_ROWS, iter_record_rows, limit_rows, read_rows
from gevlm.io.text_files import read_json
from gevlm.readers.object_columns import parse_label

# In order of precedence.
_ID_COLUMNS = ("object_id", "instance_id", "instance", "id")
_LABEL_COLUMNS = ("label", "class_name", "class", "category", "name")
# ScanNet++'s and Replica's labels for regions that are not objects.
_BACKGROUND_LABEL = re.compile(r"SPLIT|REMOVE|undefined|non-plane|anonymize_\w+")


class InstanceLabel(NamedTuple):
    label: str
    vertex_indices: list[int] | None  # set only by ScanNet++, whose PLY files have no instance ids

    @property
    def is_background(self) -> bool:
        return is_background_label(self.label, is_scannetpp=self.vertex_indices is not None)


class InstanceLabelFile(NamedTuple):
    instances: dict[int, InstanceLabel]  # by instance id
    notes: list[str]


def is_background_label(label: str, is_scannetpp: bool = False) -> bool:
    """Return whether `label` marks a region that is not an object. ScanNet++ also writes its labels in lowercase."""
    return any(map(_BACKGROUND_LABEL.fullmatch, (label, label.upper()) if is_scannetpp else [label]))


def read_instance_labels(path: Path) -> InstanceLabelFile:
    is_json, has_vertex_indices = path.suffix.lower() == ".json", False
    if is_json:
        content = read_json(path)
        rows, has_vertex_indices = _parse_json_rows(content, str(path)), _is_scannetpp_annotation(content, path)
    else:
        rows = _read_table_rows(path)
    id_column, label_column = _find_column(rows, _ID_COLUMNS), _find_column(rows, _LABEL_COLUMNS)
    instances: dict[int, InstanceLabel] = {}
    for row in rows:
        if not re.fullmatch(r"-?[0-9]{1,15}", id_text := row.get_id(id_column)):
            raise row.make_error(f"column {id_column} holds {id_text!r:.40}, and PLY instance ids must be integers")
        if int(id_text) in instances:
            raise row.make_error(f"id {id_text} is repeated")
        vertex_indices = _parse_vertex_indices(row) if has_vertex_indices else None
        instances[int(id_text)] = InstanceLabel(parse_label(row, label_column), vertex_indices)
    unread_columns = () if is_json else find_unread_columns(rows, (id_column, label_column))
    return InstanceLabelFile(instances, notes=describe_unread_columns(str(path), unread_columns))


def _read_table_rows(path: Path) -> list[TableRow]:
    """Try each of `_LABEL_COLUMNS`, because `read_rows` needs a column name to locate the header row."""
    errors = []
    for label_column in _LABEL_COLUMNS:
        try:
            return read_rows(path, [label_column])
        except InputError as error:
            errors.append(error)
    raise next((error for error in errors if "no column" not in str(error)), errors[0])


def _parse_json_rows(content: Any, source: str) -> list[TableRow]:
    records = content
    if isinstance(content, dict):
        if "segmentsFile" in content and str(content.get("sceneId")).startswith("scannet."):
            raise InputError(
                f"{source} is a ScanNet aggregation file, whose segments are in a separate file",
                hint="run `gevlm import scannet`",
            )
        id_label_records = [{"id": instance_id, "label": label} for instance_id, label in content.items()]
        records = content.get("segGroups") or content.get("objects") or id_label_records
    return list(limit_rows(iter_record_rows(records, source, HeaderSpec(())), source, MAX_IN_MEMORY_ROWS))


def _is_scannetpp_annotation(content: Any, path: Path) -> bool:
    """Only the file name distinguishes it from 3RScan's, in which `segments` are not vertex indices."""
    return isinstance(content, dict) and "segGroups" in content and path.name.lower().startswith("segments_anno")


def _parse_vertex_indices(row: TableRow) -> list[int]:
    indices = row.get_value("segments")
    if not (isinstance(indices, list) and all(type(index) is int for index in indices)):
        raise row.make_error("segments must be a list of vertex indices")
    return indices


def _find_column(rows: list[TableRow], candidates: Sequence[str]) -> str:
    for column in candidates:
        if any(row.has_value(column) for row in rows):
            return column
    raise InputError(f"{rows[0].source}: no column {candidates[0]}; the labels need object_id and label")
