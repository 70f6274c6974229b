"""Triangle meshes of boxes, and a depth rasterizer."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gevlm.geometry.projection import Camera, transform_to_camera

_FRAGMENT_BATCH_SIZE = 1 << 21


class Mesh(NamedTuple):
    vertices: Float[np.ndarray, "vertices 3"]
    faces: Int[np.ndarray, "faces 3"]
    is_closed: bool = False  # enables back-face culling; faces must be counterclockwise from outside


class RenderResult(NamedTuple):
    depth: Float[np.ndarray, "height width"]  # meters; 0 for the background
    face_indices: Int[np.ndarray, "height width"]  # -1 for the background


def make_box_mesh(
    centers: Float[np.ndarray, "boxes 3"],
    sizes: Float[np.ndarray, "boxes 3"],
    yaws: Float[np.ndarray, " boxes"],
    subdivisions: int = 1,
) -> Mesh:
    """Triangulate each side of each box as a `subdivisions` x `subdivisions` grid.

    Every box has the same number of vertices and faces, stored contiguously in box order.
    """
    cube = _make_unit_cube(subdivisions)
    x, y, z = np.moveaxis(cube.vertices * sizes[:, None], -1, 0)
    cos, sin = np.cos(yaws)[:, None], np.sin(yaws)[:, None]
    vertices = np.stack([cos * x - sin * y, sin * x + cos * y, z], -1) + centers[:, None]
    vertex_offsets = len(cube.vertices) * np.arange(len(centers))
    return Mesh(vertices.reshape(-1, 3), (cube.faces + vertex_offsets[:, None, None]).reshape(-1, 3), is_closed=True)


@cache
def _make_unit_cube(subdivisions: int) -> Mesh:
    grid_size = subdivisions + 1
    u, v = np.mgrid[:grid_size, :grid_size].reshape(2, -1) / subdivisions - 0.5
    top = np.stack([u, v, np.full_like(u, 0.5)], -1)
    sides = [np.roll(side, axis, -1) for side in (top, top * [1, -1, -1]) for axis in range(3)]
    cell_origins = np.arange(len(top)).reshape(grid_size, -1)[:-1, :-1].reshape(-1, 1, 1)
    side_faces = (cell_origins + np.array([[0, grid_size, grid_size + 1], [0, grid_size + 1, 1]])).reshape(-1, 3)
    faces = np.concatenate([side_faces + side_index * len(top) for side_index in range(6)])
    return Mesh(np.concatenate(sides), faces, is_closed=True)


def rasterize_mesh(mesh: Mesh, camera_from_world: Float[np.ndarray, "3 4"], camera: Camera) -> RenderResult:
    """Return the depth and index of the nearest face at each pixel.

    This is a scanline rasterizer with edge functions in homogeneous coordinates, so it needs no near-plane clipping.
    """
    # Cull the faces outside the frustum, then the back-facing and degenerate ones.
    x, y, z = projected = camera.matrix @ transform_to_camera(mesh.vertices, camera_from_world)
    outcodes = np.packbits([z <= 0, x < 0, y < 0, x > camera.width * z, y > camera.height * z], axis=0)[0][mesh.faces]
    face_indices = np.flatnonzero((outcodes[:, 0] & outcodes[:, 1] & outcodes[:, 2]) == 0)
    corners = projected.T[mesh.faces[face_indices]]
    edges = np.cross(corners[:, [1, 2, 0]], corners[:, [2, 0, 1]])
    determinants = (edges[:, 0] * corners[:, 0]).sum(-1)
    keep = determinants < -1e-12 if mesh.is_closed else np.abs(determinants) > 1e-12
    # A pixel (column, row, 1) is inside a face if all three edge functions are positive. Their sum is 1 / depth.
    face_indices, corners, edges = face_indices[keep], corners[keep], edges[keep] / determinants[keep, None, None]

    # Compute one span of columns for each face and each row that it covers.
    corner_rows, is_in_front = corners[..., 1] / corners[..., 2].clip(min=1e-9), (corners[..., 2] > 0).all(1)
    top, bottom = np.where(is_in_front, corner_rows.min(1), 0), np.where(is_in_front, corner_rows.max(1), np.inf)
    span_faces, span_rows = _expand_ranges(*_compute_pixel_ranges(top, bottom, camera.height))
    slopes = edges[span_faces, :, 0]
    intercepts = edges[span_faces, :, 1] * span_rows[:, None] + edges[span_faces, :, 2]
    crossings = -intercepts / np.where(slopes == 0, 1e-30, slopes)
    left, right = np.where(slopes >= 0, crossings, 0).max(1), np.where(slopes < 0, crossings, np.inf).min(1)
    span_starts, span_lengths = _compute_pixel_ranges(left, right, camera.width)

    # The z-buffer packs the float32 bits of 1 / depth above the face index + 1. Positive floats are ordered like
    # their bit patterns, so one integer maximum selects both the nearest depth and its face.
    z_buffer = np.zeros(camera.height * camera.width, np.int64)
    depth_slopes, depth_intercepts, face_codes = slopes.sum(1), intercepts.sum(1), face_indices[span_faces] + 1
    for batch in np.array_split(np.arange(len(span_rows)), span_lengths.sum() // _FRAGMENT_BATCH_SIZE + 1):
        spans, columns = _expand_ranges(span_starts[batch], span_lengths[batch])
        spans = batch[spans]
        depth_bits = (depth_slopes[spans] * columns + depth_intercepts[spans]).astype(np.float32).view(np.int32)
        pixel_indices = span_rows[spans] * camera.width + columns
        np.maximum.at(z_buffer, pixel_indices, depth_bits.astype(np.int64) << 32 | face_codes[spans])
    packed = z_buffer.reshape(camera.height, camera.width)
    inverse_depth = (packed >> 32).astype(np.int32).view(np.float32)
    depth = np.divide(1, inverse_depth, out=np.zeros(inverse_depth.shape), where=inverse_depth > 0)
    return RenderResult(depth=depth, face_indices=(packed & 0xFFFFFFFF) - 1)


def _compute_pixel_ranges(
    lower: Float[np.ndarray, " ranges"], upper: Float[np.ndarray, " ranges"], pixel_count: int
) -> tuple[Int[np.ndarray, " ranges"], Int[np.ndarray, " ranges"]]:
    """Return the first pixel and the length of each interval, padded by 1e-6 to prevent cracks between faces."""
    starts = np.ceil(lower - 1e-6).clip(0, pixel_count).astype(int)
    return starts, (np.floor(upper + 1e-6).clip(-1, pixel_count - 1).astype(int) - starts + 1).clip(min=0)


def _expand_ranges(
    starts: Int[np.ndarray, " ranges"], lengths: Int[np.ndarray, " ranges"]
) -> tuple[Int[np.ndarray, " elements"], Int[np.ndarray, " elements"]]:
    """Return the range index and the value of every element of the ranges `[start, start + length)`."""
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    return range_indices, np.arange(len(range_indices)) + np.repeat(starts - lengths.cumsum() + lengths, lengths)
