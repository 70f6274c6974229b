"""Per-object points, from a scan's mesh, from a stored point cloud, or sampled from the boxes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import Scene
from gevlm.geometry.box_fitting import fit_aligned_box
from gevlm.geometry.boxes import rotate_about_z
from gevlm.geometry.meshes import Mesh, make_box_mesh
from gevlm.readers.scannet.mesh import read_instances, read_mesh
from gevlm.readers.scannet.metadata import Scan

BOX_SUBDIVISIONS = 10  # per edge, which gives 726 points per box
_BOX_MARGIN = 0.01  # meters


@dataclass(frozen=True, kw_only=True)
class ObjectPoints:
    points: Float[np.ndarray, "points 3"]  # of the whole scene
    point_indices: list[Int[np.ndarray, " _"]]  # per object, its indices into `points`
    mesh: Mesh  # for rendering a depth map when a frame has none
    colors: Float[np.ndarray, "points 3"]  # 0 to 255


def sample_box_points(scene: Scene, subdivisions: int = BOX_SUBDIVISIONS) -> ObjectPoints:
    """Sample a regular grid of points on the faces of each box."""
    points = make_box_mesh(scene.centers, scene.sizes, scene.yaws, subdivisions).vertices
    return ObjectPoints(
        points=points,
        point_indices=np.split(np.arange(len(points)), len(scene)),
        mesh=make_box_mesh(scene.centers, scene.sizes, scene.yaws),
        colors=scene.colors.repeat(len(points) // len(scene), 0),
    )


def read_scan_points(scene: Scene, scan: Scan) -> ObjectPoints:
    """Give each annotated object its labeled vertices, and any other box, such as a proposal, those inside it."""
    mesh, colors = read_mesh(scan)
    annotated_indices = {str(instance.object_id): instance.vertex_indices for instance in read_instances(scan, mesh)}
    point_indices = []
    for object_index, object_id in enumerate(scene.ids):
        indices, box = annotated_indices.get(str(object_id)), (scene.centers[object_index], scene.sizes[object_index])
        if indices is None or not np.allclose(fit_aligned_box(mesh.vertices[indices]), box, atol=_BOX_MARGIN):
            indices = _find_points_in_box(mesh.vertices, scene, object_index)
        point_indices.append(indices)
    depth_mesh = mesh if len(mesh.faces) else make_box_mesh(scene.centers, scene.sizes, scene.yaws)
    return ObjectPoints(points=mesh.vertices, point_indices=point_indices, mesh=depth_mesh, colors=colors)


def assign_cloud_points(scene: Scene, point_cloud: PointCloud, use_stored_indices: bool) -> ObjectPoints:
    """Assign points by `point_cloud.object_indices` if `use_stored_indices`, and otherwise by box containment."""
    if use_stored_indices:
        point_indices = point_cloud.group_points_by_object(len(scene))
    else:
        point_indices = [_find_points_in_box(point_cloud.points, scene, index) for index in range(len(scene))]
    mesh = make_box_mesh(scene.centers, scene.sizes, scene.yaws)
    return ObjectPoints(points=point_cloud.points, point_indices=point_indices, mesh=mesh, colors=point_cloud.colors)


def _find_points_in_box(
    points: Float[np.ndarray, "points 3"], scene: Scene, object_index: int
) -> Int[np.ndarray, " contained_points"]:
    local_points = rotate_about_z(points - scene.centers[object_index], -scene.yaws[object_index])
    return np.flatnonzero((np.abs(local_points) <= scene.sizes[object_index] / 2 + _BOX_MARGIN).all(1))
