"""Reading of spreadsheets: .xlsx, .xlsm, .xlsb, .xls and .ods."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from gevlm.errors import InputError
from gevlm.io.archives import MAX_UNPACKED_BYTES, ZipArchive
from gevlm.io.content_types import OLE_SIGNATURE, ZIP_SIGNATURE, UnknownFormatError

MAX_WORKBOOK_CELLS = 5_000_000
MAX_PARSER_MEMORY_BYTES = 1 << 30
PARSER_TIMEOUT_SECONDS = 30
_WORKBOOK_MEMBERS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_PARSER_PATH = Path(__file__).with_name("workbook_parser.py")


def is_workbook(content: bytes, source: str) -> bool:
    if content.startswith(ZIP_SIGNATURE):
        return not _WORKBOOK_MEMBERS.isdisjoint(ZipArchive(content, source).names)
    return content.startswith(OLE_SIGNATURE)


def read_sheets(content: bytes, source: str, max_uncompressed_bytes: float) -> dict[str, list[list[Any]]]:
    """Return the cells of each visible sheet from A1, by sheet name. A formula is read as its cached value.

    calamine allocates each sheet's bounding rectangle, up to 100 million cells. One distant cell in a small file
    can therefore take gigabytes, so it runs in a subprocess with limits.
    """
    if content.startswith(ZIP_SIGNATURE):
        archive = ZipArchive(content, source)
        archive.validate_size(archive.names, max_uncompressed_bytes)
    max_output_bytes = int(min(max_uncompressed_bytes, MAX_UNPACKED_BYTES))
    limits = map(str, (MAX_PARSER_MEMORY_BYTES, MAX_WORKBOOK_CELLS, max_output_bytes))
    command = [sys.executable, "-P", str(_PARSER_PATH), *limits]
    try:
        process = subprocess.run(command, input=content, capture_output=True, timeout=PARSER_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"{source}: parsing took longer than the limit of {PARSER_TIMEOUT_SECONDS} s") from None
    if process.returncode > 0:
        raise RuntimeError(f"{_PARSER_PATH.name} failed: {process.stderr.decode(errors='replace')}")
    result: dict[str, Any] = json.loads(process.stdout) if process.returncode == 0 else {"status": "too_large"}
    if result["status"] == "too_large":
        raise InputError(
            f"{source}: the workbook exceeds the limit of {MAX_WORKBOOK_CELLS:,} cells or {max_output_bytes:,} bytes",
            hint="delete any cells that are far from the table, or save the sheet as CSV",
        )
    if result["status"] == "encrypted":
        raise InputError(f"{source}: the workbook is password-protected", hint="save a copy without a password")
    if result["status"] == "invalid":
        raise UnknownFormatError.from_description(source, "a damaged workbook, or another kind of office document")
    return result["sheets"]
