"""Coherence of the ingress replicas' scene caches with the registry, without Ray."""

import asyncio
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from serve_app import clients, scene_leases
from serve_app.clients import SceneRegistryClient
from serve_app.errors import HttpError
from serve_app.scene_registry import SceneRegistry
from serve_app.serialized_scene import SerializedScene


class LocalActor:
    """An in-process actor handle for `registry`. It records calls, and can delay the responses of chosen methods."""

    def __init__(self, registry):
        self.registry, self.called_methods, self.response_events = registry, [], {}

    def __getattr__(self, method_name):
        return SimpleNamespace(remote=partial(self._call_method, method_name))

    async def _call_method(self, method_name, *arguments):
        self.called_methods.append(method_name)
        result = getattr(self.registry, method_name)(*arguments)
        result = await result if asyncio.iscoroutine(result) else result
        if event := self.response_events.get(method_name):
            await event.wait()
        return result


@pytest.fixture
def scenes(office_scene):
    return [
        SerializedScene.from_scene(replace(office_scene.select_objects(range(count)), name="a")) for count in (5, 6)
    ]


@pytest.fixture
def run_scenario(model_bundle, scenes, monkeypatch):
    """Return a function that runs `scenario(writer, reader, reader_actor)` after `reader` has cached `scenes[0]`."""

    async def run_with_clients(scenario):
        registry = SceneRegistry(model_bundle.metadata, None, "annotated")
        actors = [LocalActor(registry), LocalActor(registry)]
        remaining_actors = iter(actors)
        monkeypatch.setattr(clients.serve, "get_deployment_actor", lambda _: next(remaining_actors))
        writer, reader = SceneRegistryClient(), SceneRegistryClient()
        await writer.put_scene("a", scenes[0], overwrite=True)
        for _ in range(2):  # the first call acquires the lease
            await reader.get_scene("a")
            await asyncio.sleep(0.01)
        actors[1].called_methods.clear()
        await scenario(writer, reader, actors[1])

    return lambda scenario: asyncio.run(asyncio.wait_for(run_with_clients(scenario), 30))


def test_cached_scene_needs_no_call_until_it_is_replaced_or_deleted(run_scenario, scenes):
    async def scenario(writer, reader, reader_actor):
        await writer.put_scene("b", scenes[1], overwrite=True)
        assert await reader.get_scene("a") == scenes[0]
        assert "get_scene" not in reader_actor.called_methods
        await writer.put_scene("a", scenes[1], overwrite=True)
        assert [await client.get_scene("a") for client in (reader, writer)] == [scenes[1]] * 2
        await writer.delete_scene("a")
        for client in (reader, writer):
            with pytest.raises(HttpError, match="404"):
                await client.get_scene("a")

    run_scenario(scenario)


def test_response_that_arrives_after_invalidation_is_not_cached(run_scenario, scenes):
    async def scenario(writer, reader, reader_actor):
        await writer.put_scene("b", scenes[0], overwrite=True)
        reader_actor.response_events["get_scene"] = event = asyncio.Event()
        delayed_read = asyncio.create_task(reader.get_scene("b"))
        await asyncio.sleep(0)
        await writer.put_scene("b", scenes[1], overwrite=True)
        event.set()
        assert (await delayed_read, await reader.get_scene("b")) == tuple(scenes)

    run_scenario(scenario)


def test_write_waits_for_lease_of_unresponsive_holder_to_expire(run_scenario, scenes, monkeypatch):
    monkeypatch.setattr(scene_leases, "LEASE_SECONDS", 0.3)

    async def scenario(writer, reader, reader_actor):
        reader_actor.response_events["renew_lease"] = asyncio.Event()
        await writer.put_scene("a", scenes[1], overwrite=True)
        assert await reader.get_scene("a") == scenes[1]

    run_scenario(scenario)


def test_cache_is_cleared_after_registry_restarts(run_scenario, model_bundle, monkeypatch):
    monkeypatch.setattr(scene_leases, "POLL_TIMEOUT_SECONDS", 0.01)

    async def scenario(writer, reader, reader_actor):
        reader_actor.registry = SceneRegistry(model_bundle.metadata, None, "annotated")
        while reader_actor.called_methods.count("renew_lease") < 2:
            await asyncio.sleep(0.01)
        with pytest.raises(HttpError, match="404"):
            await reader.get_scene("a")

    run_scenario(scenario)
