"""The actor that stores the server's scenes. All replicas share it, so none can serve a scene that was replaced."""

import asyncio
import logging
import os
from collections.abc import Awaitable
from typing import Any

from gevlm.data.coordinate_frame import ScanFrame
from gevlm.errors import GevlmError, InputError
from gevlm.models.metadata import ModelMetadata
from gevlm.readers.scannet.metadata import Scan, select_scan_frame
from gevlm.store import UPLOADED, ConflictError, Store
from serve_app.errors import HttpError
from serve_app.limits import MAX_UPLOADED_OBJECTS, MAX_UPLOADS
from serve_app.scene_leases import LeaseTable
from serve_app.serialized_scene import SerializedScene


class SceneRegistry:
    """An async actor. It returns each `HttpError` instead of raising it, because Ray logs every raised exception.

    Store writes run serially on a thread, so they never block `get_scene`. They are shielded from cancellation, which
    would leave the store inconsistent with memory.
    """

    def __init__(self, metadata: ModelMetadata, store_location: str | None, object_set: str) -> None:
        self._store = None if store_location is None else Store(store_location, create=True)
        self._object_set = object_set
        self._scans = self._store.read_scans() if self._store else {}
        self._uploaded_scenes = self._load_scenes(metadata, UPLOADED, {})
        self._imported_scenes = {} if object_set == UPLOADED else self._load_scenes(metadata, object_set, self._scans)
        self._uploaded_object_count = sum(scene.object_count for scene in self._uploaded_scenes.values())
        self._write_lock = asyncio.Lock()
        self._lease_table = LeaseTable()

    def get_scene(self, scene_id: str, frame: ScanFrame | None = None) -> SerializedScene | HttpError:
        if not (scene := self._uploaded_scenes.get(scene_id) or self._imported_scenes.get(scene_id)):
            return _build_not_found_error(scene_id)
        if frame is None:
            return scene
        scan = None if scene_id in self._uploaded_scenes else self._scans.get(scene_id)
        try:
            return SerializedScene.from_scene(select_scan_frame(scene.deserialize(), scan, frame))
        except InputError as error:
            return HttpError.from_input_error(error)

    def list_scenes(self) -> list[dict[str, Any]]:
        """Return the fields of a `SceneSummary` for each scene, sorted by id."""
        return [
            {"scene_id": scene_id, "object_count": scene.object_count, "uploaded": self.is_uploaded(scene_id)}
            for scene_id, scene in sorted((self._imported_scenes | self._uploaded_scenes).items())
        ]

    def is_uploaded(self, scene_id: str) -> bool:
        return scene_id in self._uploaded_scenes

    def ping(self) -> None:
        """Do nothing. A response shows that this actor is reachable."""

    async def renew_lease(self, holder_id: str, version: str | None) -> str:
        return await self._lease_table.renew_lease(holder_id, version)

    async def put_scene(self, scene_id: str, scene: SerializedScene, overwrite: bool = True) -> HttpError | None:
        return await _run_shielded_write(self._put_scene(scene_id, scene, overwrite))

    async def delete_scene(self, scene_id: str) -> HttpError | None:
        return await _run_shielded_write(self._delete_scene(scene_id))

    async def _put_scene(self, scene_id: str, scene: SerializedScene, overwrite: bool) -> HttpError | None:
        async with self._write_lock:
            previous = self._uploaded_scenes.get(scene_id)
            if not previous and scene_id in self._imported_scenes:
                return _build_read_only_error(scene_id)
            if previous and not overwrite and previous.key != scene.key:
                return HttpError(412, f"{scene_id!r} already exists, with other content", "scene_id")
            object_count = self._uploaded_object_count + scene.object_count - (previous.object_count if previous else 0)
            if object_count > MAX_UPLOADED_OBJECTS or (not previous and len(self._uploaded_scenes) >= MAX_UPLOADS):
                limits = f"{MAX_UPLOADS:,} scenes and {MAX_UPLOADED_OBJECTS:,} objects"
                return HttpError(409, f"uploads are limited to {limits}; delete some scenes", "scene_id")
            if self._store:
                try:
                    await asyncio.to_thread(self._store.put_upload, scene.deserialize(), served_set=self._object_set)
                except ConflictError:  # it was imported after the server started
                    return _build_read_only_error(scene_id)
            self._uploaded_scenes[scene_id], self._uploaded_object_count = scene, object_count
            if previous:
                await self._lease_table.invalidate_copies()
            return None

    async def _delete_scene(self, scene_id: str) -> HttpError | None:
        async with self._write_lock:
            if scene_id not in self._uploaded_scenes:
                is_imported = scene_id in self._imported_scenes
                return _build_read_only_error(scene_id) if is_imported else _build_not_found_error(scene_id)
            if self._store and not await asyncio.to_thread(self._store.delete_upload, scene_id):
                return _build_read_only_error(scene_id)
            self._uploaded_object_count -= self._uploaded_scenes.pop(scene_id).object_count
            await self._lease_table.invalidate_copies()
            return None

    def _load_scenes(
        self, metadata: ModelMetadata, object_set: str, scans: dict[str, Scan]
    ) -> dict[str, SerializedScene]:
        if self._store is None or object_set not in self._store.list_object_sets():
            return {}
        scenes = metadata.attach_features(self._store, object_set, self._store.read_scenes(object_set))
        return {
            scene_id: SerializedScene.from_scene(select_scan_frame(scene, scans.get(scene_id)))
            for scene_id, scene in scenes.items()
        }


async def _run_shielded_write(write: Awaitable[HttpError | None]) -> HttpError | None:
    try:
        return await asyncio.shield(write)
    except (OSError, GevlmError) as error:
        # The full message contains server paths, so only the log has it.
        logging.getLogger(__name__).error("Cannot write to the store: %s", error)
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "see the log"
        return HttpError(503, f"cannot write to the store: {cause}")


def _build_not_found_error(scene_id: str) -> HttpError:
    return HttpError(404, f"there is no scene {scene_id!r}", "scene_id")


def _build_read_only_error(scene_id: str) -> HttpError:
    return HttpError(409, f"{scene_id!r} was imported into the store, and only uploads can be modified", "scene_id")
