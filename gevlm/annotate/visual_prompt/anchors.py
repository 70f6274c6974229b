"""Selection of each object's anchor: the pixel (x, y) that its mark points at.

Anchors are part of the response cache key. A change that moves them invalidates cached responses.
"""

import numpy as np
from jaxtyping import Float, Int
from PIL import Image
from scipy.ndimage import distance_transform_cdt, distance_transform_edt, maximum_filter, minimum_filter

type PixelsByTag = dict[int, Float[np.ndarray, "points 2"]]  # the projections of each object's visible points
type AnchorsByTag = dict[int, Float[np.ndarray, " 2"]]

_GRID_COLUMNS = 64
_MAX_BOUNDARY_DISTANCE = 2  # in cells; a cell farther inside an object is not preferred further
_BOUNDARY_DISTANCE_WEIGHT = 8  # relative to the distance from the centroid
_MAX_FILL_DISTANCE = 5  # in cells; a cell farther than this from every point stays unassigned
_MAX_COLOR_DISTANCE = 0.8  # the largest absolute log ratio of the RGB channels plus the range of those log ratios
_UNASSIGNED = -1


def compute_centroids(pixels_by_tag: PixelsByTag) -> AnchorsByTag:
    return {tag_number: pixels.mean(0) for tag_number, pixels in pixels_by_tag.items()}


def compute_interior_anchors(
    pixels_by_tag: PixelsByTag,
    image_size: tuple[int, int],
    image: Image.Image | None,
    colors_by_tag: dict[int, Float[np.ndarray, " 3"]],
) -> AnchorsByTag:
    """Return each object's centroid, or a nearby interior pixel if the centroid is not inside the object.

    For example, the centroid of a floor can lie on a table. Pass `image` if depth was rendered from the mesh: a mesh
    lacks occluders that moved during the scan, so cells that do not match `colors_by_tag` are excluded too.
    """
    cell_size = image_size[0] / _GRID_COLUMNS
    segmentation = _build_segmentation(pixels_by_tag, image_size[1], cell_size)
    if image is not None:
        cell_colors = np.asarray(image.resize(segmentation.shape[::-1], Image.Resampling.BOX), float)
        for tag_number in pixels_by_tag:
            log_ratios = np.log((cell_colors + 10) / (colors_by_tag[tag_number] + 10))
            color_distances = np.abs(log_ratios).max(-1) + np.ptp(log_ratios, axis=-1)
            segmentation[(segmentation == tag_number) & (color_distances > _MAX_COLOR_DISTANCE)] = _UNASSIGNED
    is_interior = minimum_filter(segmentation, 3) == maximum_filter(segmentation, 3)
    boundary_distances = distance_transform_cdt(is_interior).clip(0, _MAX_BOUNDARY_DISTANCE)

    anchors = compute_centroids(pixels_by_tag)
    for tag_number, centroid in anchors.items():
        rows, columns = np.nonzero(segmentation == tag_number)
        centroid_cell, distances = _get_cell_indices(centroid, cell_size), boundary_distances[rows, columns]
        if not len(distances):
            continue
        if segmentation[centroid_cell] != tag_number or (distances.any() and not boundary_distances[centroid_cell]):
            cell_centers = (np.stack([columns, rows], -1) + 0.5) * cell_size
            costs = np.linalg.norm(cell_centers - centroid, axis=1) - _BOUNDARY_DISTANCE_WEIGHT * cell_size * distances
            anchors[tag_number] = cell_centers[np.argmin(costs)]
    return anchors


def _build_segmentation(
    pixels_by_tag: PixelsByTag, image_height: int, cell_size: float
) -> Int[np.ndarray, "rows columns"]:
    """Return the tag number of each grid cell. Smaller objects overwrite larger ones."""
    segmentation = np.full((int(image_height / cell_size) + 1, _GRID_COLUMNS), _UNASSIGNED)
    for tag_number in sorted(pixels_by_tag, key=lambda tag_number: -np.ptp(pixels_by_tag[tag_number], axis=0).prod()):
        segmentation[_get_cell_indices(pixels_by_tag[tag_number], cell_size)] = tag_number
    distances, nearest_cells = distance_transform_edt(segmentation < 0, return_indices=True)
    return np.where(distances <= _MAX_FILL_DISTANCE, segmentation[*nearest_cells], _UNASSIGNED)


def _get_cell_indices(
    pixels: Float[np.ndarray, "*points 2"], cell_size: float
) -> tuple[Int[np.ndarray, "*points"], Int[np.ndarray, "*points"]]:
    """Return a (rows, columns) index into the grid."""
    cells = (pixels / cell_size).astype(int)
    return cells[..., 1], cells[..., 0]
