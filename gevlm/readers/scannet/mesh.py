"""A ScanNet scan's mesh, its instance annotations, and their bounding boxes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.geometry.box_fitting import fit_aligned_box
from gevlm.geometry.meshes import Mesh
from gevlm.io.ply import ListColumn, PlyElement, get_scalar_columns, read_ply_elements
from gevlm.io.text_files import read_json
from gevlm.readers.scannet.metadata import Scan

MESH_SUFFIX = "_vh_clean_2.ply"
SEGMENTS_SUFFIX = "_vh_clean_2.0.010000.segs.json"
AGGREGATION_SUFFIX = ".aggregation.json"


class ColoredMesh(NamedTuple):
    mesh: Mesh
    colors: Float[np.ndarray, "vertices 3"]  # 0 to 255


class AnnotatedInstance(NamedTuple):
    object_id: int
    label: str
    vertex_indices: Int[np.ndarray, " instance_vertices"]


class _SegmentGroup(NamedTuple):
    object_id: int
    label: str
    segment_ids: frozenset[int]


def has_mesh(scan: Scan) -> bool:
    return scan.get_file_path(MESH_SUFFIX).is_file()


def read_annotated_scene(scan: Scan) -> Scene | None:
    """Return the annotated boxes in the aligned frame, or None if `scan` has no annotations."""
    if not scan.get_file_path(AGGREGATION_SUFFIX).exists():
        return None
    colored_mesh = read_mesh(scan)
    if not (instances := read_instances(scan, colored_mesh.mesh)):
        return None
    return build_scene_from_instances(scan.name, colored_mesh, instances, scores=np.full(len(instances), np.nan))


def build_scene_from_instances(
    name: str,
    colored_mesh: ColoredMesh,
    instances: Sequence[AnnotatedInstance],
    scores: Float[np.ndarray, " instances"],
) -> Scene:
    """Build a scene with the axis-aligned box and the mean color of each instance's vertices."""
    vertices, colors = colored_mesh.mesh.vertices, colored_mesh.colors
    centers, sizes = zip(*(fit_aligned_box(vertices[instance.vertex_indices]) for instance in instances), strict=True)
    return Scene(
        name=name,
        ids=tuple(instance.object_id for instance in instances),
        labels=tuple(instance.label for instance in instances),
        centers=np.array(centers),
        sizes=np.array(sizes),
        yaws=np.zeros(len(instances)),
        colors=np.array([colors[instance.vertex_indices].mean(0).round() for instance in instances]),
        scores=scores,
    )


def read_mesh(scan: Scan) -> ColoredMesh:
    """Read the mesh and transform it to the aligned frame."""
    path = scan.get_file_path(MESH_SUFFIX)
    try:
        ply = read_ply_elements(path)
        vertex_columns = get_scalar_columns(ply["vertex"])
        columns = np.stack([vertex_columns[name] for name in ("x", "y", "z", "red", "green", "blue")], -1)
        values = np.asarray_chkfinite(columns, dtype=float)
        faces = _extract_triangles(ply["face"]) if "face" in ply else np.zeros((0, 3), int)
        if not len(values) or not ((faces >= 0) & (faces < len(values))).all():
            raise ValueError("vertices are missing")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (KeyError, ValueError) as error:
        raise InputError(f"{path}: not a readable mesh with vertex colours ({error})") from None
    vertices = values[:, :3] @ scan.alignment[:3, :3].T + scan.alignment[:3, 3]
    return ColoredMesh(Mesh(vertices, faces), colors=values[:, 3:])


def _extract_triangles(face_element: PlyElement) -> Int[np.ndarray, "faces 3"]:
    faces = face_element["vertex_indices"]
    if not isinstance(faces, ListColumn) or (faces.lengths != 3).any():
        raise ValueError("not all faces are triangles")
    return faces.values.astype(int).reshape(-1, 3)


def read_instances(scan: Scan, mesh: Mesh) -> list[AnnotatedInstance]:
    """Return the annotated instances of `mesh`, or an empty list if `scan` has no aggregation file."""
    aggregation_path, segments_path = scan.get_file_path(AGGREGATION_SUFFIX), scan.get_file_path(SEGMENTS_SUFFIX)
    if not aggregation_path.exists():
        return []
    try:
        vertex_segment_ids = np.array(read_json(segments_path)["segIndices"], dtype=int)
        groups = [
            _SegmentGroup(int(group["objectId"]), str(group["label"]), frozenset(map(int, group["segments"])))
            for group in read_json(aggregation_path)["segGroups"]
        ]
    except (KeyError, TypeError) as error:
        raise InputError(f"{segments_path} or {aggregation_path.name}: not in ScanNet's format ({error})") from None
    if len(vertex_segment_ids) != len(mesh.vertices):
        raise InputError(
            f"{segments_path} has {len(vertex_segment_ids)} vertices but {scan.get_file_path(MESH_SUFFIX)} has "
            f"{len(mesh.vertices)}; they belong to different meshes"
        )
    if len({group.object_id for group in groups}) < len(groups):
        raise InputError(f"{aggregation_path}: an objectId is repeated")

    # As in ScanRefer, a segment that two objects list is assigned to the later one. An object that would lose all its
    # segments keeps them, because some scans list every object twice.
    object_id_by_segment = {segment: group.object_id for group in groups for segment in group.segment_ids}
    order = np.argsort(vertex_segment_ids)
    unique_segments, starts = np.unique(vertex_segment_ids[order], return_index=True)
    vertices_by_segment = dict(zip(unique_segments.tolist(), np.split(order, starts[1:]), strict=True))
    instances = []
    for object_id, label, segment_ids in groups:
        segments = [segment for segment in segment_ids if object_id_by_segment[segment] == object_id] or segment_ids
        if not (chunks := [vertices_by_segment[segment] for segment in segments if segment in vertices_by_segment]):
            raise InputError(f"{aggregation_path}: object {object_id} has no vertices in {segments_path.name}")
        instances.append(AnnotatedInstance(object_id, label, np.concatenate(chunks)))
    return instances
