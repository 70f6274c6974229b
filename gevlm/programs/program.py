"""`Program`, the meaning of a command or a question. docs/programs.md defines each operator."""

from dataclasses import dataclass
from typing import Literal

# "need" is a command that gives a purpose instead of a name. "unknown" asks for a fact that boxes do not record, and
# "open" for one that no program computes. An "unrelated" text is not English, or is about no object.
type Task = Literal[
    "command", "count", "exists", "color", "height", "width", "length", "size", "elevation", "distance", "objects",
    "room", "unknown", "open", "need", "unrelated",
]  # fmt: skip
type Comparator = Literal["less", "more", "about"]

_LENGTH_TOLERANCE = 0.15  # of "about", relative to the stated length
COMMAND_TASKS = ("command", "need")  # the other tasks are questions


@dataclass(frozen=True, kw_only=True)
class LengthBound:
    comparator: Comparator
    meters: float

    @property
    def interval(self) -> tuple[float, float]:
        match self.comparator:
            case "less":
                return 0, self.meters
            case "more":
                return self.meters, float("inf")
            case "about":
                return self.meters * (1 - _LENGTH_TOLERANCE), self.meters * (1 + _LENGTH_TOLERANCE)


@dataclass(frozen=True, kw_only=True)
class Constraint:
    """A condition on an object, or a key that ranks objects."""

    operator: str  # a role of `spans.py`, such as "on", "color" or "tallest"
    phrase: str  # the words that state it
    negated: bool = False
    landmarks: tuple[Selector, ...] = ()  # two for "between", and otherwise at most one
    bound: LengthBound | None = None


@dataclass(frozen=True, kw_only=True)
class Selector:
    """A description of one object or several."""

    phrase: str
    phrase_type: Literal["name", "purpose", "any"] = "name"
    constraints: tuple[Constraint, ...] = ()
    ordinal: int = 1  # the first rank to select; -1 is the last
    count: int | None = None  # the stated number of objects
    is_plural: bool = False


@dataclass(frozen=True, kw_only=True)
class Program:
    task: Task
    target: Selector
    probability: float = 1.0  # that the tagger's parse is right
    unsupported_phrases: tuple[str, ...] = ()  # constraints that no operator expresses, such as "in the corner"
