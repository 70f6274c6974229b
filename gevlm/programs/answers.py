"""Answers to questions, computed from the objects that a program selects."""

import contextlib
import re
from dataclasses import dataclass, replace

import numpy as np

from gevlm.models.predictions import UNKNOWN_ANSWER, AnswerPrediction
from gevlm.programs.commands import is_fully_parsed
from gevlm.programs.compiler import WordingError
from gevlm.programs.executor import Executor, Selection
from gevlm.programs.geometry import BoxPairs, Indices, measure_boxes
from gevlm.programs.program import COMMAND_TASKS, Program, Selector
from gevlm.synthetic.description_templates import join_with_and
from gevlm.text.answers import NUMBER_WORDS
from gevlm.text.labels import normalize_label

# `COMMAND_TASKS` include "which mug is nearest the tv?", and also "where can I sit?", which no label answers.
_NAME_QUESTION = re.compile(r"\b(?:whats?|which|name|list)\b(?! (?:way|direction|side))", re.IGNORECASE)
_PROXIMITY_OPERATORS = (
    *("near", "above", "left", "right", "front", "behind", "between"),
    *("me-near", "me-left", "me-right", "me-front", "me-behind"),
)
_CONTAINMENT_OPERATORS = ("on", "in", "under", "above", "room", "on-floor")


@dataclass(frozen=True, kw_only=True)
class _ComputedAnswer:
    text: str
    indices: Indices  # the objects that `text` was computed from
    reason: str | None = None  # why `text` is `UNKNOWN_ANSWER`


def compute_answer(executor: Executor, program: Program, text: str) -> AnswerPrediction | None:
    """Return None if `program` does not express the question `text`, so that the model must answer it."""
    answer = None
    if not is_fully_parsed(program):
        return None
    if program.task == "open" or (program.task in COMMAND_TASKS and not _NAME_QUESTION.search(text)):
        selection = replace(executor, is_lenient=True).select(replace(program.target, constraints=()))
        if selection.is_phrase_unmatched:
            answer = _ComputedAnswer(text=UNKNOWN_ANSWER, indices=selection.indices, reason=selection.failure)
    else:
        with contextlib.suppress(WordingError):
            answer = _compute_exact_answer(executor, program, text)
    if answer is None:
        return None
    return AnswerPrediction(
        text=answer.text,
        scene=executor.index.scene,
        object_indices=answer.indices.tolist(),
        confidence=program.probability,
        reason=answer.reason,
    )


def _compute_exact_answer(executor: Executor, program: Program, question: str) -> _ComputedAnswer | None:
    target = program.target
    if program.task == "distance":
        return _compute_distance_answer(executor, target)
    # "What is on the desk?" asks for all such objects, but "what is next to the desk?" for those that fit best.
    lists_contents = program.task == "objects" and any(
        item.operator in _CONTAINMENT_OPERATORS for item in target.constraints
    )
    selection = executor.select(target, exhaustive=lists_contents or program.task in ("count", "exists"))
    indices, scene = selection.indices, executor.index.scene
    if program.task == "unknown":
        return _ComputedAnswer(
            text=UNKNOWN_ANSWER, indices=indices, reason="the scene has only labels, boxes and colors"
        )
    if selection.missing_fact:
        return _ComputedAnswer(
            text=UNKNOWN_ANSWER, indices=indices, reason=f"the scene records no {selection.missing_fact}"
        )
    if program.task in ("count", "exists") and _has_uncertain_color(executor, target, selection):
        return None
    match program.task:
        case "count":
            text = NUMBER_WORDS[len(indices)] if len(indices) < len(NUMBER_WORDS) else str(len(indices))
            return _ComputedAnswer(text=text, indices=indices)
        case "exists":
            return _ComputedAnswer(text="yes" if len(indices) else "no", indices=indices)
        case "objects" | "command" | "need" if selection.is_phrase_unmatched:
            return _ComputedAnswer(text=UNKNOWN_ANSWER, indices=indices, reason=selection.failure)
        case "objects" | "command" | "need":
            labels = list(dict.fromkeys(normalize_label(scene.labels[index]) for index in indices))
            if len(labels) != 1 and any(item.operator in _PROXIMITY_OPERATORS for item in target.constraints):
                return None  # the model has learned which neighbor is worth naming
            if not labels and not replace(executor, is_lenient=True).select(target).failure:
                return None  # a scan's boxes are too imprecise to rule out an object that nearly fits
            if program.task == "objects" and target.phrase_type == "name" and _repeats_noun(question, target, labels):
                return None
            if not labels and _has_unmatched_landmark(executor, target):
                return _ComputedAnswer(text=UNKNOWN_ANSWER, indices=indices, reason=selection.failure)
            return _ComputedAnswer(text=join_with_and(labels) or "nothing", indices=indices)
        case "color":
            values = executor.name_colors(indices)
            if None in values and not np.isnan(scene.colors[indices]).any():
                return None  # the model has learned how lighting changes colors
        case "room":
            values = [scene.rooms[index] if scene.rooms else None for index in indices]
        case "size":
            values = [" x ".join(map(_format_length, size)) for size in scene.sizes[indices]]
        case dimension:
            values = list(map(_format_length, measure_boxes(scene.room_frame, dimension)[indices]))
    return _merge_values(selection, values, program.task)


