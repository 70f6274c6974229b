"""Accuracy on the model-labelled commands and questions in `commands/`, which no model may be trained on."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Protocol

from gevlm import Scene
from gevlm.data.queries import Query
from gevlm.data.scene import ObjectId
from gevlm.errors import InputError
from gevlm.text.answers import normalize_answer

type Split = Literal["tuning", "held-out"]

_DATA_DIRECTORY = Path(__file__).with_name("commands")
_LENGTH_TOLERANCE = 0.1  # relative to the expected length
_LENGTH_PATTERN = re.compile(r"(\d+(?:\.\d+)?) ?(?:m|meters?|metres?)")


@dataclass(frozen=True, kw_only=True)
class LabelledQuery:
    kind: str
    scene: Scene
    query: Query
    expected: Any  # a list of object ids, a count, a length in meters, or a text

    @property
    def is_question(self) -> bool:
        return self.kind.endswith(" question")


class GroundingResult(Protocol):
    @property
    def status(self) -> str: ...

    @property
    def matches(self) -> list[ObjectId]: ...


def benchmark_spoken_commands(model: str, split: Split = "tuning") -> dict[str, Any]:
    """Score commands and questions about workplaces and homes. A rejected query is a miss.

    Args:
        model: A model's directory.
        split: Choose settings on `tuning`, and use `held-out` only to report.
    """
    from gevlm.inference.grounder import Grounder

    grounder = Grounder.load(model)
    return {"benchmark": "commands"} | score_labelled_queries(
        split,
        ground=lambda scene, query: grounder.ground_many(scene, [query])[0],
        ask=lambda scene, query: grounder.ask_many(scene, [query])[0],
    )


def score_labelled_queries(
    split: Split, ground: Callable[[Scene, Query], GroundingResult], ask: Callable[[Scene, Query], str]
) -> dict[str, Any]:
    command_results, question_results, errors_by_status = (defaultdict[str, list[bool]](list) for _ in range(3))
    for item in read_labelled_queries(split):
        try:
            if item.is_question:
                is_correct = is_correct_text(item, ask(item.scene, item.query))
            else:
                answer = ground(item.scene, item.query)
                is_correct = is_correct_answer(item, answer)
                errors_by_status[answer.status].append(not is_correct)
        except InputError:
            is_correct = False
        (question_results if item.is_question else command_results)[item.kind].append(is_correct)
    return {
        "split": split,
        "commands": _summarize_by_kind(command_results),
        "questions": _summarize_by_kind(question_results),
        "wrong_by_status": {status: _summarize_flags(errors) for status, errors in errors_by_status.items()},
    }


def read_labelled_queries(split: Split) -> list[LabelledQuery]:
    items = []
    for path in sorted((_DATA_DIRECTORY / split).glob("*.jsonl")):
        scene = Scene.read(path.with_suffix(".csv"))
        for fields in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
            kind, expected = fields.pop("kind"), fields.pop("expected")
            items.append(LabelledQuery(kind=kind, scene=scene, query=Query.parse(fields), expected=expected))
    return items


def is_correct_answer(item: LabelledQuery, answer: GroundingResult) -> bool:
    """Return whether a command got the expected status and exactly the expected matches."""
    return answer.status == ("found" if item.expected else "none") and set(answer.matches) == set(item.expected)


def is_correct_text(item: LabelledQuery, text: str) -> bool:
    """Return whether `text` answers a question. Objects are compared by their distinct labels."""
    match item.kind:
        case "length question":
            length = _LENGTH_PATTERN.fullmatch(text)
            return length is not None and abs(float(length[1]) / item.expected - 1) <= _LENGTH_TOLERANCE
        case "object question":
            labels = (item.scene.labels[item.scene.get_object_index(object_id)] for object_id in item.expected)
            return set(map(normalize_answer, re.split(r",? and |, ", text))) == set(map(normalize_answer, labels))
        case _:
            return normalize_answer(text) == normalize_answer(str(item.expected))


def _summarize_by_kind(flags_by_kind: dict[str, list[bool]]) -> dict[str, dict[str, float]]:
    all_flags = [flag for flags in flags_by_kind.values() for flag in flags]
    return {kind: _summarize_flags(flags) for kind, flags in {"all": all_flags, **flags_by_kind}.items()}


def _summarize_flags(flags: list[bool]) -> dict[str, float]:
    return {"count": len(flags), "percent": round(100 * fmean(flags), 1)}
