"""Attribute scene cache misses to the threads that share one model."""

import threading
from collections.abc import Callable

from gevlm.models.scene_cache import SceneCache


class ThreadMissCounter(threading.local):
    """Excludes the misses of other threads, which use the model only while this one is in `yield_to_scheduler`."""

    def __init__(self, cache: SceneCache, yield_to_scheduler: Callable[[], None]) -> None:
        self._cache, self._yield_to_scheduler = cache, yield_to_scheduler
        self._excluded_count = 0

    def get_miss_count(self) -> int:
        """Return a count whose increase, while the calling thread runs one function, is that function's misses."""
        return self._cache.miss_count - self._excluded_count

    def yield_to_scheduler(self) -> None:
        initial_count = self._cache.miss_count
        self._yield_to_scheduler()
        self._excluded_count += self._cache.miss_count - initial_count
