"""Lease-based coherence between the scene registry and each ingress replica's copies of its scenes.

An ingress replica uses its copies only while it holds a lease, which it renews by long polling. Before the registry
confirms that a scene was replaced or deleted, every lease holder has discarded its copies, or its lease has expired.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Hashable
from typing import NamedTuple

from cachetools import LRUCache

from serve_app.errors import HttpError
from serve_app.serialized_scene import SerializedScene

LEASE_SECONDS = 5.0  # also the longest time for which a dead ingress replica can delay a write
POLL_TIMEOUT_SECONDS = 2.0  # under half of `LEASE_SECONDS`, because a lease starts when its poll does
_MAX_CACHE_BYTES = 64_000_000
_RETRY_DELAY_SECONDS = 0.2


class _Lease(NamedTuple):
    version: str | None  # of the holder's copies
    expiry_time: float


class LeaseTable:
    """The registry's side of the protocol."""

    def __init__(self) -> None:
        self._version = uuid.uuid4().hex  # not a counter, which would repeat after the registry restarts
        self._leases: dict[str, _Lease] = {}
        self._condition = asyncio.Condition()

    async def renew_lease(self, holder_id: str, version: str | None) -> str:
        """Return the current version as soon as it differs from `version`, or after `POLL_TIMEOUT_SECONDS`."""
        now = time.monotonic()
        self._leases = {key: lease for key, lease in self._leases.items() if lease.expiry_time > now}
        self._leases[holder_id] = _Lease(version, now + LEASE_SECONDS)
        await self._notify_and_wait_until(lambda: self._version != version, POLL_TIMEOUT_SECONDS)
        return self._version

    async def invalidate_copies(self) -> None:
        """Start a new version, and wait until no holder can use an older one. Calls must not overlap."""
        self._version = uuid.uuid4().hex

        async def wait_for_holder(holder_id: str, expiry_time: float) -> None:
            await self._notify_and_wait_until(
                lambda: holder_id not in self._leases or self._leases[holder_id].version == self._version,
                expiry_time - time.monotonic(),
            )

        await asyncio.gather(*(wait_for_holder(key, lease.expiry_time) for key, lease in self._leases.items()))

    async def _notify_and_wait_until(self, predicate: Callable[[], bool], timeout_seconds: float) -> None:
        async with self._condition:
            self._condition.notify_all()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self._condition.wait_for(predicate)


class LeasedCache:
    """An ingress replica's side of the protocol. `renew_lease` calls `LeaseTable.renew_lease`."""

    def __init__(self, renew_lease: Callable[[str, str | None], Awaitable[str]]) -> None:
        self._renew_lease = renew_lease
        self._entries = self._create_entries()
        self._expiry_time = 0.0
        self._renewal_task: asyncio.Task[None] | None = None

    def get_entry(self, key: Hashable) -> SerializedScene | None:
        return self._entries.get(key) if time.monotonic() < self._expiry_time else None

    async def fill_entry(self, key: Hashable, fetch: Callable[[], Awaitable[SerializedScene]]) -> SerializedScene:
        """Return the result of `fetch`, and cache it unless the version changes before it arrives."""
        self._renewal_task = self._renewal_task or asyncio.create_task(self._renew_forever())
        entries = self._entries
        value = await fetch()
        with contextlib.suppress(ValueError):  # raised for a value larger than the whole cache
            entries[key] = value
        return value

    async def _renew_forever(self) -> None:
        holder_id, version = uuid.uuid4().hex, None
        while True:
            start_time = time.monotonic()
            try:
                current_version = await self._renew_lease(holder_id, version)
            except HttpError:
                self._expiry_time = 0  # the registry's replacement has no record of the lease
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
                continue
            if current_version != version:
                version, self._entries = current_version, self._create_entries()
            self._expiry_time = start_time + LEASE_SECONDS

    def _create_entries(self) -> LRUCache[Hashable, SerializedScene]:
        return LRUCache(_MAX_CACHE_BYTES, lambda value: len(value.content))
