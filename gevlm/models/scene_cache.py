"""A memory-bounded LRU cache of encoded scenes."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

from gevlm.data.scene import Scene
from gevlm.models.batch_cache import BatchCache

_ENTRY_OVERHEAD_BYTES = 64_000  # an upper estimate for an entry's labels, ids and Python objects


class SceneCache(BatchCache):
    """A cache for one model, so keys need not identify the model."""

    def __init__(self, max_size_mb: float) -> None:
        super().__init__(1e6 * max_size_mb, _estimate_entry_bytes)

    @property
    def size_bytes(self) -> int:
        return int(self._entries.currsize)


def group_indices_by_content(scenes: Sequence[Scene]) -> dict[bytes, list[int]]:
    """Return the indices into `scenes` for each distinct content key."""
    content_keys = {scene: scene.compute_cache_key() for scene in set(scenes)}
    indices_by_key: dict[bytes, list[int]] = {}
    for index, scene in enumerate(scenes):
        indices_by_key.setdefault(content_keys[scene], []).append(index)
    return indices_by_key


def _estimate_entry_bytes(entry: Any) -> int:
    return _ENTRY_OVERHEAD_BYTES + _count_array_bytes(entry)


def _count_array_bytes(value: Any) -> int:
    """Sum the sizes of the arrays and tensors in nested tuples, lists and dataclasses."""
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    children = value if isinstance(value, (tuple, list)) else vars(value).values() if is_dataclass(value) else ()
    return sum(_count_array_bytes(child) for child in children if not isinstance(child, (str, int, dict)))
