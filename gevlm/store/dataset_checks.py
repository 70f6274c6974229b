"""Conflict checks between a source's new dataset rows and the stored rows."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gevlm.data.example import Example
from gevlm.data.splits import is_training_split
from gevlm.store.errors import UnreadableFileError
from gevlm.store.partitions import Partition, read_partition
from gevlm.store.schemas import deserialize_example, serialize_example
from gevlm.store.snapshot import Snapshot


def get_row_identity(example: Example) -> tuple[object, ...]:
    """Return the fields that identify `example` independently of its key and source."""
    return example.scene_id, example.text, example.target, example.targets, example.situations[:1]


def find_conflicting_keys(
    snapshot: Snapshot, table: str, source: str, examples: Sequence[Example], has_local_keys: bool
) -> dict[str, str]:
    """Map each key of `examples` whose current row differs, and is from another source, to that source."""
    if has_local_keys:  # these start with the scene id, so only partitions with the same scenes can conflict
        partitions = [
            partition for partition in _list_referring_partitions(snapshot, examples) if partition.table == table
        ]
    else:
        partitions = snapshot.list_partitions(table)
    example_by_key = {example.key: example for example in examples}
    source_order = next((partition.order for partition in partitions if partition.source == source), 0)
    conflicts, other_partitions = {}, [partition for partition in partitions if partition.source != source]
    source_keys = set()
    if not has_local_keys and any(partition.order < source_order for partition in other_partitions):
        source_keys = {example.key for example in _read_source_examples(snapshot, table, source)}
    for partition in other_partitions:
        for stored_example in _read_examples(snapshot, partition):
            key = stored_example.key
            if key not in example_by_key or (partition.order < source_order and key in source_keys):
                continue  # in the second case `source` has replaced the row already
            if _serialize_for_comparison(stored_example) != _serialize_for_comparison(example_by_key[key]):
                conflicts[key] = partition.source
            elif not has_local_keys:
                conflicts.pop(key, None)
    return conflicts


def find_unrevised_stale_scenes(snapshot: Snapshot, table: str, source: str, examples: Sequence[Example]) -> set[str]:
    """Return the changed scenes for which `examples` repeats a row that `source` stored before the change."""
    stale_ids = {reference.scene_id for reference in snapshot.list_stale_references(table, source)}
    if not stale_ids:
        return set()
    stored_identities = set(map(get_row_identity, _read_source_examples(snapshot, table, source)))
    return {example.scene_id for example in examples if get_row_identity(example) in stored_identities} & stale_ids


def list_overlapping_partitions(
    snapshot: Snapshot, table: str, examples: Sequence[Example]
) -> list[tuple[Partition, int]]:
    """Return each partition that would leak `examples` between training and held-out splits, with its row count."""
    identities, dataset_prefix = set(map(get_row_identity, examples)), f"{table.rpartition('/')[0]}/"
    return [
        (partition, row_count)
        for partition in _list_referring_partitions(snapshot, examples)
        if partition.table.startswith(dataset_prefix) and is_training_split(partition.table) != is_training_split(table)
        if (
            row_count := sum(
                get_row_identity(stored_example) in identities for stored_example in _read_examples(snapshot, partition)
            )
        )
    ]


def _list_referring_partitions(snapshot: Snapshot, examples: Iterable[Example]) -> list[Partition]:
    scene_ids = {example.scene_id for example in examples}
    references = (reference for scene_id in scene_ids for reference in snapshot.list_referrers(scene_id))
    keys = {(reference.table, reference.source) for reference in references}
    return sorted(partition for key in keys if (partition := snapshot.get_partition(*key)))


def _read_examples(snapshot: Snapshot, partition: Partition) -> Iterator[Example]:
    return map(deserialize_example, read_partition(snapshot.root, partition).to_pylist())


def _read_source_examples(snapshot: Snapshot, table: str, source: str) -> Iterable[Example]:
    partition = snapshot.get_partition(table, source)
    try:
        return _read_examples(snapshot, partition) if partition else ()
    except UnreadableFileError:  # reimporting a source repairs its damaged file
        return ()


def _serialize_for_comparison(example: Example) -> dict[str, object]:
    """Return the row of `example` with lists in place of arrays, so that `==` compares it."""
    row = serialize_example(example)
    return {column: value.tolist() if isinstance(value, np.ndarray) else value for column, value in row.items()}
