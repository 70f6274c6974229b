"""Changes to a store, staged in memory and checked for conflicts before any file is written."""

import os
import time
import uuid
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from gevlm.data.example import Example
from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import Scene
from gevlm.errors import Message, Option
from gevlm.readers.scannet.metadata import Scan
from gevlm.store import schemas
from gevlm.store.content import align_objects, compute_content_id, compute_scenes_digest, is_same_content
from gevlm.store.dataset_checks import (
    find_conflicting_keys,
    find_unrevised_stale_scenes,
    list_overlapping_partitions,
)
from gevlm.store.errors import ConflictError, UnreadableFileError
from gevlm.store.partitions import (
    GROUND_TRUTH_OBJECT_SET,
    UPLOAD_PREFIX,
    UPLOADED,
    DatasetOrigin,
    Partition,
    compute_short_digest,
    compute_table_digest,
    is_readable,
    serialize_partition_file,
    validate_name,
)
from gevlm.store.snapshot import ABSENT, SceneVersion, Snapshot, describe_scenes, describe_table

_SCENES_PER_ROW_GROUP = 128  # a lookup reads one row group
_REPLACE, _SCENE_ID, _OBJECT_SET = Option("replace", True), Option("scene_id"), Option("object_set")


class Transaction:
    """Each `put` method replaces the rows of `source` in one table. With `replace`, conflicts become notes."""

    def __init__(self, base: Snapshot, replace: bool) -> None:
        self._base, self._replace = base, replace
        self.snapshot = Snapshot(base.root, base.catalog.copy())
        self.new_files: dict[str, bytes] = {}
        self.obsolete_paths: list[str] = []
        self.notes: list[str] = []
        self._changed_scenes: list[tuple[str, str]] = []  # (object set, scene id)

    def require_scenes(self, object_set: str, scenes: Iterable[Scene]) -> None:
        """Raise ConflictError if another writer has changed `scenes` since the caller read them."""
        for scene in scenes:
            if self.snapshot.get_content_id(object_set, scene.name) != compute_content_id(scene):
                raise ConflictError(
                    f"scene {scene.name!r} of the set {object_set} changed while this command ran; run it again"
                )

    def put_scenes(self, object_set: str, source: str, scenes: Sequence[Scene], is_derived: bool = False) -> None:
        """Stage `scenes`. With `is_derived`, each becomes stale when the annotated scene with its id changes."""
        table = f"objects/{validate_name(object_set)}"
        scenes = self._substitute_stored_scenes(object_set, source, scenes)
        if object_set != UPLOADED:
            self._resolve_upload_conflicts(source, scenes)
        self._stage_scenes(object_set, source, scenes)
        parent_keys = [(GROUND_TRUTH_OBJECT_SET, scene.name) for scene in scenes] if is_derived else []
        self.snapshot.set_references(table, source, {key: self.snapshot.get_content_id(*key) for key in parent_keys})

    def put_upload(self, scene: Scene, served_set: str) -> None:
        source = f"{UPLOAD_PREFIX}{scene.name}"
        for object_set in (served_set, UPLOADED):
            version = self.snapshot.get_current_version(object_set, scene.name)
            if version and version.source != source:
                raise ConflictError(f"scene {scene.name!r} was imported into the set {object_set}; use another id")
        self._stage_scenes(UPLOADED, source, [scene])

    def put_point_cloud(self, object_set: str, source: str, scene: Scene, cloud: PointCloud) -> None:
        """Stage the points of `scene`. Call `put_scenes` for it first."""
        content_id = self.snapshot.get_content_id(object_set, scene.name)
        if content_id != compute_content_id(scene):  # the stored scene was substituted, and its row order may differ
            stored_scene = self._base.read_scenes(object_set, [scene.name])[scene.name]
            stored_indices = np.array([*map(stored_scene.get_object_index, scene.ids), -1])  # -1 maps to -1
            cloud = PointCloud(cloud.points, cloud.colors, stored_indices[cloud.object_indices])
        self._put_table(f"clouds/{object_set}", source, cloud.sample_to_table())
        self.snapshot.set_references(f"clouds/{object_set}", source, {(object_set, scene.name): content_id})

    def put_examples(
        self,
        name: str,
        split: str,
        source: str,
        examples: Sequence[Example],
        origin: DatasetOrigin | None = None,
        has_local_keys: bool = False,
    ) -> None:
        """Stage `examples`. With `has_local_keys`, keys start with the scene id and are unique only in `source`."""
        table = f"datasets/{validate_name(name)}/{validate_name(split)}"
        conflicts = find_conflicting_keys(self.snapshot, table, source, examples, has_local_keys)
        if has_local_keys:
            suffix = compute_short_digest(os.fsencode(source))[:8]
            examples = [
                replace(example, key=f"{example.key}@{suffix}") if example.key in conflicts else example
                for example in examples
            ]
        elif conflicts:
            key, other_source = min(conflicts.items())
            self._handle_conflict(
                f"{source} has other content than {other_source} for {len(conflicts):,} rows of {name}/{split}, "
                f"such as {key!r}",
                ["pass ", _REPLACE, " to use the new rows, or choose another ", Option("split")],
            )
        partition = self._put_table(
            table, source, schemas.build_example_table(examples), origin, force=bool(conflicts) and not has_local_keys
        )
        if partition:
            self.snapshot.record_dataset_references(partition, (example.scene_id for example in examples))

    def check_imported_examples(self, name: str, split: str, source: str, examples: Sequence[Example]) -> None:
        """Reject `examples` that predate a change of their scene, or leak across splits. Call before `put_examples`."""
        table = f"datasets/{validate_name(name)}/{validate_name(split)}"
        if scene_ids := find_unrevised_stale_scenes(self.snapshot, table, source, examples):
            self._handle_conflict(
                f"{source} has rows that were imported for an earlier version of {describe_scenes(scene_ids)}",
                ["check that their object ids are still correct, then pass ", _REPLACE],
            )
        for partition, row_count in list_overlapping_partitions(self.snapshot, table, examples):
            other_dataset = f"{describe_table(partition.table)}, from {partition.source}"
            message = f"{row_count:,} rows of {source} are already in {other_dataset}"
            if partition.source != source:
                raise ConflictError(
                    message, hint="training and held-out splits must be disjoint, so delete the rows from one"
                )
            self._handle_conflict(message, ["pass ", _REPLACE, f" to move the file to {name}/{split}"])
            self.remove_partition(partition)

    def put_features(self, object_set: str, kind: str, source: str, scenes: Iterable[Scene]) -> None:
        """Stage the features of those `scenes` that have any."""
        rows = [schemas.serialize_features(scene, scene.features) for scene in scenes if scene.features]
        table = f"features/{validate_name(object_set)}/{validate_name(kind)}"
        self._put_table(table, source, pa.Table.from_pylist(rows, schemas.FEATURE_SCHEMA))

    def put_mask_listings(self, object_set: str, source: str, listings: Mapping[Path, Scene]) -> None:
        """Stage the paths of Mask3D's listings. `listings` maps each path to the scene that was read from it."""
        rows = [schemas.serialize_mask_listing(scene, path) for path, scene in listings.items()]
        self._put_table(f"masks/{validate_name(object_set)}", source, pa.Table.from_pylist(rows, schemas.MASK_SCHEMA))

    def put_scans(self, source: str, scans: Sequence[Scan]) -> None:
        rows = list(map(schemas.serialize_scan, scans))
        self._put_table("scans", source, pa.Table.from_pylist(rows, schemas.SCAN_SCHEMA))

    def put_camera_stations(
        self, source: str, stations_by_scene: Mapping[str, Float[np.ndarray, "stations 4"]]
    ) -> None:
        rows = [
            schemas.serialize_camera_stations(scene_id, stations) for scene_id, stations in stations_by_scene.items()
        ]
        self._put_table("stops", source, pa.Table.from_pylist(rows, schemas.CAMERA_STATION_SCHEMA))

    def put_nyu40_classes(self, source: str, classes: Mapping[str, str]) -> None:
        rows = [{"label": label, "nyu40_class": nyu40_class} for label, nyu40_class in classes.items()]
        self._put_table("classes", source, pa.Table.from_pylist(rows, schemas.CLASS_SCHEMA))

    def remove_partition(self, partition: Partition) -> None:
        if partition.table.startswith("objects/"):
            self._remove_scene_versions(partition.table.removeprefix("objects/"), partition.source, set())
        self.snapshot.set_references(partition.table, partition.source, {})
        self.snapshot.unset_partition(partition)
        self.obsolete_paths.append(partition.path)

    def check_references(self, override_option: str) -> None:
        """Raise ConflictError if the transaction makes a dataset, a derived set or a point cloud stale."""
        invalidated: dict[tuple[str, str], list[str]] = {}
        for object_set, scene_id in self._changed_scenes:
            base_content_id = self._base.get_content_id(object_set, scene_id)
            for reference in self.snapshot.list_referrers(scene_id):
                was_current = (reference.object_set, reference.content_id) == (object_set, base_content_id)
                if was_current and self.snapshot.is_stale(reference):
                    invalidated.setdefault((reference.table, reference.source), []).append(scene_id)
        for (table, source), scene_ids in invalidated.items():
            referrer, scenes = f"{describe_table(table)} (from {source})", describe_scenes(scene_ids)
            if not self._replace:
                count_suffix = f" (1 of {len(invalidated):,} such imports)" if len(invalidated) > 1 else ""
                raise ConflictError(
                    f"this would change or remove {scenes}, which {referrer} refers to{count_suffix}",
                    hint=["pass ", Option(override_option, True), " to proceed and mark that data as stale"],
                )
            self.notes.append(f"{referrer} is now stale, since {scenes} changed; `gevlm info` lists stale data")

    def _handle_conflict(self, message: str, hint: Message) -> None:
        """Raise ConflictError, or with `replace` record `message` as a note."""
        if not self._replace:
            raise ConflictError(message, hint=hint)
        self.notes.append(f"conflict overridden: {message}")

    def _substitute_stored_scenes(self, object_set: str, source: str, scenes: Sequence[Scene]) -> list[Scene]:
        """Return `scenes`, with the stored scene substituted where they differ only by rounding, to keep its digest.

        A substitute has the new scene's rooms, and its appearances if it has any. A scene that differs by more from
        another source's current version is a conflict.
        """
        current_versions = {
            scene.name: version
            for scene in scenes
            if (version := self.snapshot.get_current_version(object_set, scene.name))
        }
        changed_ids = {
            scene.name
            for scene in scenes
            if scene.name in current_versions and current_versions[scene.name].content_id != compute_content_id(scene)
        }
        compared_ids_by_source = dict[str, list[str]]()
        for scene_id, current_version in current_versions.items():
            # Another source's version may have appearances, which the content id omits.
            if scene_id in changed_ids or current_version.source != source:
                compared_ids_by_source.setdefault(current_version.source, []).append(scene_id)
        stored_scenes = dict[str, Scene]()
        for stored_source, scene_ids in compared_ids_by_source.items():
            try:
                stored_scenes |= self._base.read_scenes(object_set, scene_ids)
            except UnreadableFileError:  # an import repairs its own file, and can copy another source's scenes
                if stored_source != source and changed_ids.intersection(scene_ids):
                    raise
        substitutes, conflicting_ids_by_source = {}, dict[str, list[str]]()
        for scene in scenes:
            if (stored_scene := stored_scenes.get(scene.name)) and is_same_content(scene, stored_scene):
                aligned = align_objects(scene, stored_scene)
                appearances = aligned.appearances or stored_scene.appearances
                substitutes[scene.name] = replace(stored_scene, rooms=aligned.rooms, appearances=appearances)
            elif scene.name in changed_ids:
                for version in self.snapshot.list_versions(object_set, scene.name):
                    if version.source != source and version.content_id == current_versions[scene.name].content_id:
                        conflicting_ids_by_source.setdefault(version.source, []).append(scene.name)
        for other_source, scene_ids in conflicting_ids_by_source.items():
            self._handle_conflict(
                f"{source} has other content than {other_source} for {describe_scenes(scene_ids)} "
                f"of the set {object_set}",
                ["pass ", _REPLACE, " to overwrite, or keep both with another ", _SCENE_ID, " or ", _OBJECT_SET],
            )
        return [substitutes.get(scene.name, scene) for scene in scenes]

    def _resolve_upload_conflicts(self, source: str, scenes: Sequence[Scene]) -> None:
        """Handle uploads with the id of one of `scenes`, since a server exposes both in one namespace."""
        for scene in scenes:
            upload = self.snapshot.get_partition(f"objects/{UPLOADED}", f"{UPLOAD_PREFIX}{scene.name}")
            if upload is None:
                continue
            uploaded_scene = self._base.read_scenes(UPLOADED, [scene.name])[scene.name]
            if not is_same_content(scene, uploaded_scene):
                self._handle_conflict(
                    f"{source} has other content than {upload.source}, a scene that was uploaded to the server",
                    ["pass ", _REPLACE, " to delete the upload, or keep both with another ", _SCENE_ID],
                )
                self.remove_partition(upload)
            elif align_objects(scene, uploaded_scene).rooms != uploaded_scene.rooms:
                self.notes.append(
                    f"{upload.source} has other rooms than {source}, and a server returns the upload; "
                    "delete it with `gevlm remove`"
                )

    def _stage_scenes(self, object_set: str, source: str, scenes: Sequence[Scene]) -> None:
        content_ids = {scene.name: compute_content_id(scene) for scene in scenes}
        removed_ids = self._remove_scene_versions(object_set, source, content_ids.keys())
        if removed_ids:
            self.notes.append(
                f"removed {describe_scenes(removed_ids)} of the set {object_set}, which {source} no longer contains"
            )
        table, digest = f"objects/{object_set}", compute_scenes_digest(content_ids.items(), scenes) if scenes else None
        previous = self.snapshot.get_partition(table, source)
        is_edited = previous is not None and previous.digest != digest
        for row_index, (scene_id, content_id) in enumerate(content_ids.items()):
            if self.snapshot.get_content_id(object_set, scene_id) != content_id:
                self._changed_scenes.append((object_set, scene_id))
            if is_edited:  # the version must become current even with an equal content id, since its rooms may differ
                self.snapshot.set_version(object_set, scene_id, source, None)
            self.snapshot.set_version(object_set, scene_id, source, SceneVersion(source, content_id, row_index))
        schema = schemas.build_scene_schema(scenes)
        row_groups = (
            pa.Table.from_pylist(list(map(schemas.serialize_scene, batch)), schema)
            for batch in batched(scenes, _SCENES_PER_ROW_GROUP, strict=False)
        )
        self._put_partition(table, source, digest, schema, row_groups)

    def _remove_scene_versions(self, object_set: str, source: str, kept_ids: Container[str]) -> list[str]:
        """Remove the versions of `source` that are not in `kept_ids`. Return the ids that have no version left."""
        source_ids = self.snapshot.list_source_scene_ids(object_set, source)
        scene_ids = [scene_id for scene_id in source_ids if scene_id not in kept_ids]
        for scene_id in scene_ids:
            self.snapshot.set_version(object_set, scene_id, source, None)
            self._changed_scenes.append((object_set, scene_id))
        return [scene_id for scene_id in scene_ids if self.snapshot.get_content_id(object_set, scene_id) == ABSENT]

    def _put_table(
        self, table: str, source: str, content: pa.Table, origin: DatasetOrigin | None = None, force: bool = False
    ) -> Partition | None:
        digest = compute_table_digest(content) if content.num_rows else None
        return self._put_partition(table, source, digest, content.schema, [content], origin, force)

    def _put_partition(
        self,
        table: str,
        source: str,
        digest: str | None,
        schema: pa.Schema,
        row_groups: Iterable[pa.Table],
        origin: DatasetOrigin | None = None,
        force: bool = False,
    ) -> Partition | None:
        """Stage a partition, unless an identical one is stored and not `force`. A `digest` of None removes it."""
        previous = self.snapshot.get_partition(table, source)
        if digest is None:
            if previous:
                self.remove_partition(previous)
            return None
        if previous:
            is_identical = (previous.digest, previous.origin) == (digest, origin)
            if is_identical and not force and is_readable(self.snapshot.root, previous):
                return previous
            self.obsolete_paths.append(previous.path)
        order = max(time.time_ns(), self.snapshot.get_max_order(table) + 1)
        partition = Partition(
            order=order,
            table=table,
            source=source,
            file_name=f"{uuid.uuid4().hex}.parquet",
            digest=digest,
            origin=origin,
        )
        self.snapshot.set_partition(partition)
        self.new_files[partition.path] = serialize_partition_file(partition, schema, row_groups)
        return partition
