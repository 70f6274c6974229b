"""The subprocess of `gevlm.io.workbook`. It reads a workbook from standard input, and prints its cells as JSON.

Usage: workbook_parser.py MAX_MEMORY_BYTES MAX_CELLS MAX_OUTPUT_BYTES
"""

import io
import json
import resource
import sys
from typing import Any

from python_calamine import (
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

type CellRanges = list[tuple[tuple[int, int], tuple[int, int]]]  # the first and last (row, column) of each


def parse_sheets(content: bytes, max_cells: int) -> dict[str, Any]:
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
    sheets, cell_count = {}, 0
    for metadata in workbook.sheets_metadata:
        if metadata.typ == SheetTypeEnum.WorkSheet and metadata.visible == SheetVisibleEnum.Visible:
            sheet, merged_ranges = load_sheet(workbook, metadata.name)
            last_row_index, last_column_index = sheet.end or (0, 0)
            if (cell_count := cell_count + (last_row_index + 1) * (last_column_index + 1)) > max_cells:
                raise MemoryError
            sheets[metadata.name] = read_cells(sheet, merged_ranges)
    return sheets


def load_sheet(workbook: CalamineWorkbook, name: str) -> tuple[CalamineSheet, CellRanges]:
    """Return the sheet and its merged ranges, which calamine does not provide for ODS."""
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return workbook.get_sheet_by_name(name, load_merged_cells=False), []
    return sheet, sheet.merged_cell_ranges


def read_cells(sheet: CalamineSheet, merged_ranges: CellRanges) -> list[list[Any]]:
    """Return the cells from A1. A value that is merged across rows, such as a room's name, is repeated in each."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (first_row_index, column_index), (last_row_index, _) in merged_ranges:
        for cells in rows[first_row_index + 1 : last_row_index + 1]:
            cells[column_index : column_index + 1] = rows[first_row_index][column_index : column_index + 1]
    return rows


def format_cell(cell: object) -> str:
    """Format an error, date or time cell, for which JSON has no type."""
    return cell.value if isinstance(cell, CellError) else str(cell)


def main(max_memory_bytes: int, max_cells: int, max_output_bytes: int) -> str:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS rejects this limit
        resource.setrlimit(resource.RLIMIT_DATA, (max_memory_bytes, max_memory_bytes))
    try:
        sheets = parse_sheets(sys.stdin.buffer.read(), max_cells)
        output = json.dumps({"status": "ok", "sheets": sheets}, default=format_cell)
    except MemoryError:
        return json.dumps({"status": "too_large"})
    except BaseException as error:  # a Rust panic is not an `Exception`
        if str(error).startswith("Cell limit exceeded"):  # calamine's own limit has no exception class
            return json.dumps({"status": "too_large"})
        return json.dumps({"status": "encrypted" if isinstance(error, PasswordError) else "invalid"})
    return output if len(output) <= max_output_bytes else json.dumps({"status": "too_large"})


if __name__ == "__main__":
    print(main(*map(int, sys.argv[1:])))
