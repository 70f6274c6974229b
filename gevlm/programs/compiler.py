"""Conversion of a `TaggedText` to a `Program`."""

from dataclasses import replace

from gevlm.errors import GevlmError
from gevlm.programs.program import Comparator, Constraint, LengthBound, Program, Selector
from gevlm.programs.quantities import parse_integer, parse_length
from gevlm.programs.spans import Span, TaggedText

PRONOUNS = ("one", "ones")  # as a landmark, another object with the name of its head
_FLOOR_NAMES = ("floor", "ground")  # these need no box, since few scans have one


class WordingError(GevlmError):
    """The text, or a phrase of it, has no representation as a program, or needs a pose that is missing."""


def compile_program(tagged: TaggedText) -> Program:
    """Build the program of `tagged`. Raise `WordingError` if it has no target, or a number that cannot be parsed."""
    target_index = next((index for index, span in enumerate(tagged.spans) if span.role == "target"), None)
    if target_index is None:
        raise WordingError("the text is not English, or is about no object")
    target = _build_selector(tagged, target_index)
    if target.phrase_type == "purpose":  # a need often takes several clauses, each of which may be a span
        purposes = [span for span in tagged.spans if "purpose" in span.flags]
        constraints = tuple(item for item in target.constraints if not _has_purpose_landmark(item))
        phrase = tagged.text[purposes[0].start : purposes[-1].end] if constraints else tagged.text
        target = replace(target, phrase=phrase, constraints=constraints)
    return Program(
        task=tagged.task,
        target=target,
        probability=tagged.probability,
        unsupported_phrases=tuple(tagged.get_phrase(span) for span in tagged.spans if span.role == "other"),
    )


def _has_purpose_landmark(constraint: Constraint) -> bool:
    return any(landmark.phrase_type == "purpose" for landmark in constraint.landmarks)


def _build_selector(tagged: TaggedText, entity_index: int) -> Selector:
    entity = tagged.spans[entity_index]
    constraints, numbers = list[Constraint](), dict[str, int]()
    for index, span in _find_dependents(tagged, entity_index):
        phrase = tagged.get_phrase(span)
        constraint = Constraint(operator=span.role, phrase=phrase, negated="not" in span.flags)
        if span.category in ("ordinal", "count"):
            if (number := parse_integer(phrase)) is None:
                raise WordingError(f'"{phrase}" is not a number')
            numbers[span.role] = number
        elif span.role == "on" and phrase.lower() in _FLOOR_NAMES:
            constraints.append(replace(constraint, operator="on-floor"))
        elif span.category == "entity":
            gaps = [child for _, child in _find_dependents(tagged, index) if child.role == "gap"]
            constraint = replace(constraint, landmarks=(_build_selector(tagged, index),))
            constraints += [
                replace(constraint, operator="distance", bound=_build_bound(tagged, gap)) for gap in gaps
            ] or [constraint]
        elif span.role == "gap" and entity.role != "target":
            continue  # it bounds this entity's distance to its head
        elif span.category == "length":
            operator = "me-gap" if span.role == "gap" else span.role
            constraints.append(replace(constraint, operator=operator, bound=_build_bound(tagged, span)))
        elif span.role != "other":
            constraints.append(constraint)
    if any(constraint.operator in ("closest", "farthest") for constraint in constraints):
        # In "the nearest mug to the sink", "nearest" alone would rank by the distance to the speaker.
        constraints = [item for item in constraints if item.operator not in ("me-closest", "me-farthest")]
    phrase = tagged.get_phrase(entity)
    if phrase.lower() in PRONOUNS and entity.head_index is not None:
        phrase = tagged.get_phrase(tagged.spans[entity.head_index])
    return Selector(
        phrase=phrase,
        phrase_type="any" if "any" in entity.flags else "purpose" if "purpose" in entity.flags else "name",
        constraints=_merge_between_constraints(constraints),
        ordinal=numbers.get("ordinal", 1),
        count=numbers.get("count"),
        is_plural="all" in entity.flags or numbers.get("count", 1) > 1,
    )


def _find_dependents(tagged: TaggedText, head_index: int) -> list[tuple[int, Span]]:
    return [(index, span) for index, span in enumerate(tagged.spans) if span.head_index == head_index]


def _build_bound(tagged: TaggedText, span: Span) -> LengthBound:
    if (meters := parse_length(tagged.get_phrase(span))) is None:
        raise WordingError(f'"{tagged.get_phrase(span)}" is not a length in a known unit')
    comparator: Comparator = "less" if "less" in span.flags else "more" if "more" in span.flags else "about"
    return LengthBound(comparator=comparator, meters=meters)


def _merge_between_constraints(constraints: list[Constraint]) -> tuple[Constraint, ...]:
    """Give "between" both of its landmarks. In "between two chairs", they are the same selector."""
    between = [constraint for constraint in constraints if constraint.operator == "between"]
    others = tuple(constraint for constraint in constraints if constraint.operator != "between")
    if not between:
        return others
    return (*others, replace(between[0], landmarks=between[0].landmarks + between[-1].landmarks))
