"""The names that a model knows for certain, which correct the matcher's logits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from gevlm.text.labels import pluralize_noun

_LITERAL_LOGIT = 20.0  # above any logit of the matcher
_SYNONYM_BONUS = 4.0
_OTHER_TYPE_PENALTY = 2.0


class Lexicon:
    """All names are normalized phrases.

    Args:
        synonym_sets: The names of each object type.
        hypernyms: For the first name of a type, its more general names.
        learned_names: For a phrase of the user's sentences, the labels that it means.
    """

    def __init__(
        self,
        synonym_sets: Sequence[Sequence[str]] = (),
        hypernyms: Mapping[str, Iterable[str]] | None = None,
        learned_names: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        self._types_by_key, self._subtypes_by_key = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
        for type_index, names in enumerate(synonym_sets):
            for name in names:
                self._types_by_key[make_phrase_key(name)].add(type_index)
            for name in (hypernyms or {}).get(names[0], ()):
                self._subtypes_by_key[make_phrase_key(name)].add(type_index)
        self._learned_keys = defaultdict[str, set[str]](set)
        for phrase, labels in (learned_names or {}).items():
            self._learned_keys[make_phrase_key(phrase)].update(map(make_phrase_key, labels))

    def has_name(self, name: str) -> bool:
        return make_phrase_key(name) in self._types_by_key

    def correct_logits(
        self, phrase: str, name_keys: Sequence[str], logits: Float[np.ndarray, " names"]
    ) -> Float[np.ndarray, " names"]:
        """Raise the logit of a synonym, and lower that of a name which is known to be of another type."""
        key, corrected = make_phrase_key(phrase), logits.copy()
        types, subtypes = self._types_by_key.get(key, set()), self._subtypes_by_key.get(key, set())
        # An unknown compound, such as "leather chair", usually refers to its last words.
        words = phrase.split()
        head_keys = [] if types else [make_phrase_key(" ".join(words[start:])) for start in range(1, len(words))]
        for index, name_key in enumerate(name_keys):
            name_types = self._types_by_key.get(name_key, set())
            if name_key == key or name_key in self._learned_keys.get(key, ()):
                corrected[index] = _LITERAL_LOGIT
            elif types & name_types or name_key in head_keys:
                corrected[index] += _SYNONYM_BONUS
            elif (
                types
                and name_types
                and not (subtypes & name_types or types & self._subtypes_by_key.get(name_key, set()))
            ):
                corrected[index] -= _OTHER_TYPE_PENALTY
        return corrected


def make_phrase_key(phrase: str) -> str:
    """Return a key that is the same for the singular and the plural, and with or without spaces."""
    return pluralize_noun(phrase).replace(" ", "")
