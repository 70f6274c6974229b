"""Conversion of a user's table rows to the standard columns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from itertools import chain, islice
from typing import Any, cast, get_args

from gevlm.data.coordinate_frame import METERS_PER_UNIT, AngleUnits, Units
from gevlm.errors import InputError, Option
from gevlm.io.table_rows import TableRow, normalize_column_name
from gevlm.readers.class_names import get_class_name, make_unnamed_class_error, parse_class_number
from gevlm.readers.column_aliases import LENGTH_COLUMNS, MAX_COLUMNS, MIN_COLUMNS, ObjectHeaderSpec
from gevlm.readers.object_columns import (
    CENTER_COLUMNS,
    LABEL_COLUMNS,
    QUATERNION_COLUMNS,
    REQUIRED_COLUMNS,
    SIZE_COLUMNS,
    YAW_COLUMNS,
    find_populated_columns,
)
from gevlm.readers.scene_format import FileConventions
from gevlm.readers.table_conventions import CONVENTIONS_COLUMN, decode_exported_row, parse_conventions_cell

_SAMPLED_ROW_COUNT = 100  # JSON has no header, so the keys of the first rows serve as one


class NormalizedTable:
    """Rows with the standard column names, class names for numbers, and one length unit.

    Args:
        rows: The rows as they are in the file. They are consumed once.
        source: The file name, for error messages.
        header_spec: The mapping of columns.
        conventions: The declared conventions. The attribute adds those that the table states.
        class_names: The name of each numeric label.
    """

    def __init__(
        self,
        rows: Iterator[TableRow],
        *,
        source: str,
        header_spec: ObjectHeaderSpec,
        conventions: FileConventions,
        class_names: Mapping[int, str],
    ) -> None:
        self._source, self._class_names = source, class_names
        sample = list(islice(rows, _SAMPLED_ROW_COUNT))
        if not sample:
            raise InputError(f"{source}: the table has no rows")
        if header_spec.find_missing_columns(_collect_columns(sample)):
            sample, rows = list(map(_flatten_vectors, sample)), map(_flatten_vectors, rows)
        self._rows, columns = chain(sample, rows), _collect_columns(sample)
        header_spec.validate_columns(columns, source)

        self._is_export = CONVENTIONS_COLUMN in columns
        self._stated = next(filter(None, map(parse_conventions_cell, sample)), FileConventions())
        self.conventions = conventions.merge_stated(self._stated, f"{source}: column {CONVENTIONS_COLUMN} has")
        header = replace(header_spec, up=self.conventions.up or "z").resolve_header(columns)
        self._sources, self._has_corners = header.sources, "min_x" in header.sources
        score_source = None if "score" in header_spec.heading_by_column else self._sources.get("score")
        if score_source and not all(_is_blank_or_probability(row, score_source.name) for row in sample):
            del self._sources["score"]  # a `confidence` may be a percentage or a word, and is then reported as not read
        self._headings = {column: source.name for column, source in header.sources.items() if source.name != column}
        # A column is renamed if its standard name now has another meaning, so that it is reported as not read.
        displaced_columns = [*self._headings]
        if self._has_corners:
            displaced_columns += [*CENTER_COLUMNS, *SIZE_COLUMNS, *YAW_COLUMNS, *QUATERNION_COLUMNS]
        self._unread_names = {column: f"{column} (overridden)" for column in displaced_columns}
        self._source_names = {source.name for source in header.sources.values()}
        self._scales = self._resolve_units()
        self.notes = self._validate_labels(sample, header.has_standard_names)

    def __iter__(self) -> Iterator[TableRow]:
        for row in self._rows:
            if self._is_export:
                if parse_conventions_cell(row) not in (None, self._stated):
                    raise row.make_error(f"column {CONVENTIONS_COLUMN} differs from that of the first rows")
                row = decode_exported_row(row)
            if self._unread_names:
                row = self._rename_columns(row)
            for column, scale in self._scales.items():
                row.cells[column] = float(_get_decimal(row, column) * scale)
            if self._has_corners:
                _convert_corners(row)
            if self._class_names:
                self._name_classes(row)
            yield row

    def _resolve_units(self) -> dict[str, Decimal]:
        """Add the headings' units to `conventions`, and return a factor for each column that is in another unit."""
        context, yaw_source = f"{self._source}: the header has", self._sources.get("yaw")
        if yaw_source and yaw_source.unit in get_args(AngleUnits):
            stated = FileConventions(angles=cast(AngleUnits, yaw_source.unit))
            self.conventions = self.conventions.merge_stated(stated, context)
        units = {column: self._sources[column].unit for column in LENGTH_COLUMNS if column in self._sources}
        stated_units = {column: cast(Units, unit) for column, unit in units.items() if unit in METERS_PER_UNIT}
        if not stated_units:
            return {}
        if len(stated_units) == len(units):
            file_units = next(iter(stated_units.values()))
            if file_units != "m" or self.conventions.units:  # meters are the default, and are checked for plausibility
                self.conventions = self.conventions.merge_stated(FileConventions(units=file_units), context)
        elif self.conventions.units is None and set(stated_units.values()) != {"m"}:
            raise InputError(
                f"{self._source}: only some headings have a unit",
                hint=["set ", Option("units"), f" to that of {', '.join(sorted(units.keys() - stated_units))}"],
            )
        meters_per_unit = {unit: Decimal(str(meters)) for unit, meters in METERS_PER_UNIT.items()}
        file_scale = meters_per_unit[self.conventions.units or "m"]
        scales = {column: meters_per_unit[unit] / file_scale for column, unit in stated_units.items()}
        return {column: scale for column, scale in scales.items() if scale != 1}

    def _validate_labels(self, sample: list[TableRow], has_standard_names: bool) -> list[str]:
        """Reject unnamed numeric labels. For standard names return a warning, since gevlm 0.1.0 accepted them."""
        column = self._sources["label"].name
        if self._class_names or any(parse_class_number(row.cells.get(column)) is None for row in sample):
            return []
        message = f"{self._source}: column {column} holds class numbers and not names"
        if not has_standard_names:
            raise make_unnamed_class_error(message)
        return [f"{message}; the labels option names them"]

    def _rename_columns(self, row: TableRow) -> TableRow:
        cells = {
            self._unread_names.get(name, name): cell
            for name, cell in row.cells.items()
            if name not in self._source_names
        }
        cells |= {column: row.cells.get(source.name) for column, source in self._sources.items()}
        return replace(row, cells=cells, headings=self._headings)

    def _name_classes(self, row: TableRow) -> None:
        for column in LABEL_COLUMNS:
            if (number := parse_class_number(row.cells.get(column))) is not None:
                row.cells[column] = get_class_name(self._class_names, number, f"{row.source}, row {row.row_number}")


