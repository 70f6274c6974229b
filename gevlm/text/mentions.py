"""Dictionary matching of object names in text, insensitive to number and to spaces within a name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from gevlm.text.labels import get_label_aliases, normalize_label


@dataclass(frozen=True, kw_only=True)
class LabelMention:
    """A name that spans `words[start:end]`, and the objects that have this name."""

    key: str
    start: int
    end: int
    object_indices: tuple[int, ...]


class MentionIndex:
    """An inverted index from name keys (see `make_name_key`) to objects.

    Args:
        object_keys: Pairs of an object index and its name keys. `LabelMention.object_indices` keeps this order.
        extra_keys: Keys that are matched even if no object has them.
    """

    def __init__(self, object_keys: Iterable[tuple[int, Iterable[str]]], extra_keys: Iterable[str] = ()) -> None:
        self._indices_by_key: dict[str, list[int]] = {key: [] for key in extra_keys}
        for object_index, keys in object_keys:
            for key in keys:
                self._indices_by_key.setdefault(key, []).append(object_index)

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> Self:
        """Index each object under all aliases of its raw label. Objects with equal labels are adjacent in a match."""
        indices_by_label = defaultdict[str, list[int]](list)
        for object_index, label in enumerate(labels):
            indices_by_label[label].append(object_index)
        return cls(
            (object_index, get_label_keys(normalize_label(label)))
            for label, object_indices in indices_by_label.items()
            for object_index in object_indices
        )

    def find_mentions(self, words: Sequence[str], max_name_words: int = 3) -> list[LabelMention]:
        """Return the non-overlapping mentions in the lowercase `words`, by greedy longest match from the left."""
        mentions, start = [], 0
        while start < len(words):
            for end in range(min(start + max_name_words, len(words)), start, -1):
                if (key := make_name_key("".join(words[start:end]))) in self._indices_by_key:
                    object_indices = tuple(self._indices_by_key[key])
                    mentions.append(LabelMention(key=key, start=start, end=end, object_indices=object_indices))
                    break
            start = end  # without a match, the loop ends at start + 1
        return mentions


def make_name_key(name: str) -> str:
    """Return the stem by which `name` is matched: `book shelf`, `bookshelf` and `bookshelves` have one key."""
    return name.replace(" ", "").replace("shelves", "shelf").removesuffix("s").removesuffix("e")


def split_words(text: str) -> list[str]:
    """Return the lowercase runs of Unicode letters and digits in `text`."""
    return re.findall(r"[^\W_]+", text.lower())


@lru_cache(maxsize=8192)
def get_label_keys(normalized_label: str) -> frozenset[str]:
    """Return the name keys of all aliases of `normalized_label`."""
    return frozenset(make_name_key("".join(split_words(alias))) for alias in get_label_aliases(normalized_label))
