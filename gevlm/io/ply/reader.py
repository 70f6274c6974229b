"""Reading of all elements of a PLY file."""

import io
from pathlib import Path

import numpy as np

from gevlm.errors import InputError
from gevlm.io.ply.ascii_rows import decode_ascii_rows
from gevlm.io.ply.binary_rows import decode_binary_rows
from gevlm.io.ply.columns import PlyElement
from gevlm.io.ply.header import MAX_HEADER_BYTES, PlyFormatError, PlyHeader, TruncatedPlyError, parse_header

MAX_ROWS = 100_000_000  # vertices plus faces


def read_ply_elements(path: Path) -> dict[str, PlyElement]:
    """Return the elements of an ASCII or binary file by name. Columns may be read-only views of the mapped file.

    Raises:
        InputError: If the file is malformed or truncated, or has more than `MAX_ROWS` rows.
    """
    with path.open("rb") as file:
        prefix = file.read(MAX_HEADER_BYTES)
    if b"end_header" not in prefix:
        raise InputError(f"{path}: not a PLY file, or cut off in its header")
    try:
        header = parse_header(prefix)
        _validate_row_count(path, sum(layout.row_count for layout in header.elements))
        return _read_ascii_body(path, header) if header.encoding == "ascii" else _read_binary_body(path, header)
    except PlyFormatError as error:
        hint = "the file seems to be cut off" if isinstance(error, TruncatedPlyError) else None
        raise InputError(f"{path}: not a readable PLY file ({error})", hint=hint) from None


def _validate_row_count(path: Path, row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise InputError(f"{path}: {row_count:,} vertices and faces, and the limit is {MAX_ROWS:,}")
    if row_count > path.stat().st_size:
        raise InputError(f"{path}: its header declares {row_count:,} vertices and faces; the file seems to be cut off")


def _read_ascii_body(path: Path, header: PlyHeader) -> dict[str, PlyElement]:
    with path.open("rb") as file:
        file.seek(header.byte_count)
        with io.TextIOWrapper(file, encoding="ascii", errors="replace") as lines:
            return {layout.name: decode_ascii_rows(lines, layout) for layout in header.elements}


def _read_binary_body(path: Path, header: PlyHeader) -> dict[str, PlyElement]:
    content, elements = np.asarray(np.memmap(path, mode="r"))[header.byte_count :], {}
    for layout in header.elements:
        elements[layout.name], byte_count = decode_binary_rows(content, layout)
        content = content[byte_count:]
    return elements