def _collect_columns(rows: Iterable[TableRow]) -> dict[str, None]:
    return dict.fromkeys(column for row in rows for column in row.cells)


def _is_blank_or_probability(row: TableRow, column: str) -> bool:
    try:
        return not find_populated_columns(row, [column]) or 0 <= row.get_finite_float(column) <= 1
    except InputError:
        return False


def _flatten_vectors(row: TableRow) -> TableRow:
    """Expand cells such as `center: [1, 2, 3]` and `size: {"x": 1}` to the columns `center_x` and `size_x`."""
    cells: dict[str, Any] = {}
    for column, cell in row.cells.items():
        if isinstance(cell, list) and len(cell) == 3:
            cell = dict(zip("xyz", cell, strict=True))
        if isinstance(cell, dict) and column not in REQUIRED_COLUMNS:
            for key, value in cell.items():
                name = normalize_column_name(str(key))
                cells.setdefault(name if name in ("length", "width", "depth", "height") else f"{column}_{name}", value)
        else:
            cells[column] = cell
    return replace(row, cells=cells)


def _get_decimal(row: TableRow, column: str) -> Decimal:
    """Return the cell as a decimal, so that arithmetic on it adds no binary rounding error to answers."""
    return Decimal(repr(row.get_finite_float(column)))


def _convert_corners(row: TableRow) -> None:
    for center_column, size_column, *corner_columns in zip(
        CENTER_COLUMNS, SIZE_COLUMNS, MIN_COLUMNS, MAX_COLUMNS, strict=True
    ):
        minimum, maximum = (_get_decimal(row, column) for column in corner_columns)
        if minimum > maximum:
            raise row.make_error("column {} exceeds column {}".format(*map(row.get_heading, corner_columns)))
        row.cells.update({center_column: float((minimum + maximum) / 2), size_column: float(maximum - minimum)})
        for column in corner_columns:
            del row.cells[column]
