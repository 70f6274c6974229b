"""Limits the spin-waiting of torch's OpenMP threads while other processes compete for the CPUs.

By default, a libgomp thread spins for milliseconds at each barrier. That is fastest on an idle machine, but otherwise
it occupies the CPU that the awaited thread needs, and every parallel operator can take a scheduler time slice.

`GOMP_SPINCOUNT` is read only when torch is imported, and a lower thread count would change floating-point results.
This module uses a rule that the libgomp manual gives under `GOMP_SPINCOUNT`: the spin count drops to 100 while there
are more OpenMP threads than CPUs. It keeps a team of blocked threads for as long as the contention lasts.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_SAMPLE_INTERVAL_SECONDS = 0.2  # the kernel reports CPU times in units of 0.01 s
_OVERLOAD_TOLERANCE_CPUS = 0.25


class _CpuSample(NamedTuple):
    wall_seconds: float
    other_process_seconds: float  # cumulative, on the CPUs that this process may use
    cpu_count: int


class SpinLimiter:
    """Thread-safe. The spin count is process-wide, so use `limit_thread_spinning`, which shares one instance."""

    def __init__(self, libgomp: ctypes.CDLL, read_cpu_sample: Callable[[], _CpuSample]) -> None:
        self._libgomp, self._read_cpu_sample = libgomp, read_cpu_sample
        self._sample: _CpuSample | None = None
        self._lock = threading.Lock()  # held during a check, and while the spin count is limited

    @property
    def is_limiting(self) -> bool:
        return self._lock.locked()

    def check_contention(self, thread_count: int) -> None:
        """Start limiting if `thread_count` threads do not fit beside the other processes."""
        if not self._lock.acquire(blocking=False):
            return
        is_sample_due = self._sample is None or time.monotonic() - self._sample.wall_seconds >= _SAMPLE_INTERVAL_SECONDS
        if is_sample_due and self._measure_contention(thread_count):
            threading.Thread(target=self._hold_team, args=(thread_count,), name="spin-limiter", daemon=True).start()
        else:
            self._lock.release()

    def _hold_team(self, thread_count: int) -> None:
        """Run a no-op parallel region. libgomp keeps its threads, blocked, until the calling thread exits."""
        try:
            self._libgomp.GOMP_parallel(self._libgomp.omp_get_thread_num, None, len(os.sched_getaffinity(0)) + 1, 0)
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
            while self._measure_contention(thread_count):
                time.sleep(_SAMPLE_INTERVAL_SECONDS)
        finally:
            self._lock.release()

    def _measure_contention(self, thread_count: int) -> bool:
        """Return whether the CPUs were contended since the previous sample, or True if there is none."""
        start, self._sample = self._sample, self._read_cpu_sample()
        if start is None:
            return True
        end = self._sample
        other_load = (end.other_process_seconds - start.other_process_seconds) / (end.wall_seconds - start.wall_seconds)
        return other_load + thread_count > end.cpu_count + _OVERLOAD_TOLERANCE_CPUS


def limit_thread_spinning() -> None:
    """Call this before each unit of torch work. It has no effect with one thread, or if torch does not use libgomp."""
    if (thread_count := torch.get_num_threads()) > 1 and (limiter := _get_limiter()):
        limiter.check_contention(thread_count)


@cache
def _get_limiter() -> SpinLimiter | None:
    try:  # symbol lookup includes a library's dependencies, so this finds the copy of libgomp that torch uses
        library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    except OSError:
        return None
    return SpinLimiter(library, _read_cpu_sample) if hasattr(library, "GOMP_parallel") else None


def _read_cpu_sample() -> _CpuSample:
    allowed_cpus = os.sched_getaffinity(0)
    cpu_times = [times for cpu, times in enumerate(psutil.cpu_times(percpu=True)) if cpu in allowed_cpus]
    busy_seconds = sum(times.user + times.nice + times.system for times in cpu_times)
    return _CpuSample(time.monotonic(), busy_seconds - time.process_time(), len(allowed_cpus))
