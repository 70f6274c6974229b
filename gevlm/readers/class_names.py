"""The names of numeric classes, which the `labels` option supplies."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gevlm.errors import InputError, Option
from gevlm.io.table_rows import HeaderSpec, TableRow, normalize_column_name
from gevlm.io.tabular import MAX_IN_MEMORY_ROWS, detect_table_encoding, iter_record_rows, iter_rows
from gevlm.io.text_files import decode_text, parse_json, read_bytes

type InlineLabels = str | Sequence[str] | Mapping[int, str]
type LabelsOption = InlineLabels | Path

# The class orders of mmdetection3d's indoor detection datasets.
CLASS_LISTS = {
    "sunrgbd": "bed,table,sofa,chair,toilet,desk,dresser,night_stand,bookshelf,bathtub",
    "scannet": "cabinet,bed,chair,sofa,table,door,window,bookshelf,picture,counter,desk,curtain,refrigerator,"
    "shower curtain,toilet,sink,bathtub,garbage bin",
    "s3dis": "table,chair,sofa,bookcase,board",
}
# In order of precedence.
_NUMBER_COLUMNS = ("class_id", "label_id", "category_id", "id", "index", "number", "semantic_label", "class", "label")
_NAME_COLUMNS = ("name", "class_name", "label_name", "category", "label", "class")
_CLASS_NUMBER = re.compile(r"(-?[0-9]{1,15})(?:\.0)?")
_NUMBERED_NAME = re.compile(r"(-?[0-9]{1,15})(?:\s*[=:,;|\t]\s*| +)(.+)")
_HYDRA_LABEL = re.compile(r"^[ \t]*- *\{? *label: *([0-9]{1,15})[,\s]+name: *([^},\n]+)", re.MULTILINE)


class _ClassHeaderSpec(HeaderSpec):
    def find_missing_columns(self, columns: Iterable[str]) -> list[str]:
        return [name for name, column in zip(self.required_columns, _find_columns(columns), strict=True) if not column]


_HEADER_SPEC = _ClassHeaderSpec(("id", "name"))


def read_class_names(labels: LabelsOption | None) -> dict[int, str]:
    """Return the name of each class number, from the file `labels` or as `parse_class_names` does."""
    path = find_labels_path(labels)
    if path is None:
        assert not isinstance(labels, Path)
        return parse_class_names(labels)
    content, source = read_bytes(path), str(path)
    match detect_table_encoding(content, source):
        case "json":
            return _parse_json_names(parse_json(content, source), source)
        case "csv":
            text = decode_text(content, source)
            if pairs := _HYDRA_LABEL.findall(text):
                return _index_names(pairs, source)
            lines = [line for line in text.strip().split("\n") if not line.startswith("#")]
            if not any(all(_find_columns(map(normalize_column_name, re.split("[,;|\t]", line)))) for line in lines):
                return _parse_name_list(lines if len(lines) != 1 else lines[0].split(","), source)
    return _parse_name_rows(iter_rows(content, source, _HEADER_SPEC, MAX_IN_MEMORY_ROWS), source)


def find_labels_path(labels: LabelsOption | None) -> Path | None:
    """Return the file that `labels` names, or None if it holds the names itself."""
    if not isinstance(labels, str):
        return labels if isinstance(labels, Path) else None
    is_inline = labels.lower() in CLASS_LISTS or (re.search("[,=]", labels) and not Path(labels).is_file())
    return None if is_inline else Path(labels)


def parse_class_names(labels: InlineLabels | None) -> dict[int, str]:
    """Parse a key of `CLASS_LISTS`, text such as `bed,table` or `5=chair,7=table`, a list or a mapping."""
    if labels is None:
        return {}
    if isinstance(labels, str):
        return _parse_name_list(CLASS_LISTS.get(labels.lower(), labels).split(","), "labels")
    return _index_names(labels.items() if isinstance(labels, Mapping) else enumerate(labels), "labels")


def parse_class_number(label: object) -> int | None:
    match = _CLASS_NUMBER.fullmatch(str(label).strip())
    return int(match[1]) if match else None


def get_class_name(class_names: Mapping[int, str], number: int, location: str) -> str:
    """Return the name of class `number`. `location` starts the error message."""
    if number not in class_names:
        raise make_unnamed_class_error(f"{location}: class {number} has no name")
    return class_names[number]


def make_unnamed_class_error(message: str) -> InputError:
    return InputError(
        message,
        hint=[
            "set ",
            Option("labels"),
            f" to a list such as 0=bed,1=table, to a file of names, or to one of {', '.join(CLASS_LISTS)}",
        ],
    )


def _find_columns(columns: Iterable[str]) -> tuple[str | None, str | None]:
    """Return the number column and the name column."""
    names = set(columns)
    name_column = next((column for column in _NAME_COLUMNS if column in names), None)
    return next((column for column in _NUMBER_COLUMNS if column in names - {name_column}), None), name_column


def _parse_name_rows(rows: Iterable[TableRow], source: str) -> dict[int, str]:
    pairs = []
    for row in rows:
        number_column, name_column = _find_columns(row.cells)
        pairs.append((row.get_text(number_column or "id"), row.get_text(name_column or "name")))
    return _index_names(pairs, source)


def _parse_json_names(document: Any, source: str) -> dict[int, str]:
    """Parse a list of names, of [number, name] pairs or of rows, or a mapping in either direction."""
    if isinstance(document, dict):
        document = next((document[key] for key in ("classes", "categories", "names") if key in document), document)
    if isinstance(document, dict):
        is_inverted = all(type(value) is int for value in document.values())
        return _index_names((item[::-1] if is_inverted else item for item in document.items()), source)
    if not isinstance(document, list) or any(isinstance(item, dict) for item in document):
        return _parse_name_rows(iter_record_rows(document, source, _HEADER_SPEC), source)
    has_pairs = all(isinstance(item, list) and len(item) == 2 for item in document)
    return _index_names(document if has_pairs else enumerate(document), source)


def _parse_name_list(items: list[str], source: str) -> dict[int, str]:
    """Parse `items`, which either all start with their class number, or are names in class order from 0."""
    items = [item.strip() for item in items]
    matches = [_NUMBERED_NAME.fullmatch(item) for item in items if item]
    if all(matches):
        return _index_names(((match[1], match[2]) for match in matches if match), source)
    if any(re.search("[=;|\t]|,\\s*[0-9]|[0-9]\\s*[,:]", item) for item in items):
        raise InputError(f"{source}: expected only names, only NUMBER=NAME items, or a table with columns id and name")
    return _index_names(enumerate(items), source)


def _index_names(pairs: Iterable[Sequence[Any]], source: str) -> dict[int, str]:
    class_names: dict[int, str] = {}
    for key, value in pairs:
        name = value.strip(" \t\"'") if isinstance(value, str) else ""
        if (number := parse_class_number(key)) is None or not name:
            raise InputError(f"{source}: expected a class number and its name, not {key!r:.40} and {value!r:.40}")
        if class_names.setdefault(number, name) != name:
            raise InputError(f"{source}: class {number} has two names")
    if not class_names:
        raise InputError(f"{source}: there are no class names")
    return class_names
