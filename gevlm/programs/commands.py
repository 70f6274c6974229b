"""Evaluation of a command's program, with a verdict on how certain the result is."""

from dataclasses import dataclass, replace
from typing import Literal

from gevlm.programs.compiler import WordingError
from gevlm.programs.executor import Executor, Selection
from gevlm.programs.geometry import Indices
from gevlm.programs.program import Program, Selector

_MIN_PARSE_PROBABILITY = 0.3
_MIN_NONE_PROBABILITY = 0.5  # a wrong parse usually matches nothing

type Verdict = Literal[
    "found",  # `indices` are the answer
    "ambiguous",  # `indices` satisfy the text equally well, or the scene lacks a fact that the text states
    "none",  # certainly no object satisfies the text
    "undecided",  # `indices` may satisfy the text, as far as the program expresses it
    "doubtful",  # no object satisfies the program, but it may not be what the text means
    "unparsed",  # the text has no program
]


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    verdict: Verdict
    indices: Indices
    reason: str | None = None
    probability: float = 1.0  # that the program is what the text means
    landmark_indices: tuple[int, ...] = ()  # of the first of `indices`, if it is found


def evaluate_command(program: Program, executor: Executor, speaker_room: Indices | None = None) -> CommandResult:
    """Evaluate `program` exactly if possible, and otherwise find the objects that it does not rule out.

    Args:
        speaker_room: The objects of the speaker's room. One of them is preferred, unless the target is plural.
    """
    selection = _select_exactly(program.target, executor, speaker_room) if is_fully_parsed(program) else None
    if selection and not selection.failure:
        return _build_exact_result(program, executor, selection)
    candidates = replace(executor, is_lenient=True).select(program.target)
    result = CommandResult(verdict="undecided", indices=candidates.indices, probability=program.probability)
    if candidates.failure:
        is_certain = selection is not None and program.probability >= _MIN_NONE_PROBABILITY
        return replace(result, verdict="none" if is_certain else "doubtful", reason=candidates.failure)
    if selection and selection.is_phrase_unmatched:
        return replace(result, verdict="ambiguous", reason=f"{selection.failure} with certainty")
    return replace(result, reason=selection.failure if selection else None)


def is_fully_parsed(program: Program) -> bool:
    return program.probability >= _MIN_PARSE_PROBABILITY and not program.unsupported_phrases


def _select_exactly(target: Selector, executor: Executor, speaker_room: Indices | None) -> Selection | None:
    """Return None if `target` needs a pose that the query lacks, or has a phrase that cannot be evaluated."""
    try:
        if speaker_room is not None and not target.is_plural:
            selection = executor.select(target, within=speaker_room)
            if not selection.failure:
                return selection
        return executor.select(target)
    except WordingError:
        return None


def _build_exact_result(program: Program, executor: Executor, selection: Selection) -> CommandResult:
    result = CommandResult(verdict="ambiguous", indices=selection.indices, probability=program.probability)
    if selection.missing_fact:
        return replace(result, reason=f"the scene records no {selection.missing_fact}")
    if not selection.is_complete:
        return replace(result, reason=f"{len(selection.indices)} objects fit the description")
    landmark_indices = executor.find_landmarks(program.target, int(selection.indices[0]))
    return replace(result, verdict="found", landmark_indices=tuple(landmark_indices))
