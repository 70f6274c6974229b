"""Removal of imported data: the implementation of `gevlm remove`."""

from dataclasses import dataclass
from pathlib import Path

from gevlm.errors import InputError, Option
from gevlm.io.filesystem import Location
from gevlm.store import Store, Transaction
from gevlm.store.partitions import Partition

_LIST_SOURCES_HINT = "`gevlm info --sources` lists what was imported"


@dataclass(frozen=True, kw_only=True)
class RemovalResult:
    partitions: list[Partition]  # those that were removed
    notes: list[str]  # warnings about data that became stale


def remove_imports(
    store_location: Location,
    source: str | Path | None = None,
    *,
    object_set: str | None = None,
    dataset: str | None = None,
    scene_id: str | None = None,
    force: bool = False,
) -> RemovalResult:
    """Remove the partitions that match every filter that is not None. With `force`, other data may become stale."""
    if source is None and (scene_id is not None or not (object_set or dataset)):
        raise InputError(
            ["pass the path that was imported, or ", Option("object_set"), " or ", Option("dataset")],
            hint=_LIST_SOURCES_HINT,
        )
    if object_set and dataset:
        raise InputError(["pass ", Option("object_set"), " or ", Option("dataset"), ", not both"])
    path = None if source is None else str(Path(source).resolve())
    removed_partitions: list[Partition] = []

    def is_selected(partition: Partition) -> bool:
        kind, _, name = partition.table.partition("/")
        if dataset and not (kind == "datasets" and dataset in (name, name.partition("/")[0])):
            return False
        if object_set and (kind == "datasets" or name.partition("/")[0] != object_set):
            return False
        if scene_id is not None:
            return partition.source == f"{path}:{scene_id}"
        return source is None or partition.source in (str(source), path) or partition.source.startswith(f"{path}:")

    def stage_removal(transaction: Transaction) -> None:
        removed_partitions[:] = filter(is_selected, transaction.snapshot.list_all_partitions())
        if not removed_partitions:
            raise InputError(f"{store_location}: nothing matches", hint=_LIST_SOURCES_HINT)
        for partition in removed_partitions:
            transaction.remove_partition(partition)

    store = Store(store_location)
    result = store.commit(stage_removal, force, override_option="force")
    for partition in removed_partitions:
        if partition.table.startswith("clouds/"):
            store.get_import_cache(partition.source).delete_tree()
    return RemovalResult(partitions=removed_partitions, notes=result.notes)
