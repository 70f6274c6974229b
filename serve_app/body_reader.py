"""Read request bodies under limits on size, duration and total memory."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from serve_app.errors import HttpError
from serve_app.limits import (
    MAX_BODY_BYTES,
    MAX_PENDING_BODIES,
    MAX_PENDING_BODY_BYTES,
    MIN_BODY_BYTES_PER_SECOND,
    SOCKET_TIMEOUT_SECONDS,
)


class BodyReader:
    """Bounds the number and total size of incomplete bodies, which count toward `max_ongoing_requests`.

    At either limit an existing read is evicted. Rejecting the new one would let stalled clients block all others.
    """

    def __init__(self) -> None:
        self._pending_sizes: dict[asyncio.Timeout, int] = {}  # bytes received by each read, oldest first
        self._pending_bytes = 0

    async def read_body(self, request: Request) -> bytes:
        _validate_body_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(SOCKET_TIMEOUT_SECONDS) as timeout:
                self._pending_sizes[timeout] = 0
                try:
                    return await self._read_chunks(request, timeout)
                finally:
                    self._pending_bytes -= self._pending_sizes.pop(timeout, 0)
        except ClientDisconnect:
            raise HttpError(400, "the client disconnected before the body was complete") from None
        except TimeoutError:
            raise HttpError(408, "timed out reading the body; retry the request") from None

    async def _read_chunks(self, request: Request, timeout: asyncio.Timeout) -> bytes:
        get_time, body = asyncio.get_running_loop().time, bytearray()
        start_time = get_time()
        self._evict_excess_reads()
        async for chunk in request.stream():
            body += chunk
            _validate_body_size(len(body))
            if timeout in self._pending_sizes and not timeout.expired():
                self._pending_sizes[timeout] = len(body)
                self._pending_bytes += len(chunk)
                # The timeout applies both to inactivity and to lag behind the minimum transfer rate.
                time_at_min_rate = start_time + len(body) / MIN_BODY_BYTES_PER_SECOND
                timeout.reschedule(min(get_time(), time_at_min_rate) + SOCKET_TIMEOUT_SECONDS)
                self._evict_excess_reads()
        return bytes(body)

    def _evict_excess_reads(self) -> None:
        if len(self._pending_sizes) > MAX_PENDING_BODIES:
            self._evict_read(next(iter(self._pending_sizes)))
        while self._pending_bytes > MAX_PENDING_BODY_BYTES:
            self._evict_read(max(self._pending_sizes, key=self._pending_sizes.__getitem__))

    def _evict_read(self, timeout: asyncio.Timeout) -> None:
        self._pending_bytes -= self._pending_sizes.pop(timeout)
        if not timeout.expired():
            timeout.reschedule(0)


def _validate_body_size(byte_count: int) -> None:
    """Raise a 413 error if `byte_count` exceeds `MAX_BODY_BYTES`.

    FastAPI's `max_body_size` cannot replace this. It responds in plain text instead of `{"error": ...}`, and from
    outside `RequestGuardMiddleware`, so its 413 would replace a 401 and would not be counted in the metrics.
    """
    if byte_count > MAX_BODY_BYTES:
        raise HttpError(413, f"the body exceeds the limit of {MAX_BODY_BYTES:,} bytes")
