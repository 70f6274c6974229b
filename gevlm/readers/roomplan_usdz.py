"""RoomPlan's USDZ export, of the mesh or parametric kind. It is converted to the structure of RoomPlan's JSON."""

import math
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import MAX_OBJECTS
from gevlm.errors import InputError
from gevlm.io.archives import ZipArchive
from gevlm.io.content_types import ZIP_SIGNATURE, UnknownFormatError
from gevlm.io.text_files import decode_text
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.roomplan import build_capture_table
from gevlm.readers.scene_format import SceneFile, SceneFormat
from gevlm.readers.usda import Prim, parse_layer

MAX_LAYER_BYTES = 32 << 20  # summed over the text layers
_MAX_VISITED_PRIMS = 40 * MAX_OBJECTS
_MAX_DEPTH = 64
_MAX_DUPLICATE_DISTANCE = 0.2  # meters; a wall is thicker as a mesh than as a cube
_MIN_STORY_HEIGHT = 1.5  # meters
_SURFACE_CATEGORIES = ("wall", "door", "window", "opening", "floor")


class _PlacedPrim(NamedTuple):
    prim: Prim
    transform: Float[np.ndarray, "4 4"]  # world from local, for row vectors
    parent_name: str
    item: Prim | None  # the nearest prim, from this one upwards, that has a category


class _Stage:
    """The text layers of an archive, composed by their references."""

    def __init__(self, archive: ZipArchive, file: SceneFile) -> None:
        self._source, self._names = file.name, set(archive.names)
        names = [name for name in archive.names if name.lower().endswith(".usda") and "/._" not in f"/{name}"]
        archive.validate_size(names, min(file.max_uncompressed_bytes, MAX_LAYER_BYTES))
        self._layers = {name: self._parse_layer(archive.read_member(name), name) for name in names}
        self._visited_names: set[str] = set()
        self._visit_count = 0

    def iter_prims(self) -> Iterator[_PlacedPrim]:
        """Traverse the root layer, and then any layer that it does not reference."""
        for name in sorted(self._layers, key=lambda name: name.count("/")):
            if name not in self._visited_names:
                yield from self._visit_layer(name, _PlacedPrim(Prim(), np.eye(4), "", None), depth=0)

    def _parse_layer(self, content: bytes, name: str) -> Prim:
        location = f"{self._source}, {name:.80}"
        try:
            layer = parse_layer(decode_text(content, location))
            has_meters = "metersPerUnit" not in layer.fields or layer.get_numbers("metersPerUnit").tolist() == [1]
        except ValueError as error:
            raise InputError(f"{location}: not valid USD ({error!s:.80})") from None
        if not has_meters or layer.get_text("upAxis", "Y").upper() != "Y":
            raise InputError(f"{location}: a RoomPlan export has metersPerUnit = 1 and upAxis = Y, and this does not")
        if not layer.children:
            raise InputError(f"{location}: the layer defines no prim")
        return layer

    def _visit_layer(self, name: str, parent: _PlacedPrim, depth: int) -> Iterator[_PlacedPrim]:
        if name in self._visited_names:  # which also bounds the work, and excludes cycles
            raise InputError(f"{self._source}: {name!r:.80} is referenced more than once")
        self._visited_names.add(name)
        for prim in self._layers[name].children:
            yield from self._visit_prim(prim, parent, name, depth)

    def _visit_prim(self, prim: Prim, parent: _PlacedPrim, layer_name: str, depth: int) -> Iterator[_PlacedPrim]:
        self._visit_count += 1
        if self._visit_count > _MAX_VISITED_PRIMS or depth > _MAX_DEPTH:
            raise InputError(f"{self._source}: more than {_MAX_VISITED_PRIMS:,} prims or {_MAX_DEPTH} levels of them")
        try:
            transform = prim.compute_transform() @ parent.transform
        except (KeyError, ValueError) as error:
            raise InputError(f"{self._source}: {prim.name!r:.60} has an invalid transform ({error!s:.80})") from None
        placed = _PlacedPrim(prim, transform, parent.prim.name, prim if "Category" in prim.fields else parent.item)
        yield placed
        for child in prim.children:
            yield from self._visit_prim(child, placed, layer_name, depth + 1)
        for reference in prim.list_references():
            name = posixpath.normpath(posixpath.join(posixpath.dirname(layer_name), reference))
            if name not in self._names:
                raise InputError(f"{self._source}: the archive lacks the referenced layer {name!r:.80}")
            if name in self._layers:
                yield from self._visit_layer(name, placed, depth + 1)


def is_usdz_file(file: SceneFile) -> bool:
    if not file.content.startswith(ZIP_SIGNATURE):
        return False
    return any(name.lower().endswith((".usda", ".usdc", ".usd")) for name in ZipArchive(file.content, file.name).names)


