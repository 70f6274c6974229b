"""The metadata of a ScanNet download: axis alignments, official splits and the label map."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from gevlm.data.coordinate_frame import FileFrame, ScanFrame, validate_choice
from gevlm.data.scene import Scene
from gevlm.data.splits import OfficialSplits
from gevlm.errors import InputError
from gevlm.geometry.boxes import rotate_about_z
from gevlm.io.tabular import read_rows
from gevlm.io.text_files import read_text

SPLITS = ("train", "val", "test")
LABEL_MAP = "scannetv2-labels.combined.tsv"


@dataclass(frozen=True)
class Scan:
    """The location and metadata of one ScanNet scan."""

    name: str
    directory: str
    split: str | None  # None if no split list includes the scan
    aligned_from_raw: Float[np.ndarray, "4 4"] | None  # axisAlignment; test scans have none

    @property
    def alignment(self) -> Float[np.ndarray, "4 4"]:
        return np.eye(4) if self.aligned_from_raw is None else self.aligned_from_raw

    def get_file_path(self, suffix: str) -> Path:
        return Path(self.directory, self.name + suffix)


def get_official_splits(scans: Mapping[str, Scan]) -> OfficialSplits:
    return {scene_id: scan.split for scene_id, scan in scans.items() if scan.split}


def select_scan_frame(scene: Scene, scan: Scan | None, frame: ScanFrame | None = None) -> Scene:
    """Return `scene` with `file_frame` set to `frame` of its ScanNet `scan`, by default the aligned frame."""
    validate_choice("frame", frame, ScanFrame)
    if scan is None or scene.file_frame not in (FileFrame(), FileFrame(name="aligned")):
        if frame is not None:
            raise InputError(
                f"{scene.name} is not a scan from `gevlm import scannet`, so it has no {frame} frame", field="frame"
            )
        return scene
    if frame != "mesh":
        return replace(scene, file_frame=FileFrame(name="aligned"))
    rotation, offset = scan.alignment[:3, :3], tuple(scan.alignment[:3, 3].tolist())
    yaw = math.atan2(rotation[1, 0], rotation[0, 0])
    if not np.allclose(rotate_about_z(np.eye(3), yaw), rotation.T, atol=1e-3):
        raise InputError(
            f"the axisAlignment of {scene.name} is not a rotation about z", field="frame", hint="use the aligned frame"
        )
    return replace(scene, file_frame=FileFrame(name="mesh", alignment_yaw=yaw, alignment_offset=offset))


def read_scans(root: Path) -> list[Scan]:
    """Read the scans under `root`, which is a download's root, its `scans` directory, or one scan's directory."""
    if not root.is_dir():
        raise InputError(f"{root}: no such directory")
    paths = [root, *root.glob("scene*"), *root.glob("scans/*"), *root.glob("scans_test/*")]
    directories = sorted(path for path in paths if path.is_dir() and any(path.glob(f"{path.name}[._]*")))
    if not directories:
        raise InputError(f"{root}: no ScanNet scans; expected files like scans/scene0000_00/scene0000_00.txt")
    split_by_scene_id = {
        scene_id: split
        for split in SPLITS
        if (list_path := _find_metadata_file(root, f"scannetv2_{split}.txt"))
        for scene_id in read_text(list_path).split()
    }
    return [
        Scan(
            name=directory.name,
            directory=str(directory),
            split=split_by_scene_id.get(directory.name),
            aligned_from_raw=_read_alignment(directory / f"{directory.name}.txt"),
        )
        for directory in directories
    ]


def read_label_map(root: Path) -> dict[str, str]:
    """Return the NYU40 class of each raw label, or an empty dictionary if the download has no label map."""
    path = _find_metadata_file(root, LABEL_MAP)
    rows = read_rows(path, ("raw_category", "nyu40class")) if path else []
    return {row.get_text("raw_category"): row.get_text("nyu40class") for row in rows if row.has_value("nyu40class")}


def read_label_ids(root: Path, nyu40: bool) -> dict[int, str]:
    """Return the class name of each NYU40 label id if `nyu40`, and otherwise of each ScanNet200 label id."""
    if (path := _find_metadata_file(root, LABEL_MAP)) is None:
        raise InputError(f"{LABEL_MAP} is required for the label names of {root}", hint="put it next to scans/")
    id_column, name_column = columns = ("nyu40id", "nyu40class") if nyu40 else ("id", "category")
    rows = [row for row in read_rows(path, columns) if all(map(row.has_value, columns))]
    return {int(row.get_finite_float(id_column)): row.get_text(name_column) for row in reversed(rows)}  # first row wins


def read_settings(path: Path) -> dict[str, str]:
    """Parse the `key = value` lines of a scan's `.txt` file or an export's `_info.txt`."""
    lines = (line.partition("=") for line in read_text(path).splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def _find_metadata_file(root: Path, name: str) -> Path | None:
    """Look for a split list or the label map next to `scans`, and at its path in ScanNet's repository."""
    parents = root.parents[:2] if "scans" in (root.name, root.parent.name) else ()
    paths = [root / name, root / "Tasks/Benchmark" / name, *(parent / name for parent in parents)]
    return next(filter(Path.is_file, paths), None)


def _read_alignment(path: Path) -> Float[np.ndarray, "4 4"] | None:
    if (text := read_settings(path).get("axisAlignment")) is None:
        return None
    try:
        return np.asarray_chkfinite(text.split(), dtype=float).reshape(4, 4)
    except ValueError:
        raise InputError(f"{path}: axisAlignment must be 16 finite numbers") from None
