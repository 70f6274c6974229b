"""Rule-based parsing of an English description into object mentions and the spatial relations between them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from gevlm.synthetic.furniture import FURNITURE_SPECS
from gevlm.text.mentions import LabelMention, MentionIndex, make_name_key
from gevlm.text.synonyms import LABEL_ALIASES

MIN_LOG_ODDS = -99  # a finite substitute for -inf

# If two patterns match at the same word, the earlier one is used.
_PHRASES_BY_RELATION = {
    "view": r"facing|faces?|looking(?: straight| directly)? (?:at|towards?)|look (?:at|towards?)|staring|standing"
    r"|back to|enter(?:ing)?|walk(?:ing)?|foot of",
    "between": r"(?:in ?)?between|(?:middle|center|centre) of|flanked by",
    "farthest": r"(?:f[au]rthest|f[au]rther|far|most distant)(?: away)?(?: \w+)? (?:from|to)|away from",
    "closest": r"(?:closest|closer|nearest|nearer|closes)(?: \w+)? to|closet to|nearest|closest",
    "across": r"across from|opposite(?: \w+){0,2}",
    "on": r"(?:on )?top of|atop|supported by",
    "above": r"above|over",
    "under": r"under(?:neath)?|below|beneath|supporting|holding",
    "left": r"left(?:[- ]hand)?(?: side| end)? of",
    "right": r"right(?:[- ]hand)?(?: side| end)? of",
    "front": r"in ?front of",
    "behind": r"behind|(?:in|on the|at the) back of|beyond|far side of",
    "near": r"next|beside|near|by|adjacent|against|alongside|close to|touching|around|at",
    "has": r"with|has|have|contain(?:s|ing)",
    "at": r"on|in|inside|into",
}
_RELATION_PATTERN = re.compile(
    "|".join(rf"\b(?P<{relation}>{phrases})\b" for relation, phrases in _PHRASES_BY_RELATION.items())
)
# A relation whose reference object is implicit or a pronoun, as in "to its left" or "on top".
_INVERSE_RELATION_PATTERN = re.compile(
    r"\b(?:(?:to|on|at) (?:its|it's|the) (?P<side>left|right)\b(?! (?:\w+ )?of)|(?P<top>on top|above)\b(?! of)"
    r"|(?P<bottom>underneath|below|beneath)\b)"
)
_DETERMINER_PATTERN = re.compile(
    r"\b(?:the|an?|this|another|two|three|four|some)\b(?! (?:far )?(?:left|right|\w+)(?: \w+)? of\b)"
)
_NEGATION_PATTERN = re.compile(r"\b(?:not|no|without|never)\b|n't")
_TOKEN_PATTERN = re.compile(r"[a-z]+|[.,;!?]", re.IGNORECASE | re.ASCII)
_CLAUSE_BOUNDARY_PATTERN = re.compile(r"[.;!?,]")
_PRONOUN_PATTERN = re.compile(r"\b(?:it|them)\b(?!'s)")
# These usually do not refer to an object, as in "stand by the light brown desk".
_AMBIGUOUS_NOUNS = {
    "stand",
    "light",
    "can",
    "set",
    "seat",
    "object",
    "case",
    "top",
    "unit",
    "throw",
    "range",
    "display",
}
# What follows "light" or "counter" when it is a modifier.
_MODIFIED_WORD_PATTERN = re.compile(
    r"\W*(?:color|colour|brown|blue|gr[ae]y|green|wood|tan|beige|pink|yellow|clockwise)"
)
# These are recognized as mentions even if the scene has no such object.
_COMMON_NOUNS = {name for label, aliases in LABEL_ALIASES.items() for name in (label, *aliases)}
_COMMON_NOUNS |= {spec.label or name for name, spec in FURNITURE_SPECS.items()} | {"wall", "floor", "ceiling"}
_MAX_NAME_WORDS = 4
_EXACT_LABEL_LOG_ODDS = 1.5  # labels can be singular or plural ("door", "doors"), and an exact match is more likely


@dataclass(frozen=True, kw_only=True)
class Mention:
    name: str  # in lowercase
    end_offset: int  # in characters
    name_log_odds: dict[int, float]  # by object index, for the objects that `name` can refer to
    is_plural: bool
    modifiers: str  # from the determiner to `name`
    relation: str | None  # of the previous object to this one, as in "a desk under the lamp"
    inverse_relation: str | None  # of this object to the target, as in "a lamp on it"
    is_negated: bool
    is_conjunct: bool  # "and" or "or" joins it to the previous mention
    starts_clause: bool
    precedes_verb: bool


@dataclass(frozen=True, kw_only=True)
class _NameSpan:
    start_offset: int  # in characters
    end_offset: int
    label_mention: LabelMention


class MentionParser:
    """Finds mentions of one scene's objects. `labels` has each object's labels, highest score first."""

    def __init__(self, labels: Sequence[Sequence[str]]) -> None:
        self._labels = labels
        self._log_odds_by_object: list[dict[str, float]] = []  # by name key
        for object_labels in labels:
            log_odds_by_key: dict[str, float] = {}
            for rank, label in enumerate(object_labels):
                for key, log_odds in _compute_name_log_odds(label).items():
                    log_odds_by_key[key] = max(log_odds - rank, log_odds_by_key.get(key, MIN_LOG_ODDS))
            self._log_odds_by_object.append(log_odds_by_key)
        self._index = MentionIndex(enumerate(self._log_odds_by_object), extra_keys=map(make_name_key, _COMMON_NOUNS))

    def parse_mentions(self, text: str) -> list[Mention]:
        spans, mentions = list(self._find_name_spans(text)), []
        for index, span in enumerate(spans):
            context_start = spans[index - 1].end_offset if index else 0
            context_end = spans[index + 1].start_offset if index + 1 < len(spans) else len(text)
            mentions.append(self._parse_mention(text, span, context_start, context_end, is_first=index == 0))
        return mentions

    def _find_name_spans(self, text: str) -> Iterator[_NameSpan]:
        tokens = list(_TOKEN_PATTERN.finditer(text))
        words = [token[0].lower() for token in tokens]
        matches = [
            match
            for match in self._index.find_mentions(words, max_name_words=_MAX_NAME_WORDS)
            if _is_object_name(match, words, following_text=text[tokens[match.end - 1].end() :])
        ]
        for match, next_match in zip(matches, [*matches[1:], None], strict=False):
            # In a compound such as "computer desk", only the head noun is a mention.
            if not (next_match and next_match.start == match.end and not words[match.end - 1].endswith("s")):
                start_offset, end_offset = tokens[match.start].start(), tokens[match.end - 1].end()
                yield _NameSpan(start_offset=start_offset, end_offset=end_offset, label_mention=match)

    def _parse_mention(
        self, text: str, span: _NameSpan, context_start: int, context_end: int, is_first: bool
    ) -> Mention:
        """`text[context_start:context_end]` extends from the previous mention to the next."""
        name = text[span.start_offset : span.end_offset].lower()
        *earlier_clauses, clause = _CLAUSE_BOUNDARY_PATTERN.split(text[context_start : span.start_offset].lower())
        suffix = _CLAUSE_BOUNDARY_PATTERN.split(text[span.end_offset : context_end].lower())[0]
        determiners = list(_DETERMINER_PATTERN.finditer(clause))
        prefix = clause[: determiners[-1].start()] if determiners else clause

        relation, inverse_relation = _find_last_relation(prefix), None
        if pronoun := _PRONOUN_PATTERN.search(suffix):  # "a lamp on it"
            inverse_relation = _find_last_relation(suffix[: pronoun.start()])
        if re.search(r"\b(is|are)\s*$", prefix) and (fronted_relation := _find_inverse_relation(prefix)):
            relation, inverse_relation = None, fronted_relation  # "to its left is a lamp"
        elif re.search(r"\b(it|them) (there )?(is|are)\s*$", prefix):  # "behind it is a lamp"
            relation, inverse_relation = None, relation
        elif re.search(r"\b(there|with|has|have)\b", prefix) and not inverse_relation and relation in (None, "has"):
            # "there is a lamp on top", unless a noun phrase follows as the relation's reference object
            inverse_relation = None if _DETERMINER_PATTERN.search(suffix[-12:]) else _find_inverse_relation(suffix)

        key = span.label_mention.key
        return Mention(
            name=name,
            end_offset=span.end_offset,
            name_log_odds={
                index: self._log_odds_by_object[index][key] + _EXACT_LABEL_LOG_ODDS * (name in self._labels[index])
                for index in span.label_mention.object_indices
            },
            is_plural=name.endswith("s") and not name.endswith("ss"),
            modifiers=clause[len(prefix) :] if determiners else "",
            relation=relation,
            inverse_relation=inverse_relation,
            is_negated=bool(_NEGATION_PATTERN.search(clause)) and "not far" not in clause,
            is_conjunct=bool(re.search(r"\b(and|or)\b", prefix)),
            starts_clause=bool(earlier_clauses) or is_first,
            precedes_verb=bool(re.match(r"\s*(?:is|are|has|sits|will|would|can|there|you)\b", suffix)),
        )


def _is_object_name(match: LabelMention, words: list[str], following_text: str) -> bool:
    """Return False for a false positive: a verb, a modifier, a common typo, or a match of single letters."""
    name_words = words[match.start : match.end]
    name = " ".join(name_words)
    has_determiner = not {"the", "a", "this"}.isdisjoint(words[max(match.start - 2, 0) : match.start])
    if name.removesuffix("s") in _AMBIGUOUS_NOUNS and not (has_determiner and match.object_indices):
        return False
    if name in ("light", "counter") and _MODIFIED_WORD_PATTERN.match(following_text.lower()):
        return False
    if name == "closet" and words[match.end : match.end + 1] == ["to"] and not has_determiner:  # "closest to"
        return False
    return len(match.key) > 1 and (len(name_words) == 1 or min(map(len, name_words)) > 1)


def _find_last_relation(text: str) -> str | None:
    """Return the last relation in `text`. The generic "at" (on, in, ...) is returned only if there is no other."""
    relations = [match.lastgroup for match in _RELATION_PATTERN.finditer(text.replace("not far from", "near"))]
    return next((relation for relation in reversed(relations) if relation != "at"), "at" if relations else None)


def _find_inverse_relation(text: str) -> str | None:
    match = _INVERSE_RELATION_PATTERN.search(text)
    return match and (match["side"] or ("above" if match["top"] else "under"))


@lru_cache(maxsize=4096)
def _compute_name_log_odds(label: str) -> dict[str, float]:
    """Return the log-odds of each name for an object with `label`, by name key. Later entries take precedence."""
    words = label.split()
    reverse_aliases = [other_label for other_label, aliases in LABEL_ALIASES.items() if label in aliases]
    names_by_log_odds = [
        (-4.5, LABEL_ALIASES.get(words[-1], ())),  # aliases of the head noun
        (-3.5, [*reverse_aliases, words[0]] if " of " in label else reverse_aliases),
        (-2.0, [" ".join(words[start:]) for start in range(1, len(words))]),  # "chair" for "office chair"
        (-1.5, LABEL_ALIASES.get(label, ())),
        (0.0, [label]),
    ]
    return {make_name_key(name): log_odds for log_odds, names in names_by_log_odds for name in names}
