"""Import of ScanNet, and of the registered datasets that describe its scenes."""

from collections.abc import Collection, Mapping
from pathlib import Path

from gevlm.data.example import describe_missing_reference
from gevlm.data.splits import find_scenes_outside_split, find_unlisted_scannet_scenes, is_training_split
from gevlm.errors import InputError, Option
from gevlm.ingest.result import ImportResult, commit_import
from gevlm.io.filesystem import Location
from gevlm.readers.datasets.registry import get_dataset_spec, list_importable_datasets
from gevlm.readers.datasets.scanrefer import attach_cameras
from gevlm.readers.scannet.mesh import read_annotated_scene
from gevlm.readers.scannet.metadata import get_official_splits, read_label_map, read_scans
from gevlm.readers.scannet.recordings import find_recording
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store, Transaction

_EXAMPLE_NOUN_BY_TASK = {"answer": "questions", "locate": "situations"}


def import_scannet(root: Path, store_location: Location, *, replace: bool = False) -> ImportResult:
    """Import the scan metadata, the label map and the annotated boxes of the ScanNet download at `root`."""
    store, root = Store(store_location, create=True), root.resolve()
    scans, nyu40_classes = read_scans(root), read_label_map(root)
    scenes = [scene for scan in scans if (scene := read_annotated_scene(scan))]
    notes = []
    if unaligned_count := sum(scan.aligned_from_raw is None for scan in scans):
        notes.append(f"{unaligned_count:,} scans have no axisAlignment, so the identity is used")
    if unlisted_count := sum(scan.split is None for scan in scans):
        notes.append(f"{unlisted_count:,} scans are in no scannetv2_{{train,val,test}}.txt under {root}")

    def stage_scans(transaction: Transaction) -> None:
        transaction.put_nyu40_classes(str(root), nyu40_classes)
        transaction.put_scans(str(root), scans)
        transaction.put_scenes(GROUND_TRUTH_OBJECT_SET, str(root), scenes)

    recording_count = sum(find_recording(scan.name, scan) is not None for scan in scans)
    summary = f"{len(scans):,} scans, {len(scenes):,} of them with annotated meshes and {recording_count:,} with frames"
    return commit_import(store, stage_scans, replace, summary, notes)


def import_dataset(
    name: str,
    path: Path,
    store_location: Location,
    split: str,
    cameras: Path | None = None,
    skip_missing: bool = False,
    *,
    replace: bool = False,
) -> ImportResult:
    """Import a dataset whose scenes are already in the store's annotated set.

    Args:
        name: The name of a registered `DatasetSpec`.
        path: The dataset's official file.
        store_location: The store.
        split: The split to import into.
        cameras: A directory of ScanRefer's camera files.
        skip_missing: Skip rows whose scene or object is not in the store, with a note, instead of raising.
        replace: Proceed despite conflicts with stored data.
    """
    spec = get_dataset_spec(name)
    if spec.read_examples is None:
        raise InputError(f"cannot import {name!r}", hint=f"choose from {', '.join(list_importable_datasets())}")
    store, notes = Store(store_location, create=True), []
    scans = store.read_scans()
    official_splits = get_official_splits(scans)

    file_rows = spec.read_examples(path)
    excluded_ids = find_scenes_outside_split({row.example.scene_id for row in file_rows}, split, official_splits)
    split_rows = [row for row in file_rows if row.example.scene_id not in excluded_ids]
    if excluded_ids:
        other_split = "held-out" if is_training_split(split) else "training"
        skipped_count = len(file_rows) - len(split_rows)
        notes.append(f"skipped {skipped_count:,} rows on ScanNet's {other_split} scenes, since the split is {split}")

    has_annotated_set = GROUND_TRUTH_OBJECT_SET in store.list_object_sets()
    scenes = (
        store.read_scenes(GROUND_TRUTH_OBJECT_SET, {row.example.scene_id for row in split_rows})
        if has_annotated_set
        else {}
    )
    rows = []
    for example_row in split_rows:
        if (cause := describe_missing_reference(example_row.example, scenes)) is None:
            rows.append(example_row)
            continue
        error = example_row.row.make_error(cause)
        if not skip_missing:
            error.hint = ["import its objects first, or pass ", Option("skip_missing", True)]
            raise error
        notes.append(f"skipped {error}")
    if not rows:
        raise InputError(f"{path}: no row refers to objects that are in the store", hint="import the objects first")
    if spec.mixes_splits and is_training_split(split):
        _require_official_splits(path, {row.example.scene_id for row in rows}, official_splits)

    examples = attach_cameras(rows, cameras, scans) if cameras else [row.example for row in rows]
    if spec.align_example:
        examples = [spec.align_example(row, scans, scenes) for row in rows]

    def stage_dataset(transaction: Transaction) -> None:
        transaction.require_scenes(GROUND_TRUTH_OBJECT_SET, scenes.values())
        transaction.check_imported_examples(name, split, str(path.resolve()), examples)
        transaction.put_examples(name, split, str(path.resolve()), examples)

    noun = _EXAMPLE_NOUN_BY_TASK.get(examples[0].task, "descriptions")
    return commit_import(store, stage_dataset, replace, f"{len(examples):,} {noun} in {name}/{split}", notes)


def _require_official_splits(path: Path, scene_ids: Collection[str], official_splits: Mapping[str, str]) -> None:
    """Raise if the split of a ScanNet scene is unknown, since its validation rows could then be trained on."""
    if unlisted_ids := find_unlisted_scannet_scenes(scene_ids, official_splits):
        raise InputError(
            f"{path}: it may mix training and validation scenes, and the store lacks the split of "
            f"{len(unlisted_ids):,} scans, such as {min(unlisted_ids)}",
            hint="put scannetv2_train.txt and scannetv2_val.txt beside scans/, and run `gevlm import scannet` first",
        )
