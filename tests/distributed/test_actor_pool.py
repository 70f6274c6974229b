"""Ray Data actor pools and the progress queue, in a local session."""

import asyncio
import os
import signal
from functools import partial

import pytest
import ray

from gevlm.distributed.actor_pool import get_async_pool_options, get_model_pool_options, map_with_actors, map_with_tasks
from gevlm.distributed.progress_queue import open_progress_queue
from gevlm.distributed.session import open_ray_session
from gevlm.errors import GevlmError, InputError, Option


@pytest.fixture(scope="module", autouse=True)
def ray_session():
    """Workers cannot import a test module, so the tests define their functions and classes locally."""
    with open_ray_session():
        yield


def format_cli_option(option):
    return f"--{option.name}"


def test_tasks_return_all_results_and_reraise_errors_with_their_options():
    def scale_value(value, factor):
        if value < 0:
            raise InputError("is negative", field="value", hint=["set ", Option("units")])
        return value * factor

    assert sorted(map_with_tasks(partial(scale_value, factor=2), [1, 2, 3], name="test")) == [2, 4, 6]
    with pytest.raises(GevlmError) as raised:
        list(map_with_tasks(partial(scale_value, factor=2), [1, -1], name="test"))
    assert raised.value.format_message(format_cli_option) == "--value: is negative; set --units"


def test_model_actor_constructs_its_worker_once_and_reraises_constructor_errors(tmp_path):
    class CallCounter:
        def __init__(self, path):
            self.call_count = int(path.read_text())

        def __call__(self, item):
            self.call_count += 1
            return self.call_count

    path, pool_options = tmp_path / "initial_count", get_model_pool_options(1, 3)
    with pytest.raises(GevlmError, match=r"^\[Errno 2\] No such file .*initial_count'$"):
        list(map_with_actors(CallCounter, (path,), "abc", name="test", pool_options=pool_options))
    path.write_text("10")
    assert sorted(map_with_actors(CallCounter, (path,), "abc", name="test", pool_options=pool_options)) == [11, 12, 13]


@pytest.mark.cluster
def test_killed_model_actor_is_restarted_a_limited_number_of_times(tmp_path):
    class CrashingWorker:
        def __init__(self, crash_count):
            self.crash_count = crash_count

        def __call__(self, directory):
            directory.mkdir(exist_ok=True)
            if len(list(directory.iterdir())) < self.crash_count:
                (directory / str(os.getpid())).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return "done"

    options = {"name": "test", "pool_options": get_model_pool_options(1, 1)}
    assert list(map_with_actors(CrashingWorker, (1,), [tmp_path / "once"], **options)) == ["done"]
    with pytest.raises(GevlmError, match="crashed or was killed 5 times"):
        list(map_with_actors(CrashingWorker, (100,), [tmp_path / "always"], **options))
    assert len(list((tmp_path / "always").iterdir())) == 5


def test_async_actor_processes_preprocessed_items_concurrently(tmp_path):
    class BarrierWorker:
        def __init__(self, party_count):
            self.barrier = asyncio.Barrier(party_count)

        async def __call__(self, item):
            await asyncio.wait_for(self.barrier.wait(), 120)
            return item + 1

    def read_size(path):
        return path.stat().st_size

    options = {"name": "test", "pool_options": get_async_pool_options(1, 2)}
    assert sorted(map_with_actors(BarrierWorker, (2,), [-1, -2], preprocess=abs, **options)) == [2, 3]
    with pytest.raises(GevlmError, match="No such file"):
        list(map_with_actors(BarrierWorker, (1,), [tmp_path / "missing"], preprocess=read_size, **options))


@pytest.mark.parametrize(("worker_count", "expected"), [(0, "--workers must be at least 1"), (9999, "provide only")])
def test_invalid_worker_count_is_rejected(worker_count, expected):
    with pytest.raises(InputError) as raised:
        get_model_pool_options(worker_count, 10)
    assert expected in raised.value.format_message(format_cli_option)


def test_progress_queue_delivers_all_items_in_order_before_it_closes():
    @ray.remote(num_cpus=0)
    def write_items(writer):
        for index in range(50):
            writer.put(index, wait=index == 49)

    received_items = []
    with open_progress_queue(received_items.append) as writer:
        ray.get(write_items.remote(writer))
    assert received_items == list(range(50))
