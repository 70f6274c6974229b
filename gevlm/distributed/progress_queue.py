"""Progress reports from Ray workers to a callback on the driver.

`ray.train.report` is unsuitable for frequent reports, because it is a barrier across all workers.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from ray.exceptions import RayError
from ray.util.queue import Queue

_POLL_INTERVAL_SECONDS = 1
_DRAIN_TIMEOUT_SECONDS = 10


class ProgressWriter:
    """The producer's end of the queue. It is picklable until the first `put`."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    @cached_property
    def _executor(self) -> ThreadPoolExecutor:
        """`Queue.put` blocks for a round trip to the queue's actor. A single thread preserves the order of items."""
        return ThreadPoolExecutor(1)

    def put(self, item: Any, wait: bool = False) -> None:
        """Enqueue `item` in the background. With `wait`, return only after it and all earlier items are enqueued."""
        future = self._executor.submit(self._queue.put, item)
        if wait:
            future.result()


@contextmanager
def open_progress_queue(callback: Callable[[Any], None]) -> Iterator[ProgressWriter]:
    """Yield a writer, and call `callback` with its items in order, on a background thread. Drain the queue on exit."""
    queue, closed = Queue(actor_options={"num_cpus": 0}), threading.Event()

    def consume_items() -> None:
        is_last_poll = False
        while not is_last_poll:
            is_last_poll = closed.wait(_POLL_INTERVAL_SECONDS)
            try:
                items = queue.get_nowait_batch(queue.size())
            except RayError:
                return  # Ray is shutting down, and the caller receives the cause from its own Ray calls
            for item in items:
                callback(item)

    consumer = threading.Thread(target=consume_items, daemon=True)
    consumer.start()
    try:
        yield ProgressWriter(queue)
    finally:
        closed.set()
        consumer.join(timeout=_DRAIN_TIMEOUT_SECONDS)
