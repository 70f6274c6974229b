"""Import of PhraseRefer's links, which are stored like the output of `gevlm annotate`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.ingest.result import ImportResult, commit_import
from gevlm.io.filesystem import Location
from gevlm.readers.datasets.phraserefer import PHRASEREFER_ANNOTATOR, LinkedDescription, read_phraserefer
from gevlm.store import GROUND_TRUTH_OBJECT_SET, DatasetOrigin, Store, Transaction
from gevlm.text.object_tags import assign_tag_numbers, insert_tags

_SOURCE_DATASETS = ("scanrefer", "nr3d")

type _Identity = tuple[str, str, str]  # Nr3D's stored rows have no id, so rows are matched by content


def import_phraserefer(
    path: Path, store_location: Location, split: str = "train", *, replace: bool = False
) -> ImportResult:
    """Tag the stored descriptions that `path` links, in the one of `_SOURCE_DATASETS` that has the most of them."""
    store, source = Store(store_location), str(path.resolve())
    descriptions = {_get_identity(description): description for description in read_phraserefer(path)}
    matches_by_dataset = {
        name: [example for example in store.read_examples(f"{name}/{split}") if _get_identity(example) in descriptions]
        for name in _SOURCE_DATASETS
        if f"{name}/{split}" in store.list_datasets()
    }
    if not any(matches_by_dataset.values()):
        names = " or ".join(f"{name}/{split}" for name in _SOURCE_DATASETS)
        raise InputError(f"{path}: none of its descriptions is in {names}", hint="import that dataset first")
    source_name, matches = max(matches_by_dataset.items(), key=lambda item: len(item[1]))
    scenes = store.read_scenes(GROUND_TRUTH_OBJECT_SET, {example.scene_id for example in matches})
    examples = [_tag_example(example, descriptions[_get_identity(example)], scenes) for example in matches]
    name = f"{source_name}-by-{PHRASEREFER_ANNOTATOR}"
    origin = DatasetOrigin(dataset=f"{source_name}/{split}", labelled_by=PHRASEREFER_ANNOTATOR)
    notes = []
    if unmatched_count := len(descriptions.keys() - map(_get_identity, matches)):
        notes.append(f"skipped {unmatched_count:,} descriptions that are not in {origin.dataset}")

    def stage_descriptions(transaction: Transaction) -> None:
        transaction.require_scenes(GROUND_TRUTH_OBJECT_SET, scenes.values())
        transaction.check_imported_examples(name, split, source, examples)
        transaction.put_examples(name, split, source, examples, origin)

    landmark_count = sum(bool(example.landmarks) for example in examples)
    summary = f"{len(examples):,} descriptions in {name}/{split}, {landmark_count:,} of them with landmarks"
    return commit_import(store, stage_descriptions, replace, summary, notes)


def _get_identity(description: Example | LinkedDescription) -> _Identity:
    return description.scene_id, description.target, " ".join(description.text.split())


def _tag_example(example: Example, description: LinkedDescription, scenes: Mapping[str, Scene]) -> Example:
    """Tag every linked object. A landmark fills one of the pointer model's slots, so a plural phrase gives none."""
    scene, phrases = scenes[example.scene_id], sorted(description.object_ids_by_offset.items())
    tag_numbers = dict(zip(map(str, scene.ids), assign_tag_numbers(scene.ids), strict=True))
    if unknown_ids := [
        object_id for _, object_ids in phrases for object_id in object_ids if object_id not in tag_numbers
    ]:
        raise description.row.make_error(f"scene {example.scene_id} has no object {unknown_ids[0]}")
    tags = sorted((offset, tag_numbers[object_id]) for offset, object_ids in phrases for object_id in object_ids)
    landmarks = (object_ids[0] for _, object_ids in phrases if len(object_ids) == 1 and object_ids[0] != example.target)
    return dataclasses.replace(
        example, landmarks=tuple(dict.fromkeys(landmarks)), answers=(insert_tags(description.text, tags),)
    )
