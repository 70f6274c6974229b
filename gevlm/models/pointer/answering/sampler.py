"""Sampling of a training pack's dataset questions and situations. Importing this module loads no torch."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from jaxtyping import Int

from gevlm.data.deduplication import DeduplicatedScene
from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.models.pointer.answer_vocabulary import NAME_FORM_COUNT, AnswerVocabulary, parse_named_answers
from gevlm.models.pointer.question_inputs import (
    MAX_NAMED_ANSWERS,
    AnswerTargets,
    QuestionBatch,
    build_posed_text_inputs,
)
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.tokenizer import TextTokenizer
from gevlm.text.answers import normalize_answer
from gevlm.training_data.augmentation import mirror_heading, mirror_position
from gevlm.training_data.text_mirroring import TextMirror

QUESTIONS_PER_PACK, SITUATIONS_PER_PACK = 24, 6
_POSITION_NOISE = 0.12  # meters; the localizer's positions are the centers of grid cells
_UNUSED_POSE_PROBABILITY = 0.1  # teaches the classifier to ignore a pose that the question does not use
_HEADING_DROPOUT_PROBABILITY = 0.03


class QuestionSampler:
    """Samples the `QuestionBatch` of one pack.

    Args:
        scene: The ground-truth scene, after any mirroring.
        is_mirrored: Whether the scene is mirrored, so that the examples' texts and poses must be too.
        rng: The source of all randomness.
    """

    def __init__(self, scene: Scene, *, is_mirrored: bool, rng: random.Random) -> None:
        self._scene, self._is_mirrored, self._rng = scene, is_mirrored, rng
        self._text_mirror = TextMirror(scene.labels)

    def sample_batch(
        self,
        examples: Sequence[Example],
        candidates: DeduplicatedScene,
        candidate_indices: Int[np.ndarray, " ground_truth_objects"],
        vocabulary: AnswerVocabulary,
        tokenizer: TextTokenizer,
    ) -> QuestionBatch[np.ndarray] | None:
        """Return None if `examples` has no question. `candidate_indices` are as in `build_training_pack`."""
        answered_examples = [example for example in examples if example.task == "answer" and example.answers]
        if not (questions := list(islice(self._shuffle_examples(answered_examples), QUESTIONS_PER_PACK))):
            return None
        located_examples = [example for example in examples if _has_situation(example)]
        situations = [
            self._build_utterance(example, self._rng.choice(example.situations or [example.text]))
            for example in islice(self._shuffle_examples(located_examples), SITUATIONS_PER_PACK)
        ]
        focus_mask = np.zeros((len(questions), len(candidates.scene)), bool)
        for row, question in zip(focus_mask, questions, strict=True):
            indices = candidate_indices[[self._scene.index_by_id[object_id] for object_id in question.targets]]
            row[indices[indices >= 0]] = True
        answers = [normalize_answer(self._rng.choice(question.answers)).strip() for question in questions]
        return QuestionBatch(
            questions=build_posed_text_inputs(candidates, list(map(self._build_question, questions)), tokenizer),
            situations=build_posed_text_inputs(candidates, situations, tokenizer),
            answers=build_answer_targets(answers, candidates.labels, vocabulary, focus_mask),
        )

    def _shuffle_examples(self, examples: Sequence[Example]) -> Iterator[Example]:
        """Yield `examples` in a random order. In a mirrored scene, mirror them, and omit those that cannot be."""
        shuffled = self._rng.sample(examples, len(examples))
        return filter(None, map(self._text_mirror.mirror_example, shuffled)) if self._is_mirrored else iter(shuffled)

    def _build_question(self, example: Example) -> Utterance:
        rng, utterance = self._rng, self._build_utterance(example, example.text)
        if utterance.position:
            return replace(utterance, position=tuple(rng.gauss(value, _POSITION_NOISE) for value in utterance.position))
        if utterance.heading is None and rng.random() < _UNUSED_POSE_PROBABILITY:
            position = tuple(rng.uniform(min(values), max(values)) for values in self._scene.centers.T)
            return replace(utterance, heading=rng.uniform(-math.pi, math.pi), position=position)
        return utterance

    def _build_utterance(self, example: Example, text: str) -> Utterance:
        """Give `text` the heading and the recorded position of `example`."""
        if example.speaker_pose.heading is None or example.camera_pose.position is None:
            return Utterance(text)
        heading, position = example.speaker_pose.heading, tuple(example.camera_pose.position)
        if self._is_mirrored:
            heading, position = mirror_heading(heading), mirror_position(position)
        has_heading = self._rng.random() > _HEADING_DROPOUT_PROBABILITY
        return Utterance(text, heading=heading if has_heading else None, position=position)


def build_answer_targets(
    answers: Sequence[str], labels: Sequence[str], vocabulary: AnswerVocabulary, focus_mask: np.ndarray
) -> AnswerTargets[np.ndarray]:
    """List the ways to give each normalized answer, preferring those whose prefix is in `vocabulary`."""
    label_indices, prefix_indices = np.full((2, len(answers), MAX_NAMED_ANSWERS), -1)
    form_mask = np.zeros((*label_indices.shape, NAME_FORM_COUNT), bool)
    for row, answer in enumerate(answers):
        named_answers = parse_named_answers(answer, labels)
        named_answers = [item for item in named_answers if item.prefix in vocabulary.prefix_indices] or named_answers
        for column, item in enumerate(named_answers[:MAX_NAMED_ANSWERS]):
            label_indices[row, column] = item.label_index
            prefix_indices[row, column] = vocabulary.prefix_indices.get(item.prefix, -1)
            form_mask[row, column, list(item.form_indices)] = True
    return AnswerTargets(
        literal_indices=np.array([vocabulary.literal_indices.get(answer, -1) for answer in answers]),
        label_indices=label_indices,
        prefix_indices=prefix_indices,
        form_mask=form_mask,
        focus_mask=focus_mask,
    )


def _has_situation(example: Example) -> bool:
    return (example.task == "locate" or bool(example.situations)) and example.camera_pose.position is not None
