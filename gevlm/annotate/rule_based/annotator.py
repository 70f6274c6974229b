"""Links each mention to an object by label, color, visibility and spatial relation.

The annotator receives the ground-truth target, but not the ground-truth landmarks.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp, softmax

from gevlm.annotate.candidates import CandidateObjects
from gevlm.annotate.records import AnnotationTask, Rating, RejectionError, RejectionReason
from gevlm.annotate.rule_based.mention_parser import MIN_LOG_ODDS, Mention, MentionParser
from gevlm.annotate.rule_based.relation_scores import DISTANCE_INDEPENDENT_RELATIONS, score_between, score_relation
from gevlm.synthetic.description_templates import get_color_name
from gevlm.text.labels import STRUCTURAL_LABELS
from gevlm.text.object_tags import format_tag, insert_tags

HIGH_PROBABILITY, MEDIUM_PROBABILITY = 0.9, 0.7  # a link loses one rating point below each
MIN_PROBABILITY = 0.55  # a less probable link rejects the description
_MIN_RELATION_LOG_ODDS = -6.5  # below this, the mentioned object is assumed to have no box
_VISIBLE_LOG_ODDS = 0.7  # for an object that is marked in the selected frame
_COLOR_MATCH_LOG_ODDS = 1.5
_MAX_NEIGHBOR_GAP = 0.5  # in meters
_OTHER_INSTANCE_PATTERN = re.compile(r"\b(another|other|second|similar|identical|matching)\b")


@dataclass(frozen=True, kw_only=True)
class MentionLink:
    mention: Mention
    object_index: int | None  # None if no object matches
    probability: float = 1.0


@dataclass(frozen=True, kw_only=True)
class _RelationMatch:
    relation: str | None
    scores: Float[np.ndarray, " objects"]


class RuleBasedAnnotator:
    """The annotator that the docs and the stored datasets call "geometric" and "geometry"."""

    def __init__(self) -> None:
        self._get_parser = lru_cache(maxsize=1)(_create_parser)
        self._cached_task: AnnotationTask | None = None
        self._cached_links: list[MentionLink] = []

    async def annotate_description(self, task: AnnotationTask) -> str:
        links, tag_numbers = self._get_links(task), task.candidates.tag_numbers
        if ambiguous_link := next((link for link in links if link.probability < MIN_PROBABILITY), None):
            raise RejectionError(RejectionReason.NAN, f'several objects fit "{ambiguous_link.mention.name}"')
        tags = [
            (link.mention.end_offset, tag_numbers[link.object_index]) for link in links if link.object_index is not None
        ]
        return insert_tags(task.result.example.text, tags)

    async def rate_annotation(self, task: AnnotationTask, tagged_text: str) -> Rating:
        """Convert the link probabilities to a rating. This is a confidence, not an independent check."""
        score, reasons = 5, []
        for link in self._get_links(task):
            if link.object_index is None:
                score -= 1
                reasons.append(f'no one object fits "{link.mention.name}"')
            else:
                score -= (link.probability < HIGH_PROBABILITY) + (link.probability < MEDIUM_PROBABILITY)
                label = task.candidates.labels[link.object_index][0]
                tag = format_tag(task.candidates.tag_numbers[link.object_index])
                reasons.append(f'"{link.mention.name}" is the {label} {tag}, at {link.probability:.0%}')
        return Rating(score=max(score, 1), reasons="; ".join(dict.fromkeys(reasons)))

    def _get_links(self, task: AnnotationTask) -> list[MentionLink]:
        if self._cached_task is not task:
            mentions = self._get_parser(task.candidates).parse_mentions(task.result.example.text)
            self._cached_task, self._cached_links = task, _MentionLinker(task, mentions).link_mentions()
        return self._cached_links


def _create_parser(candidates: CandidateObjects) -> MentionParser:
    return MentionParser(candidates.labels)


class _MentionLinker:
    """Links the mentions of one description from left to right, each conditioned on the previous link."""

    def __init__(self, task: AnnotationTask, mentions: list[Mention]) -> None:
        candidates, example = task.candidates, task.result.example
        self._mentions, self._relations, self._heading = mentions, candidates.relations, example.known_pose.heading
        self._object_count = len(candidates.scene)
        self._target_index = candidates.index_by_ground_truth_id[example.target]
        marked_tags = list(task.marked_frame.marked_tags if task.marked_frame else ())
        self._visibility_log_odds = _VISIBLE_LOG_ODDS * np.isin(candidates.tag_numbers, marked_tags)
        self._links: list[MentionLink] = []

    def link_mentions(self) -> list[MentionLink]:
        target_mention_index = self._find_target_mention()
        target_mention = self._mentions[target_mention_index]
        for mention_index, mention in enumerate(self._mentions):
            if mention_index == target_mention_index or (
                mention_index > target_mention_index and self._corefers_with_target(mention, target_mention)
            ):
                self._links.append(MentionLink(mention=mention, object_index=self._target_index))
            elif self._target_index in mention.name_log_odds and not self._refers_to_other_instance(mention):
                continue  # the target's group, as in "of the three chairs"
            else:
                self._links.append(self._link_to_antecedent(mention) or self._link_landmark(mention_index))
        return self._links

    def _find_target_mention(self) -> int:
        """Return the index of the mention that introduces the target."""
        mentions, target_index = self._mentions, self._target_index
        # A mention can be the grammatical subject if no relation or conjunction governs it.
        subject_indices = [
            index
            for index, mention in enumerate(mentions)
            if mention.relation is None and not (index and mention.is_conjunct)
        ]
        matching_indices = [index for index, mention in enumerate(mentions) if target_index in mention.name_log_odds]
        singular_indices = [
            index
            for index in matching_indices
            if not mentions[index].is_plural or mentions[index].name_log_odds[target_index] > 0
        ]
        # A speaker's noun often differs from the label, so accept a leading noun that matches no nearby object.
        accepts_first = 0 in subject_indices and not self._matches_target_neighbor(mentions[0])
        preferred_indices = (
            [index for index in singular_indices if index in subject_indices]
            or [index for index in matching_indices if index in subject_indices]
            or singular_indices
            or ([0] if accepts_first else matching_indices)
        )
        if not preferred_indices:
            raise RejectionError(RejectionReason.NAN, "the text does not name the target")
        return preferred_indices[0]

    def _matches_target_neighbor(self, mention: Mention) -> bool:
        return any(
            log_odds >= 0 and self._relations.gaps[self._target_index, object_index] < _MAX_NEIGHBOR_GAP
            for object_index, log_odds in mention.name_log_odds.items()
        )

    def _corefers_with_target(self, mention: Mention, target_mention: Mention) -> bool:
        if _OTHER_INSTANCE_PATTERN.search(mention.modifiers) or (mention.is_plural and not target_mention.is_plural):
            return False
        target_log_odds = mention.name_log_odds.get(self._target_index, MIN_LOG_ODDS)
        if mention.name != target_mention.name and target_log_odds < max(mention.name_log_odds.values(), default=0):
            return target_mention.name.endswith(mention.name) and mention.relation is None and not mention.is_conjunct
        if mention.relation is None:
            return not (mention.is_conjunct or mention.inverse_relation or mention.modifiers.startswith("a "))
        matches_no_other = mention.name_log_odds.keys() <= {self._target_index}
        is_subject = mention.precedes_verb and mention.starts_clause
        return matches_no_other or mention.modifiers.startswith("this") or is_subject

    def _refers_to_other_instance(self, mention: Mention) -> bool:
        """Return whether `mention`, whose name also matches the target, refers to a single other object."""
        target_log_odds = mention.name_log_odds[self._target_index]
        if max(mention.name_log_odds.values()) > target_log_odds:
            return True
        has_relation = mention.relation not in ("view", None) or mention.is_conjunct or mention.inverse_relation
        is_part_of_target = target_log_odds < 0 and mention.relation == "has"  # as in "it has a wide seat"
        return bool(has_relation) and not (mention.is_plural or is_part_of_target)

    def _link_to_antecedent(self, mention: Mention) -> MentionLink | None:
        """Link a definite mention to an earlier landmark with the same name, if there is one."""
        if mention.modifiers.strip() in ("the", "this") and not mention.is_conjunct:
            for link in self._links:
                if link.mention.name == mention.name and link.object_index not in (None, self._target_index):
                    return replace(link, mention=mention)
        return None

    def _link_landmark(self, mention_index: int) -> MentionLink:
        mention = self._mentions[mention_index]
        prior = self._compute_prior(mention)
        if not np.isfinite(prior).any():
            return MentionLink(mention=mention, object_index=None)
        match = self._match_relation(mention_index)
        relation, relation_scores = match.relation, match.scores
        scores = prior + relation_scores + self._score_next_mention(mention_index)
        best_index = int(scores.argmax())
        # A plural is linked to one member of its group, and any member is correct.
        is_group = mention.is_plural and mention.name_log_odds[best_index] <= 0
        probability = 1.0 if is_group else float(softmax(scores)[best_index])

        # "Near" can mean only that the target is nearer than its distractors.
        is_comparative = relation == "near" and self._is_target_nearest_instance(best_index)
        may_be_distant = (relation in DISTANCE_INDEPENDENT_RELATIONS or is_comparative) and prior[best_index] >= -1
        is_implausible = relation_scores[best_index] + min(prior[best_index], 0) < _MIN_RELATION_LOG_ODDS
        # "The wall" rarely refers to one particular wall.
        is_generic = probability < HIGH_PROBABILITY and self._relations.labels[best_index] in STRUCTURAL_LABELS
        if (is_implausible and not may_be_distant) or is_generic:
            return MentionLink(mention=mention, object_index=None)
        return MentionLink(mention=mention, object_index=best_index, probability=probability)

    def _is_target_nearest_instance(self, landmark_index: int) -> bool:
        """Return whether the target has distractors, and is nearer to the landmark than all of them."""
        relations, target_index = self._relations, self._target_index
        is_distractor = (
            relations.same_category[target_index]
            & relations.is_other[target_index]
            & relations.is_other[landmark_index]
        )
        gaps = relations.gaps[:, landmark_index]
        return bool(is_distractor.any() and gaps[target_index] < gaps[is_distractor].min())

    def _compute_prior(self, mention: Mention) -> Float[np.ndarray, " objects"]:
        """Return each object's log-odds from its name, color and visibility; -inf for the target and non-matches."""
        prior = np.full(self._object_count, -np.inf)
        modifier_words = mention.modifiers.replace("grey", "gray").split()
        for object_index, log_odds in mention.name_log_odds.items():
            color_name = mention.modifiers and get_color_name(self._relations.scene.colors[object_index])
            prior[object_index] = log_odds + _COLOR_MATCH_LOG_ODDS * bool(color_name and color_name in modifier_words)
        prior[self._target_index] = -np.inf
        return prior + self._visibility_log_odds

    def _match_relation(self, mention_index: int) -> _RelationMatch:
        """Determine the relation that locates a mention, and score each object as its landmark."""
        relations, mention = self._relations, self._mentions[mention_index]
        if mention.is_negated:
            return _RelationMatch(relation=None, scores=score_relation(relations, "farthest", self._target_index, None))
        relation = mention.relation
        if relation is None and mention.is_conjunct and self._links:
            relation = self._links[-1].mention.relation
        if relation == "between" and (pair_scores := self._score_between_pair(mention_index)) is not None:
            return _RelationMatch(relation=relation, scores=pair_scores)
        relation, inverse = mention.inverse_relation or relation, mention.inverse_relation is not None
        scores = score_relation(relations, relation, self._target_index, self._heading, inverse)
        if (previous_index := self._get_previous_landmark(mention)) is not None and not mention.is_conjunct:
            # In "the chair by the desk with a lamp on it", the relation attaches to the desk.
            chained_scores = score_relation(relations, relation, previous_index, self._heading, inverse)
            scores = np.maximum(scores - 1, np.where(relations.is_other[previous_index], chained_scores, MIN_LOG_ODDS))
        return _RelationMatch(relation=relation, scores=scores)

    def _score_between_pair(self, mention_index: int) -> Float[np.ndarray, " objects"] | None:
        """Score one landmark of "between A and B". Return None if the other landmark is unknown."""
        mention = self._mentions[mention_index]
        if (previous_index := self._get_previous_landmark(mention)) is not None and mention.is_conjunct:
            return score_between(self._relations, self._target_index)[previous_index]
        next_mention = self._get_next_mention(mention_index)
        if next_mention and next_mention.is_conjunct and np.isfinite(prior := self._compute_prior(next_mention)).any():
            return logsumexp(score_between(self._relations, self._target_index) + prior - prior.max(), axis=1)
        return None

    def _score_next_mention(self, mention_index: int) -> Float[np.ndarray, " objects"] | float:
        """Score each object by its relation to the next mention: "the desk with a lamp" favors a desk that has one."""
        next_mention = self._get_next_mention(mention_index)
        if next_mention is None or next_mention.starts_clause or next_mention.is_conjunct:
            return 0.0
        next_indices = [index for index in next_mention.name_log_odds if index != self._target_index]
        relation, inverse = next_mention.inverse_relation or next_mention.relation, bool(next_mention.inverse_relation)
        if not next_indices or relation in DISTANCE_INDEPENDENT_RELATIONS:
            return 0.0
        scores = np.zeros(self._object_count)
        for object_index in self._mentions[mention_index].name_log_odds:
            next_scores = score_relation(self._relations, relation, object_index, self._heading, inverse)
            scores[object_index] = max([-2.5, *(next_scores[index] for index in next_indices if index != object_index)])
        return scores

    def _get_previous_landmark(self, mention: Mention) -> int | None:
        """Return the object index of the previous link, if it is a landmark in the clause of `mention`."""
        if not self._links or mention.starts_clause or self._links[-1].object_index == self._target_index:
            return None
        return self._links[-1].object_index

    def _get_next_mention(self, mention_index: int) -> Mention | None:
        return self._mentions[mention_index + 1] if mention_index + 1 < len(self._mentions) else None
