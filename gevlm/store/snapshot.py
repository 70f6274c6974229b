"""One version of a store: the records of its catalog, and the rows that they point to.

The catalog's keys and values:

    table, <table>                                     the highest order among the table's partitions
    part, <table>, <source>                            a partition record
    scene, <set>, <scene id>                           [source, content id, row index] per version; the last is current
    member, <set>, <source>, <scene id>                true
    reference, <table>, <source>, <set>, <scene id>    the content id that the partition refers to
    referrer, <scene id>, <set>, <table>, <source>     the same, indexed by scene
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gevlm.data.scene import Scene
from gevlm.io.filesystem import Directory
from gevlm.store.catalog import Catalog
from gevlm.store.partitions import (
    GROUND_TRUTH_OBJECT_SET,
    Partition,
    deserialize_partition_record,
    read_partition,
    serialize_partition_record,
)
from gevlm.store.schemas import deserialize_scene

ABSENT = ""  # the content id of a scene that is not in the object set
_SCENE_BATCH_SIZE = 1024  # bounds the rows that are converted to Python lists at once


class SceneVersion(NamedTuple):
    """One source's version of a scene."""

    source: str
    content_id: str
    row_index: int


class Reference(NamedTuple):
    """The scene content that a dataset, a derived set or a point cloud refers to."""

    table: str
    source: str
    object_set: str
    scene_id: str
    content_id: str


