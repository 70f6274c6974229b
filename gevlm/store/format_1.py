"""In-memory catalog for a store of format 1, which consists of Parquet files only. Nothing is written."""

import json
import re

import numpy as np

from gevlm.data.scene import RANK_SCORES, Scene
from gevlm.io.filesystem import Directory
from gevlm.store.catalog import Catalog
from gevlm.store.content import compute_content_id, compute_scenes_digest, get_box_digest
from gevlm.store.errors import UnreadableFileError
from gevlm.store.partitions import (
    GROUND_TRUTH_OBJECT_SET,
    TABLE_KINDS,
    Partition,
    compute_short_digest,
    deserialize_origin,
    open_parquet,
)
from gevlm.store.schemas import deserialize_scene
from gevlm.store.snapshot import SceneVersion, Snapshot

_REPAIR_HINT = "move it out of the store, and import its source again if it had one"
_TABLE_DEPTHS = {"objects": 2, "masks": 2, "clouds": 2, "datasets": 3, "features": 3}  # path components; others have 1


def list_table_files(root: Directory) -> list[str]:
    """Return the path in the store of every file under the tables' directories."""
    files = (info for kind in TABLE_KINDS for info in (root / kind).list_files(recursive=True))
    return sorted(info.path.removeprefix(f"{root.path}/") for info in files)


def list_abandoned_files(root: Directory) -> list[str]:
    """Return the temporary files that killed writers of format 1 left."""
    return [path for path in list_table_files(root) if re.search(r"/\.[0-9a-f]{32}\.tmp$", path)]


def build_catalog(root: Directory) -> Catalog:
    """Index the files under `root`. Format 1 recorded no references, so they point to the current content."""
    snapshot = Snapshot(root, Catalog(root))
    paths = [path for path in list_table_files(root) if _is_partition(path)]
    partitions = sorted(_read_footer(root, path) for path in paths if not path.startswith("clouds/"))
    relabeled_partitions: list[tuple[Partition, list[Scene]]] = []
    for partition in partitions:
        if partition.table.startswith("objects/"):
            relabeled_partitions.append((partition, _index_scenes(snapshot, partition)))
        else:
            snapshot.set_partition(partition)
    for partition in partitions:
        if partition.table.startswith("datasets/"):
            with open_parquet(root, partition.path, _REPAIR_HINT) as file:
                snapshot.record_dataset_references(partition, file.read(["scene_id"])[0].unique().to_pylist())
    for partition, scenes in relabeled_partitions:
        _index_relabeled_scenes(snapshot, partition, scenes)
    _index_clouds(snapshot, {path for path in paths if path.startswith("clouds/")})
    return snapshot.catalog


def _is_partition(path: str) -> bool:
    kind, *components = path.split("/")
    is_hidden = any(component.startswith(".") for component in components)
    return path.endswith(".parquet") and not is_hidden and len(components) == _TABLE_DEPTHS.get(kind, 1)


def _read_footer(root: Directory, path: str) -> Partition:
    table, _, file_name = path.rpartition("/")
    with open_parquet(root, path, _REPAIR_HINT) as file:
        metadata = file.schema_arrow.metadata or {}
    if not {b"source", b"digest", b"order"} <= metadata.keys():
        raise UnreadableFileError(f"{root.path}/{path}: gevlm did not write this file; move it out of the store")
    origin = deserialize_origin(json.loads(metadata[b"origin"])) if b"origin" in metadata else None
    source, digest = metadata[b"source"].decode(), metadata[b"digest"].decode()
    return Partition(
        order=int(metadata[b"order"]), table=table, source=source, file_name=file_name, digest=digest, origin=origin
    )


def _index_scenes(snapshot: Snapshot, partition: Partition) -> list[Scene]:
    """Record `partition` and its scenes. Return the scenes whose scores are those of `gevlm import labels`."""
    object_set, content_ids, relabeled_scenes = partition.table.removeprefix("objects/"), [], []
    with open_parquet(snapshot.root, partition.path, _REPAIR_HINT) as file:
        for row_index, row in enumerate(row for batch in file.iter_batches(1024) for row in batch.to_pylist()):
            scene = deserialize_scene(row)
            version = SceneVersion(partition.source, compute_content_id(scene), row_index)
            snapshot.set_version(object_set, scene.name, partition.source, version)
            content_ids.append((scene.name, version.content_id))
            if object_set != GROUND_TRUTH_OBJECT_SET and scene.other_labels and np.all(scene.scores == RANK_SCORES[0]):
                relabeled_scenes.append(scene)
    snapshot.set_partition(partition._replace(digest=compute_scenes_digest(content_ids)))
    return relabeled_scenes


def _index_relabeled_scenes(snapshot: Snapshot, partition: Partition, scenes: list[Scene]) -> None:
    annotated_scenes = snapshot.read_scenes(GROUND_TRUTH_OBJECT_SET, (scene.name for scene in scenes))
    content_ids = {
        (GROUND_TRUTH_OBJECT_SET, scene.name): snapshot.get_content_id(GROUND_TRUTH_OBJECT_SET, scene.name)
        for scene in scenes
        if scene.name in annotated_scenes and np.array_equal(scene.centers, annotated_scenes[scene.name].centers)
    }
    snapshot.set_references(partition.table, partition.source, content_ids)


def _index_clouds(snapshot: Snapshot, paths: set[str]) -> None:
    """Match point cloud files, which have no metadata, by the digests of the scene id and boxes in their names."""
    for object_set in {path.split("/")[1] for path in paths}:
        table = f"clouds/{object_set}"
        for scene_id in list(snapshot.iterate_scene_ids(object_set)):
            for version in reversed(snapshot.list_versions(object_set, scene_id)):
                file_name = f"{compute_short_digest(scene_id.encode())}-{get_box_digest(version.content_id)}.parquet"
                if f"{table}/{file_name}" in paths and version.source.endswith(f":{scene_id}"):
                    paths.remove(f"{table}/{file_name}")
                    snapshot.set_partition(
                        Partition(
                            order=1, table=table, source=version.source, file_name=file_name, digest="", origin=None
                        )
                    )
                    snapshot.set_references(table, version.source, {(object_set, scene_id): version.content_id})
