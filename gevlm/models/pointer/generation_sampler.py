"""Sampling of a training pack's questions and captions, and of the grounding queries that select their evidence."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gevlm.data.evidence import Evidence
from gevlm.data.example import Example
from gevlm.data.situation import find_anchor_object
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.models.pointer.grounding_sampler import GroundingSample, expand_to_categories
from gevlm.models.pointer.inputs import GenerationSample
from gevlm.synthetic.question_templates import WHAT_COLOR, WHAT_SHAPE
from gevlm.synthetic.questions import CAPTION_PROMPT, QuestionGenerator, QuestionSample, Situation, sample_situation
from gevlm.text.answers import COLOR_PATTERN
from gevlm.text.landmarks import LandmarkFinder
from gevlm.training_data.augmentation import mirror_heading, mirror_position
from gevlm.training_data.text_mirroring import TextMirror

# Per pack.
SITUATION_PROBABILITY = 0.45
_DATASET_SITUATION_PROBABILITY = 0.75  # of the situations, if the scene has any in a dataset
_SITUATION_POSITION_PROBABILITY = 0.3  # that the situation's grounding query gets the speaker's position
_COLOR_DROPOUT_PROBABILITY = 0.08
# Per attempt. A dataset example is anchored if it has a target or a heading from which to build its evidence.
ANCHORED_EXAMPLE_PROBABILITY = 0.3
UNANCHORED_EXAMPLE_PROBABILITY = 0.03
_ATTRIBUTE_QUESTION_PROBABILITY = 0.15  # of the attempts that use no dataset example

_ATTEMPTS_PER_SAMPLE = 8
_MAX_WORDS_BEFORE_NAME = 5  # beyond this, an adjective may describe another object
_NAMING_PROMPT = "what is it?"
_ATTRIBUTE_PATTERN_BY_TEMPLATES = {
    WHAT_COLOR: COLOR_PATTERN,
    WHAT_SHAPE: re.compile(r"\b(round|rectangular|square|circular|oval|cylindrical)\b"),
}
_FIRST_PERSON_PATTERN = re.compile(r"\b(I|me|my)\b")


@dataclass(frozen=True, kw_only=True)
class GenerationBatch:
    samples: list[GenerationSample] = field(default_factory=list)
    # At inference, the evidence comes from grounding the question and the situation. These samples train that step.
    grounding_samples: list[GroundingSample] = field(default_factory=list)


class GenerationSampler:
    """Samples text generation tasks for one scene.

    Args:
        relations: Of the ground-truth scene, after any mirroring.
        grounding_examples: The scene's descriptions, from which color and shape answers are extracted.
        generation_examples: The scene's questions, captions, names and situations.
        is_mirrored: Whether the scene is mirrored, so that the examples' texts and poses must be too.
        rng: The source of all randomness.
    """

    def __init__(
        self,
        relations: SpatialRelations,
        *,
        grounding_examples: Sequence[Example],
        generation_examples: Sequence[Example],
        is_mirrored: bool,
        rng: random.Random,
    ) -> None:
        self._relations = relations
        self._grounding_examples = grounding_examples
        self._is_mirrored = is_mirrored
        self._rng = rng
        self._text_mirror = TextMirror(relations.labels)
        self._situation_examples = [example for example in generation_examples if example.task == "locate"]
        self._prompt_examples = [
            example for example in generation_examples if example.task != "locate" and not _lacks_heading(example)
        ]

    def sample_batch(self, max_count: int) -> GenerationBatch:
        """Sample up to `max_count` prompts, which share one situation or have none."""
        relations, rng, batch = self._relations, self._rng, GenerationBatch()
        situation = self._sample_situation() if rng.random() < SITUATION_PROBABILITY else None
        if situation and situation.text and situation.anchor_index is not None:
            situation_sample = GroundingSample(
                text=situation.text,
                target_indices=(situation.anchor_index,),
                input_heading=situation.heading,
                input_position=situation.position if rng.random() < _SITUATION_POSITION_PROBABILITY else None,
            )
            batch.grounding_samples.append(situation_sample)
        if rng.random() < _COLOR_DROPOUT_PROBABILITY:
            unknown_colors = np.full_like(relations.scene.colors, np.nan)
            relations = SpatialRelations(replace(relations.scene, colors=unknown_colors))

        question_generator = QuestionGenerator(relations, situation, rng)
        for _ in range(_ATTEMPTS_PER_SAMPLE * max_count):
            if (question := self._sample_question(question_generator, situation)) is None:
                continue
            batch.samples.append(
                GenerationSample(prompt=question.question, evidence=question.evidence, answer=question.answer)
            )
            if question.needs_grounding:
                batch.grounding_samples.append(_build_grounding_sample(question, relations))
            if len(batch.samples) == max_count:
                break
        return batch

    def _sample_question(self, generator: QuestionGenerator, situation: Situation | None) -> QuestionSample | None:
        if self._prompt_examples:
            example = self._rng.choice(self._prompt_examples)
            probability = ANCHORED_EXAMPLE_PROBABILITY if _is_anchored(example) else UNANCHORED_EXAMPLE_PROBABILITY
            if self._rng.random() < probability:
                return self._convert_example(example)
        if self._rng.random() < _ATTRIBUTE_QUESTION_PROBABILITY:
            return self._sample_attribute_question(situation)
        return generator.sample_question()

    def _sample_situation(self) -> Situation:
        if self._situation_examples and self._rng.random() < _DATASET_SITUATION_PROBABILITY:
            example = self._transform_text(self._rng.choice(self._situation_examples))
            if example is not None:
                return self._build_situation(example, example.text)
        return sample_situation(self._relations, self._rng)

    def _build_situation(self, example: Example, text: str) -> Situation:
        """Return the situation of an SQA3D-style `example`, whose recorded position is the speaker's."""
        pose = example.known_pose
        assert pose.heading is not None
        heading = mirror_heading(pose.heading) if self._is_mirrored else pose.heading
        if pose.position is None:
            return Situation(text=text, anchor_index=None, heading=heading)
        position = mirror_position(tuple(pose.position)) if self._is_mirrored else tuple(pose.position)
        anchor_index = find_anchor_object(self._relations, np.array(position))
        return Situation(text=text, anchor_index=anchor_index, heading=heading, position=position)

    def _convert_example(self, original_example: Example) -> QuestionSample | None:
        if (example := self._transform_text(original_example)) is None:
            return None
        relations, index_by_id = self._relations, self._relations.scene.index_by_id
        if example.task != "answer":
            return QuestionSample(
                question=CAPTION_PROMPT if example.task == "caption" else _NAMING_PROMPT,
                answer=example.text,
                evidence=Evidence(relations, (index_by_id[example.target],)),
                needs_grounding=False,
            )
        speaker_pose = None
        if example.speaker_pose.heading is not None:
            speaker_pose = self._build_situation(example, "").compute_speaker_pose(relations)
        focus_indices = tuple(index_by_id[object_id] for object_id in example.targets)
        if not focus_indices:  # fall back on the objects of the first label that the question mentions
            groups = LandmarkFinder(relations.labels).find_landmark_groups(example.text, target_index=None)
            focus_indices = tuple(sorted(groups[0])) if groups else ()
        return QuestionSample(
            question=example.text,
            answer=self._rng.choice(example.answers),
            evidence=Evidence(relations, focus_indices, speaker_pose),
            needs_grounding=bool(example.targets),
            has_complete_targets=False,
        )

    def _sample_attribute_question(self, situation: Situation | None) -> QuestionSample | None:
        """Ask for the color or shape that a dataset description gives its target.

        Synthetic questions can only estimate the color, from the mean RGB value.
        """
        if not self._grounding_examples:
            return None
        relations, rng = self._relations, self._rng
        for example in rng.choices(self._grounding_examples, k=3):
            if not example.target_name:
                continue
            modifiers, name, _ = example.text.lower().partition(example.target_name)
            if not name or len(modifiers.split()) > _MAX_WORDS_BEFORE_NAME:
                continue
            for templates, pattern in _ATTRIBUTE_PATTERN_BY_TEMPLATES.items():
                if len(values := pattern.findall(modifiers)) != 1:
                    continue
                target_index = relations.scene.index_by_id[example.target]
                if np.isnan(relations.scene.colors[target_index]).any():
                    continue
                speaker_pose = situation.compute_speaker_pose(relations) if situation else None
                return QuestionSample(
                    question=rng.choice(templates).format(f"the {name}"),
                    answer=values[0].replace("grey", "gray"),
                    evidence=Evidence(relations, (target_index,), speaker_pose),
                    needs_grounding=False,
                )
        return None

    def _transform_text(self, example: Example) -> Example | None:
        """Return `example` with mirrored text if the scene is mirrored, or None if its text cannot be mirrored."""
        return self._text_mirror.mirror_example(example) if self._is_mirrored else example


def _build_grounding_sample(question: QuestionSample, relations: SpatialRelations) -> GroundingSample:
    speaker_pose = question.evidence.speaker_pose
    return GroundingSample(
        text=question.question,
        target_indices=question.evidence.focus_indices,
        landmark_groups=expand_to_categories(relations, question.landmark_indices),
        has_all_targets=question.has_complete_targets,
        input_heading=speaker_pose.heading if speaker_pose else None,
    )


def _is_anchored(example: Example) -> bool:
    return bool(example.target or example.targets) or example.speaker_pose.rotation is not None


def _lacks_heading(example: Example) -> bool:
    """Return whether `example` asks about the speaker without a heading, so that no evidence could answer it."""
    return (
        example.task == "answer"
        and example.speaker_pose.rotation is None
        and _FIRST_PERSON_PATTERN.search(example.text) is not None
    )
