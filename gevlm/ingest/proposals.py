"""Import of the paper's inputs: Mask3D proposals, Chat-Scene's annotations and DetailedScanRefer."""

from collections.abc import Mapping
from pathlib import Path

from gevlm.data.example import Example, describe_missing_reference
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.ingest.result import ImportResult, commit_import
from gevlm.io.filesystem import Location
from gevlm.progress import ProgressLine
from gevlm.readers.datasets import chat_scene
from gevlm.readers.datasets.scanrefer import attach_camera
from gevlm.readers.mask3d import DEFAULT_PROPOSAL_COUNT, read_proposals
from gevlm.readers.scannet.metadata import Scan, read_label_ids
from gevlm.store import GROUND_TRUTH_OBJECT_SET, PROPOSALS, DatasetOrigin, Store, Transaction

_MASK3D_SPLITS = ("train", "val", "test")
_CHAT_SCENE_SPLITS = ("train", "val")
_CHAT_SCENE_FEATURES_FILE = "scannet_mask3d_uni3d_feats.pt"
_DETAILED_SCANREFER_DATASET = "detailedscanrefer"


def import_mask3d(
    root: Path,
    store_location: Location,
    object_set: str = PROPOSALS,
    nyu40: bool = False,
    *,
    top: int = DEFAULT_PROPOSAL_COUNT,
    replace: bool = False,
) -> ImportResult:
    """Import the `top` masks of each scan under `root` as boxes. `nyu40` selects NYU40 over ScanNet200 label ids."""
    store, root = Store(store_location), root.resolve()
    scans = store.read_scans()
    directories = [root, *(root / split for split in _MASK3D_SPLITS)]
    text_files = [path for directory in directories for path in sorted(directory.glob("*.txt"))]
    if unknown_paths := [path for path in text_files if path.stem.startswith("scene") and path.stem not in scans]:
        raise InputError(f"{unknown_paths[0]}: the store has no such scan", hint="run `gevlm import scannet` first")
    listing_paths = [path for path in text_files if path.stem in scans]
    if not listing_paths:
        raise InputError(f"{root}: no Mask3D <scene>.txt for any scan in the store, here or in train/ or val/")
    label_by_id = read_label_ids(Path(scans[listing_paths[0].stem].directory), nyu40)
    scene_by_listing = {}
    with ProgressLine() as progress:
        for completed_count, path in enumerate(listing_paths, 1):
            if scene := read_proposals(path, scans[path.stem], label_by_id, top):
                scene_by_listing[path] = scene
            progress.update(f"scene {completed_count:,} of {len(listing_paths):,}")
    scenes = list(scene_by_listing.values())

    def stage_proposals(transaction: Transaction) -> None:
        transaction.put_scenes(object_set, str(root), scenes)
        transaction.put_mask_listings(object_set, str(root), scene_by_listing)

    empty_count = len(listing_paths) - len(scenes)
    notes = [f"{empty_count:,} scenes have no proposal"] if empty_count else []
    summary = f"{sum(map(len, scenes)):,} proposals of {len(scenes):,} scenes in the set {object_set}"
    return commit_import(store, stage_proposals, replace, summary, notes)


