"""The public interface of a store: typed reads and single-transaction writes."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from gevlm.captures.capture import Capture
from gevlm.data.coordinate_frame import ScanFrame
from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.io.filesystem import Directory
from gevlm.readers.scannet.metadata import Scan, select_scan_frame
from gevlm.readers.scannet.recordings import find_recording
from gevlm.store.content import compute_content_id, get_box_digest, is_same_content
from gevlm.store.database import Database
from gevlm.store.errors import StaleDataError
from gevlm.store.partitions import (
    GROUND_TRUTH_OBJECT_SET,
    UPLOAD_PREFIX,
    UPLOADED,
    DatasetOrigin,
    compute_short_digest,
    read_partition,
)
from gevlm.store.schemas import deserialize_camera_stations, deserialize_example, deserialize_features, deserialize_scan
from gevlm.store.snapshot import Reference, Snapshot, describe_stale_references
from gevlm.store.transaction import Transaction

PROPOSALS = "mask3d"  # the default object set for Mask3D's proposals
RULE_BASED_ANNOTATOR = "geometry"  # `DatasetOrigin.labelled_by` of the rule-based annotator


class Store(Database):
    """Scenes and datasets at a local path or an object store URI.

    Each `put` method commits one transaction, which replaces the rows of its `source` in one table. It returns whether
    the store changed.
    """

    def get_import_cache(self, source: str | None = None) -> Directory:
        """Return the directory of an RGB-D import's intermediate results, or of those that all imports share."""
        return self.directory / "rgbd" / ("shared" if source is None else compute_short_digest(os.fsencode(source)))

    def list_object_sets(self) -> list[str]:
        return self.read(lambda snapshot: snapshot.list_tables("objects/"))

    def list_datasets(self) -> list[str]:
        """Return the datasets as name/split, such as nr3d/train."""
        return self.read(lambda snapshot: snapshot.list_tables("datasets/"))

    def list_scene_ids(self, object_set: str = GROUND_TRUTH_OBJECT_SET, limit: int | None = None) -> list[str]:
        return self.read(lambda snapshot: list(islice(snapshot.iterate_scene_ids(object_set), limit)))

    def list_feature_kinds(self, object_set: str) -> list[str]:
        return self.read(lambda snapshot: snapshot.list_tables(f"features/{object_set}/"))

    def read_scenes(
        self,
        object_set: str = GROUND_TRUTH_OBJECT_SET,
        scene_ids: Iterable[str] | None = None,
        *,
        allow_stale: bool = False,
    ) -> dict[str, Scene]:
        """Return the scenes of `object_set` by id, in import order. Unknown `scene_ids` are skipped; None selects all.

        Raises:
            StaleDataError: If a scene was derived from an annotated one that has since changed, unless `allow_stale`.
        """
        requested_ids = None if scene_ids is None else set(scene_ids)

        def read_from_snapshot(snapshot: Snapshot) -> dict[str, Scene]:
            self._require_name("object set", object_set, snapshot.list_tables("objects/"))
            selected_ids = list(snapshot.iterate_scene_ids(object_set)) if requested_ids is None else requested_ids
            if not allow_stale and object_set != GROUND_TRUTH_OBJECT_SET:
                self._raise_if_stale(snapshot.list_stale_derivations(object_set, selected_ids))
            return snapshot.read_scenes(object_set, selected_ids)

        return self.read(read_from_snapshot)

    def scene(self, scene_id: str, object_set: str = GROUND_TRUTH_OBJECT_SET, frame: ScanFrame | None = None) -> Scene:
        """Return one scene. For a ScanNet scan, `frame` selects the coordinate frame of queries and answers."""
        scenes = self.read_scenes(object_set, [scene_id])
        if not scenes:
            raise InputError(f"{self.location}: the set {object_set} has no scene {scene_id!r}")
        return select_scan_frame(scenes[scene_id], self.read_scans([scene_id]).get(scene_id), frame)

    def read_candidate_scenes(self, object_set: str, annotated_scenes: Mapping[str, Scene]) -> dict[str, Scene]:
        """Return the version of each of `annotated_scenes` in `object_set`, which must contain all of them."""
        scenes = (
            dict(annotated_scenes)
            if object_set == GROUND_TRUTH_OBJECT_SET
            else self.read_scenes(object_set, annotated_scenes)
        )
        if missing_ids := sorted(annotated_scenes.keys() - scenes.keys()):
            raise InputError(
                f"the set {object_set} lacks {len(missing_ids)} scenes of the dataset, such as {missing_ids[0]}"
            )
        return scenes

    def attach_features(
        self, object_set: str, kind: str, scenes: Mapping[str, Scene], skip_stale: bool = False
    ) -> dict[str, Scene]:
        """Return `scenes`, with the stored features of `kind` attached to those that have them.

        Raises:
            StaleDataError: If the boxes of a scene changed after its features were computed, unless `skip_stale`.
        """
        rows = self.read(lambda snapshot: list(snapshot.iterate_rows(f"features/{object_set}/{kind}", scenes)))
        current_rows = {row["scene_id"]: row for row in rows if row["boxes"] == scenes[row["scene_id"]].digest()}
        if not skip_stale and (stale_ids := {row["scene_id"] for row in rows} - current_rows.keys()):
            raise StaleDataError(
                f"{min(stale_ids)} in {object_set} has changed since its features were computed",
                hint="run `gevlm features`",
            )
        return dict(scenes) | {
            scene_id: replace(scenes[scene_id], features=deserialize_features(row, kind, len(scenes[scene_id])))
            for scene_id, row in current_rows.items()
        }

    def read_mask_listings(self, object_set: str, scenes: Mapping[str, Scene]) -> dict[str, Path]:
        """Return the path of the Mask3D listing for each of `scenes` whose boxes were imported from one."""
        rows = self.read(lambda snapshot: list(snapshot.iterate_rows(f"masks/{object_set}", scenes)))
        return {
            row["scene_id"]: Path(row["listing"]) for row in rows if row["boxes"] == scenes[row["scene_id"]].digest()
        }

    def read_examples(self, dataset: str, *, allow_stale: bool = False) -> list[Example]:
        """Return the examples of `dataset`, such as nr3d/train.

        Raises:
            StaleDataError: If a scene changed after its examples were stored, unless `allow_stale`.
        """
        table = f"datasets/{dataset}"

        def read_from_snapshot(snapshot: Snapshot) -> list[Example]:
            self._require_name("dataset", dataset, snapshot.list_tables("datasets/"))
            if not allow_stale:
                for partition in snapshot.list_partitions(table):
                    self._raise_if_stale(snapshot.list_stale_references(table, partition.source))
            return list(map(deserialize_example, snapshot.read_rows(table)))

        return self.read(read_from_snapshot)

    def read_scans(self, scene_ids: Collection[str] | None = None) -> dict[str, Scan]:
        """Return the metadata of ScanNet scans by scene id. Unknown `scene_ids` are skipped; None selects all."""
        rows = self.read(lambda snapshot: snapshot.read_rows("scans", scene_ids))
        return {row["scene_id"]: deserialize_scan(row) for row in rows}

    def read_captures(self, scenes: Mapping[str, Scene], frames_directory: Path | None = None) -> dict[str, Capture]:
        """Locate the frames and points of each of `scenes`. `frames_directory` is searched first for frames."""
        scans = self.read_scans(scenes)
        station_rows = self.read(lambda snapshot: snapshot.read_rows("stops", scenes))
        camera_stations = {row["scene_id"]: deserialize_camera_stations(row) for row in station_rows}
        point_cloud_files = self.read(
            lambda snapshot: {scene_id: _find_point_cloud_file(snapshot, scene) for scene_id, scene in scenes.items()}
        )
        return {
            scene_id: Capture(
                scene,
                scans.get(scene_id),
                find_recording(scene_id, scans.get(scene_id), frames_directory),
                camera_stations=camera_stations.get(scene_id),
                point_cloud_file=point_cloud_files[scene_id],
            )
            for scene_id, scene in scenes.items()
        }

    def read_nyu40_classes(self) -> dict[str, str]:
        """Return the NYU40 class of each ScanNet label."""
        return {row["label"]: row["nyu40_class"] for row in self.read(lambda snapshot: snapshot.read_rows("classes"))}

    def read_keys_from_other_sources(self, table: str, source: str) -> set[str]:
        """Return the keys in `table`, such as objects/annotated, that sources other than `source` have stored."""
        key_column = "key" if table.startswith("datasets/") else "scene_id"

        def read_keys(snapshot: Snapshot) -> set[str]:
            return {
                key
                for partition in snapshot.list_partitions(table)
                if partition.source != source
                for key in read_partition(self.directory, partition, [key_column])[key_column].to_pylist()
            }

        return self.read(read_keys)

    def get_origin(self, dataset: str) -> DatasetOrigin | None:
        """Return the provenance of `dataset` if it is an output of `gevlm annotate`, or else None."""
        partitions = self.read(lambda snapshot: snapshot.list_partitions(f"datasets/{dataset}"))
        return partitions[0].origin if partitions else None

    def get_dataset_digest(self, dataset: str) -> str:
        """Return a digest that changes whenever the content of `dataset` changes."""
        partitions = self.read(lambda snapshot: snapshot.list_partitions(f"datasets/{dataset}"))
        return compute_short_digest("".join(partition.digest for partition in partitions).encode())

    def find_upload_conflicts(self, object_set: str) -> dict[str, str]:
        """Map the id of each upload that has different content in `object_set` to the source of that content."""

        def find_conflicts(snapshot: Snapshot) -> dict[str, str]:
            imported_scenes = snapshot.read_scenes(object_set, snapshot.iterate_scene_ids(UPLOADED))
            return {
                scene_id: snapshot.list_versions(object_set, scene_id)[-1].source
                for scene_id, upload in snapshot.read_scenes(UPLOADED, imported_scenes).items()
                if not is_same_content(upload, imported_scenes[scene_id])
            }

        return self.read(find_conflicts)

    def put_scenes(self, object_set: str, source: str, scenes: Sequence[Scene], *, replace: bool = False) -> bool:
        """Store `scenes`. Raise ConflictError under the rules of `gevlm import`, unless `replace`."""
        return self.commit(lambda transaction: transaction.put_scenes(object_set, source, scenes), replace).changed

    def put_upload(self, scene: Scene, *, served_set: str = GROUND_TRUTH_OBJECT_SET) -> None:
        """Store an uploaded `scene`. Raise ConflictError if its id is in `served_set`, the server's object set."""
        self.commit(lambda transaction: transaction.put_upload(scene, served_set))

    def delete_upload(self, scene_id: str) -> bool:
        """Delete an uploaded scene. Return whether it existed."""

        def stage_removal(transaction: Transaction) -> None:
            if partition := transaction.snapshot.get_partition(f"objects/{UPLOADED}", f"{UPLOAD_PREFIX}{scene_id}"):
                transaction.remove_partition(partition)

        return self.commit(stage_removal).changed

    def put_examples(
        self,
        name: str,
        split: str,
        source: str,
        examples: Sequence[Example],
        origin: DatasetOrigin | None = None,
        *,
        required_scenes: Mapping[str, Collection[Scene]] | None = None,
    ) -> bool:
        """Store `examples` in the dataset `name`/`split`.

        `required_scenes` maps object sets to the scenes that `examples` were computed from. If one of them has changed,
        ConflictError is raised.
        """

        def stage_examples(transaction: Transaction) -> None:
            for object_set, scenes in (required_scenes or {}).items():
                transaction.require_scenes(object_set, scenes)
            transaction.put_examples(name, split, source, examples, origin)

        return self.commit(stage_examples).changed

    def put_features(self, object_set: str, kind: str, source: str, scenes: Iterable[Scene]) -> bool:
        scene_list = list(scenes)  # the transaction may be staged twice
        return self.commit(lambda transaction: transaction.put_features(object_set, kind, source, scene_list)).changed

    def put_scans(self, source: str, scans: Sequence[Scan]) -> bool:
        return self.commit(lambda transaction: transaction.put_scans(source, scans)).changed

    def put_nyu40_classes(self, source: str, classes: Mapping[str, str]) -> bool:
        return self.commit(lambda transaction: transaction.put_nyu40_classes(source, classes)).changed

    def _require_name(self, kind: str, name: str, stored_names: list[str]) -> None:
        if name not in stored_names:
            raise InputError(f"{self.location} has no {kind} {name!r}; it has {', '.join(stored_names) or 'none'}")

    def _raise_if_stale(self, stale_references: Sequence[Reference]) -> None:
        if stale_references:
            raise StaleDataError(
                f"{self.location}: {describe_stale_references(stale_references)}",
                hint="import or create it again, or drop it with `gevlm remove`",
            )


def _find_point_cloud_file(snapshot: Snapshot, scene: Scene) -> tuple[Directory, str] | None:
    """Return the directory and name of the newest point cloud, in any object set, stored for the boxes of `scene`."""
    partitions = [
        partition
        for reference in snapshot.list_referrers(scene.name)
        if reference.table.startswith("clouds/")
        and get_box_digest(reference.content_id) == get_box_digest(compute_content_id(scene))
        and (partition := snapshot.get_partition(reference.table, reference.source))
    ]
    newest = max(partitions, default=None)
    return (snapshot.root / newest.table, newest.file_name) if newest else None
