"""The ingress's clients for the model deployment and the scene registry actor, with retries and concurrency limits."""

import asyncio
import contextlib
from functools import partial
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from gevlm.data.coordinate_frame import ScanFrame
from serve_app.batching import InferenceTask
from serve_app.limiter import ConcurrencyLimiter
from serve_app.limits import MAX_LARGE_SCENE_QUERIES, MAX_QUEUED_REQUESTS
from serve_app.retries import call_with_retries
from serve_app.scene_leases import LeasedCache
from serve_app.schemas import SceneSummary
from serve_app.serialized_scene import SerializedScene

SCENE_REGISTRY_ACTOR_NAME = "scene_registry"
_PING_TIMEOUT_SECONDS = 2


class ModelClient:
    def __init__(self, handle: DeploymentHandle, ingress_count: int) -> None:
        self._handle = handle
        self._large_scene_limiter = ConcurrencyLimiter(MAX_LARGE_SCENE_QUERIES // ingress_count, MAX_QUEUED_REQUESTS)

    async def run_task(self, task: InferenceTask) -> Any:
        """Return the result of `task`. `SceneRouter` selects the replica by the session id."""
        handle = self._handle.options(
            method_name="run_task",
            session_id=task.scene.key,
            request_serialization="pickle",  # faster than the default, cloudpickle
        )

        async def call_with_limit() -> Any:
            async with self._large_scene_limiter.acquire_slot():
                response = handle.remote(task)
                try:
                    return await response
                except asyncio.CancelledError:
                    response.cancel()  # the client has disconnected, so stop the replica too
                    raise

        return await call_with_retries(call_with_limit if task.scene.is_large else lambda: handle.remote(task))

    async def ping(self) -> None:
        await call_with_retries(self._handle.options(method_name="ping").remote, _PING_TIMEOUT_SECONDS)


class SceneRegistryClient:
    """Calls the `SceneRegistry` method of the same name, and raises any `HttpError` that it returns.

    It caches scenes, so that most queries need no call.
    """

    def __init__(self) -> None:
        self._actor = serve.get_deployment_actor(SCENE_REGISTRY_ACTOR_NAME)
        self._write_limiter = ConcurrencyLimiter(1, MAX_QUEUED_REQUESTS)
        self._cache = LeasedCache(partial(self._call_method, "renew_lease"))

    async def get_scene(self, scene_id: str, frame: ScanFrame | None = None) -> SerializedScene:
        fetch_scene = partial(self._call_method, "get_scene", scene_id, frame)
        return self._cache.get_entry((scene_id, frame)) or await self._cache.fill_entry((scene_id, frame), fetch_scene)

    async def list_scenes(self) -> list[SceneSummary]:
        return [SceneSummary(**fields) for fields in await self._call_method("list_scenes")]

    async def is_uploaded(self, scene_id: str) -> bool:
        return await self._call_method("is_uploaded", scene_id)

    async def put_scene(self, scene_id: str, scene: SerializedScene, overwrite: bool) -> None:
        async def write_scene() -> SerializedScene:
            await self._call_method("put_scene", scene_id, scene, overwrite)
            return scene

        async with self._write_limiter.acquire_slot():
            await self._cache.fill_entry((scene_id, None), write_scene)

    async def delete_scene(self, scene_id: str) -> None:
        async with self._write_limiter.acquire_slot():
            await self._call_method("delete_scene", scene_id)

    async def ping(self) -> None:
        await self._call_method("ping")

    async def _call_method(self, method_name: str, *arguments: Any) -> Any:
        async def call_actor() -> Any:
            try:
                return await getattr(self._actor, method_name).remote(*arguments)
            except RayActorError:
                with contextlib.suppress(ValueError):  # raised until Serve has started a replacement
                    self._actor = await asyncio.to_thread(serve.get_deployment_actor, SCENE_REGISTRY_ACTOR_NAME)
                raise

        return await call_with_retries(call_actor)
