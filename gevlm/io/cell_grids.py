"""Parsing of CSV text and spreadsheets, whose header row, delimiter and decimal mark must be inferred."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from typing import Any

from gevlm.errors import InputError
from gevlm.io.content_types import reject_foreign_content
from gevlm.io.table_rows import AMBIGUOUS_NUMBER_PATTERN, HeaderSpec, TableRow, normalize_column_name, normalize_header
from gevlm.io.text_files import decode_text
from gevlm.io.workbook import read_sheets

MAX_HEADER_ROW_NUMBER = 50
DELIMITERS = ",;\t|"
_DECIMAL_PATTERN = re.compile(r"[+-]?\d*[.,]\d+")


def find_sheet_tables(
    content: bytes, source: str, header_spec: HeaderSpec, max_uncompressed_bytes: float
) -> dict[str, Iterator[TableRow]]:
    """Return the rows of each sheet that satisfies `header_spec`, by sheet name. At least one must."""
    sheets = read_sheets(content, source, max_uncompressed_bytes)
    headers = {name: _select_header(_iter_sheet_headers(cells), header_spec) for name, cells in sheets.items()}
    header_spec.validate_columns(_select_header(headers.values(), header_spec).columns, source)
    return {
        name: _iter_sheet_rows(sheets[name], header, f"{source}, sheet {name}" if len(sheets) > 1 else source)
        for name, header in headers.items()
        if not header_spec.find_missing_columns(header.columns)
    }


def iter_lines(text: str) -> Iterator[str]:
    """Yield the lines of `text` without copying all of it, which `io.StringIO` and `str.split` would do."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def _iter_csv_cells(text: str, delimiter: str, source: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the 1-based number and the stripped cells of each CSV row."""
    reader = csv.reader(iter_lines(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row_number, cells in enumerate(reader, 1):
            yield row_number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{source}, row {reader.line_num}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class _Header:
    """A row that may be a table's header."""

    columns: Sequence[str] = ()
    row_number: int = 1
    delimiter: str = ","


def _select_header(candidates: Iterable[_Header], header_spec: HeaderSpec) -> _Header:
    """Return the first candidate that lacks no column, or else the widest of those that lack the fewest."""
    incomplete_headers = []
    for header in candidates:
        if not (missing_count := len(header_spec.find_missing_columns(header.columns))):
            return header
        incomplete_headers.append(((missing_count, -sum(map(bool, header.columns))), header))
    return min(incomplete_headers, key=lambda item: item[0])[1] if incomplete_headers else _Header()


def _iter_sheet_headers(sheet: list[list[Any]]) -> Iterator[_Header]:
    for row_number, cells in enumerate(sheet[:MAX_HEADER_ROW_NUMBER], 1):
        yield _Header(columns=[normalize_column_name(str(cell)) for cell in cells], row_number=row_number)


def _iter_sheet_rows(sheet: list[list[Any]], header: _Header, source: str) -> Iterator[TableRow]:
    headings, *rows = sheet[header.row_number - 1 :]
    columns = normalize_header(tuple(headings), source)
    decimal_marks = _find_decimal_marks(cell.strip() for cells in rows for cell in cells if isinstance(cell, str))
    decimal_mark = decimal_marks.pop() if len(decimal_marks) == 1 else None
    for row_number, cells in enumerate(rows, header.row_number + 1):
        values = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        if cells != headings and any(value != "" for value in values):
            cells_by_column = dict(zip(columns, values, strict=True))
            yield TableRow(source, row_number, cells_by_column, is_typed=False, decimal_mark=decimal_mark)


def _iter_csv_headers(text: str, source: str) -> Iterator[_Header]:
    """Yield the first rows of `text` as split by each delimiter. Title rows may precede the header."""
    first_lines = islice(iter_lines(text), MAX_HEADER_ROW_NUMBER)
    prefix = "\n".join(line[:10_000].removesuffix("\n") for line in first_lines)
    for delimiter in DELIMITERS:
        for row_number, cells in _iter_csv_cells(prefix, delimiter, source):
            yield _Header(columns=list(map(normalize_column_name, cells)), row_number=row_number, delimiter=delimiter)


def iter_csv_rows(content: bytes, source: str, header_spec: HeaderSpec) -> Iterator[TableRow]:
    """Parse the text in two passes of constant memory. The first infers the decimal mark and detects truncation."""
    text = decode_text(content, source)
    try:
        header = _select_header(_iter_csv_headers(text, source), header_spec)
        header_spec.validate_columns(header.columns, source)
    except InputError:
        reject_foreign_content(content, source)
        raise
    first_pass = islice(_iter_csv_cells(text, header.delimiter, source), header.row_number - 1, None)
    _, headings = next(first_pass, (0, []))
    columns = normalize_header(tuple(headings), source)
    header_spec.validate_columns(columns, source)

    decimal_marks: set[str] = set()
    min_cell_count, last_row_number, last_cells = len(headings), header.row_number, headings
    for row_number, cells in first_pass:
        min_cell_count, last_row_number, last_cells = min(min_cell_count, len(last_cells)), row_number, cells
        decimal_marks.update(_find_decimal_marks(cells))
    if any(last_cells) and not text.endswith("\n") and len(last_cells) < min_cell_count:
        raise InputError(
            f"{source}, row {last_row_number}: it ends after {len(last_cells)} cells",
            hint="the file seems to be cut off",
        )
    if not decimal_marks and header.delimiter == ",":
        decimal_marks = {"."}
    decimal_mark = decimal_marks.pop() if len(decimal_marks) == 1 else None

    for row_number, cells in islice(_iter_csv_cells(text, header.delimiter, source), header.row_number, None):
        if any(cells[len(columns) :]):
            raise InputError(
                f"{source}, row {row_number}: {len(cells)} cells under {len(columns)} columns",
                hint=f"quote any cell that contains {header.delimiter!r}",
            )
        if any(cells) and cells != headings:
            cells_by_column = dict(zip(columns, cells, strict=False))
            yield TableRow(source, row_number, cells_by_column, is_typed=False, decimal_mark=decimal_mark)


def _find_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of the unambiguous numbers in `cells`, such as the comma of `0,38`."""
    decimals = filterfalse(AMBIGUOUS_NUMBER_PATTERN.fullmatch, filter(_DECIMAL_PATTERN.fullmatch, cells))
    return {"," if "," in cell else "." for cell in decimals}
