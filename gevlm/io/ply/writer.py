"""Writing of structured arrays as a PLY file."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from gevlm.io.ply.header import BYTE_ORDER_BY_ENCODING, TYPE_NAME_BY_CODE


def write_ply_elements(path: Path, elements: Mapping[str, np.ndarray], encoding: str = "binary_little_endian") -> None:
    """Write one element per structured array. A subarray field, of at most 255 items, becomes a list property."""
    header = ["ply", f"format {encoding} 1.0"]
    for name, rows in elements.items():
        header.append(f"element {name} {len(rows)}")
        for field in rows.dtype.names or ():
            list_prefix = "list uchar " if rows.dtype[field].shape else ""
            header.append(f"property {list_prefix}{TYPE_NAME_BY_CODE[rows.dtype[field].base.str[1:]]} {field}")
    with path.open("wb") as file:
        file.write("\n".join([*header, "end_header\n"]).encode())
        for rows in map(_insert_list_lengths, elements.values()):
            if encoding == "ascii":
                np.savetxt(file, structured_to_unstructured(rows, np.dtype(float)), fmt="%.17g")
            else:
                file.write(rows.astype(rows.dtype.newbyteorder(BYTE_ORDER_BY_ENCODING[encoding])).tobytes())


def _insert_list_lengths(rows: np.ndarray) -> np.ndarray:
    """Return `rows` without padding, and with a length field before each subarray field."""
    columns = []
    for field in rows.dtype.names or ():
        if rows.dtype[field].shape:
            columns.append(np.full(len(rows), rows.dtype[field].shape[0], np.uint8))
        columns.append(rows[field])
    return np.rec.fromarrays(columns, dtype=np.dtype([("", column.dtype, column.shape[1:]) for column in columns]))
