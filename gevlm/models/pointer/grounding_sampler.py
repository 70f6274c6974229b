"""Sampling of a training pack's grounding queries, as a mixture of dataset examples and synthetic descriptions."""

import math
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gevlm.data.example import MODEL_LABELED_SUBSET, USER_TEXT_SUBSET, VIEW_LABEL_SUBSET, Example
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.synthetic.affordances import AFFORDANCES
from gevlm.synthetic.descriptions import (
    Description,
    sample_affordance_description,
    sample_description,
    sample_distance_description,
    sample_natural_heading,
    sample_position,
    sample_target,
)
from gevlm.synthetic.multi_target import is_label_absent, sample_plural_description, sample_zero_target_description
from gevlm.text.labels import STRUCTURAL_LABELS
from gevlm.text.landmarks import LandmarkFinder
from gevlm.training_data.augmentation import mirror_heading, mirror_position
from gevlm.training_data.text_mirroring import TextMirror

# Per iteration of the sampler.
SYNTHETIC_PROBABILITY = 0.3  # while unused dataset examples remain
ZERO_TARGET_PROBABILITY = 0.07
MULTI_TARGET_PROBABILITY = 0.05
# Per synthetic single-target description. The first three are tried in this order.
SPEAKER_POSITION_PROBABILITY = 0.2  # the text locates the target relative to the speaker
AFFORDANCE_PROBABILITY = 0.05  # the text gives the target's function instead of its name
DISTANCE_PROBABILITY = 0.35  # "closest" or "farthest"; about half of these attempts succeed
INPUT_HEADING_PROBABILITY = 0.5
# Per sample without a position. It teaches the model to ignore a position that the text does not use.
UNUSED_POSITION_PROBABILITY = 0.2

