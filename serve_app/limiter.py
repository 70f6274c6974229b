"""A concurrency limit with a bounded queue."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from serve_app.errors import OVERLOADED_MESSAGE, HttpError


class ConcurrencyLimiter:
    """Each type of expensive request has a separate limiter, so that a backlog of one type delays no other."""

    def __init__(self, max_running: int, max_queued: int) -> None:
        self._semaphore = asyncio.Semaphore(max_running)
        self._remaining_capacity = max_running + max_queued

    @contextlib.asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[None]:
        """Wait for a slot, or raise a 503 error if the queue is full."""
        if not self._remaining_capacity:
            raise HttpError(503, OVERLOADED_MESSAGE)
        self._remaining_capacity -= 1
        try:
            async with self._semaphore:
                yield
        finally:
            self._remaining_capacity += 1
