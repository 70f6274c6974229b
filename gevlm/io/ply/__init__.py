"""Reading and writing of PLY files, in NumPy. docs/licenses.md explains why no library is used."""

from gevlm.io.ply.columns import ListColumn, PlyElement, get_scalar_columns
from gevlm.io.ply.reader import read_ply_elements
from gevlm.io.ply.writer import write_ply_elements

__all__ = ["ListColumn", "PlyElement", "get_scalar_columns", "read_ply_elements", "write_ply_elements"]
