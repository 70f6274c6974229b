"""Parsing of user-supplied CSV, JSON, JSON Lines, Parquet and spreadsheet tables, with row numbers for errors."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq

from gevlm.errors import InputError
from gevlm.io.cell_grids import find_sheet_tables, iter_csv_rows, iter_lines
from gevlm.io.content_types import PARQUET_SIGNATURE, decode_prefix
from gevlm.io.table_rows import HeaderSpec, TableRow, normalize_header
from gevlm.io.text_files import decode_text, parse_json, read_bytes
from gevlm.io.workbook import is_workbook

MAX_IN_MEMORY_ROWS = 1_000_000  # the limit of `read_rows`, which returns a list
_CELL_OVERHEAD_BYTES = 16
_JSON_START_PATTERN = re.compile(r'\s*(\{\s*["}]|\[\s*([]["{]|$))')  # not a CSV title such as "[draft]"
_JSONL_START_PATTERN = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")

type TableEncoding = Literal["csv", "json", "jsonl", "parquet", "workbook"]


def read_rows(path: Path, required_columns: Sequence[str]) -> list[TableRow]:
    return list(iter_rows(read_bytes(path), str(path), HeaderSpec(required_columns), MAX_IN_MEMORY_ROWS))


def detect_table_encoding(content: bytes, source: str) -> TableEncoding:
    """Detect the encoding from `content`. The extension of `source` matters only for malformed or one-line JSON."""
    if content.startswith(PARQUET_SIGNATURE):
        return "parquet"
    if is_workbook(content, source):
        return "workbook"
    prefix, suffix = decode_prefix(content).lstrip(), PurePath(source).suffix.lower()
    if _JSONL_START_PATTERN.match(prefix) or (suffix == ".jsonl" and re.match(r"\{[ \t]*\S", prefix)):
        return "jsonl"
    is_json = _JSON_START_PATTERN.match(prefix) or (suffix == ".json" and prefix.startswith(("{", "[")))
    return "json" if is_json else "csv"


def iter_rows(
    content: bytes, source: str, header_spec: HeaderSpec, max_rows: int, max_uncompressed_bytes: float = math.inf
) -> Iterator[TableRow]:
    """Yield the non-empty rows of a table, with normalized column names.

    Args:
        content: The file's bytes.
        source: The file name, for error messages.
        header_spec: The columns that the table must have.
        max_rows: The maximum number of rows.
        max_uncompressed_bytes: The maximum decoded size of a Parquet file or workbook.
    """
    match detect_table_encoding(content, source):
        case "json":
            rows = iter_record_rows(parse_json(content, source), source, header_spec)
        case "jsonl":
            rows = iter_record_rows(_iter_jsonl_records(decode_text(content, source), source), source, header_spec)
        case "parquet":
            records = _iter_parquet_records(content, source, max_rows, max_uncompressed_bytes)
            rows = iter_record_rows(records, source, header_spec)
        case "workbook":
            rows, *other_tables = find_sheet_tables(content, source, header_spec, max_uncompressed_bytes).values()
            if other_tables:
                raise InputError(f"{source}: {len(other_tables) + 1} sheets have the table's columns", hint="keep one")
        case "csv":
            rows = iter_csv_rows(content, source, header_spec)
    return limit_rows(rows, source, max_rows)


def limit_rows(rows: Iterable[TableRow], source: str, max_rows: int) -> Iterator[TableRow]:
    """Yield `rows`, and raise an `InputError` if there are none or more than `max_rows`."""
    row_count = 0
    for row_count, row in enumerate(rows, 1):
        _validate_row_count(row_count, source, max_rows)
        yield row
    if not row_count:
        raise InputError(f"{source}: the table has no rows")


def parse_records(records: Any, source: str, required_columns: Sequence[str]) -> list[TableRow]:
    """Return the rows of `iter_record_rows` as a list."""
    return list(iter_record_rows(records, source, HeaderSpec(required_columns)))


def iter_record_rows(records: Any, source: str, header_spec: HeaderSpec) -> Iterator[TableRow]:
    """Yield a row for each non-empty dictionary in `records`. `header_spec` is checked after the last row."""
    required_columns = header_spec.required_columns
    if not isinstance(records, list | Iterator):
        raise InputError(f"{source}: expected a list of rows, each with {', '.join(required_columns)}")
    seen_columns: dict[str, None] = {}
    for row_number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise InputError(f"{source}, row {row_number}: expected an object with {', '.join(required_columns)}")
        values = (value.strip() if isinstance(value, str) else value for value in record.values())
        columns = normalize_header(tuple(record), source)
        row = TableRow(source, row_number, dict(zip(columns, values, strict=True)))
        if any(map(row.has_value, columns)):
            seen_columns.update(dict.fromkeys(columns))
            yield row
    if seen_columns:
        header_spec.validate_columns(seen_columns, source)


def _validate_row_count(row_count: int, source: str, max_rows: int) -> None:
    if row_count > max_rows:
        raise InputError(f"{source}: more rows than the limit of {max_rows:,}", hint="split the file")


def _iter_jsonl_records(text: str, source: str) -> Iterator[Any]:
    for line_number, line in enumerate(iter_lines(text), 1):
        yield parse_json(line.encode(), f"{source}, row {line_number}") if line.strip() else {}


def _iter_parquet_records(
    content: bytes, source: str, max_rows: int, max_uncompressed_bytes: float
) -> Iterator[dict[str, Any]]:
    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        _validate_row_count(file.metadata.num_rows, source, max_rows)
        row_groups = map(file.metadata.row_group, range(file.num_row_groups))
        uncompressed_bytes = sum(
            group.total_byte_size + _CELL_OVERHEAD_BYTES * group.num_rows * group.num_columns for group in row_groups
        )
        # Small batches bound the memory, because dictionary encoding can repeat one long value in every row.
        batches = file.iter_batches(8 if max_uncompressed_bytes < math.inf else 4096)
        while uncompressed_bytes <= max_uncompressed_bytes and (batch := next(batches, None)) is not None:
            uncompressed_bytes += batch.nbytes
            yield from batch.to_pylist()
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: not a readable Parquet file ({error})") from None
    if uncompressed_bytes > max_uncompressed_bytes:
        raise InputError(f"{source}: the file unpacks to more than the limit of {max_uncompressed_bytes:,} bytes")