def _repeats_noun(question: str, target: Selector, labels: list[str]) -> bool:
    """Return whether `labels` only restate `target`, as "table" does for "what is the long table surrounded by?".

    "Which table is longest?" does ask for one of the tables, and the answer's objects identify it.
    """
    asks_for_instance = re.search(rf"\b(?:which|what {re.escape(target.phrase)})\b", question, re.IGNORECASE)
    return not target.constraints or (labels == [normalize_label(target.phrase)] and not asks_for_instance)


def _has_unmatched_landmark(executor: Executor, target: Selector) -> bool:
    landmarks = (landmark for constraint in target.constraints for landmark in constraint.landmarks)
    return any(executor.select(landmark, exhaustive=True).failure for landmark in landmarks)


def _has_uncertain_color(executor: Executor, target: Selector, selection: Selection) -> bool:
    """Return whether the target's color excluded an object that may have that color in other lighting."""
    colors = tuple(item for item in target.constraints if item.operator == "color")
    if not (colors and executor.index.has_dull_colors):
        return False
    other_constraints = tuple(item for item in target.constraints if item.operator != "color")
    candidates = executor.select(replace(target, constraints=other_constraints), exhaustive=True).indices
    plausible = replace(executor, is_lenient=True).select(replace(target, constraints=colors), within=candidates)
    return len(plausible.indices) > len(selection.indices)


def _compute_distance_answer(executor: Executor, target: Selector) -> _ComputedAnswer:
    """Measure from center to center, or horizontally from the speaker if the question has no second object."""
    endpoint = next((constraint for constraint in target.constraints if constraint.operator == "distance"), None)
    constraints = tuple(constraint for constraint in target.constraints if constraint is not endpoint)
    selection = executor.select(replace(target, constraints=constraints))
    if endpoint is None:
        distances = executor.compute_speaker_distances(selection.indices)
    else:
        other = executor.select(endpoint.landmarks[0])
        pairs = BoxPairs(executor.index.scene.room_frame, selection.indices, other.indices)
        distances = pairs.center_distances[pairs.is_distinct]
        indices = np.union1d(selection.indices, other.indices)
        selection = Selection(indices=indices, failure=selection.failure or other.failure)
    return _merge_values(selection, list(map(_format_length, distances)), "distance")


def _merge_values(selection: Selection, values: list[str | None] | list[str], property_name: str) -> _ComputedAnswer:
    """Answer with the value that all selected objects share."""
    if len(set(values)) == 1 and values[0] is not None:
        return _ComputedAnswer(text=values[0], indices=selection.indices)
    reason = f"the scene records no {property_name}"
    if len(set(values)) > 1:
        reason = f"{len(selection.indices)} objects match, and they differ in {property_name}"
    return _ComputedAnswer(text=UNKNOWN_ANSWER, indices=selection.indices, reason=selection.failure or reason)


def _format_length(meters: float) -> str:
    return f"{meters:.2f} m"
