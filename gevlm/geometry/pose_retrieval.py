"""Nearest-neighbor search over camera poses, under the mean point distance of the GeVLM paper (section 4).

By Jensen's inequality, the mean distance over a voxel's points is at least the distance at their centroid, and at most
their root mean square distance. Both bounds are linear in the voxel's moments before the square root, so their cost
does not depend on the point count. The search prunes poses with these bounds, from coarse to fine voxels, and
evaluates the points themselves only if several poses remain. The result is exact.
"""

import numpy as np
from jaxtyping import Float, Int

_GRID_RESOLUTIONS = (3, 12, 40)  # voxels along the longest side of the scene
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 1e-5, 1e-9  # they exceed the rounding error of the bounds
_UPPER_TRIANGLE = np.triu_indices(4)  # the 10 distinct entries of a symmetric 4 x 4 matrix
_ENTRY_MULTIPLICITIES = (2 - np.eye(4))[_UPPER_TRIANGLE]


class _VoxelGrid:
    """The moments of the homogeneous `coordinates` in each occupied voxel."""

    def __init__(self, coordinates: Float[np.ndarray, "4 points"], resolution: int) -> None:
        offsets = coordinates[:3] - coordinates[:3].min(1, keepdims=True)
        x, y, z = (offsets * (resolution / (offsets.max() + 1e-6))).astype(int)
        voxel_indices, (rows, columns) = (x * resolution + y) * resolution + z, _UPPER_TRIANGLE
        products = (coordinates[row] * coordinates[column] for row, column in zip(rows, columns, strict=True))
        sums = np.stack([np.bincount(voxel_indices, values) for values in products])
        sums = sums[:, sums[-1] > 0]  # the last row has the point counts
        second_moments = sums / sums[-1]
        centroids = second_moments[columns == 3]
        self._moments = np.stack([centroids[rows] * centroids[columns], second_moments])
        self._weights = sums[-1] / coordinates.shape[1]

    def compute_distance_bounds(self, quadratic_forms: Float[np.ndarray, "poses 10"]) -> Float[np.ndarray, "2 poses"]:
        """Return the lower and upper bounds on the mean distance of each pose."""
        squared_distances = quadratic_forms @ self._moments
        np.abs(squared_distances, out=squared_distances)  # rounding can make a zero distance negative
        return np.sqrt(squared_distances, out=squared_distances) @ self._weights


class PoseRetriever:
    """An index of the recorded poses `cameras_from_world`, with distances measured on the scene's `points`."""

    def __init__(
        self, points: Float[np.ndarray, "points 3"], cameras_from_world: Float[np.ndarray, "frames 3 4"]
    ) -> None:
        self._poses = cameras_from_world
        # Centering keeps the rounding error of the moments independent of the scene's distance from the origin.
        self._world_from_centered = np.eye(4)
        self._coordinates = np.ones((4, len(points)))
        self._coordinates[:3] = points.T
        self._world_from_centered[:3, 3] = self._coordinates[:3].mean(1)
        self._coordinates[:3] -= self._world_from_centered[:3, 3:]
        self._grids = [_VoxelGrid(self._coordinates, resolution) for resolution in _GRID_RESOLUTIONS]

    def find_nearest_frame(
        self, camera_from_world: Float[np.ndarray, "3 4"], candidate_indices: Int[np.ndarray, " frames"] | None = None
    ) -> int:
        """Return the index of the pose nearest to `camera_from_world`, or of the first one in a tie.

        `candidate_indices` defaults to all poses, and must not be empty.
        """
        frame_indices = np.arange(len(self._poses)) if candidate_indices is None else candidate_indices
        pose_differences = (self._poses[frame_indices] - camera_from_world) @ self._world_from_centered
        quadratic_forms = (pose_differences.mT @ pose_differences)[:, *_UPPER_TRIANGLE] * _ENTRY_MULTIPLICITIES
        remaining_rows = np.arange(len(frame_indices))
        for grid in self._grids:
            lower_bounds, upper_bounds = grid.compute_distance_bounds(quadratic_forms[remaining_rows])
            is_pruned = lower_bounds > upper_bounds.min() * (1 + _RELATIVE_TOLERANCE) + _ABSOLUTE_TOLERANCE
            remaining_rows = remaining_rows[~is_pruned]
            if len(remaining_rows) == 1:
                return int(frame_indices[remaining_rows[0]])
        nearest_row = min(remaining_rows, key=lambda row: self._compute_mean_distance(pose_differences[row]))
        return int(frame_indices[nearest_row])

    def _compute_mean_distance(self, pose_difference: Float[np.ndarray, "3 4"]) -> float:
        offsets = pose_difference @ self._coordinates
        return float(np.sqrt(np.einsum("ap,ap->p", offsets, offsets)).mean())
