import os
import sys
import time
from itertools import count

import psutil
import pytest
import torch

from gevlm import thread_spinning
from gevlm.thread_spinning import SpinLimiter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch uses libgomp only on Linux")
CPU_COUNT = 4


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


class SimulatedMachine:
    """Each sample advances the clock by one second, during which other processes use `other_load` CPUs."""

    def __init__(self):
        self.other_load, self._other_seconds, self._clock = 0.0, 0.0, count(-1e9)

    def read_cpu_sample(self):
        self._other_seconds += self.other_load
        return thread_spinning._CpuSample(next(self._clock), self._other_seconds, CPU_COUNT)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(thread_spinning, "_SAMPLE_INTERVAL_SECONDS", 0.005)
    return SimulatedMachine()


@pytest.fixture
def limiter(machine):
    limiter = SpinLimiter(thread_spinning._get_limiter()._libgomp, machine.read_cpu_sample)
    limiter.check_contention(1)  # the first check assumes contention
    wait_until(lambda: not limiter.is_limiting)
    yield limiter
    machine.other_load = 0


@pytest.mark.parametrize(("thread_count", "other_load"), [(4, 0.1), (2, 2)])
def test_spinning_is_not_limited_if_the_threads_fit(limiter, machine, thread_count, other_load):
    machine.other_load = other_load
    limiter.check_contention(thread_count)
    assert not limiter.is_limiting


def test_openmp_has_more_threads_than_cpus_until_contention_ends(limiter, machine):
    initial_ids, torch_thread_count, machine.other_load = list_thread_ids(), torch.get_num_threads(), 1
    limiter.check_contention(CPU_COUNT)
    wait_until(lambda: len(list_thread_ids() - initial_ids) > len(os.sched_getaffinity(0)))
    assert limiter.is_limiting
    assert torch.get_num_threads() == torch_thread_count

    machine.other_load = 0
    wait_until(lambda: not limiter.is_limiting and list_thread_ids() <= initial_ids)