MAX_NOUN_PHRASE_WORDS = 5  # a dataset text this short is assumed to contain no spatial relation
_NOUN_PHRASE_EXPANSION_PROBABILITY = 0.85
_NEGATIVE_EXAMPLE_FRACTION = 0.25  # of zero-target samples
_MAX_ITERATIONS = 200
_SPEAKER_PRONOUN_PATTERN = re.compile(r"\b(i|me|my|you|your|us)\b", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class GroundingSample:
    """A grounding query and its supervision.

    Indices refer to the ground-truth scene. Headings (radians) and positions (meters) are in the scene frame, after
    any mirroring.
    """

    text: str
    target_indices: tuple[int, ...]
    landmark_groups: list[set[int]] = field(default_factory=list)  # the possible referents of each landmark mention
    has_all_targets: bool = False  # the text is true of no other object
    has_all_landmarks: bool = False  # the text mentions no other landmark
    input_heading: float | None = None
    input_position: tuple[float, ...] | None = None
    view_label_heading: float | None = None  # supervises the view distribution; never a model input


class GroundingSampler:
    """An iterable of samples for one scene, which uses each of `examples` at most once.

    Args:
        relations: Of the ground-truth scene, after any mirroring.
        examples: The scene's grounding examples.
        weights: The sampling weight of each of `examples`.
        negative_examples: Examples of any scene. One whose target label is absent here is a zero-target sample.
        is_mirrored: Whether the scene is mirrored, so that the texts and poses of `examples` must be too.
        rng: The source of all randomness.
    """

    def __init__(
        self,
        relations: SpatialRelations,
        *,
        examples: Sequence[Example],
        weights: Sequence[float],
        negative_examples: Sequence[Example],
        is_mirrored: bool,
        rng: random.Random,
    ) -> None:
        self._relations = relations
        self._negative_examples = negative_examples
        self._is_mirrored = is_mirrored
        self._rng = rng
        self._landmark_finder = LandmarkFinder(relations.labels)
        self._text_mirror = TextMirror(relations.labels)
        shuffle_keys = [rng.random() ** (1 / weight) for weight in weights]  # Efraimidis-Spirakis sampling
        self._unused_examples = [examples[index] for index in np.argsort(shuffle_keys)]

    def __iter__(self) -> Iterator[GroundingSample]:
        for _ in range(_MAX_ITERATIONS):
            if sample := self._sample_zero_or_multi_target():
                yield self._maybe_add_unused_position(sample)
            if self._unused_examples and self._rng.random() > SYNTHETIC_PROBABILITY:
                sample = self._convert_example(self._unused_examples.pop())
            else:
                sample = self._sample_synthetic()
            if sample:
                yield self._maybe_add_unused_position(sample)

    def _maybe_add_unused_position(self, sample: GroundingSample) -> GroundingSample:
        if (
            self._rng.random() < UNUSED_POSITION_PROBABILITY
            and sample.input_position is None
            and not _SPEAKER_PRONOUN_PATTERN.search(sample.text)
        ):
            return replace(sample, input_position=tuple(sample_position(self._relations, self._rng)))
        return sample

    def _sample_zero_or_multi_target(self) -> GroundingSample | None:
        relations, rng = self._relations, self._rng
        uniform = rng.random()
        if self._negative_examples and uniform < _NEGATIVE_EXAMPLE_FRACTION * ZERO_TARGET_PROBABILITY:
            # Without dataset texts among the negatives, the model would predict no target only for templated text.
            for example in rng.choices(self._negative_examples, k=6):
                if is_label_absent(example.target_name, relations):
                    return GroundingSample(text=example.text, target_indices=(), has_all_targets=True)
            return None
        if uniform > ZERO_TARGET_PROBABILITY + MULTI_TARGET_PROBABILITY:
            return None
        sampler = sample_zero_target_description if uniform < ZERO_TARGET_PROBABILITY else sample_plural_description
        for _ in range(3):
            if description := sampler(relations, rng):
                return GroundingSample(
                    text=description.text,
                    target_indices=description.target_indices,
                    landmark_groups=expand_to_categories(relations, description.landmark_indices),
                    has_all_targets=True,
                    has_all_landmarks=True,
                    input_heading=rng.uniform(-math.pi, math.pi) if rng.random() < 0.25 else None,
                )
        return None

    def _convert_example(self, example: Example) -> GroundingSample | None:
        """Return the sample for `example`, or None if the scene is mirrored and the text cannot be."""
        text = example.text
        if self._is_mirrored:
            if (mirrored_example := self._text_mirror.mirror_example(example)) is None:
                return None
            text = mirrored_example.text
        heading = self._transform_heading(example.speaker_pose.heading)
        position = self._transform_position(example.speaker_position)
        if heading is None and position is None:
            return self._build_sample_from_example(example, text, has_speaker_pose=False)
        sample = self._build_sample_from_example(example, text, has_speaker_pose=True)
        return replace(sample, input_heading=heading, input_position=position)

    def _build_sample_from_example(self, example: Example, text: str, has_speaker_pose: bool) -> GroundingSample:
        """Return the targets and landmarks of `example`, whose possibly mirrored text is `text`."""
        index_by_id = self._relations.scene.index_by_id
        if example.task == "find":
            target_indices = tuple(index_by_id[object_id] for object_id in example.targets)
            groups = self._landmark_finder.find_landmark_groups(text, target_indices[0]) if target_indices else []
            return GroundingSample(
                text=text, target_indices=target_indices, landmark_groups=groups, has_all_targets=True
            )

        target_index = index_by_id[example.target]
        landmark_indices = [index_by_id[object_id] for object_id in example.landmarks or ()]
        if USER_TEXT_SUBSET in example.subsets:
            groups = self._landmark_finder.find_landmark_groups(text, target_index)
            return GroundingSample(text=text, target_indices=(target_index,), landmark_groups=groups)
        # A recorded camera faces its target, so its heading is only a label. A speaker's pose is an input instead.
        view_label_heading = None if has_speaker_pose else self._transform_heading(example.known_pose.heading)
        # Landmarks from `gevlm annotate` may be incomplete.
        if example.landmarks is not None and MODEL_LABELED_SUBSET not in example.subsets:
            groups = [{index} for index in landmark_indices]
            return GroundingSample(
                text=text,
                target_indices=(target_index,),
                landmark_groups=groups,
                has_all_landmarks=True,
                view_label_heading=view_label_heading if VIEW_LABEL_SUBSET in example.subsets else None,
            )
        return self._build_sample_with_inferred_landmarks(text, target_index, landmark_indices, view_label_heading)

    def _build_sample_with_inferred_landmarks(
        self, text: str, target_index: int, landmark_indices: list[int], view_label_heading: float | None
    ) -> GroundingSample:
        """Complete `landmark_indices` by string matching, and usually add synthetic relations to a bare noun phrase."""
        relations, rng = self._relations, self._rng
        groups = [{index} for index in landmark_indices if relations.labels[index] not in STRUCTURAL_LABELS]
        matched_groups = self._landmark_finder.find_landmark_groups(text, target_index)
        groups += [group for group in matched_groups if group.isdisjoint(landmark_indices)]
        is_noun_phrase = len(text.split()) <= MAX_NOUN_PHRASE_WORDS and not groups
        if is_noun_phrase and view_label_heading is not None and rng.random() < _NOUN_PHRASE_EXPANSION_PROBABILITY:
            noun_phrase = text.lower().strip(". ").removeprefix("the ").removeprefix("a ")
            if description := sample_description(
                relations, target_index, view_label_heading, rng, noun_phrase=noun_phrase, allow_ambiguous=True
            ):
                return replace(_convert_description(description), view_label_heading=view_label_heading)
        return GroundingSample(
            text=text, target_indices=(target_index,), landmark_groups=groups, view_label_heading=view_label_heading
        )

    def _transform_heading(self, heading: float | None) -> float | None:
        return mirror_heading(heading) if heading is not None and self._is_mirrored else heading

    def _transform_position(self, file_position: tuple[float, ...] | None) -> tuple[float, ...] | None:
        """Convert a position from the frame of the scene's file to that of the possibly mirrored scene."""
        if not file_position:
            return None
        position = self._relations.scene.file_frame.convert_position_from_file(file_position)
        return mirror_position(position) if self._is_mirrored else position

    def _sample_synthetic(self) -> GroundingSample | None:
        relations, rng = self._relations, self._rng
        if (target_index := sample_target(relations, rng)) is None:
            return None
        if rng.random() < SPEAKER_POSITION_PROBABILITY:
            return self._sample_speaker_relative(target_index)
        if relations.labels[target_index] in AFFORDANCES and rng.random() < AFFORDANCE_PROBABILITY:
            return _convert_description(sample_affordance_description(relations, target_index, rng))
        if rng.random() < DISTANCE_PROBABILITY:
            description = sample_distance_description(relations, target_index, rng)
            return None if description is None else _convert_description(description)
        return self._sample_relational(target_index)

    def _sample_relational(self, target_index: int) -> GroundingSample | None:
        relations, rng = self._relations, self._rng
        input_heading = rng.uniform(-math.pi, math.pi) if rng.random() < INPUT_HEADING_PROBABILITY else None
        may_state_viewpoint = rng.random() < 0.25
        if input_heading is None or may_state_viewpoint:
            text_heading = sample_natural_heading(relations, target_index, rng)
        else:
            text_heading = input_heading
        description = sample_description(
            relations,
            target_index,
            text_heading,
            rng,
            allow_ambiguous=rng.random() < 0.2,
            may_state_viewpoint=may_state_viewpoint,
        )
        if description is None:
            return None
        if may_state_viewpoint and description.is_view_dependent and not description.states_viewpoint:
            # The text assumes `text_heading` without stating it, so another heading would contradict the label.
            input_heading = None
        supervises_view = description.is_view_dependent and text_heading != input_heading
        return replace(
            _convert_description(description),
            input_heading=input_heading,
            view_label_heading=text_heading if supervises_view else None,
        )

    def _sample_speaker_relative(self, target_index: int) -> GroundingSample | None:
        relations, rng = self._relations, self._rng
        heading, position = rng.uniform(-math.pi, math.pi), sample_position(relations, rng)
        if (description := sample_description(relations, target_index, heading, rng, position=position)) is None:
            return None
        has_heading = description.is_view_dependent or rng.random() < INPUT_HEADING_PROBABILITY
        return replace(
            _convert_description(description),
            input_heading=heading if has_heading else None,
            input_position=tuple(position),
        )


def expand_to_categories(relations: SpatialRelations, object_indices: Iterable[int]) -> list[set[int]]:
    """Return, for each of `object_indices`, the indices of all objects of its category."""
    return [set(np.flatnonzero(relations.same_category[index]).tolist()) for index in object_indices]


def _convert_description(description: Description) -> GroundingSample:
    return GroundingSample(
        text=description.text,
        target_indices=(description.target_index,),
        landmark_groups=[{index} for index in description.landmark_indices],
        has_all_targets=description.is_unique,
        has_all_landmarks=True,
    )
