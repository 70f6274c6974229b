"""Weak supervision of landmarks, from the labels that a description mentions."""

import re
from collections.abc import Sequence
from functools import lru_cache

from gevlm.text.mentions import MentionIndex, make_name_key
from gevlm.text.synonyms import LABEL_ALIASES

# These are too generic, or too often a verb or an adjective, to identify a landmark.
_AMBIGUOUS_NAMES = {"object", "floor", "ceiling", "light", "seat", "stand", "board", "wall"}


class LandmarkFinder:
    """Find the candidate landmarks of descriptions of one scene."""

    def __init__(self, normalized_labels: Sequence[str]) -> None:
        self._mention_index = MentionIndex(enumerate(map(_get_landmark_keys, normalized_labels)))

    def find_landmark_groups(self, text: str, target_index: int | None) -> list[set[int]]:
        """Return the object indices of each name in `text`, skipping groups with the target or an earlier object."""
        groups: list[set[int]] = []
        for mention in self._mention_index.find_mentions(re.findall(r"[a-z]+", text.lower())):
            group = set(mention.object_indices)
            if target_index not in group and all(map(group.isdisjoint, groups)):
                groups.append(group)
        return groups


@lru_cache(maxsize=8192)
def _get_landmark_keys(label: str) -> frozenset[str]:
    names = (label, label.rsplit(" ", 1)[-1], *LABEL_ALIASES.get(label, ()))
    return frozenset(make_name_key(name) for name in names if name not in _AMBIGUOUS_NAMES)
