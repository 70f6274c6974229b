"""Training examples for the tagger and the label matcher, augmented from the model-written files in `corpus/`."""

import csv
import random
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gevlm.programs.colors import BASIC_TERMS
from gevlm.programs.compiler import PRONOUNS
from gevlm.programs.name_index import normalize_phrase
from gevlm.programs.spans import Span, TaggedText, build_need, parse_markup
from gevlm.text.labels import pluralize_noun
from gevlm.text.mentions import MentionIndex, make_name_key, split_words

CORPUS_DIRECTORY = Path(__file__).with_name("corpus")
_SUBSTITUTION_PROBABILITY = 0.4  # at 0.7, the tagger takes any sentence with fitting nouns for a need
_NAME_TYPO_PROBABILITY = 0.14
_WORD_TYPO_PROBABILITY = 0.02  # for each other word
_PREMODIFIER_PROBABILITY = 0.24
_OPENING_PROBABILITY, _NO_ARTICLE_PROBABILITY = 0.75, 0.12
_MIN_NEED_WORDS = 6
_DETERMINERS = ("the ", "that ", "my ", "our ")


@dataclass(frozen=True, kw_only=True)
class ObjectType:
    names: tuple[str, ...]  # the label, and then its synonyms
    hypernyms: tuple[str, ...]
    purposes: tuple[str, ...]
    misspellings: tuple[str, ...] = ()  # of the label, including a speech recognizer's


def read_object_types(pattern: str = "objects/*.psv") -> list[ObjectType]:
    """Read the tables that match `pattern` in the corpus. Rows with the same label are merged."""
    rows_by_label = defaultdict[str, list[dict[str, str]]](list)
    for row in _read_rows(pattern):
        rows_by_label[normalize_phrase(row["label"])].append(row)
    misspellings = read_misspellings()
    return [
        ObjectType(
            names=_split_cells([label, *(row["synonyms"] for row in rows)]),
            hypernyms=_split_cells(row["hypernyms"] for row in rows),
            purposes=_split_cells(row["purposes"] for row in rows),
            misspellings=misspellings.get(label, ()),
        )
        for label, rows in rows_by_label.items()
    ]


def read_misspellings() -> dict[str, tuple[str, ...]]:
    return {
        normalize_phrase(row["name"]): _split_cells([row["misspellings"]]) for row in _read_rows("misspellings.psv")
    }


def read_sentences() -> list[TaggedText]:
    paths = sorted(CORPUS_DIRECTORY.glob("sentences/*.txt"))
    sentences = [parse_markup(line) for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    return [build_need(item.text) if item.task == "need" and len(item.spans) == 1 else item for item in sentences]


def list_unambiguous_needs(types: Sequence[ObjectType]) -> list[str]:
    """Return the purposes that are sentences and name no object. "Water the plants" is also a command about plants."""
    index = MentionIndex([], [make_name_key(name) for item in types for name in (item.names[0], *item.hypernyms)])
    word_lists = {purpose: split_words(purpose) for item in types for purpose in item.purposes}
    return [
        text for text, words in word_lists.items() if len(words) >= _MIN_NEED_WORDS and not index.find_mentions(words)
    ]


def _read_rows(pattern: str) -> Iterator[dict[str, str]]:
    for path in sorted(CORPUS_DIRECTORY.glob(pattern)):
        yield from csv.DictReader(path.read_text(encoding="utf-8").splitlines(), delimiter="|", quoting=csv.QUOTE_NONE)


def _split_cells(cells: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(normalize_phrase, ";".join(cells).split(";")))))


def add_typo(phrase: str, rng: random.Random) -> str:
    """Delete, repeat, replace or transpose one letter. A phrase of under four letters is returned unchanged."""
    indices = [index for index in range(1, len(phrase)) if phrase[index - 1 : index + 1].isalpha()]
    if len(indices) < 3:
        return phrase
    index = rng.choice(indices)
    previous, letter = phrase[index - 1], phrase[index]
    substitute = rng.choice("aeiouy" if letter in "aeiouy" else string.ascii_lowercase)
    pair = rng.choice([previous, previous + letter * 2, previous + substitute, letter + previous])
    return phrase[: index - 1] + pair + phrase[index + 1 :]


