"""Generation of question-answer pairs and captions from a scene's boxes."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gevlm.data.evidence import MAX_COUNT_PER_SIDE, Evidence
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.data.scene import Scene
from gevlm.data.situation import SEAT_LABELS, SIDES, SpeakerPose
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.geometry.cameras import make_level_rotation
from gevlm.readers.datasets.sqa3d import classify_question
from gevlm.synthetic import question_templates
from gevlm.synthetic.captions import compose_caption, describe_location
from gevlm.synthetic.description_templates import (
    RELATION_TEMPLATES,
    add_indefinite_article,
    format_count,
    get_color_name,
    join_with_and,
)
from gevlm.synthetic.descriptions import (
    sample_label_alias,
    sample_landmark_phrase,
    sample_natural_heading,
    sample_target,
)
from gevlm.synthetic.multi_target import ObjectGroup, sample_absent_label, sample_object_group
from gevlm.synthetic.predicates import PredicateSampler
from gevlm.text.labels import pluralize_noun

CAPTION_PROMPT = "describe it."
_NO_HEADING_ANSWER = "unknown without a heading"
_ABSENT_OBJECT_ANSWER = "there is none"
_MAX_REACHABLE_GAP = 0.8  # meters
_MAX_VISIBLE_BEARING = 1.3  # radians


@dataclass(frozen=True)
class Situation:
    """A speaker's pose in the scene frame and its description, as in SQA3D."""

    text: str | None
    anchor_index: int | None  # the object that the speaker sits on or faces
    heading: float  # radians
    position: tuple[float, ...] | None = None

    def compute_speaker_pose(self, relations: SpatialRelations) -> SpeakerPose:
        """Return the pose that `anchor_index` and `heading` imply. It does not depend on `position`."""
        return SpeakerPose.from_situation(relations, self.anchor_index, self.heading)


@dataclass(frozen=True)
class QuestionSample:
    question: str
    answer: str
    evidence: Evidence
    landmark_indices: tuple[int, ...] = ()
    needs_grounding: bool = True  # False if the answer does not depend on grounding the question
    has_complete_targets: bool = True  # the question refers to no objects outside `evidence.focus_indices`


@dataclass(frozen=True, kw_only=True)
class _ObjectReference:
    object_index: int
    phrase: str  # identifies the object, such as "the lamp on the desk"
    landmark_indices: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class _CountedGroup:
    plural_noun: str
    location_phrase: str
    object_count: int
    evidence: Evidence
    landmark_indices: tuple[int, ...]


def generate_question_examples(scene: Scene, max_count: int, rng: random.Random) -> list[Example]:
    """Generate up to `max_count` questions. Every third one has a `Situation`."""
    relations, examples = SpatialRelations(scene), dict[str, Example]()
    for _ in range(10 * max_count):
        situation = sample_situation(relations, rng) if len(examples) % 3 == 2 else None
        sample = QuestionGenerator(relations, situation, rng).sample_question()
        if len(examples) < max_count and sample and sample.question not in (CAPTION_PROMPT, *examples):
            examples[sample.question] = Example(
                key=f"{scene.name}-{len(examples)}",
                scene_id=scene.name,
                text=sample.question,
                speaker_pose=Pose(rotation=make_level_rotation(situation.heading) if situation else None),
                subsets=(classify_question(sample.question),),
                task="answer",
                answers=(sample.answer,),
                situations=(situation.text,) if situation and situation.text else (),
            )
    return list(examples.values())


def sample_situation(relations: SpatialRelations, rng: random.Random) -> Situation:
    """Sample a speaker who sits on or faces an object, or one at the room's center with no text."""
    heading, anchor_index = rng.uniform(-math.pi, math.pi), sample_target(relations, rng)
    if anchor_index is None or relations.same_category[anchor_index].sum() > 2 or rng.random() < 0.2:
        return Situation(text=None, anchor_index=None, heading=heading)
    is_seat = relations.labels[anchor_index].endswith(SEAT_LABELS)
    heading = sample_natural_heading(relations, anchor_index, rng) + math.pi * is_seat
    template = rng.choice(question_templates.SITTING if is_seat else question_templates.STANDING)
    text = template.format(sample_label_alias(relations.labels[anchor_index], rng))
    side_index = rng.randrange(len(SIDES))
    landmark_index = SpeakerPose.from_situation(relations, anchor_index, heading).find_prominent_object(side_index)
    if landmark_index is not None and landmark_index != anchor_index:
        side_phrase = rng.choice(question_templates.SIDE_PHRASES[SIDES[side_index]])
        text += f" with {add_indefinite_article(relations.labels[landmark_index])} {side_phrase}"
    return Situation(text=f"{text}.", anchor_index=anchor_index, heading=heading)


