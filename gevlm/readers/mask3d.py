"""Conversion of Mask3D's exported instance masks to box proposals."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int
from pyarrow import csv

from gevlm.data.scene import MAX_OBJECTS, Scene
from gevlm.errors import InputError, Option
from gevlm.io.text_files import read_text
from gevlm.readers.scannet.mesh import AnnotatedInstance, build_scene_from_instances, read_mesh
from gevlm.readers.scannet.metadata import Scan

DEFAULT_PROPOSAL_COUNT = 100  # the paper's number of object tokens; Mask3D's test command exports up to 750


class InstanceMask(NamedTuple):
    label_id: int
    score: float  # 0 to 1
    vertex_indices: Int[np.ndarray, " mask_vertices"]


class _ListingEntry(NamedTuple):
    mask_file: str
    label_id: int
    score: float


def read_masks(listing_path: Path, vertex_count: int, top: int = MAX_OBJECTS) -> dict[int, InstanceMask]:
    """Return the `top` masks with the highest scores, keyed by their 0-based index in the listing.

    Args:
        listing_path: A scene's `.txt` file, with a mask file, a label id and a score on each line.
        vertex_count: The number of vertices in the scan's mesh.
        top: The maximum number of masks.
    """
    entries = _read_listing(listing_path)
    masks = {}
    for index in sorted(sorted(range(len(entries)), key=lambda index: -entries[index].score)[:top]):
        mask_file, label_id, score = entries[index]
        # Chat-Scene moves pred_mask/<scene>_<k>.txt to pred_mask/<scene>/<k>.txt without updating the listing.
        paths = [listing_path.parent / mask_file, listing_path.parent / "/".join(mask_file.rsplit("_", 1))]
        vertex_indices = _read_mask_indices(next(filter(Path.is_file, paths), paths[0]), vertex_count)
        masks[index] = InstanceMask(label_id, min(max(score, 0), 1), vertex_indices)
    return masks


def read_proposals(
    listing_path: Path, scan: Scan, label_by_id: Mapping[int, str], top: int = DEFAULT_PROPOSAL_COUNT
) -> Scene | None:
    """Return the boxes of the `top` masks, or None if all are empty. A box's id is its mask's index in the listing."""
    if not 1 <= top <= MAX_OBJECTS:
        raise InputError([Option("top"), f" must be from 1 to {MAX_OBJECTS:,}, not {top}"])
    colored_mesh = read_mesh(scan)
    masks = read_masks(listing_path, len(colored_mesh.mesh.vertices), top)
    masks = {index: mask for index, mask in masks.items() if len(mask.vertex_indices)}
    if unknown_ids := {mask.label_id for mask in masks.values()} - label_by_id.keys():
        raise InputError(
            f"{listing_path}: ScanNet's label map has no id {min(unknown_ids)}", hint=["check ", Option("labels")]
        )
    if not masks:
        return None
    instances = [
        AnnotatedInstance(index, label_by_id[mask.label_id], mask.vertex_indices) for index, mask in masks.items()
    ]
    scores = np.array([mask.score for mask in masks.values()])
    return build_scene_from_instances(scan.name, colored_mesh, instances, scores)


def _read_listing(path: Path) -> list[_ListingEntry]:
    entries = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        try:
            mask_file, label_id, score = line.strip().rsplit(None, 2)
            entries.append(_ListingEntry(mask_file, int(float(label_id)), float(np.asarray_chkfinite(float(score)))))
        except ValueError, OverflowError:
            raise InputError(f"{path}, row {line_number}: expected a mask file, a label id and a score") from None
    return entries


def _read_mask_indices(path: Path, vertex_count: int) -> Int[np.ndarray, " mask_vertices"]:
    convert_options = csv.ConvertOptions(column_types={"mask": pa.float32()})
    try:
        mask = csv.read_csv(path, csv.ReadOptions(column_names=["mask"]), convert_options=convert_options)["mask"]
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except pa.ArrowInvalid:
        raise InputError(f"{path}: a mask must have one number on each line") from None
    if len(mask) != vertex_count:
        raise InputError(f"{path} has {len(mask)} lines, and the scan's mesh has {vertex_count} vertices")
    return np.flatnonzero(mask.to_numpy())
