"""The objects that a text mentions, found by string matching against their labels and synonyms."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from gevlm.data.scene import Scene
from gevlm.text.labels import STRUCTURAL_LABELS
from gevlm.text.mentions import MentionIndex, split_words

_QUANTIFIERS = frozenset({"all", "every", "each", "both"})

type ObjectIndices = Int[np.ndarray, " indices"]


@dataclass(frozen=True, kw_only=True)
class MentionedObjects:
    groups: list[ObjectIndices]  # for each distinct name in the text, the objects that have that name
    may_be_plural: bool  # the first noun phrase has a quantifier or ends in "s"

    def count_missing_groups(self, object_indices: ObjectIndices) -> int:
        """Return the number of `groups` that have no member in `object_indices`."""
        return sum(not np.isin(group, object_indices).any() for group in self.groups)


def find_mentioned_objects(scene: Scene, text: str) -> MentionedObjects:
    """Match `text` against the labels of `scene`. Structural labels count only if the text mentions no other."""
    words = split_words(text)
    indices_by_label = defaultdict[str, list[int]](list)
    for index, label in enumerate(scene.labels):
        indices_by_label[label].append(index)
    label_groups = list(indices_by_label.values())
    mentions = MentionIndex.from_labels(list(indices_by_label)).find_mentions(words)  # indexes each label only once
    mentions = [mention for mention in mentions if mention.key not in STRUCTURAL_LABELS] or mentions
    label_indices_by_key = {mention.key: mention.object_indices for mention in mentions}
    first_phrase = words[: mentions[0].end] if mentions else words
    has_plural_noun = bool(mentions) and first_phrase[-1].endswith("s")
    return MentionedObjects(
        groups=[
            np.concatenate([label_groups[index] for index in label_indices])
            for label_indices in label_indices_by_key.values()
        ],
        may_be_plural=has_plural_noun or not _QUANTIFIERS.isdisjoint(first_phrase),
    )
