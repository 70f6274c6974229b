"""The instance-labeled point cloud of an imported scan, and its Parquet serialization."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float, Int

from gevlm.errors import InputError
from gevlm.io.filesystem import Directory

# Expected counts, since points are sampled independently.
MAX_STORED_POINTS = 400_000
MIN_STORED_POINTS_PER_OBJECT = 200
# Part of the store's format.
_POSITION_COLUMNS, _COLOR_COLUMNS, _OBJECT_INDEX_COLUMN = ("x", "y", "z"), ("red", "green", "blue"), "owner"


class PointCloud(NamedTuple):
    points: Float[np.ndarray, "points 3"]  # in the scene frame
    colors: Float[np.ndarray, "points 3"]  # 0 to 255; NaN if unknown
    object_indices: Int[np.ndarray, " points"]  # into the scene's objects; -1 for background

    @classmethod
    def read(cls, directory: Directory, name: str) -> Self:
        try:
            table = pq.read_table(directory.open(name))
        except pa.ArrowInvalid:
            raise InputError(f"{directory.path}/{name}: damaged", hint="import the scene again") from None
        values = np.column_stack([table[column].to_numpy() for column in (*_POSITION_COLUMNS, *_COLOR_COLUMNS)])
        return cls(points=values[:, :3], colors=values[:, 3:], object_indices=table[_OBJECT_INDEX_COLUMN].to_numpy())

    def sample_to_table(self) -> pa.Table:
        """Serialize a deterministic subsample of the points, in which small objects are oversampled."""
        object_point_counts = np.bincount(self.object_indices + 1)[self.object_indices + 1]
        keep_probabilities = np.maximum(
            MAX_STORED_POINTS / len(self.points), MIN_STORED_POINTS_PER_OBJECT / object_point_counts
        )
        is_kept = np.random.default_rng(0).random(len(self.points)) < keep_probabilities
        columns = [
            *self.points[is_kept].T,
            *self.colors[is_kept].astype(np.float32).T,
            self.object_indices[is_kept].astype(np.int32),
        ]
        return pa.table(columns, [*_POSITION_COLUMNS, *_COLOR_COLUMNS, _OBJECT_INDEX_COLUMN])

    def group_points_by_object(self, object_count: int) -> list[Int[np.ndarray, " _"]]:
        """Return the point indices of each object."""
        order = np.argsort(self.object_indices, kind="stable")
        return np.split(order, self.object_indices[order].searchsorted(np.arange(object_count + 1)))[1:-1]
