"""Decides which phrases of a selector name rooms, which the tagger cannot know without the scene."""

from dataclasses import replace

from gevlm.programs.name_index import NameIndex
from gevlm.programs.program import Constraint, Selector

_ROOM_RELATIONS = ("in", "on", "near", "contains")  # how the tagger relates an object to a room that it took for one
_MAX_ROOM_WORDS = 3


def resolve_rooms(selector: Selector, labels: NameIndex, rooms: NameIndex) -> Selector:
    """Return `selector`, with each phrase assigned to whichever it matches better: the labels or the rooms."""
    constraints = tuple(_resolve_constraint(constraint, labels, rooms) for constraint in selector.constraints)
    selector = replace(selector, constraints=constraints)
    if selector.phrase_type != "name":
        return selector
    for constraint in constraints:  # "kitchen" and "cabinet", in a scene with a `kitchen cabinet`
        compound = f"{constraint.phrase} {selector.phrase}"
        is_compound = constraint.operator == "room" and labels.has_name(compound)
        if is_compound and not rooms.match_phrase(constraint.phrase).is_found:
            return replace(
                selector, phrase=compound, constraints=tuple(item for item in constraints if item != constraint)
            )
    words = selector.phrase.split()
    if len(words) > 1 and not labels.has_name(selector.phrase):
        for word_count in range(min(len(words) - 1, _MAX_ROOM_WORDS), 0, -1):  # "kitchen door"
            if rooms.has_name(room := " ".join(words[:word_count])):
                constraints += (Constraint(operator="room", phrase=room),)
                return replace(selector, phrase=" ".join(words[word_count:]), constraints=constraints)
    return selector


def _resolve_constraint(constraint: Constraint, labels: NameIndex, rooms: NameIndex) -> Constraint:
    if constraint.operator in _ROOM_RELATIONS and not constraint.landmarks[0].constraints:
        room_match = rooms.match_phrase(constraint.phrase)
        if room_match.is_found and room_match.logit > labels.match_phrase(constraint.phrase).logit:
            return replace(constraint, operator="room", landmarks=())
    return replace(constraint, landmarks=tuple(resolve_rooms(item, labels, rooms) for item in constraint.landmarks))
