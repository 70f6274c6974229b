"""The tagger's output: labelled spans of a text, which form a tree. Also parses their markup in the corpus."""

import re
from dataclasses import dataclass, field
from typing import get_args

from gevlm.errors import InputError
from gevlm.programs.program import Task

TASKS: tuple[Task, ...] = get_args(Task.__value__)
# Saved taggers depend on the order of these tables.
ROLES_BY_CATEGORY = {
    "entity": (
        *("target", "on", "in", "under", "above", "supports", "contains", "near", "far", "between"),
        *("left", "right", "front", "behind", "closest", "farthest", "distance"),
        *("taller", "shorter", "larger", "smaller", "wider", "narrower", "longer", "higher", "lower"),
    ),
    "color": ("color",),
    "room": ("room",),
    "ranking": (
        *("tallest", "shortest", "largest", "smallest", "widest", "narrowest", "longest", "highest", "lowest"),
        *("leftmost", "rightmost"),
    ),
    "ordinal": ("ordinal",),
    "count": ("count",),
    "speaker": ("me-closest", "me-farthest", "me-near", "me-left", "me-right", "me-front", "me-behind"),
    "length": ("height", "width", "length", "elevation", "gap", "me-gap"),
    "other": ("other",),  # a constraint that no operator expresses
}
CATEGORY_BY_ROLE = {role: category for category, roles in ROLES_BY_CATEGORY.items() for role in roles}
FLAGS = ("not", "all", "any", "purpose", "less", "more", "about")

_MARKUP_PATTERN = re.compile(r"\[([^\[\]|]+)\|([^\[\]|]+)\]")


@dataclass(frozen=True, kw_only=True)
class Span:
    start: int  # character offsets
    end: int
    role: str
    flags: frozenset[str] = frozenset()
    head_index: int | None = None  # of the entity that it modifies; None for the target

    @property
    def category(self) -> str:
        return CATEGORY_BY_ROLE[self.role]


@dataclass(frozen=True, kw_only=True)
class TaggedText:
    text: str
    task: Task
    spans: tuple[Span, ...]  # in text order
    probability: float = field(default=1.0, compare=False)

    def get_phrase(self, span: Span) -> str:
        return self.text[span.start : span.end]


def build_need(text: str) -> TaggedText:
    """Tag all of `text` as a purpose."""
    span = Span(start=0, end=len(text), role="target", flags=frozenset({"purpose"}))
    return TaggedText(text=text, task="need", spans=(span,))


def parse_markup(line: str) -> TaggedText:
    """Parse `TASK: text with [words|role flags >head]`.

    A span modifies the target, unless `>head` names another entity's role. A digit tells equal roles apart (`on2`).
    A command whose target has the flag `purpose` gets the task "need".
    """
    task, _, body = line.partition(": ")
    if task not in TASKS:
        raise InputError(f"unknown task {task!r} in {line!r}")
    matches = list(_MARKUP_PATTERN.finditer(body))
    annotations = [match[2].split(" ") for match in matches]
    names = [annotation[0] for annotation in annotations]
    if names.count("target") != (task != "unrelated"):
        raise InputError(f"expected one target in {line!r}")
    spans, removed_count = [], 0
    for match, (name, *options) in zip(matches, annotations, strict=True):
        role, flags = name.rstrip("0123456789"), frozenset(option for option in options if option[:1] != ">")
        head_name = next((option[1:] for option in options if option[:1] == ">"), "target")
        if role not in CATEGORY_BY_ROLE or not flags <= set(FLAGS) or head_name not in names:
            raise InputError(f"invalid annotation {match[0]!r} in {line!r}")
        start = match.start() - removed_count
        head_index = None if role == "target" else names.index(head_name)
        spans.append(Span(start=start, end=start + len(match[1]), role=role, flags=flags, head_index=head_index))
        removed_count += len(match[0]) - len(match[1])
    is_need = task == "command" and "purpose" in spans[names.index("target")].flags
    return TaggedText(text=_MARKUP_PATTERN.sub(r"\1", body), task="need" if is_need else task, spans=tuple(spans))
