"""Decoding of an element's rows in a binary PLY file."""

import struct
from array import array

import numpy as np
from jaxtyping import Int, UInt8

from gevlm.io.ply.columns import ListColumn, PlyElement, compute_item_offsets
from gevlm.io.ply.header import ElementLayout, PlyFormatError, TruncatedPlyError

type _Bytes = UInt8[np.ndarray, " bytes"]


def decode_binary_rows(content: _Bytes, layout: ElementLayout) -> tuple[PlyElement, int]:
    """Decode the element at the start of `content`. Return its columns and its size in bytes."""
    if not layout.row_count:
        return _gather_columns(content, layout, np.zeros(0, int)), 0
    row_size = int(_scan_row_offsets(content, layout, row_count=1)[-1])
    if row_size * layout.row_count <= len(content):
        if (columns := _view_uniform_columns(content, layout, row_size)) is not None:
            return columns, row_size * layout.row_count
    elif all(item.length_dtype is None for item in layout.properties):
        raise TruncatedPlyError(f"{layout.describe_row(len(content) // row_size)}: early end of file")
    row_offsets = _scan_row_offsets(content, layout, layout.row_count)
    return _gather_columns(content, layout, row_offsets[:-1]), int(row_offsets[-1])


def _view_uniform_columns(content: _Bytes, layout: ElementLayout, row_size: int) -> PlyElement | None:
    """Return views of `content`, or None unless each list property has the same length in all rows."""
    rows, offset = content[: row_size * layout.row_count].reshape(layout.row_count, row_size), 0
    columns: PlyElement = {}

    def view_next_values(dtype: np.dtype, value_count: int) -> np.ndarray:
        nonlocal offset
        start, offset = offset, offset + value_count * dtype.itemsize
        return rows[:, start:offset].view(dtype)

    for name, dtype, length_dtype in layout.properties:
        if length_dtype is None:
            columns[name] = view_next_values(dtype, 1)[:, 0]
            continue
        lengths = view_next_values(length_dtype, 1)[:, 0]
        if (lengths != lengths[0]).any():
            return None
        columns[name] = ListColumn(lengths, view_next_values(dtype, int(lengths[0])))
    return columns


def _scan_row_offsets(content: _Bytes, layout: ElementLayout, row_count: int) -> Int[np.ndarray, " rows+1"]:
    """Return the byte offsets of the first `row_count` rows and of their end, by reading each list's length."""
    lists, scalar_size = [], 0  # `scalar_size` covers the scalars since the previous list
    for name, dtype, length_dtype in layout.properties:
        if length_dtype is None:
            scalar_size += dtype.itemsize
        else:
            length_format = struct.Struct(length_dtype.str[0].replace("|", "<") + length_dtype.char)
            lists.append((name, scalar_size, length_format.unpack_from, length_format.size, dtype.itemsize))
            scalar_size = 0
    buffer, offset, offsets = content.data, 0, array("q", [0])
    for row_index in range(row_count):
        for name, preceding_size, unpack_length, length_size, item_size in lists:
            offset += preceding_size + length_size
            if offset > len(buffer):
                break
            (length,) = unpack_length(buffer, offset - length_size)
            if length < 0:
                raise PlyFormatError(f"{layout.describe_row(row_index, name)}: negative list length")
            offset += length * item_size
        offset += scalar_size
        if offset > len(buffer):
            raise TruncatedPlyError(f"{layout.describe_row(row_index)}: early end of file")
        offsets.append(offset)
    return np.asarray(offsets)


def _gather_columns(content: _Bytes, layout: ElementLayout, row_offsets: Int[np.ndarray, " rows"]) -> PlyElement:
    columns: PlyElement = {}
    offsets = row_offsets.copy()
    for name, dtype, length_dtype in layout.properties:
        if length_dtype is None:
            columns[name] = _gather_values(content, dtype, offsets)
            offsets += dtype.itemsize
            continue
        lengths = _gather_values(content, length_dtype, offsets).astype(int)
        offsets += length_dtype.itemsize
        item_offsets = compute_item_offsets(offsets, lengths, dtype.itemsize)
        columns[name] = ListColumn(lengths, _gather_values(content, dtype, item_offsets))
        offsets += lengths * dtype.itemsize
    return columns


def _gather_values(content: _Bytes, dtype: np.dtype, offsets: Int[np.ndarray, " values"]) -> np.ndarray:
    """Return the values of type `dtype` at the byte `offsets`, which need not be aligned."""
    if not len(offsets):
        return np.zeros(0, dtype)
    return np.ndarray(len(content) - dtype.itemsize + 1, dtype, content, strides=(1,))[offsets]
