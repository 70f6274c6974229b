"""The limits and the scheduler that prevent one client from starving another, without Ray."""

import asyncio
import threading
from dataclasses import replace

import pytest
from starlette.requests import Request
from starlette.responses import Response

from gevlm import Store
from gevlm.models.scene_cache import SceneCache
from serve_app import body_reader, middleware, scheduler
from serve_app.body_reader import BodyReader
from serve_app.errors import HttpError
from serve_app.limiter import ConcurrencyLimiter
from serve_app.middleware import AuthenticationConfig, RequestGuardMiddleware
from serve_app.miss_counter import ThreadMissCounter
from serve_app.scene_registry import SceneRegistry
from serve_app.scheduler import ModelScheduler
from serve_app.serialized_scene import SerializedScene


async def start_read(reader, first_chunk):
    """Return a task whose result is the body or an error status, and a function that sends the next chunk."""
    messages = asyncio.Queue()

    def send_chunk(chunk):
        messages.put_nowait({"type": "http.request", "body": chunk, "more_body": bool(chunk)})

    async def read_body_or_status():
        try:
            return await reader.read_body(Request({"type": "http", "headers": []}, messages.get))
        except HttpError as error:
            return error.status

    send_chunk(first_chunk)
    task = asyncio.create_task(read_body_or_status())
    await asyncio.sleep(0)
    return task, send_chunk


@pytest.mark.parametrize(
    ("limit", "value", "expected"),
    [("MAX_PENDING_BODIES", 2, [408, b"bbbb", b"cc"]), ("MAX_PENDING_BODY_BYTES", 6, [b"a", 408, b"cc"])],
)
def test_oldest_or_largest_pending_body_is_evicted_for_new_one(monkeypatch, limit, value, expected):
    monkeypatch.setattr(body_reader, limit, value)

    async def read_three_bodies(reader):
        reads = [await start_read(reader, chunk) for chunk in (b"a", b"bbbb", b"cc")]
        await asyncio.sleep(0)
        for _, send_chunk in reads:
            send_chunk(b"")
        return [await task for task, _ in reads]

    reader = BodyReader()
    assert [asyncio.run(read_three_bodies(reader)) for _ in range(2)] == [expected] * 2


def test_body_below_minimum_rate_times_out(monkeypatch):
    monkeypatch.setattr(body_reader, "SOCKET_TIMEOUT_SECONDS", 0.1)

    async def send_slowly():
        task, send_chunk = await start_read(BodyReader(), b"a")
        for _ in range(30):
            await asyncio.sleep(0.01)
            send_chunk(b"a")
        send_chunk(b"")
        return await task

    assert asyncio.run(send_slowly()) == 408


def test_request_ends_when_client_never_reads_response(monkeypatch):
    monkeypatch.setattr(middleware, "SOCKET_TIMEOUT_SECONDS", 0.01)
    sent_types = []

    async def send(message):
        sent_types.append(message["type"])
        await asyncio.Event().wait()

    app = RequestGuardMiddleware(Response(), AuthenticationConfig(api_key_hash=None, is_disabled=True), lambda *_: None)
    asyncio.run(asyncio.wait_for(app({"type": "http", "path": "/health"}, None, send), 30))
    assert sent_types == ["http.response.start"]


def test_limiter_queues_then_rejects_then_recovers():
    limiter, running_count = ConcurrencyLimiter(max_running=1, max_queued=1), 0

    async def get_running_count():
        nonlocal running_count
        async with limiter.acquire_slot():
            running_count += 1
            await asyncio.sleep(0)
            running_count -= 1
            return running_count + 1

    async def run_scenario():
        for _ in range(2):
            *counts, error = await asyncio.gather(*(get_running_count() for _ in range(3)), return_exceptions=True)
            assert (counts, error.status) == ([1, 1], 503)

    asyncio.run(run_scenario())


def test_batches_and_other_groups_run_during_preemptible_function_until_it_is_cancelled(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_QUANTUM_SECONDS", 0)
    model_scheduler, model_lock = ModelScheduler(lambda: None), threading.Lock()
    started, stopped, test_ended = threading.Event(), threading.Event(), threading.Event()

    def use_model():
        assert model_lock.acquire(blocking=False)
        threading.Event().wait(0.001)
        model_lock.release()
        return stopped.is_set()

    def run_endlessly():
        started.set()
        try:
            while not test_ended.is_set():
                use_model()
                model_scheduler.yield_to_scheduler()
        finally:
            stopped.set()

    async def run_scenario():
        endless_task = asyncio.create_task(model_scheduler.run_preemptible(run_endlessly, "a"))
        same_group_task = asyncio.create_task(model_scheduler.run_preemptible(use_model, "a"))
        await asyncio.to_thread(started.wait)
        assert await model_scheduler.run_batch(use_model) is False
        assert await model_scheduler.run_preemptible(use_model, "b") is False
        assert not same_group_task.done()
        endless_task.cancel()
        assert await asyncio.to_thread(stopped.wait, 20)
        await same_group_task

    try:
        asyncio.run(asyncio.wait_for(run_scenario(), 30))
    finally:
        test_ended.set()


def test_preempted_function_is_not_charged_for_cache_misses_of_other_threads():
    cache, miss_counts = SceneCache(1), {}

    def look_up_keys(keys, after_lookup=lambda: None):
        initial_count = counter.get_miss_count()
        for key in keys:
            cache.get_or_compute(key, str)
            after_lookup()
        miss_counts[keys] = counter.get_miss_count() - initial_count

    def run_batch_on_other_thread():
        thread = threading.Thread(target=look_up_keys, args=["bc"])
        thread.start()
        thread.join()

    counter = ThreadMissCounter(cache, run_batch_on_other_thread)
    look_up_keys("a", counter.yield_to_scheduler)
    assert miss_counts == {"a": 1, "bc": 2}


def test_scenes_are_read_while_store_write_blocks(tmp_path, model_bundle, office_scene, monkeypatch):
    registry, unblocked = SceneRegistry(model_bundle.metadata, str(tmp_path), "annotated"), threading.Event()

    async def run_scenario():
        await registry.put_scene("a", SerializedScene.from_scene(replace(office_scene, name="a")))
        monkeypatch.setattr(Store, "put_upload", lambda *_, **__: unblocked.wait(30))
        write_task = asyncio.create_task(
            registry.put_scene("b", SerializedScene.from_scene(replace(office_scene, name="b")))
        )
        await asyncio.sleep(0.05)
        assert (registry.get_scene("a").object_count, write_task.done()) == (15, False)
        unblocked.set()
        assert await write_task is None

    asyncio.run(run_scenario())