class QuestionGenerator:
    """Sample questions about one scene. With a `situation`, they include questions relative to the speaker."""

    def __init__(self, relations: SpatialRelations, situation: Situation | None, rng: random.Random) -> None:
        self._relations, self._rng = relations, rng
        self._heading = situation.heading if situation else None
        self._speaker_pose = situation.compute_speaker_pose(relations) if situation else None

    def sample_question(self) -> QuestionSample | None:
        """Sample a question type, then a question. Return None if the attempt produces none."""
        weighted_samplers: list[tuple[float, Callable[[], QuestionSample | None]]] = [
            (3.0, self._sample_support_question),
            (4.0, self._sample_relation_question),
            (3.0, self._sample_count_question),
            (1.0, self._sample_existence_question),
            (1.5, self._sample_color_question),
            (0.5, self._sample_absent_object_question),
            (0.5, self._sample_unanswerable_question),
        ]
        if self._speaker_pose:
            weighted_samplers += [
                (3.0, self._sample_count_question),
                (4.0, self._sample_side_question),
                (8.0, self._sample_egocentric_question),
            ]
        else:
            weighted_samplers += [
                (2.5, self._sample_location_question),
                (2.0, self._sample_caption),
                (0.3, self._sample_side_question),
            ]
        weights, samplers = zip(*weighted_samplers, strict=True)
        return self._rng.choices(samplers, weights)[0]()

    def _make_evidence(self, *focus_indices: int) -> Evidence:
        return Evidence(self._relations, focus_indices, self._speaker_pose)

    def _fill_template(self, templates: tuple[str, ...], *arguments: str) -> str:
        """Sample one of `templates` and format it with `arguments`."""
        return self._rng.choice(templates).format(*arguments)

    def _sample_side_phrase(self, side: str) -> str:
        return self._rng.choice(question_templates.SIDE_PHRASES[side])

    def _sample_object_reference(self) -> _ObjectReference | None:
        relations, speaker_pose, rng = self._relations, self._speaker_pose, self._rng
        if (object_index := sample_target(relations, rng)) is None:
            return None
        candidates = relations.same_category[object_index]
        noun = sample_label_alias(relations.labels[object_index], rng)
        if speaker_pose and (side_index := speaker_pose.side_indices[object_index]) >= 0 and rng.random() < 0.4:
            if (speaker_pose.side_indices[candidates] == side_index).sum() != 1:
                return None
            side_phrase = self._sample_side_phrase(SIDES[side_index])
            return _ObjectReference(object_index=object_index, phrase=f"the {noun} {side_phrase}")
        if candidates.sum() == 1 and rng.random() < 0.8:
            color = get_color_name(relations.scene.colors[object_index]) if rng.random() < 0.25 else None
            return _ObjectReference(object_index=object_index, phrase=f"the {color} {noun}" if color else f"the {noun}")
        sampler = PredicateSampler(relations, object_index, 0, rng)
        predicate = sampler.sample_predicate(candidates, allow_view_dependent=False)
        if predicate is None or (candidates & predicate.matches).sum() > 1:
            return None
        phrases = [sample_landmark_phrase(relations, index, object_index, rng) for index in predicate.landmark_indices]
        clause = self._fill_template(RELATION_TEMPLATES[predicate.relation].clauses, *phrases)
        return _ObjectReference(
            object_index=object_index, phrase=f"the {noun} {clause}", landmark_indices=predicate.landmark_indices
        )

    def _sample_counted_group(self) -> _CountedGroup | None:
        relations, rng = self._relations, self._rng
        group: ObjectGroup | None
        if rng.random() < 0.12 and (label := sample_absent_label(relations, rng)):
            group = ObjectGroup(plural_noun=pluralize_noun(label))
        elif (group := sample_object_group(relations, rng)) is None:
            return None
        evidence = self._make_evidence(*group.object_indices)
        if self._speaker_pose and not group.clause and rng.random() < 0.75:
            side_counts = evidence.count_focus_objects()[1:]
            (side_index,) = rng.choices(range(len(SIDES)), [0.15 + bool(count) for count in side_counts])
            if (object_count := side_counts[side_index]) > MAX_COUNT_PER_SIDE:
                return None
            location_phrase = self._sample_side_phrase(SIDES[side_index])
        else:
            object_count = len(group.object_indices)
            location_phrase = group.clause or rng.choice(question_templates.WHOLE_SCENE_PHRASES)
        return _CountedGroup(
            plural_noun=group.plural_noun,
            location_phrase=location_phrase,
            object_count=object_count,
            evidence=evidence,
            landmark_indices=group.landmark_indices,
        )

    def _sample_support_question(self) -> QuestionSample | None:
        """Example: "what is on the desk?"."""
        relations = self._relations
        if (reference := self._sample_object_reference()) is None or len(reference.landmark_indices) > 1:
            return None
        is_supported = relations.is_on[:, reference.object_index] & relations.is_describable
        evidence = self._make_evidence(*np.flatnonzero(is_supported).tolist())
        if not evidence.focus_indices and self._rng.random() < 0.9:
            return None
        answer = join_with_and([relations.labels[index] for index in evidence.select_label_representatives()])
        question = self._fill_template(question_templates.WHAT_IS_ON, reference.phrase)
        landmark_indices = (reference.object_index, *reference.landmark_indices)
        return QuestionSample(question, answer or "nothing", evidence, landmark_indices)

    def _sample_relation_question(self) -> QuestionSample | None:
        """Example: "what is to the left of the desk?"."""
        relations, rng = self._relations, self._rng
        if (reference := self._sample_object_reference()) is None or len(reference.landmark_indices) > 1:
            return None
        object_index = reference.object_index
        heading = sample_natural_heading(relations, object_index, rng) if self._heading is None else self._heading
        sampler = PredicateSampler(relations, object_index, heading, rng)
        predicates = [sampler.sample_predicate(sampler.same_category, allow_view_dependent=True) for _ in range(3)]
        inverses = question_templates.INVERSE_RELATIONS
        invertible = [predicate for predicate in predicates if predicate and predicate.relation in inverses]
        if not invertible:
            return None
        relation, (answer_index,) = invertible[0].relation, invertible[0].landmark_indices
        if rng.random() < 0.3:
            templates = question_templates.IS_RELATED_TO_WHAT
        else:
            templates, relation = question_templates.WHAT_IS_RELATED_TO, inverses[relation]
        preposition = rng.choice(question_templates.PREPOSITIONS[relation])
        return QuestionSample(
            question=self._fill_template(templates, reference.phrase, preposition),
            answer=relations.labels[answer_index],
            evidence=self._make_evidence(answer_index),
            landmark_indices=(object_index, *reference.landmark_indices),
            has_complete_targets=False,
        )

    def _sample_count_question(self) -> QuestionSample | None:
        """Example: "how many chairs are behind me?"."""
        if (group := self._sample_counted_group()) is None:
            return None
        if self._rng.random() < 0.2:
            templates, answer = question_templates.ODD_OR_EVEN, "odd" if group.object_count % 2 else "even"
        else:
            templates, answer = question_templates.HOW_MANY, format_count(group.object_count)
        question = self._fill_template(templates, group.plural_noun, group.location_phrase)
        return QuestionSample(question, answer, group.evidence, group.landmark_indices)

    def _sample_existence_question(self) -> QuestionSample | None:
        """Example: "is there a lamp on the desk?"."""
        relations, rng = self._relations, self._rng
        if rng.random() < 0.35 and (label := sample_absent_label(relations, rng)):
            location_phrase = rng.choice(question_templates.WHOLE_SCENE_PHRASES)
            question = self._fill_template(question_templates.IS_THERE, add_indefinite_article(label), location_phrase)
            return QuestionSample(question, "no", self._make_evidence())
        if (group := self._sample_counted_group()) is None:
            return None
        if group.evidence.focus_indices and rng.random() < 0.7:
            noun_phrase = add_indefinite_article(relations.labels[group.evidence.focus_indices[0]])
            question = self._fill_template(question_templates.IS_THERE, noun_phrase, group.location_phrase)
        else:
            question = self._fill_template(question_templates.ARE_THERE, group.plural_noun, group.location_phrase)
        return QuestionSample(question, _format_yes_no(group.object_count > 0), group.evidence, group.landmark_indices)

    def _sample_color_question(self) -> QuestionSample | None:
        if (reference := self._sample_object_reference()) is None:
            return None
        color = self._relations.scene.colors[reference.object_index]
        answer = "unknown" if np.isnan(color).any() else get_color_name(color)
        if answer is None or answer in reference.phrase:
            return None
        question = self._fill_template(question_templates.WHAT_COLOR, reference.phrase)
        return QuestionSample(question, answer, self._make_evidence(reference.object_index), reference.landmark_indices)

    def _sample_absent_object_question(self) -> QuestionSample | None:
        """Ask for the location or color of an object that is not in the scene."""
        label = sample_absent_label(self._relations, self._rng)
        templates = self._rng.choice([question_templates.WHERE, question_templates.WHAT_COLOR])
        if label is None:
            return None
        question = self._fill_template(templates, f"the {label}")
        return QuestionSample(question, _ABSENT_OBJECT_ANSWER, self._make_evidence())

    def _sample_unanswerable_question(self) -> QuestionSample | None:
        """Ask for a property that boxes do not record, such as whether a door is open."""
        if (reference := self._sample_object_reference()) is None:
            return None
        question = self._fill_template(question_templates.UNANSWERABLE, reference.phrase)
        evidence = self._make_evidence(reference.object_index)
        return QuestionSample(question, "unknown", evidence, reference.landmark_indices)

    def _sample_location_question(self) -> QuestionSample | None:
        """Example: "where is the lamp?"."""
        if (reference := self._sample_object_reference()) is None:
            return None
        evidence = self._make_evidence(reference.object_index)
        answer = describe_location(evidence)[0]
        question = self._fill_template(question_templates.WHERE, reference.phrase)
        return QuestionSample(question, answer, evidence, reference.landmark_indices)

    def _sample_caption(self) -> QuestionSample | None:
        relations = self._relations
        if (object_index := sample_target(relations, self._rng)) is None:
            return None
        evidence = self._make_evidence(object_index)
        caption = compose_caption(evidence, get_color_name(relations.scene.colors[object_index]))
        return QuestionSample(CAPTION_PROMPT, caption, evidence, needs_grounding=False)

    def _sample_side_question(self) -> QuestionSample | None:
        """Example: "what is on my left?"."""
        relations, rng = self._relations, self._rng
        side_index = rng.randrange(len(SIDES))
        if self._speaker_pose is None:
            answer = _NO_HEADING_ANSWER
        else:
            object_index = self._speaker_pose.find_prominent_object(side_index)
            answer = "nothing" if object_index is None else relations.labels[object_index]
        # At inference, grounding returns an object for any text. A random focus teaches the model to ignore it here.
        focus_index = sample_target(relations, rng) if rng.random() < 0.8 else None
        evidence = self._make_evidence() if focus_index is None else self._make_evidence(focus_index)
        question = self._fill_template(question_templates.WHAT_ON_SIDE, self._sample_side_phrase(SIDES[side_index]))
        return QuestionSample(question, answer, evidence, needs_grounding=False)

    def _sample_egocentric_question(self) -> QuestionSample | None:
        """Ask for the direction, visibility or reachability of an object whose whole category is on one side."""
        relations, speaker_pose, rng = self._relations, self._speaker_pose, self._rng
        assert speaker_pose is not None
        if (object_index := sample_target(relations, rng)) is None:
            return None
        side_index = speaker_pose.side_indices[object_index]
        if side_index < 0 or (speaker_pose.side_indices[relations.same_category[object_index]] != side_index).any():
            return None
        label, side, bearing = relations.labels[object_index], SIDES[side_index], speaker_pose.bearings[object_index]
        phrase, queried_side = f"the {sample_label_alias(label, rng)}", rng.choice([side, rng.choice(SIDES)])
        goal = self._fill_template(
            question_templates.GOALS_BY_LABEL.get(label, ()) * 3 + question_templates.GENERIC_GOALS, phrase
        )
        is_visible = abs(bearing) < _MAX_VISIBLE_BEARING
        is_reachable = speaker_pose.gaps[object_index] < _MAX_REACHABLE_GAP
        question, answer = rng.choice(
            [
                *[(self._fill_template(question_templates.WHICH_WAY, goal), question_templates.MOVEMENT_ANSWERS[side])]
                * 4,
                (
                    self._fill_template(question_templates.WHERE + question_templates.WHICH_SIDE, phrase),
                    question_templates.DIRECTION_ANSWERS[side],
                ),
                (self._fill_template(question_templates.LEFT_OR_RIGHT, phrase), "left" if bearing > 0 else "right"),
                (
                    self._fill_template(question_templates.IS_ON_SIDE, phrase, self._sample_side_phrase(queried_side)),
                    _format_yes_no(queried_side == side),
                ),
                *[(self._fill_template(question_templates.CAN_I_SEE, phrase), _format_yes_no(is_visible))] * 2,
                (self._fill_template(question_templates.CAN_I_REACH, phrase), _format_yes_no(is_reachable)),
            ]
        )
        return QuestionSample(question, answer, self._make_evidence(object_index), has_complete_targets=False)


def _format_yes_no(value: bool) -> str:
    return "yes" if value else "no"
