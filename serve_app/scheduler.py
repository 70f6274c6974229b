"""Time-slice one model between batches of short queries and long queries about large scenes."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from weakref import WeakValueDictionary

from serve_app.limits import MAX_LARGE_SCENE_QUERIES

MAX_QUANTUM_SECONDS = 0.2


class _FifoLock:
    """A fair lock. `threading.Lock` lets the releasing thread reacquire it ahead of waiting threads."""

    def __init__(self) -> None:
        self._condition, self._thread_ids = threading.Condition(), deque[int]()

    def __enter__(self) -> None:
        with self._condition:
            self._thread_ids.append(thread_id := threading.get_ident())
            self._condition.wait_for(lambda: self._thread_ids[0] == thread_id)

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._thread_ids.popleft()
            self._condition.notify_all()


class ModelScheduler:
    """Runs one function at a time, off the event loop.

    A batch runs to completion. A preemptible function runs on a dedicated thread, which can be suspended in
    `yield_to_scheduler`. A time slice is its work between two such calls. Batches alternate with quanta, which
    preemptible functions share round-robin. A quantum is one or more slices, and ends at the first slice boundary
    after `min(time spent waiting for _model_lock, MAX_QUANTUM_SECONDS)`.
    """

    def __init__(self, initialize_thread: Callable[[], None]) -> None:
        self._batch_executor = ThreadPoolExecutor(1, initializer=initialize_thread)
        self._preemptible_executor = ThreadPoolExecutor(MAX_LARGE_SCENE_QUERIES, initializer=initialize_thread)
        self._model_lock = _FifoLock()
        self._preemptible_lock = _FifoLock()  # acquired first, so that a batch waits for at most one quantum
        self._group_locks = WeakValueDictionary[Hashable, asyncio.Lock]()
        self._thread_state = threading.local()

    async def run_batch[Result](self, function: Callable[[], Result]) -> Result:
        def run_with_lock() -> Result:
            with self._model_lock:
                return function()

        return await asyncio.wrap_future(self._batch_executor.submit(run_with_lock))

    async def run_preemptible[Result](self, function: Callable[[], Result], group: Hashable) -> Result:
        """Run `function` after earlier functions of `group`. Cancellation stops it at the end of its current slice."""
        cancelled = threading.Event()

        def run_in_slices() -> Result:
            with contextlib.closing(self._schedule_slices(cancelled)) as slices:
                self._thread_state.slices = slices
                next(slices)
                return function()

        async with self._group_locks.setdefault(group, asyncio.Lock()):
            try:
                return await asyncio.wrap_future(self._preemptible_executor.submit(run_in_slices))
            finally:
                cancelled.set()

    def yield_to_scheduler(self) -> None:
        """Yield the model to waiting work. Do nothing unless the calling thread is preemptible."""
        if slices := getattr(self._thread_state, "slices", None):
            next(slices)

    def _schedule_slices(self, cancelled: threading.Event) -> Generator[None]:
        """Yield once per slice, with both locks held."""
        while True:
            with self._preemptible_lock:
                request_time = time.monotonic()
                with self._model_lock:
                    if cancelled.is_set():
                        raise CancelledError
                    # Hold `_model_lock` for as long as this thread waited for it, to avoid starvation.
                    now = time.monotonic()
                    quantum_end = now + min(now - request_time, MAX_QUANTUM_SECONDS)
                    yield
                    while time.monotonic() < quantum_end and not cancelled.is_set():
                        yield
