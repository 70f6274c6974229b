"""Spatial partitioning of scenes that are too large for one forward pass, whose cost is quadratic in object count."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gevlm.data.scene import Scene

MAX_OBJECTS_PER_PASS = 160  # the largest ScanNet scene has 132
SUBSCENE_OBJECT_COUNT = 80


class NearestPoints(NamedTuple):
    distances: Float[np.ndarray, " queries"]
    indices: Int[np.ndarray, " queries"]


def fits_in_one_pass(scene: Scene) -> bool:
    return len(scene) <= MAX_OBJECTS_PER_PASS


def find_nearest_points(
    query_points: Float[np.ndarray, "queries dims"], reference_points: Float[np.ndarray, "references dims"]
) -> NearestPoints:
    """Find the nearest of `reference_points` for each of `query_points`."""
    from scipy.spatial import KDTree  # slow to import, and only large scenes need it

    return NearestPoints(*KDTree(reference_points).query(query_points))


def find_nearest_objects(scene: Scene, points: Float[np.ndarray, "points 3"], count: int) -> Int[np.ndarray, " count"]:
    """Return the sorted indices of the `count` objects whose centers are closest to any of `points`."""
    return np.sort(np.argsort(find_nearest_points(scene.centers, points).distances, kind="stable")[:count])


def crop_scene(
    scene: Scene, required_indices: Sequence[int], points: Float[np.ndarray, "points 3"]
) -> tuple[Scene, list[int]]:
    """Return the required objects with those nearest to `points`, and the new indices of the required ones.

    A scene that fits in one pass is returned whole.
    """
    if fits_in_one_pass(scene):
        return scene, list(required_indices)
    indices = np.union1d(find_nearest_objects(scene, points, SUBSCENE_OBJECT_COUNT), required_indices).astype(int)
    return scene.select_objects(indices), indices.searchsorted(required_indices).tolist()


def partition_objects(
    scene: Scene, object_indices: Int[np.ndarray, " objects"], max_group_size: int
) -> list[Int[np.ndarray, " _"]]:
    """Split `object_indices` into the fewest groups of at most `max_group_size`, by bisecting the longest axis."""
    if (group_count := -(-len(object_indices) // max_group_size)) <= 1:
        return [object_indices]
    centers = scene.centers[object_indices]
    sorted_indices = object_indices[np.argsort(centers[:, np.ptp(centers, axis=0).argmax()], kind="stable")]
    halves = np.split(sorted_indices, [len(object_indices) * (group_count // 2) // group_count])
    return [group for half in halves for group in partition_objects(scene, half, max_group_size)]
