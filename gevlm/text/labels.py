"""Normalization, comparison and aliases of object labels."""

import re
import unicodedata
from functools import lru_cache

from gevlm.text.synonyms import CANONICAL_LABELS, LABEL_ALIASES

STRUCTURAL_LABELS = frozenset({"wall", "floor", "ceiling"})
# These are their own canonical labels: "shower wall" must not be reduced to "wall".
_KNOWN_LABELS = {
    *CANONICAL_LABELS.values(),
    *("paper towel", "shower wall", "shower floor", "shower door", "cabinet door"),
}


@lru_cache(maxsize=8192)
def normalize_label(label: str) -> str:
    """Convert `label` to lowercase words without an instance suffix: `Trash_Can_01` becomes `trash can`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", unicodedata.normalize("NFKC", label)).lower()
    return " ".join((spaced.rstrip("0123456789 .-#()\0") or spaced).split()) or "object"


def is_same_category(label: str, other_label: str) -> bool:
    """Return whether two normalized labels share a name, as `chair` and `office chair` do."""
    return not _get_singular_names(label).isdisjoint(_get_singular_names(other_label))


def pluralize_noun(noun: str) -> str:
    """Return the English plural of `noun`, or `noun` itself if it is already plural."""
    if noun.endswith("s") and not noun.endswith("ss"):
        return noun
    return re.sub(r"(?<=el)fs$", "ves", f"{noun}es" if noun.endswith(("x", "ch", "sh", "ss")) else f"{noun}s")


def get_canonical_label(label: str) -> str:
    """Map the longest known suffix of a normalized `label` to its ScanNet label: `corner sofa` becomes `couch`."""
    words = label.split()
    for suffix in (" ".join(words[start:]) for start in range(len(words))):
        if suffix in CANONICAL_LABELS or suffix in LABEL_ALIASES or suffix in _KNOWN_LABELS:
            return CANONICAL_LABELS.get(suffix, suffix)
    return label


@lru_cache(maxsize=8192)
def get_label_aliases(label: str) -> tuple[str, ...]:
    """Return the canonical label, the normalized `label` itself, and then its other names in sorted order."""
    canonical_label, head_noun = get_canonical_label(label), label.rsplit(" ", 1)[-1]
    aliases = [pluralize_noun(label)]  # the plural may share no token with the singular
    aliases += [name for name, target in CANONICAL_LABELS.items() if target == canonical_label and " " not in name]
    if canonical_label in LABEL_ALIASES:
        aliases += LABEL_ALIASES[canonical_label]
    else:
        aliases += [known_label for known_label, names in LABEL_ALIASES.items() if label in names]
        aliases.append(head_noun)
    return (canonical_label, label, *sorted(set(aliases) - {canonical_label, label}))


@lru_cache(maxsize=8192)
def _get_singular_names(label: str) -> frozenset[str]:
    return frozenset(name.removesuffix("s") for name in (label, *LABEL_ALIASES.get(label, ())))
