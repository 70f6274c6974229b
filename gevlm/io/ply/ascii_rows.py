"""Decoding of an element's rows in an ASCII PLY file, which has one row per line."""

from array import array
from collections.abc import Iterator
from itertools import islice

import numpy as np
from jaxtyping import Bool, Float, Int

from gevlm.io.ply.columns import ListColumn, PlyElement, compute_item_offsets
from gevlm.io.ply.header import ElementLayout, PlyFormatError, TruncatedPlyError


def decode_ascii_rows(lines: Iterator[str], layout: ElementLayout) -> PlyElement:
    """Consume the lines of one element, and return its columns."""
    numbers, row_offsets = _parse_numbers(lines, layout)
    offsets, row_ends = row_offsets[:-1].copy(), row_offsets[1:]

    def advance_offsets(name: str, counts: Int[np.ndarray, " rows"] | int) -> Int[np.ndarray, " rows"]:
        starts = offsets.copy()
        offsets[:] += counts
        if (is_short := offsets > row_ends).any():
            raise TruncatedPlyError(f"{layout.describe_row(int(is_short.argmax()), name)}: early end of line")
        return starts

    def convert_numbers(name: str, indices: Int[np.ndarray, " values"], dtype: np.dtype) -> np.ndarray:
        values, is_exact = _cast_numbers(numbers[indices], dtype)
        if dtype.kind != "f" and not is_exact.all():
            index = indices[is_exact.argmin()]
            row = layout.describe_row(int(np.searchsorted(row_ends, index, side="right")), name)
            raise PlyFormatError(f"{row}: {numbers[index]:g} is not a valid {dtype.name}")
        return values

    columns: PlyElement = {}
    for name, dtype, length_dtype in layout.properties:
        if length_dtype is None:
            columns[name] = convert_numbers(name, advance_offsets(name, 1), dtype)
            continue
        lengths = convert_numbers(name, advance_offsets(name, 1), length_dtype).astype(int)
        if (lengths < 0).any():
            raise PlyFormatError(f"{layout.describe_row(int(lengths.argmin()), name)}: negative list length")
        item_indices = compute_item_offsets(advance_offsets(name, lengths), lengths, stride=1)
        columns[name] = ListColumn(lengths, convert_numbers(name, item_indices, dtype))
    if (is_long := offsets < row_ends).any():
        raise PlyFormatError(f"{layout.describe_row(int(is_long.argmax()))}: more values than properties")
    return columns


def _parse_numbers(
    lines: Iterator[str], layout: ElementLayout
) -> tuple[Float[np.ndarray, " numbers"], Int[np.ndarray, " rows+1"]]:
    """Return the numbers of all rows as float64, which holds every PLY type exactly, and the rows' offsets in them."""
    numbers, row_offsets = array("d"), array("q", [0])
    for row_index, line in enumerate(islice(lines, layout.row_count)):
        try:
            numbers.extend(map(float, line.split()))
        except ValueError:
            token = line.split()[len(numbers) - row_offsets[-1]]
            raise PlyFormatError(f"{layout.describe_row(row_index)}: {token[:20]!r} is not a number") from None
        row_offsets.append(len(numbers))
    if (row_count := len(row_offsets) - 1) < layout.row_count:
        raise TruncatedPlyError(f"{layout.describe_row(row_count)}: early end of file")
    return np.asarray(numbers), np.asarray(row_offsets)


def _cast_numbers(
    numbers: Float[np.ndarray, " values"], dtype: np.dtype
) -> tuple[np.ndarray, Bool[np.ndarray, " values"]]:
    """Return `numbers` as `dtype`, and whether the cast preserves each of them."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = numbers.astype(dtype)
    return values, values == numbers
