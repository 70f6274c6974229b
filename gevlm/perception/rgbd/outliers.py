"""Removal of the background points that a mask's boundary or holes add to an object."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from gevlm.perception.rgbd.voxels import voxelize_points

_OUTLIER_QUANTILE = 0.015
_NOISE_QUANTILE = 0.08
_MAX_NOISE = 0.012  # in meters: how far pose and depth errors extend an object on each side


def trim_extreme_points(points: Float[np.ndarray, "points 3"]) -> Float[np.ndarray, "points 3"]:
    """Clip `points` to their box without the outliers, less the noise."""
    lower, upper = np.quantile(points, [_OUTLIER_QUANTILE, 1 - _OUTLIER_QUANTILE], axis=0)
    inner_lower, inner_upper = np.quantile(points, [_NOISE_QUANTILE, 1 - _NOISE_QUANTILE], axis=0)
    return points.clip(np.minimum(lower + _MAX_NOISE, inner_lower), np.maximum(upper - _MAX_NOISE, inner_upper))


def select_main_components(
    points: Float[np.ndarray, "points 3"],
    weights: Int[np.ndarray, " points"] | None,
    voxel_size: float,
    min_weight_ratio: float,
) -> Bool[np.ndarray, " points"]:
    """Select the connected components whose weight is at least `min_weight_ratio` times the largest one's.

    Voxels are connected if they are at most twice `voxel_size` apart.
    """
    voxelization = voxelize_points(points, voxel_size)
    voxel_points = points[voxelization.first_point_indices]
    edges = KDTree(voxel_points).query_pairs(2 * voxel_size, output_type="ndarray").T
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(len(voxel_points),) * 2)
    component_indices = connected_components(graph, directed=False)[1][voxelization.voxel_indices]
    component_weights = np.bincount(component_indices, weights)
    return (component_weights >= min_weight_ratio * component_weights.max())[component_indices]
