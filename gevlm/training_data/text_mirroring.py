"""Left/right rewriting of text for a mirrored scene. Mirrored packs omit any text that cannot be rewritten safely."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from gevlm.data.example import USER_TEXT_SUBSET, Example
from gevlm.text.labels import normalize_label
from gevlm.text.mirror_invariant_words import MIRROR_INVARIANT_WORDS
from gevlm.text.synonyms import CANONICAL_LABELS, LABEL_ALIASES

# The limit for a public dataset's text, whose unknown words are rare nouns. For a user's text the limit is 0.
_MAX_UNKNOWN_FRACTION = 0.4
_TOKEN = re.compile(r"[^\W_]+|[.,;:?!]")
_SIDE = re.compile(r"(left|right)(most|hand|side|wards?)?")
_OPPOSITE = {"left": "right", "right": "left"}
_OTHER_CHIRAL_TERM = re.compile(
    r"o\W*clock|clock\W*wise|\d:\d\d|°|\b(my|your) (\d+|one|two|three|four|five|six|seven|eight|nine|ten|eleven)\b"
    r"|\b(north|south|east|west)|\b(port|starboard|degrees?|axis|[lr]hs|r|l(?!\W*shape))\b|\bright.side.up\b"
)
_MISSPELLED_SIDE = re.compile(r"^(?!leftover)(le?f|letf|lfet|rig[hjt]|rg?ht|rihg)|(left|(?<![bf])(?<!up)right)$")
_OBJECT_WORDS = frozenset(
    " ".join(
        [*CANONICAL_LABELS, *CANONICAL_LABELS.values(), *LABEL_ALIASES, *map(" ".join, LABEL_ALIASES.values())]
    ).split()
)

# The words around "left" and "right" distinguish a side from "right next to", "the right size" and "left open".
_BEFORE_SIDE = re.compile(
    r"the|my|your|its|our|their|his|her|to|from|on|far|f[au]rthe(r|st)|very|immediate|direct|upper|lower|turn(ing)?"
)
_APOSTROPHE_S = "s"  # `_TOKEN` splits "it's" and "desk's" at the apostrophe
_OFTEN_BEFORE_SIDE = re.compile(r"|[.:;]|an?|s|or|top|bottom|back|front|middle|cent(er|re)|facing|look|go|head|most")
_AFTER_SIDE = re.compile(r"of|sides?|hand|most|corner|wall|end|edge|or")
_AFTER_INTENSIFIER = re.compile(
    r"next|above|below|under(neath)?|beneath|besides?|by|behind|in(side|to|front)?|near|against|on(to)?|at|across|over"
    r"|up|down|between|before|after|past|out(side)?|opposite|around|along|within|there|here|now|away|where|when|as"
)
_AFTER_OTHER_SENSE = re.compile(r"angled?s?|size|height|length|way|answer|choice|colou?r|amount|time|place|spot")


class TextMirror:
    """Mirrors the texts of one scene, whose object `labels` extend the known vocabulary."""

    def __init__(self, labels: Iterable[str]) -> None:
        self._label_words = frozenset(word for label in set(labels) for word in _TOKEN.findall(normalize_label(label)))

    def mirror_example(self, example: Example) -> Example | None:
        """Return `example` with its text, situations and answers mirrored, or None if any of them cannot be."""
        texts = (example.text, *example.situations, *(example.answers if example.task == "answer" else ()))
        # An answer is too short to reveal its language, so only the question and situations have a limit.
        unknown_fraction_limits = [_MAX_UNKNOWN_FRACTION] * (1 + len(example.situations)) + [1.0] * len(example.answers)
        mirrored = []
        for text, limit in zip(texts, unknown_fraction_limits, strict=False):
            if (result := self.mirror_text(text, 0 if USER_TEXT_SUBSET in example.subsets else limit)) is None:
                return None
            mirrored.append(result)
        answers_start = 1 + len(example.situations)
        situations, answers = tuple(mirrored[1:answers_start]), tuple(mirrored[answers_start:])
        return replace(example, text=mirrored[0], situations=situations, answers=answers or example.answers)

    def mirror_text(self, text: str, max_unknown_fraction: float = 0) -> str | None:
        """Return `text` in lower case with left and right swapped, or None if that may be false of the mirror image."""
        text = text.lower()
        if _OTHER_CHIRAL_TERM.search(text):
            return None
        tokens = list(_TOKEN.finditer(text))
        words = ["", *(token[0] for token in tokens), ""]
        unknown_count, mirrored = 0, text
        for index, token in reversed(list(enumerate(tokens))):
            previous, word, following = words[index : index + 3]
            if side := _SIDE.fullmatch(word):
                is_side = bool(side[2]) or self._is_side(previous, word, following)
                if is_side is None or word in self._label_words:  # labels are not mirrored
                    return None
                if is_side:
                    mirrored = mirrored[: token.start()] + _OPPOSITE[side[1]] + mirrored[token.start() + side.end(1) :]
            elif _MISSPELLED_SIDE.search(word):
                return None
            elif word.isalnum() and not self._is_mirror_invariant(word):
                unknown_count += 1
        return mirrored if unknown_count <= max_unknown_fraction * sum(map(str.isalnum, words)) else None

    def _is_side(self, previous: str, word: str, following: str) -> bool | None:
        """Return whether `word` ("left" or "right") denotes a side in this context, or None if that is ambiguous."""
        if word == "right" and _AFTER_OTHER_SENSE.fullmatch(following):
            return None
        if _BEFORE_SIDE.fullmatch(previous) or _AFTER_SIDE.fullmatch(following):
            return True
        may_be_side = _OFTEN_BEFORE_SIDE.fullmatch(previous)
        if word == "right" and _AFTER_INTENSIFIER.fullmatch(following):
            return None if may_be_side and previous.isalpha() and previous != _APOSTROPHE_S else False
        if may_be_side:
            return None if previous == _APOSTROPHE_S and _AFTER_INTENSIFIER.fullmatch(following) else True
        precedes_object_name = following in _OBJECT_WORDS or following in self._label_words
        return True if precedes_object_name and previous not in ("i", "you", "we", "they", "has", "have") else None

    def _is_mirror_invariant(self, word: str) -> bool:
        return any(
            stem in MIRROR_INVARIANT_WORDS or stem in _OBJECT_WORDS or stem in self._label_words
            for stem in _get_stems(word)
        )


@lru_cache(maxsize=16384)
def _get_stems(word: str) -> tuple[str, ...]:
    stem = re.sub(r"(?<=\w{3})(es|ed|ing|er|est|ly|most)$", "", word)
    return word, word.removesuffix("s"), stem, f"{stem}e"
