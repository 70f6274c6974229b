"""The values of a PLY element, with one column per property."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int


@dataclass(frozen=True)
class ListColumn:
    """A list property, such as the vertex indices of faces."""

    lengths: Int[np.ndarray, " rows"]
    values: np.ndarray  # `values.ravel()` is the concatenation of the rows' lists


type Column = np.ndarray | ListColumn
type PlyElement = dict[str, Column]  # by property name, in the file's order


def get_scalar_columns(element: PlyElement) -> dict[str, np.ndarray]:
    return {name: column for name, column in element.items() if isinstance(column, np.ndarray)}


def compute_item_offsets(
    starts: Int[np.ndarray, " rows"], lengths: Int[np.ndarray, " rows"], stride: int
) -> Int[np.ndarray, " items"]:
    """Return the offset of each item of the lists that begin at `starts`, whose items are `stride` apart."""
    preceding_item_counts = lengths.cumsum() - lengths
    return np.repeat(starts - stride * preceding_item_counts, lengths) + stride * np.arange(lengths.sum())
