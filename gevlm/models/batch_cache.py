"""A thread-safe LRU cache that computes its missing entries in batches."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from cachetools import LRUCache


class BatchCache:
    """Holds entries whose `get_size` sums to at most `max_size`. No lock is held while an entry is computed."""

    def __init__(self, max_size: float, get_size: Callable[[Any], int] = lambda _: 1) -> None:
        self._entries: LRUCache[Hashable, Any] = LRUCache(max_size, get_size)
        self._lock = threading.Lock()
        self.miss_count = 0

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        return self.get_or_compute_many([key], lambda _: [compute()])[0]

    def get_or_compute_many[K: Hashable, T](self, keys: Sequence[K], compute: Callable[[list[K]], list[T]]) -> list[T]:
        """Return the entry of each of `keys`. `compute` is called at most once, with the distinct missing keys."""
        with self._lock:
            entries = {key: self._entries[key] for key in keys if key in self._entries}
        if missing_keys := [key for key in dict.fromkeys(keys) if key not in entries]:
            for key, entry in zip(missing_keys, compute(missing_keys), strict=True):
                entries[key] = entry
                with self._lock, contextlib.suppress(ValueError):  # raised for an entry larger than the whole cache
                    self.miss_count += 1
                    self._entries[key] = entry
        return [entries[key] for key in keys]
