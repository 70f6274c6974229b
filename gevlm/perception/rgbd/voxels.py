"""Voxel grid operations on point clouds. Only the first three columns of a cloud, its XYZ in meters, are read."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

POINT_VOXEL_SIZE = 0.02  # the resolution of stored points

type ColoredPoints = Float[np.ndarray, "points 6"]  # XYZ, then RGB in [0, 255]


@dataclass(frozen=True, kw_only=True)
class Voxelization:
    first_point_indices: Int[np.ndarray, " voxels"]  # one point of each occupied voxel
    voxel_indices: Int[np.ndarray, " points"]


def compute_voxel_keys(points: Float[np.ndarray, "points channels"], voxel_size: float) -> Int[np.ndarray, " points"]:
    return np.floor(points[:, :3] / voxel_size).astype(np.int64) @ np.array([1 << 42, 1 << 21, 1])


def voxelize_points(points: Float[np.ndarray, "points channels"], voxel_size: float) -> Voxelization:
    voxel_keys = compute_voxel_keys(points, voxel_size)
    _, first_point_indices, voxel_indices = np.unique(voxel_keys, return_index=True, return_inverse=True)
    return Voxelization(first_point_indices=first_point_indices, voxel_indices=voxel_indices)


def downsample_by_voxel(points: ColoredPoints) -> ColoredPoints:
    """Keep the first point of each voxel of `POINT_VOXEL_SIZE`."""
    return points[voxelize_points(points, POINT_VOXEL_SIZE).first_point_indices]
