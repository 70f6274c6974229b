"""Decoding of the tagger's log-probabilities into trees of spans."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gevlm.programs.spans import CATEGORY_BY_ROLE, FLAGS, ROLES_BY_CATEGORY, TASKS, Span, TaggedText, build_need

CATEGORIES, ROLES = tuple(ROLES_BY_CATEGORY), tuple(CATEGORY_BY_ROLE)
_MIN_ALTERNATIVE_LOG_PROB = math.log(0.05)
_MIN_CONSTRAINT_LOG_PROB = math.log(0.6)  # with less certain boundaries, all of a need is its purpose
_ENTITY_BEGIN_TAG = 1 + 2 * CATEGORIES.index("entity")
_TAGS = np.arange(1 + 2 * len(CATEGORIES))
_IS_INSIDE_TAG = (_TAGS > 0) & (_TAGS % 2 == 0)
# [previous, next]. An inside tag must continue a span of its own category.
_TRANSITIONS = np.where(_IS_INSIDE_TAG & ((_TAGS[:, None] + 1) // 2 != (_TAGS + 1) // 2), -np.inf, 0)


class Segment(NamedTuple):
    """A word, or a span before its classification."""

    start: int  # character offsets
    end: int
    token_indices: tuple[int, ...]  # the first token of each word
    category: str = ""


@dataclass(frozen=True, kw_only=True)
class SpanLogProbs:
    segmentation: float
    tasks: Float[np.ndarray, " tasks"]
    roles: Float[np.ndarray, "spans roles"]
    flags: Float[np.ndarray, "spans flags"]
    heads: Float[np.ndarray, "spans head_spans"]


def decode_segments(
    words: Sequence[Segment], log_probs: Float[np.ndarray, "tokens tags"]
) -> tuple[list[Segment], float]:
    """Return the spans of the most probable valid tag sequence, and the log-probability of its least certain word.

    If that sequence has no entity, the word that is most likely to begin one is an entity.
    """
    if not words:
        return [], 0.0
    word_log_probs = log_probs[[word.token_indices[0] for word in words]]
    tags = _run_viterbi(word_log_probs)
    if _ENTITY_BEGIN_TAG not in tags:
        constrained = word_log_probs.copy()
        constrained[word_log_probs[:, _ENTITY_BEGIN_TAG].argmax(), _TAGS != _ENTITY_BEGIN_TAG] = -np.inf
        tags = _run_viterbi(constrained)
    segments: list[Segment] = []
    for word, tag in zip(words, tags, strict=True):
        if tag % 2:
            segments.append(word._replace(category=CATEGORIES[tag // 2]))
        elif tag:
            token_indices = segments[-1].token_indices + word.token_indices
            segments[-1] = segments[-1]._replace(end=word.end, token_indices=token_indices)
    return segments, float(word_log_probs[np.arange(len(words)), tags].min())


def decode_parses(text: str, segments: Sequence[Segment], log_probs: SpanLogProbs) -> list[TaggedText]:
    """Return the best parse, then any with another plausible target, then the text as a need if that is plausible."""
    task, target_log_probs = TASKS[log_probs.tasks.argmax()], log_probs.roles[:, ROLES.index("target")]
    if task == "unrelated":
        return [TaggedText(text=text, task=task, spans=())]
    entity_indices = [index for index, segment in enumerate(segments) if segment.category == "entity"]
    best_index, *other_indices = sorted(entity_indices, key=lambda index: -target_log_probs[index])
    parses = []
    for index in [best_index, *(i for i in other_indices if target_log_probs[i] > _MIN_ALTERNATIVE_LOG_PROB)]:
        spans, log_prob = _decode_tree(segments, log_probs, index)
        probability = math.exp(log_prob + log_probs.segmentation)
        parses.append(TaggedText(text=text, task=task, spans=spans, probability=probability))
    if (need_log_prob := log_probs.tasks[TASKS.index("need")]) > _MIN_ALTERNATIVE_LOG_PROB:
        need = _convert_to_need(parses[0], log_probs.flags[:, FLAGS.index("purpose")])
        if log_probs.segmentation < _MIN_CONSTRAINT_LOG_PROB:
            need = build_need(text)
        parses = [*(parses if task != "need" else []), replace(need, probability=math.exp(need_log_prob))]
    return parses


def _run_viterbi(log_probs: Float[np.ndarray, "words tags"]) -> list[int]:
    scores, backpointers = np.where(_TAGS == 0, 0, -np.inf), []
    for word_log_probs in log_probs:
        path_scores = scores[:, None] + _TRANSITIONS
        backpointers.append(path_scores.argmax(0))
        scores = path_scores.max(0) + word_log_probs
    tags = [int(scores.argmax())]
    for pointers in reversed(backpointers[1:]):
        tags.append(int(pointers[tags[-1]]))
    return tags[::-1]


def _decode_tree(
    segments: Sequence[Segment], log_probs: SpanLogProbs, target_index: int
) -> tuple[tuple[Span, ...], float]:
    """Grow a tree from the target by the most probable attachments. Return its spans and its log-probability."""
    head_indices: dict[int, int | None] = {target_index: None}
    edge_log_probs, log_prob = np.full(log_probs.heads.shape, -np.inf), 0.0
    index = target_index
    for _ in range(len(segments) - 1):
        edge_log_probs[:, index] = log_probs.heads[:, index]
        edge_log_probs[list(head_indices)] = -np.inf
        index, head_index = divmod(int(edge_log_probs.argmax()), len(segments))
        head_indices[index] = head_index
        log_prob += edge_log_probs[index, head_index]
    spans = []
    for index, segment in enumerate(segments):
        roles = [role for role in ROLES_BY_CATEGORY[segment.category] if (role == "target") == (index == target_index)]
        if index not in head_indices.values() and index != target_index:
            # The span classifier overrules an implausible category, such as an entity in "the bathroom sink".
            is_implausible = log_probs.roles[index, list(map(ROLES.index, roles))].max() < _MIN_ALTERNATIVE_LOG_PROB
            roles = [role for role in ROLES if role != "target"] if is_implausible else roles
        role = max(roles, key=lambda role: log_probs.roles[index, ROLES.index(role)])
        log_prob += log_probs.roles[index, ROLES.index(role)]
        flags = frozenset(
            flag for flag, value in zip(FLAGS, log_probs.flags[index], strict=True) if value > -math.log(2)
        )
        spans.append(Span(start=segment.start, end=segment.end, role=role, flags=flags, head_index=head_indices[index]))
    return tuple(spans), float(log_prob)


def _convert_to_need(parse: TaggedText, purpose_log_probs: Float[np.ndarray, " spans"]) -> TaggedText:
    """Flag the target, and each entity that may belong to the purpose. A need often takes several clauses."""
    spans = tuple(
        replace(span, flags=span.flags - {"any"} | {"purpose"})
        if span.role == "target" or (span.category == "entity" and log_prob > _MIN_ALTERNATIVE_LOG_PROB)
        else span
        for span, log_prob in zip(parse.spans, purpose_log_probs, strict=True)
    )
    return replace(parse, task="need", spans=spans)
