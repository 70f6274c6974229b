"""ScanRefer (Chen, Chang and Nießner, 2020) with its annotators' cameras, and Scan2Cap, which is derived from it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from gevlm.data.example import Example, ExampleRow, parse_text_column, require_unique_keys
from gevlm.data.pose import Pose
from gevlm.errors import InputError
from gevlm.geometry.cameras import convert_threejs_to_rotation
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.readers.datasets.spec import DatasetSpec, derive_caption_examples
from gevlm.readers.scannet.metadata import Scan

_KEY_COLUMNS = ("scene_id", "object_id", "ann_id")


def read_scanrefer(path: Path) -> list[ExampleRow]:
    rows = read_rows(path, (*_KEY_COLUMNS, "object_name", "description"))
    return require_unique_keys(ExampleRow(row, _parse_example(row)) for row in rows)


def attach_cameras(example_rows: list[ExampleRow], directory: Path, scans: Mapping[str, Scan]) -> list[Example]:
    """Set each example's `camera_pose` from the `<scene_id>.anns.json` files in `directory`."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")

    @cache
    def read_camera_rows(scene_id: str) -> dict[str, TableRow]:
        rows = read_rows(directory / f"{scene_id}.anns.json", (*_KEY_COLUMNS, "camera"))
        return {_format_key(row): row for row in rows}

    examples = []
    for row, example in example_rows:
        if example.scene_id not in scans:
            raise row.make_error(f"cameras need the alignment of {example.scene_id}; run `gevlm import scannet`")
        if (camera_row := read_camera_rows(example.scene_id).get(example.key)) is None:
            raise row.make_error(f"{directory} has no camera for {example.key}")
        examples.append(attach_camera(example, camera_row, scans[example.scene_id]))
    return examples


def attach_camera(example: Example, camera_row: TableRow, scan: Scan) -> Example:
    """Set `example.camera_pose` from the `camera` column of `camera_row`, transformed to the aligned frame."""
    try:
        values = [camera_row.get_value("camera")[name] for name in ("rotation", "position")]
        euler_angles, position = np.asarray_chkfinite(values, dtype=float).reshape(2, 3)
    except KeyError, TypeError, ValueError:
        raise camera_row.make_error("the camera needs a rotation and a position, of 3 finite numbers") from None
    alignment_rotation, alignment_offset = scan.alignment[:3, :3], scan.alignment[:3, 3]
    camera_pose = Pose(
        rotation=convert_threejs_to_rotation(euler_angles) @ alignment_rotation.T,
        position=alignment_rotation @ position + alignment_offset,
    )
    return replace(example, camera_pose=camera_pose)


def _parse_example(row: TableRow) -> Example:
    return Example(
        key=_format_key(row),
        scene_id=row.get_text("scene_id"),
        text=parse_text_column(row, "description"),
        target=row.get_id("object_id"),
        target_name=row.get_text("object_name").replace("_", " "),
    )


def _format_key(row: TableRow) -> str:
    return "{}-{}_{}".format(*map(row.get_id, _KEY_COLUMNS))


SCANREFER_SPEC = DatasetSpec(
    name="scanrefer",
    read_examples=read_scanrefer,
    is_scored_by_iou=True,
    has_uniqueness_subsets=True,
    subset_names=("unique", "multiple"),
)
SCAN2CAP_SPEC = DatasetSpec(name="scan2cap", source_dataset="scanrefer", derive_examples=derive_caption_examples)