class SentenceAugmenter:
    """Replaces the words of spans, so that the tagger learns roles from the syntax and not from the nouns."""

    def __init__(self, sentences: Iterable[TaggedText], rng: random.Random) -> None:
        self._rng = rng
        self._object_types = read_object_types()
        self._misspellings = read_misspellings()
        self._openings = (CORPUS_DIRECTORY / "command-openings.txt").read_text(encoding="utf-8").splitlines()
        self._phrases_by_category = defaultdict[str, list[str]](list)
        for sentence in sentences:
            for span in sentence.spans:
                if span.category in ("color", "room", "length"):
                    self._phrases_by_category[span.category].append(sentence.get_phrase(span))
        self._phrases_by_category["color"] += BASIC_TERMS * 10
        for room_type in read_object_types("rooms.psv"):
            self._phrases_by_category["room"] += room_type.names

    def augment(self, sentence: TaggedText) -> TaggedText:
        if not sentence.spans:
            return sentence
        sentence = self._transpose_letters(self._insert_opening(self._insert_premodifier(sentence)))
        for index, span in enumerate(sentence.spans):
            phrase = self._sample_phrase(span, sentence.get_phrase(sentence.spans[index]))
            sentence = _replace_phrase(sentence, index, phrase)
        if self._rng.random() < 0.15:  # as a speech recognizer would write it
            text = sentence.text.translate(str.maketrans(",?!", "   ")).rstrip(".")
            spans = tuple(replace(span, end=min(span.end, len(text))) for span in sentence.spans)
            sentence = replace(sentence, text=text, spans=spans)
        return sentence

    def sample_short_command(self) -> TaggedText:
        """Return a command that is only a name, usually with an article, before which `augment` may put a verb."""
        name = self._rng.choice(self._rng.choice(self._object_types).names)
        text = f"the {name}" if self._rng.random() > _NO_ARTICLE_PROBABILITY else name
        span = Span(start=len(text) - len(name), end=len(text), role="target")
        return TaggedText(text=text, task="command", spans=(span,))

    def _insert_opening(self, sentence: TaggedText) -> TaggedText:
        """Sometimes put a phrase such as "walk over to" before a command that starts and ends with its description."""
        is_description = sentence.text.startswith("the ") and sentence.spans[0].start == len("the ")
        is_description &= sentence.task == "command" and sentence.spans[-1].end == len(sentence.text)
        if not is_description or self._rng.random() > _OPENING_PROBABILITY:
            return sentence
        opening = f"{self._rng.choice(self._openings)} "
        spans = tuple(_shift_span(span, 0, len(opening)) for span in sentence.spans)
        return replace(sentence, text=opening + sentence.text, spans=spans)

    def _sample_phrase(self, span: Span, phrase: str) -> str:
        rng = self._rng
        is_name = span.category == "entity" and not span.flags & {"any", "purpose"} and phrase not in PRONOUNS
        if rng.random() < _SUBSTITUTION_PROBABILITY:
            if is_name:
                names = rng.choice(self._object_types).names
                name = rng.choice([names[0], rng.choice(names)])
                phrase = pluralize_noun(name) if pluralize_noun(phrase) == phrase else name
            elif span.category in self._phrases_by_category:
                phrase = rng.choice(self._phrases_by_category[span.category])
        if (is_name or span.role == "color") and rng.random() < _NAME_TYPO_PROBABILITY:
            return rng.choice([add_typo(phrase, rng), *self._misspellings.get(phrase, ())[:2]])
        return phrase

    def _transpose_letters(self, sentence: TaggedText) -> TaggedText:
        """Add typos that keep every offset."""

        def transpose_match(match: re.Match[str]) -> str:
            if self._rng.random() > _WORD_TYPO_PROBABILITY:
                return match[0]
            word, index = match[0], self._rng.randrange(1, len(match[0]) - 1)
            return word[:index] + word[index + 1] + word[index] + word[index + 2 :]

        return replace(sentence, text=re.sub(r"[a-z]{3,}", transpose_match, sentence.text))

    def _insert_premodifier(self, sentence: TaggedText) -> TaggedText:
        """Sometimes put a color or a room between a determiner and an entity that has none."""
        role = self._rng.choice(["color", "color", "room"])
        entity_index = self._rng.randrange(len(sentence.spans))
        entity, prefix = sentence.spans[entity_index], sentence.text[: sentence.spans[entity_index].start]
        if (
            self._rng.random() > _PREMODIFIER_PROBABILITY
            or entity.category != "entity"
            or entity.flags & {"any", "purpose"}
            or not prefix.lower().endswith(_DETERMINERS)
            or sentence.get_phrase(entity) in PRONOUNS
            or role in (sentence.task, *(span.role for span in sentence.spans))
        ):
            return sentence
        phrase = self._rng.choice(self._phrases_by_category[role])
        spans = [_shift_span(span, entity.start, len(phrase) + 1) for span in sentence.spans]
        spans.insert(
            entity_index, Span(start=entity.start, end=entity.start + len(phrase), role=role, head_index=entity_index)
        )
        spans = [
            span if span.head_index is None or span.head_index < entity_index
            else replace(span, head_index=span.head_index + 1)
            for span in spans
        ]  # fmt: skip
        return replace(sentence, text=f"{prefix}{phrase} {sentence.text[entity.start :]}", spans=tuple(spans))


def _shift_span(span: Span, offset: int, shift: int) -> Span:
    """Move `span` by `shift` characters, if it starts at or after `offset`."""
    return replace(span, start=span.start + shift, end=span.end + shift) if span.start >= offset else span


def _replace_phrase(sentence: TaggedText, span_index: int, phrase: str) -> TaggedText:
    old = sentence.spans[span_index]
    spans = [_shift_span(span, old.end, old.start + len(phrase) - old.end) for span in sentence.spans]
    spans[span_index] = replace(old, end=old.start + len(phrase))
    return replace(sentence, text=sentence.text[: old.start] + phrase + sentence.text[old.end :], spans=tuple(spans))