class Snapshot:
    """Typed access to the records of `catalog`, and to the partitions under `root`."""

    def __init__(self, root: Directory, catalog: Catalog) -> None:
        self.root, self.catalog = root, catalog

    def list_tables(self, prefix: str = "") -> list[str]:
        """Return the names of the tables that start with `prefix`, without it."""
        tables = (table for (table,), _ in self.catalog.scan("table") if table.startswith(prefix))
        return sorted((table.removeprefix(prefix) for table in tables), key=lambda name: name.split("/"))

    def get_partition(self, table: str, source: str) -> Partition | None:
        value = self.catalog.get("part", table, source)
        return value and deserialize_partition_record(table, source, value)

    def list_partitions(self, table: str) -> list[Partition]:
        return sorted(
            deserialize_partition_record(table, source, value) for (source,), value in self.catalog.scan("part", table)
        )

    def list_all_partitions(self) -> list[Partition]:
        return [partition for table in self.list_tables() for partition in self.list_partitions(table)]

    def iterate_scene_ids(self, object_set: str) -> Iterator[str]:
        return (scene_id for (scene_id,), _ in self.catalog.scan("scene", object_set))

    def list_source_scene_ids(self, object_set: str, source: str) -> list[str]:
        return [scene_id for (scene_id,), _ in self.catalog.scan("member", object_set, source)]

    def list_versions(self, object_set: str, scene_id: str) -> list[SceneVersion]:
        records = self.catalog.get("scene", object_set, scene_id) or ()
        return [
            SceneVersion(source=source, content_id=content_id, row_index=row_index)
            for source, content_id, row_index in records
        ]

    def get_current_version(self, object_set: str, scene_id: str) -> SceneVersion | None:
        return next(reversed(self.list_versions(object_set, scene_id)), None)

    def get_content_id(self, object_set: str, scene_id: str) -> str:
        version = self.get_current_version(object_set, scene_id)
        return version.content_id if version else ABSENT

    def list_references(self, table: str, source: str) -> list[Reference]:
        entries = self.catalog.scan("reference", table, source)
        return [
            Reference(table, source, object_set, scene_id, content_id) for (object_set, scene_id), content_id in entries
        ]

    def list_referrers(self, scene_id: str) -> list[Reference]:
        """Return the references to `scene_id` in any set."""
        entries = self.catalog.scan("referrer", scene_id)
        return [
            Reference(table, source, object_set, scene_id, content_id)
            for (object_set, table, source), content_id in entries
        ]

    def is_stale(self, reference: Reference) -> bool:
        return reference.content_id != self.get_content_id(reference.object_set, reference.scene_id)

    def list_stale_references(self, table: str, source: str) -> list[Reference]:
        return list(filter(self.is_stale, self.list_references(table, source)))

    def list_stale_derivations(self, object_set: str, scene_ids: Iterable[str]) -> list[Reference]:
        """Return the stale references from the current versions of `scene_ids` to the annotated scenes."""
        table = f"objects/{object_set}"
        references = (
            Reference(table, version.source, GROUND_TRUTH_OBJECT_SET, scene_id, content_id)
            for scene_id in scene_ids
            if (version := self.get_current_version(object_set, scene_id))
            and (content_id := self.catalog.get("reference", table, version.source, GROUND_TRUTH_OBJECT_SET, scene_id))
        )
        return list(filter(self.is_stale, references))

    def read_scenes(self, object_set: str, scene_ids: Iterable[str]) -> dict[str, Scene]:
        """Read the current version of each of `scene_ids` that `object_set` contains, in import order."""
        versions_by_id = {
            scene_id: versions for scene_id in scene_ids if (versions := self.list_versions(object_set, scene_id))
        }
        sources = {version.source for versions in versions_by_id.values() for version in versions}
        table = f"objects/{object_set}"
        partitions = {source: partition for source in sources if (partition := self.get_partition(table, source))}
        row_indices_by_source = defaultdict(list)
        for *_, current_version in versions_by_id.values():
            row_indices_by_source[current_version.source].append(current_version.row_index)
        scenes = {
            row["scene_id"]: deserialize_scene(row)
            for source, row_indices in row_indices_by_source.items()
            for batch in batched(sorted(row_indices), _SCENE_BATCH_SIZE, strict=False)
            for row in read_partition(self.root, partitions[source], row_indices=batch).to_pylist()
        }

        def get_import_order(scene_id: str) -> tuple[int, int]:
            return min((partitions[version.source].order, version.row_index) for version in versions_by_id[scene_id])

        return {scene_id: scenes[scene_id] for scene_id in sorted(scenes, key=get_import_order)}

    def iterate_rows(
        self, table: str, keys: Iterable[str] | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of every partition in order, so a key can repeat. The key is the first column."""
        key_array = None if keys is None else pa.array(list(keys), pa.string())
        for partition in self.list_partitions(table):
            content = read_partition(self.root, partition, columns)
            yield from (content if key_array is None else content.filter(pc.is_in(content[0], key_array))).to_pylist()

    def read_rows(self, table: str, keys: Iterable[str] | None = None) -> list[dict[str, Any]]:
        """Read the current row of each key."""
        return list({next(iter(row.values())): row for row in self.iterate_rows(table, keys)}.values())

    def set_partition(self, partition: Partition) -> None:
        self.catalog.set("part", partition.table, partition.source, value=serialize_partition_record(partition))
        self.catalog.set("table", partition.table, value=max(partition.order, self.get_max_order(partition.table)))

    def unset_partition(self, partition: Partition) -> None:
        self.catalog.set("part", partition.table, partition.source, value=None)
        if not any(self.catalog.scan("part", partition.table)):
            self.catalog.set("table", partition.table, value=None)

    def get_max_order(self, table: str) -> int:
        return self.catalog.get("table", table) or 0

    def set_version(self, object_set: str, scene_id: str, source: str, version: SceneVersion | None) -> None:
        """Make `version` the current version. If it is None, remove the version of `source`."""
        versions = self.list_versions(object_set, scene_id)
        if version and version in versions and version.content_id == versions[-1].content_id:
            return
        versions = [other for other in versions if other.source != source] + ([version] if version else [])
        records = [[entry.source, entry.content_id, entry.row_index] for entry in versions]
        self.catalog.set("scene", object_set, scene_id, value=records or None)
        self.catalog.set("member", object_set, source, scene_id, value=True if version else None)

    def set_references(self, table: str, source: str, content_ids: Mapping[tuple[str, str], str]) -> None:
        """Replace the references of a partition. `content_ids` is keyed by set and scene id."""
        previous = {(reference.object_set, reference.scene_id) for reference in self.list_references(table, source)}
        for object_set, scene_id in sorted(previous | content_ids.keys()):
            content_id = content_ids.get((object_set, scene_id))
            self.catalog.set("reference", table, source, object_set, scene_id, value=content_id)
            self.catalog.set("referrer", scene_id, object_set, table, source, value=content_id)

    def record_dataset_references(self, partition: Partition, scene_ids: Iterable[str]) -> None:
        """Record references to the current content of `scene_ids`, in each object set whose ids `partition` uses."""
        object_sets = {
            GROUND_TRUTH_OBJECT_SET,
            partition.origin.objects if partition.origin else GROUND_TRUTH_OBJECT_SET,
        }
        keys = [(object_set, scene_id) for scene_id in set(scene_ids) for object_set in object_sets]
        self.set_references(partition.table, partition.source, {key: self.get_content_id(*key) for key in keys})


def describe_table(table: str) -> str:
    kind, _, name = table.partition("/")
    nouns = {"objects": "the set", "datasets": "the dataset", "clouds": "a point cloud of the set"}
    return f"{nouns[kind]} {name}" if kind in nouns else table


def describe_scenes(scene_ids: Iterable[str]) -> str:
    first, *rest = sorted(set(scene_ids))
    return f"scene {first!r}{f' (and {len(rest):,} more)' if rest else ''}"


def describe_stale_references(references: Sequence[Reference]) -> str:
    """Describe the stale references of the first partition among `references`."""
    get_referrer = attrgetter("table", "source", "object_set")
    first = references[0]
    scene_ids = (reference.scene_id for reference in references if get_referrer(reference) == get_referrer(first))
    return (
        f"{describe_table(first.table)} (from {first.source}) is stale: {describe_scenes(scene_ids)} of the set "
        f"{first.object_set} has changed or been removed"
    )