def import_chat_scene(root: Path, store_location: Location, *, replace: bool = False) -> ImportResult:
    """Import the boxes, proposals, features and datasets in Chat-Scene's annotations directory.

    Scenes and datasets from other sources take precedence, since the official files also have colors, ids and cameras.
    """
    store, root, notes = Store(store_location, create=True), root.resolve(), []
    root = root / "annotations" if (root / "annotations").is_dir() else root
    source, scans = str(root), store.read_scans()
    splits = [split for split in _CHAT_SCENE_SPLITS if (root / f"scannet_mask3d_{split}_attributes.pt").is_file()]
    if not splits:
        raise InputError(f"{root}: not Chat-Scene's annotations, since it has no scannet_mask3d_val_attributes.pt")
    annotated_scenes, proposal_scenes = (
        [scene for split in splits for scene in chat_scene.read_attributes(root / f"{prefix}_{split}_attributes.pt")]
        for prefix in ("scannet", "scannet_mask3d")
    )
    if (root / _CHAT_SCENE_FEATURES_FILE).is_file():
        proposal_scenes = chat_scene.attach_published_features(root / _CHAT_SCENE_FEATURES_FILE, proposal_scenes)
        if missing_count := sum(scene.features.missing_count for scene in proposal_scenes if scene.features):
            notes.append(f"{missing_count:,} proposals have no features, so the paper's prompt omits them")
    else:
        notes.append(f"there is no {_CHAT_SCENE_FEATURES_FILE}, so no features are imported")
    official_ids = store.read_keys_from_other_sources(f"objects/{GROUND_TRUTH_OBJECT_SET}", source)
    official_scenes = store.read_scenes(GROUND_TRUTH_OBJECT_SET, official_ids) if official_ids else {}
    scene_by_id = {scene.name: scene for scene in annotated_scenes} | official_scenes

    reader = chat_scene.ChatSceneReader(scene_by_id, {scene.name: scene for scene in proposal_scenes})
    examples_by_dataset: dict[tuple[str, str], list[Example]] = {}
    superseded_datasets = []
    for task_file in chat_scene.find_task_files(root, splits):
        name, split, path = task_file.dataset, task_file.split, task_file.path
        if store.read_keys_from_other_sources(f"datasets/{name}/{split}", source):
            notes.append(f"{name}/{split} is in the store already, so {path.name} is skipped")
            superseded_datasets.append((name, split))
        else:
            rows = reader.read_examples(path, name)
            examples_by_dataset[name, split] = _validate_examples(rows, scene_by_id, scans, path, notes)

    def stage_annotations(transaction: Transaction) -> None:
        transaction.require_scenes(GROUND_TRUTH_OBJECT_SET, official_scenes.values())
        transaction.put_scenes(
            GROUND_TRUTH_OBJECT_SET, source, [scene for scene in annotated_scenes if scene.name not in official_ids]
        )
        transaction.put_scenes(PROPOSALS, source, proposal_scenes)
        transaction.put_features(PROPOSALS, chat_scene.FEATURE_KIND, source, proposal_scenes)
        for (name, split), examples in examples_by_dataset.items():
            transaction.put_examples(name, split, source, examples)
        # Remove stale rows of an earlier import of `root`: their file is now skipped, so they cannot be refreshed.
        for name, split in superseded_datasets:
            if transaction.snapshot.list_stale_references(f"datasets/{name}/{split}", source):
                transaction.put_examples(name, split, source, [])

    row_counts = "".join(
        f", {len(examples):,} rows in {name}/{split}" for (name, split), examples in examples_by_dataset.items()
    )
    summary = f"proposals of {len(proposal_scenes):,} scenes in the set {PROPOSALS}{row_counts}"
    return commit_import(store, stage_annotations, replace, summary, notes)


def import_detailed_scanrefer(
    path: Path, store_location: Location, split: str, object_set: str, labelled_by: str, *, replace: bool = False
) -> ImportResult:
    """Import DetailedScanRefer, whose id tags refer to `object_set` and were written by the model `labelled_by`."""
    store, source, notes = Store(store_location), str(path.resolve()), list[str]()
    annotated_scenes, proposal_scenes = store.read_scenes(), store.read_scenes(object_set)
    rows = chat_scene.ChatSceneReader(annotated_scenes, proposal_scenes).read_examples(path, "detailed")
    examples = _validate_examples(rows, annotated_scenes, store.read_scans(), path, notes)
    origin = DatasetOrigin(dataset=f"scanrefer/{split}", labelled_by=labelled_by, objects=object_set)

    def stage_descriptions(transaction: Transaction) -> None:
        transaction.require_scenes(GROUND_TRUTH_OBJECT_SET, annotated_scenes.values())
        transaction.require_scenes(object_set, proposal_scenes.values())
        transaction.check_imported_examples(_DETAILED_SCANREFER_DATASET, split, source, examples)
        transaction.put_examples(_DETAILED_SCANREFER_DATASET, split, source, examples, origin)

    summary = f"{len(examples):,} descriptions in {_DETAILED_SCANREFER_DATASET}/{split}"
    return commit_import(store, stage_descriptions, replace, summary, notes)


def _validate_examples(
    rows: list[chat_scene.ConvertedRow],
    scenes: Mapping[str, Scene],
    scans: Mapping[str, Scan],
    path: Path,
    notes: list[str],
) -> list[Example]:
    """Return the examples of `rows`, with their cameras. Rows without an example are counted in `notes`."""
    examples = []
    for converted_row in rows:
        row, example = converted_row.row, converted_row.example
        if example is None:
            continue
        if cause := describe_missing_reference(example, scenes):
            raise row.make_error(cause)
        if row.has_value("camera") and example.scene_id not in scans:
            raise row.make_error(f"cameras need the alignment of {example.scene_id}; run `gevlm import scannet`")
        examples.append(attach_camera(example, row, scans[example.scene_id]) if row.has_value("camera") else example)
    if skipped_count := len(rows) - len(examples):
        notes.append(f"{path.name}: skipped {skipped_count:,} rows whose proposal overlaps no annotated object")
    return examples