def read_roomplan_usdz(file: SceneFile) -> ObjectTable:
    with np.errstate(all="ignore"):  # `build_capture_table` rejects values that are not finite
        prims = list(_Stage(ZipArchive(file.content, file.name), file).iter_prims())
        items = _convert_items(prims, file.name)
    sections = [
        {"label": placed.prim.name.rstrip("0123456789"), "center": placed.transform[3, :3].tolist()}
        for placed in prims
        if placed.parent_name == "Section_grp"
    ]
    _assign_stories(items, sections)
    capture: dict[str, Any] = {"sections": sections}
    for item in items:
        key = f"{item['category']}s" if item["category"] in _SURFACE_CATEGORIES else "objects"
        capture.setdefault(key, []).append(item)
    return build_capture_table(capture, file)


def _convert_items(prims: list[_PlacedPrim], source: str) -> list[dict[str, Any]]:
    """Return one item per UUID. An export of several kinds repeats each item, and the first with a shape is used."""
    shapes_by_item: dict[int, list[_PlacedPrim]] = {}
    for placed in prims:
        if placed.item and placed.prim.type in ("Mesh", "Cube"):
            shapes_by_item.setdefault(id(placed.item), []).append(placed)
    item_prims = [placed.prim for placed in prims if placed.item is placed.prim]
    if not item_prims:
        raise UnknownFormatError.from_description(source, "a USDZ model that is binary or has no RoomPlan categories")
    items: dict[str, dict[str, Any]] = {}
    for prim in item_prims:
        if id(prim) not in shapes_by_item:
            continue
        try:
            item = _convert_item(prim, shapes_by_item[id(prim)])
        except KeyError, ValueError:
            raise InputError(f"{source}: {prim.name!r:.60} has invalid points or a singular transform") from None
        first_item = items.setdefault(item["identifier"], item)
        if math.dist(first_item["transform"][12:15], item["transform"][12:15]) > _MAX_DUPLICATE_DISTANCE:
            raise InputError(f"{source}: id {item['identifier']:.60} is repeated")
    if prim_without_shape := next((prim for prim in item_prims if _get_identifier(prim) not in items), None):
        raise InputError(
            f"{source}: {prim_without_shape.name!r:.60} has no mesh or cube, as in an export with the model option",
            hint="export the room with .parametric or .mesh, or save it as JSON",
        )
    return list(items.values())


def _get_identifier(prim: Prim) -> str:
    return prim.get_text("UUID") or prim.name


def _convert_item(prim: Prim, shapes: list[_PlacedPrim]) -> dict[str, Any]:
    """Fit a box to the points of `shapes`, on the axes of the first."""
    points = np.vstack([_get_points(shape.prim) @ shape.transform[:3, :3] + shape.transform[3, :3] for shape in shapes])
    axes = shapes[0].transform[:3, :3].copy()
    lengths = np.linalg.norm(axes, axis=1)
    flat_index = lengths.argmin()
    if lengths[flat_index] == 0:  # a cube that is scaled to no thickness
        axes[flat_index] = np.cross(axes[flat_index - 2], axes[flat_index - 1])
    axes = np.asarray_chkfinite(axes / np.linalg.norm(axes, axis=1, keepdims=True))
    local_points = np.asarray_chkfinite(points @ np.linalg.inv(axes))
    transform = np.eye(4)
    transform[:3, :3], transform[3, :3] = axes, ((local_points.min(0) + local_points.max(0)) / 2 @ axes).round(7)
    category = re.sub(r"\(.*", "", prim.get_text("Category")).strip().lower()  # such as Door(Isopen: False)
    return {
        "identifier": _get_identifier(prim),
        "category": "washerDryer" if category == "washerdryer" else category,
        "dimensions": np.ptp(local_points, axis=0).round(7).tolist(),
        "transform": transform.ravel().tolist(),
    }


def _get_points(shape: Prim) -> Float[np.ndarray, "points 3"]:
    if shape.type == "Mesh":
        return shape.get_numbers("points").reshape(-1, 3)
    size = shape.get_numbers("size").item() if "size" in shape.fields else 2  # USD's default
    return (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) * size


def _assign_stories(items: list[dict[str, Any]], sections: list[dict[str, Any]]) -> None:
    """Set each `story` to that of the highest floor below its center, because USDZ does not record stories."""
    floor_heights = np.sort([item["transform"][13] for item in items if item["category"] == "floor"])
    upper_floor_heights = floor_heights[1:][np.diff(floor_heights) > _MIN_STORY_HEIGHT]
    for record in (*items, *sections):
        height = record["center"][1] if "center" in record else record["transform"][13]
        record["story"] = int(np.searchsorted(upper_floor_heights, height, side="right"))


ROOMPLAN_USDZ_FORMAT = SceneFormat(name="roomplan-usdz", read=read_roomplan_usdz, matches_content=is_usdz_file)
