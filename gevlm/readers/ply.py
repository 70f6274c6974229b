"""PLY point clouds and meshes with instance ids, whose labels are in a second file."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import MAX_COORDINATE, MAX_OBJECTS, Scene
from gevlm.errors import InputError, Option
from gevlm.geometry.box_fitting import estimate_wall_yaw, fit_boxes_with_yaw
from gevlm.io.ply import ListColumn, PlyElement, get_scalar_columns, read_ply_elements
from gevlm.io.table_rows import normalize_column_name
from gevlm.readers.frame_validation import validate_scene_frame
from gevlm.readers.instance_labels import InstanceLabel, read_instance_labels
from gevlm.readers.scene_format import SceneCollection, SceneFile, SceneFormat

_MAX_DISTINCT_IDS = 20 * MAX_OBJECTS  # including background ids
# Excludes `label`, `globalId` and `NYU40`, which hold class ids.
_ID_FIELD_PATTERN = re.compile(r"(scalar_)?((object|obj|instance|inst|ins|segment)_?(id|ids|index|label)?|id)")
_FACE_INDEX_FIELDS = ("vertex_indices", "vertex_index")
_COLOR_FIELD_GROUPS = (("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b"))
_ID_FIELD_OPTION = Option("id_field")

type _VertexIndicesById = dict[int, Int[np.ndarray, " _"]]


@dataclass(kw_only=True)
class _PlyScene(SceneCollection):
    source: str
    scene: Scene
    point_cloud: PointCloud | None
    notes: list[str]

    def list_scene_ids(self) -> list[str]:
        return [self.scene.name]

    def load_scene(self, scene_id: str) -> Scene:
        return self.scene


def read_ply_scene(file: SceneFile) -> SceneCollection:
    """Fit a box to the points of each labeled instance. All boxes share the estimated yaw of the walls."""
    path, labels_path = file.path, file.labels_path
    if path is not None and not path.is_file():
        raise InputError(f"{path}: no such file")
    if path is None or labels_path is None:
        raise InputError(
            f"{file.name}: a point cloud needs a store", hint="run `gevlm import ply` on it, with a table of its labels"
        )
    file_frame = file.conventions.build_file_frame()
    instances, label_notes = read_instance_labels(labels_path)
    ply = read_ply_elements(path)
    points, colors = _extract_points_and_colors(ply, path)
    if all(instance.vertex_indices is None for instance in instances.values()):
        indices_by_id = _group_vertices_by_id(ply, len(points), path, file.id_field)
    else:
        indices_by_id = {
            instance_id: _validate_vertex_indices(instance.vertex_indices, len(points), labels_path)
            for instance_id, instance in instances.items()
        }
    is_valid = (np.abs(points) < MAX_COORDINATE).all(1)  # scanners write NaN for a missing measurement
    indices_by_id = {
        instance_id: indices[is_valid[indices]]
        for instance_id, indices in indices_by_id.items()
        if is_valid[indices].any()
    }
    object_ids = _select_object_ids(instances, indices_by_id, path, labels_path)

    points = file_frame.convert_points_from_file(np.where(is_valid[:, None], points, 0))
    object_indices = np.full(len(points), -1)
    for object_index, object_id in enumerate(object_ids):
        object_indices[indices_by_id[object_id]] = object_index
    object_points = [points[indices_by_id[object_id]] for object_id in object_ids]
    yaw = estimate_wall_yaw(object_points)
    centers, sizes = fit_boxes_with_yaw(object_points, yaw)
    scene = Scene(
        name=file.default_scene_id,
        ids=tuple(object_ids),
        labels=tuple(instances[object_id].label for object_id in object_ids),
        centers=centers,
        sizes=sizes,
        yaws=np.full(len(object_ids), yaw),
        colors=np.array([colors[indices_by_id[object_id]].mean(0).round() for object_id in object_ids]),
        scores=np.full(len(object_ids), np.nan),
        file_frame=file_frame,
    )
    validate_scene_frame(scene, file.name, file.conventions.units, file.conventions.up)
    return _PlyScene(
        source=file.name,
        scene=scene,
        point_cloud=PointCloud(points[is_valid], colors[is_valid], object_indices[is_valid]),
        notes=label_notes + _describe_skipped_ids(instances, indices_by_id),
    )


def _extract_points_and_colors(
    ply: dict[str, PlyElement], path: Path
) -> tuple[Float[np.ndarray, "vertices 3"], Float[np.ndarray, "vertices 3"]]:
    fields = {name.lower(): column for name, column in get_scalar_columns(ply.get("vertex", {})).items()}
    if not fields.keys() >= set("xyz") or not len(fields["x"]):
        raise InputError(f"{path}: it has no vertices with x, y and z")
    with np.errstate(invalid="ignore"):
        return np.column_stack([fields[axis] for axis in "xyz"]).astype(float), _extract_colors(fields)


def _extract_colors(vertex_fields: dict[str, np.ndarray]) -> Float[np.ndarray, "vertices 3"]:
    """Return colors from 0 to 255, converted from unit floats or 16-bit integers if needed, or NaN if absent."""
    for names in _COLOR_FIELD_GROUPS:
        if vertex_fields.keys() >= set(names):
            colors = np.column_stack([vertex_fields[name] for name in names])
            is_unit_range = colors.dtype.kind == "f" and not (colors > 1).any()
            return (colors * (255.0 if is_unit_range else 1 / 257 if (colors > 255).any() else 1.0)).clip(0, 255)
    return np.full((len(vertex_fields["x"]), 3), np.nan)


def _find_id_field(ply: dict[str, PlyElement], path: Path, id_field: str | None) -> tuple[str, str]:
    """Return the element ("vertex" or "face") and the name of the field that holds the instance ids."""
    fields = [(element, name) for element in ("vertex", "face") for name in get_scalar_columns(ply.get(element, {}))]
    pattern = re.compile(f"(scalar_)?{re.escape(normalize_column_name(id_field))}") if id_field else _ID_FIELD_PATTERN
    matches = [(element, name) for element, name in fields if pattern.fullmatch(normalize_column_name(name))]
    if len({name for _, name in matches}) == 1:
        return matches[0]
    cause = "several fields may hold" if matches else f"no field {id_field!r} holds" if id_field else "no field holds"
    raise InputError(
        f"{path}: {cause} instance ids",
        hint=[
            f"name one of {', '.join(name for _, name in matches or fields)} with ",
            _ID_FIELD_OPTION,
            ". A cloud with no instances must be segmented first, or imported from its frames with `gevlm import rgbd`",
        ],
    )


def _group_vertices_by_id(
    ply: dict[str, PlyElement], vertex_count: int, path: Path, id_field: str | None
) -> _VertexIndicesById:
    element, field = _find_id_field(ply, path, id_field)
    ids, vertex_indices = get_scalar_columns(ply[element])[field], np.arange(vertex_count)
    if element == "face":
        faces = next((ply["face"][name] for name in _FACE_INDEX_FIELDS if name in ply["face"]), None)
        if not isinstance(faces, ListColumn) or not len(faces.lengths):
            raise InputError(f"{path}: its faces have no vertex indices")
        ids = np.repeat(ids, faces.lengths)
        vertex_indices = _validate_vertex_indices(faces.values.ravel(), vertex_count, path)
    has_id = np.isfinite(ids)
    ids, vertex_indices = ids[has_id], vertex_indices[has_id]
    hint: list[str | Option] = ["name the instance id field with ", _ID_FIELD_OPTION]
    if (ids % 1).any():
        raise InputError(f"{path}: the field {field} holds non-integer values", hint=hint)
    order = np.argsort(ids, kind="stable")
    unique_ids, starts = np.unique(ids[order], return_index=True)
    if len(unique_ids) > _MAX_DISTINCT_IDS:
        raise InputError(f"{path}: the field {field} has {len(unique_ids):,} distinct values", hint=hint)
    return dict(zip(map(int, unique_ids), np.split(vertex_indices[order], starts[1:]), strict=False))


def _validate_vertex_indices(values: Any, vertex_count: int, source: Path) -> Int[np.ndarray, " indices"]:
    indices = np.asarray(values if values is not None else [])
    if not ((indices >= 0) & (indices < vertex_count)).all():
        raise InputError(f"{source} has vertex indices outside the mesh's {vertex_count:,} vertices")
    return indices.astype(int)


def _select_object_ids(
    instances: dict[int, InstanceLabel], indices_by_id: _VertexIndicesById, path: Path, labels_path: Path
) -> list[int]:
    """Return the ids that have points and a foreground label, in the order of the labels file."""
    if not (labeled_ids := [instance_id for instance_id in instances if instance_id in indices_by_id]):
        raise InputError(
            f"{labels_path} names none of the ids in {path}, such as {next(iter(indices_by_id), 'none')}",
            hint=["see ", _ID_FIELD_OPTION],
        )
    if not (object_ids := [instance_id for instance_id in labeled_ids if not instances[instance_id].is_background]):
        raise InputError(f"{labels_path}: every id of {path} has a background label, such as undefined or REMOVE")
    if len(object_ids) > MAX_OBJECTS:
        raise InputError(f"{path}: {len(object_ids):,} objects, and the limit is {MAX_OBJECTS:,} per scene")
    return object_ids


def _describe_skipped_ids(instances: dict[int, InstanceLabel], indices_by_id: _VertexIndicesById) -> list[str]:
    labeled_ids = indices_by_id.keys() & instances
    background_ids = {instance_id for instance_id in labeled_ids if instances[instance_id].is_background}
    background_labels = ", ".join(sorted({instances[instance_id].label for instance_id in background_ids})[:10])
    ids_by_reason = {
        "have no label, and are background": indices_by_id.keys() - instances,
        "have no points": instances.keys() - indices_by_id,
        f"are labelled {background_labels}, and are background": background_ids,
    }
    return [f"{len(ids):,} ids, such as {min(ids)}, {reason}" for reason, ids in ids_by_reason.items() if ids]


PLY_FORMAT = SceneFormat(name="ply", read=read_ply_scene, suffixes=(".ply",))
