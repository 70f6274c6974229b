"""`gevlm info`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from json import dumps
from typing import Annotated, Any

import tyro

from gevlm.cli.common import parse_arguments, print_table, replace_unprintable
from gevlm.cli.model_info import print_model_summary, summarize_model
from gevlm.errors import InputError, Option
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store
from gevlm.store.audit import list_stale_data, list_stray_files
from gevlm.store.snapshot import Snapshot, describe_scenes

_SECTION_TITLES = {"objects": "object set", "datasets": "dataset", "scans": "ScanNet split"}


def summarize_store(store: Store) -> dict[str, Any]:
    """Return the output of `gevlm info --json`, from one version of `store`."""
    store = store.pin_version()
    object_sets: dict[str, dict[str, Any]] = {}
    datasets, ids_with_frames = {}, set()
    for object_set in store.list_object_sets():
        scenes = store.read_scenes(object_set, allow_stale=True)
        object_sets[object_set] = {"scenes": len(scenes), "objects": sum(map(len, scenes.values()))}
        if feature_kinds := store.list_feature_kinds(object_set):
            object_sets[object_set]["features"] = ", ".join(feature_kinds)
        if object_set == GROUND_TRUTH_OBJECT_SET:
            captures = store.read_captures(scenes)
            ids_with_frames = {scene_id for scene_id, capture in captures.items() if capture.has_frames}
    for dataset in store.list_datasets():
        examples, origin = store.read_examples(dataset, allow_stale=True), store.get_origin(dataset)
        datasets[dataset] = {
            "scenes": len({example.scene_id for example in examples}),
            "descriptions": len(examples),
            "with_viewpoint": sum(example.known_pose.rotation is not None for example in examples),
            "with_landmarks": sum(bool(example.landmarks) for example in examples),
            "with_frames": sum(example.scene_id in ids_with_frames for example in examples),
            "labelled_by": origin.labelled_by if origin else None,
        }
    scan_counts = Counter(scan.split or "none" for scan in store.read_scans().values())
    partitions = store.read(Snapshot.list_all_partitions)
    return {
        "format_version": store.format_version,
        "objects": object_sets,
        "datasets": datasets,
        "scans": {split: {"scans": count} for split, count in sorted(scan_counts.items())},
        "sources": [{"table": partition.table, "source": partition.source} for partition in partitions],
        "stale": [
            {"table": stale_data.table, "source": stale_data.source, "scene_ids": stale_data.scene_ids}
            for stale_data in store.read(list_stale_data)
        ],
        "stray_files": [f"{store.directory.path}/{path}" for path in store.read(list_stray_files)],
    }


def run_info(
    model: Annotated[str | None, tyro.conf.arg(metavar="[MODEL]")] = None,
    /,
    store: str | None = None,
    json: bool = False,
    sources: bool = False,
) -> None:
    """Show the license terms of a model, or list a store's contents and its stale data.

    Args:
        model: A model's directory or URI, or `builtin`.
        store: A store's directory or URI.
        json: Print JSON instead of tables.
        sources: Also list each import of the store, by the name that `gevlm remove` accepts.
    """
    if model is not None and store is None and not sources:
        summary = summarize_model(model)
        print_summary = partial(print_model_summary, model, summary)
    elif store is not None and model is None:
        summary = summarize_store(Store(store))
        print_summary = partial(_print_store_summary, store, summary, sources)
    else:
        raise InputError(["pass either MODEL or ", Option("store"), "; ", Option("sources"), " needs a store"])
    if json:
        print(dumps(summary))
    else:
        print_summary()


def _print_store_summary(store: str, summary: dict[str, Any], sources: bool) -> None:
    print(f"{store}: a store of format {summary['format_version']}")
    for key, title in _SECTION_TITLES.items():
        if rows := summary[key]:
            print()
            columns = max(rows.values(), key=len)
            print_table(
                [title, *(column.replace("_", " ") for column in columns)],
                ([name, *map(_format_cell, row.values())] for name, row in rows.items()),
            )
    if sources:
        print()
        source_rows = ([row["table"], row["source"]] for row in summary["sources"])
        print_table(["table", "source"], source_rows, text_column_count=2)
    if summary["stale"]:
        print("\nStale data is not used. Import, annotate or encode it again, or drop it with `gevlm remove`.")
        stale_rows = (
            [row["table"], row["source"] or "", describe_scenes(row["scene_ids"])] for row in summary["stale"]
        )
        print_table(["table", "source", "changed or removed"], stale_rows, text_column_count=3)
    for path in summary["stray_files"]:
        print(replace_unprintable(f"{path}: a stray file, which is not read; move it out of the store"))


def _format_cell(value: int | str | None) -> str:
    return f"{value:,}" if isinstance(value, int) else value or ""


def main(arguments: Sequence[str], program: str) -> None:
    parse_arguments(run_info, arguments, program)
