"""Detecting, by regular expressions, whether an English text depends on the speaker's position or heading."""

import re
from collections.abc import Iterable
from typing import Literal

from gevlm.data.queries import Query, Viewpoint
from gevlm.errors import InputError, Option

Task = Literal["ground", "ask", "caption"]
_SPEAKER = r"(?:me|us|you|myself|here|where (?:i|we|you)\b(?:\W+(?:am|are|m|re))?(?: (?:stand|sit)\w*)?)\b"
_DIRECTION = re.compile(
    rf"\b(?:(?:behind|ahead of|(?:front|back|left|right|side) of) {_SPEAKER}"
    r"|(?:my|our|your) (?:\w+ )?(?:left|right|o\W*clock)\b|(?:at|to) (?:my|our|your) (?:back|front|rear)\b"
    r"|(?:straight|directly|dead) ahead\b|(?<=\w )(?:i am|i'm|we are|we're) (?:facing|looking at)\W*$)"
)
_DISTANCE = re.compile(
    r"\b(?:near(?:er|est|by)?|close(?:r|st)?|next|adjacent|beside|by|around|above|below|under|opposite|across|between"
    rf"|facing|f[au]r(?:ther|thest)?|away|distant|(?:met(?:er|re)s?|m|feet|ft|steps?|reach)(?= of| from))"
    rf"(?: to| from| of)? {_SPEAKER}|\b(?:my|our) (?:position|location|reach|feet)\b"
    # "the nearest chair" has no landmark but the speaker, unlike "the nearest chair to the door".
    r"|^(?:(?:(?!the |a |from )\S+ )*the )?(?:nearest|closest|f[au]rthest)"
    r"(?: (?!to\b|from\b|the\b|by\b|of\b|left|right)\w+){1,2}\W*$"
)
# "Facing the window, the chair on my left" states the viewpoint that it uses.
_STATED_VIEWPOINT = re.compile(
    r"\b(?:if|when|as|once|while) (?:i|you|we)(?: \w+){0,2} (?:came|come|walk|go|step|open|turn|were|was|lie|lay)"
    r"|\b(?:i|you|we)(?: am| are|'m|'re) (?:at|on|in|by) (?:the|a|front)\b"
    r"|(?:^|[.,;] |\b(?:if|when|while|upon|i|you|am|are|m|re) )"
    r"(?:fac(?:e|ing)|look(?:ing)?(?! for)|staring|stand(?:ing)?|sit(?:ting)?|seated|enter(?:ing)?|walking|from)"
    r" (?!me\b|us\b|you\b|here\b|where\b|at\W*$)\w"
    r"|\b(?:my|your) back (?:is )?(?:to|against)\b|(?:^|[.,;] )with the \w+(?: \w+)? (?:on|at|to|behind) (?:my|me|you)"
)
_POSSIBLE_SPEAKER = re.compile(
    r"\b(?:i|me|my|myself|we|us|our|you|your|here|robot|speaker|nearby|ahead|reach)\b"
    r"|\b(?:near(?:er|est)?|close(?:r|st)?|f[au]rthe(?:r|st)|away|distant|behind)\b(?!.*\b(?:to|from|the)\b)"
)
_DIRECTION_QUESTION = re.compile(
    r"\b(?:which|what) (?:way|direction) (?:is|are|should|do)\b(?!.*\b(?:fac|point|turned))"
)


def find_required_inputs(text: str) -> tuple[str, ...]:
    """Return the `Query` fields that the description `text` needs in order to be unambiguous."""
    text = _normalize_text(text)
    if _STATED_VIEWPOINT.search(text):
        return ()
    # A description of several sentences usually identifies its target by landmarks or attributes. Its "you" or
    # "straight ahead" rarely refers to `Query.position` or `Query.heading`.
    if re.search(r"\w\w ?[.!] \w", text) and not re.search(r"\b(?:me|my|myself|i|here)\b", text):
        return ()
    return ("position", "heading") if _DIRECTION.search(text) else ("position",) if _DISTANCE.search(text) else ()


def may_refer_to_speaker(text: str) -> bool:
    """Return False only for English text with no word for the speaker and no distance that lacks a landmark."""
    text = _normalize_text(text)
    return bool(
        find_required_inputs(text) or _POSSIBLE_SPEAKER.search(text) or not re.search(r"\b(?:the|to|of)\b", text)
    )


def asks_for_distant_object(text: str) -> bool:
    return re.search(r"\b(?:far|f[au]rthe(?:r|st)|away|distant)\b", text.lower()) is not None


def find_required_question_inputs(question: str, query: Query, has_situation: bool) -> tuple[str, ...]:
    """Return the `Query` fields that `question` needs.

    A situation locates the speaker only together with a heading. A heading alone implies the room's center.
    """
    question = _normalize_text(question)
    if query.situation or _DIRECTION.search(question) or _DIRECTION_QUESTION.search(question):
        return ("heading",)
    if query.position or query.heading is not None or not _DISTANCE.search(question):
        return ()
    return ("heading",) if has_situation else ("position",)


def require_inputs(query: Query, fields: Iterable[str]) -> None:
    """Raise `InputError` if any of `fields` is None in `query`."""
    if missing := [field for field in fields if getattr(query, field) is None]:
        cause = f"the query is relative to the speaker, so it needs the speaker's {' and '.join(missing)}"
        raise InputError([*_join_options(missing), f": {cause}"])


def reject_inputs(query: Query | Viewpoint, fields: Iterable[str], consumer: str) -> None:
    """Raise `InputError` if any of `fields` is set in `query`. `consumer` completes the phrase "not used by"."""
    if unused := [field for field in fields if getattr(query, field) is not None]:
        raise InputError([*_join_options(unused), f": not used by {consumer}"], hint="omit it")


def _join_options(fields: list[str]) -> list[str | Option]:
    return [part for field in fields for part in (" and ", Option(field))][1:]


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split())
