"""Training and validation packs for the pointer model. Importing this module loads no torch."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, compress

import numpy as np
from jaxtyping import Int

from gevlm.data.deduplication import DeduplicatedScene, match_boxes_by_iou, merge_duplicate_boxes
from gevlm.data.example import Example, describe_missing_reference
from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.data.subscenes import MAX_OBJECTS_PER_PASS, SUBSCENE_OBJECT_COUNT, find_nearest_objects, fits_in_one_pass
from gevlm.errors import InputError
from gevlm.models.packs import TrainingPack
from gevlm.models.pointer.answer_vocabulary import AnswerVocabulary
from gevlm.models.pointer.answering.sampler import QuestionSampler
from gevlm.models.pointer.generation_sampler import GenerationBatch, GenerationSampler
from gevlm.models.pointer.grounding_sampler import GroundingSample, GroundingSampler
from gevlm.models.pointer.inputs import (
    LANDMARK_SLOT_COUNT,
    ROOM_VIEW_COUNT,
    Cardinality,
    PointerInputs,
    PointerTargets,
    build_generation_inputs,
    build_pointer_inputs,
)
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.tokenizer import TextTokenizer
from gevlm.progress import log_message
from gevlm.readers.datasets.registry import get_dataset_spec
from gevlm.synthetic.detector_noise import LabelConfusionModel, simulate_proposals, simulate_ranked_labels
from gevlm.training_data.augmentation import mirror_scene, randomize_domain, simulate_user_table
from gevlm.training_data.corpus import Corpus
from gevlm.training_data.text_mirroring import TextMirror

# Per pack.
MIRROR_PROBABILITY = 0.5
DETECTOR_NOISE_PROBABILITY = 0.4
DOMAIN_RANDOMIZATION_PROBABILITY = 0.04
_CROP_AT_TARGET_PROBABILITY = 0.7  # otherwise a large scene is cropped around a random object

# Generation has a high fixed cost per pack, so only the first 4 of every 10 packs include it. Both numbers are even:
# with two workers, packs 2k and 2k + 1 run concurrently, so both include generation or neither does.
_GENERATION_PACK_COUNT, _GENERATION_PACK_PERIOD = 4, 10
_CAPTION_PACK_PERIOD = 40  # with an answering head, generation serves only the captions of a model with no interpreter
# A ratio: a pack has `pack_tokens // 96 + 1` generation samples, in addition to its token budget.
PACK_TOKENS_PER_GENERATION_SAMPLE = 96
MIN_CANDIDATE_IOU = 0.25  # for a simulated detection to match a ground-truth object
_GENERATION_EXAMPLE_WEIGHT = 0.1  # in a scene's sampling weight
_MIN_VIEW_COSINE = 0.6  # between a room view and `view_label_heading`, for that view to be a positive label
_MAX_SCENE_ATTEMPTS = 200
_MAX_OVERSIZED_SAMPLES = 3
_MIRROR_CHECK_SAMPLE_SIZE = 16

type PointerPack = TrainingPack[PointerInputs[np.ndarray], PointerTargets[np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class _SceneExamples:
    """A scene and the dataset examples that refer to it."""

    scene: Scene
    grounding_examples: list[Example] = field(default_factory=list)
    grounding_weights: list[float] = field(default_factory=list)
    generation_examples: list[Example] = field(default_factory=list)

    def compute_sampling_weight(self) -> float:
        """Weight the scene by its examples. One that has none gets synthetic text, and is weighted by its objects."""
        weight = sum(self.grounding_weights) + _GENERATION_EXAMPLE_WEIGHT * len(self.generation_examples)
        return weight or len(self.scene)

    def crop_scene(self, rng: random.Random) -> _SceneExamples:
        """Return a random neighborhood of `SUBSCENE_OBJECT_COUNT` objects, with the examples that lie within it."""
        target_id = ""
        if self.grounding_examples and rng.random() < _CROP_AT_TARGET_PROBABILITY:
            target_id = rng.choice(self.grounding_examples).target
        center_index = self.scene.index_by_id[target_id] if target_id else rng.randrange(len(self.scene))
        scene = self.scene.select_objects(
            find_nearest_objects(self.scene, self.scene.centers[[center_index]], SUBSCENE_OBJECT_COUNT)
        )

        def is_within_crop(example: Example) -> bool:
            return not describe_missing_reference(example, {scene.name: scene})

        is_kept = list(map(is_within_crop, self.grounding_examples))
        return _SceneExamples(
            scene=scene,
            grounding_examples=list(compress(self.grounding_examples, is_kept)),
            grounding_weights=list(compress(self.grounding_weights, is_kept)),
            generation_examples=list(filter(is_within_crop, self.generation_examples)),
        )

    @cached_property
    def is_mirrorable(self) -> bool:
        """Whether at least half of a sample of the texts can be mirrored. A mirrored pack omits the others."""
        examples, text_mirror = self.grounding_examples or self.generation_examples, TextMirror(self.scene.labels)
        sample = examples[:: len(examples) // _MIRROR_CHECK_SAMPLE_SIZE + 1]
        return 2 * sum(text_mirror.mirror_example(example) is not None for example in sample) >= len(sample)


class PointerDataset:
    """An unbounded sequence of augmented packs, each of which depends only on `seed` and its index.

    `pack_tokens` is the budget for BOS, the objects and the grounding queries. The queries get at least half of it.
    """

    packs_per_epoch = None

    def __init__(
        self,
        corpus: Corpus,
        tokenizer: TextTokenizer,
        *,
        pack_tokens: int,
        seed: int,
        answer_vocabulary: AnswerVocabulary | None = None,
        label_noise_probability: float = 0,
    ) -> None:
        self._label_noise_probability = label_noise_probability
        self._answer_vocabulary = answer_vocabulary
        self._tokenizer = tokenizer
        self._pack_tokens = pack_tokens
        self._seed = seed
        self._label_confusion = LabelConfusionModel(scene for _, scene in sorted(corpus.scenes.items()))
        grounding_examples = defaultdict[str, list[Example]](list)
        grounding_weights = defaultdict[str, list[float]](list)
        generation_examples = defaultdict[str, list[Example]](list)
        for dataset, examples in corpus.datasets.items():
            dataset_weight = get_dataset_spec(dataset).sampling_weight
            for example in examples:
                if example.task in ("ground", "find"):
                    grounding_examples[example.scene_id].append(example)
                    grounding_weights[example.scene_id].append(dataset_weight * _compute_length_weight(example.text))
                else:
                    generation_examples[example.scene_id].append(example)
        self._negative_examples = [example for example in chain(*grounding_examples.values()) if example.target_name]
        self._scenes = [
            _SceneExamples(
                scene=scene,
                grounding_examples=grounding_examples[scene.name],
                grounding_weights=grounding_weights[scene.name],
                generation_examples=generation_examples[scene.name],
            )
            # This architecture trains on the ground-truth object set, so these have the ids that the examples use.
            for _, scene in sorted(corpus.candidate_scenes.items())
        ]
        self._cumulative_weights = list(accumulate(scene.compute_sampling_weight() for scene in self._scenes))

    def __getitem__(self, index: int) -> PointerPack:
        rng = random.Random(f"{self._seed} {index}")
        period = _CAPTION_PACK_PERIOD if self._answer_vocabulary else _GENERATION_PACK_PERIOD
        has_generation = index % period < _GENERATION_PACK_COUNT
        for _ in range(_MAX_SCENE_ATTEMPTS):
            if pack := self._sample_pack(self._sample_scene(rng), has_generation, rng):
                return pack
        raise InputError("the scenes have too little to describe: training needs objects other than walls and floors")

    def summarize(self) -> list[str]:
        return []

    def _sample_scene(self, rng: random.Random) -> _SceneExamples:
        (source,) = rng.choices(self._scenes, cum_weights=self._cumulative_weights)
        if not fits_in_one_pass(source.scene):
            source = source.crop_scene(rng)
        if rng.random() < DOMAIN_RANDOMIZATION_PROBABILITY:
            return _SceneExamples(
                scene=randomize_domain(source.scene, rng)
            )  # omit the examples, whose texts use the replaced labels
        return source

    def _sample_pack(self, source: _SceneExamples, has_generation: bool, rng: random.Random) -> PointerPack | None:
        """Return a pack of the augmented scene, or None if no grounding query could be sampled."""
        is_mirrored = rng.random() < MIRROR_PROBABILITY and source.is_mirrorable
        scene = mirror_scene(source.scene) if is_mirrored else source.scene
        # Text is sampled from `scene`, while the model sees `deduplicated_scene`, which may have noise.
        proposals = None
        if rng.random() < DETECTOR_NOISE_PROBABILITY:
            proposals = simulate_proposals(scene, self._label_confusion, rng)
        elif self._label_noise_probability and rng.random() < self._label_noise_probability:
            proposals = simulate_ranked_labels(scene, self._label_confusion, rng)
        deduplicated_scene = merge_duplicate_boxes(simulate_user_table(proposals or scene, rng))
        candidate_indices = match_boxes_by_iou(scene, deduplicated_scene.scene, MIN_CANDIDATE_IOU)

        relations = SpatialRelations(scene)
        grounding_sampler = GroundingSampler(
            relations,
            examples=source.grounding_examples,
            weights=source.grounding_weights,
            negative_examples=self._negative_examples,
            is_mirrored=is_mirrored,
            rng=rng,
        )
        generation = GenerationBatch()
        if has_generation:
            generation = GenerationSampler(
                relations,
                grounding_examples=source.grounding_examples,
                generation_examples=source.generation_examples,
                is_mirrored=is_mirrored,
                rng=rng,
            ).sample_batch(self._pack_tokens // PACK_TOKENS_PER_GENERATION_SAMPLE + 1)
        answerable_samples = (
            sample
            for sample in chain(generation.grounding_samples, grounding_sampler)
            if not sample.target_indices or candidate_indices[list(sample.target_indices)].max() >= 0
        )
        token_budget = max(self._pack_tokens - 1 - len(deduplicated_scene.scene), self._pack_tokens // 2)
        if not (samples := self._fill_token_budget(answerable_samples, token_budget)):
            return None
        pack = build_training_pack(deduplicated_scene, samples, candidate_indices, self._tokenizer)
        generation_inputs = build_generation_inputs(generation.samples, self._tokenizer) if generation.samples else None
        question_batch = None
        if vocabulary := self._answer_vocabulary:
            question_batch = QuestionSampler(scene, is_mirrored=is_mirrored, rng=rng).sample_batch(
                source.generation_examples, deduplicated_scene, candidate_indices, vocabulary, self._tokenizer
            )
        return replace(pack, inputs=replace(pack.inputs, generation=generation_inputs, question_batch=question_batch))

    def _fill_token_budget(self, samples: Iterable[GroundingSample], token_budget: int) -> list[GroundingSample]:
        """Select samples greedily, and always the first. Packs of similar length balance the load across workers."""
        selected: list[GroundingSample] = []
        oversized_count = 0
        for sample in samples:
            token_count = len(self._tokenizer.encode(sample.text))
            if token_count <= token_budget or not selected:
                selected.append(sample)
                token_budget -= token_count
            elif (oversized_count := oversized_count + 1) == _MAX_OVERSIZED_SAMPLES:
                break
        return selected


def build_validation_packs(corpus: Corpus, tokenizer: TextTokenizer) -> list[PointerPack]:
    """Build one unaugmented pack for each scene that has examples and at most `MAX_OBJECTS_PER_PASS` objects."""
    examples_by_scene = defaultdict[str, list[Example]](list)
    for example in chain(*corpus.datasets.values()):
        examples_by_scene[example.scene_id].append(example)
    packs = []
    for scene_id, examples in examples_by_scene.items():
        if len(scene := corpus.candidate_scenes[scene_id]) > MAX_OBJECTS_PER_PASS:
            log_message(f"Validation skips {scene_id}, which has over {MAX_OBJECTS_PER_PASS} objects")
            continue
        samples = [
            GroundingSample(
                text=example.text,
                target_indices=(scene.index_by_id[example.target],),
                input_heading=example.speaker_pose.heading,
                input_position=example.speaker_position and scene.convert_position_from_file(example.speaker_position),
            )
            for example in examples
        ]
        deduplicated_scene = merge_duplicate_boxes(scene)
        packs.append(build_training_pack(deduplicated_scene, samples, deduplicated_scene.merged_indices, tokenizer))
    return packs


def build_training_pack(
    deduplicated_scene: DeduplicatedScene,
    samples: Sequence[GroundingSample],
    candidate_indices: Int[np.ndarray, " ground_truth_objects"],
    tokenizer: TextTokenizer,
) -> PointerPack:
    """Convert `samples`, whose indices refer to ground-truth objects, to arrays.

    `candidate_indices[i]` is the index of the box in `deduplicated_scene` that matches ground-truth object `i`, or -1.
    """

    def map_to_candidates(object_indices: Iterable[int]) -> list[int]:
        return [candidate_indices[index] for index in object_indices if candidate_indices[index] >= 0]

    scene = deduplicated_scene.scene
    target_mask = np.zeros((len(samples), len(scene)), bool)
    landmark_mask = np.zeros((len(samples), LANDMARK_SLOT_COUNT, len(scene)), bool)
    view_mask = np.ones((len(samples), ROOM_VIEW_COUNT), bool)
    view_headings = scene.room_frame.yaw_in_scene + np.arange(ROOM_VIEW_COUNT) * 2 * math.pi / ROOM_VIEW_COUNT
    for row, sample in enumerate(samples):
        target_mask[row, map_to_candidates(sample.target_indices)] = True
        for slot, group in enumerate(sample.landmark_groups[:LANDMARK_SLOT_COUNT]):
            landmark_mask[row, slot, map_to_candidates(group)] = True
        if sample.view_label_heading is not None:
            view_mask[row] = np.cos(view_headings - sample.view_label_heading) > _MIN_VIEW_COSINE
    targets = PointerTargets(
        target_indices=target_mask.argmax(1),
        cardinalities=target_mask.sum(1).clip(max=Cardinality.MULTIPLE),
        target_mask=target_mask,
        has_all_targets=np.array([sample.has_all_targets for sample in samples]),
        landmark_mask=landmark_mask,
        has_all_landmarks=np.array([sample.has_all_landmarks for sample in samples]),
        view_mask=view_mask,
    )
    utterances = [
        Utterance(sample.text, heading=sample.input_heading, position=sample.input_position) for sample in samples
    ]
    return TrainingPack(inputs=build_pointer_inputs(deduplicated_scene, utterances, tokenizer), targets=targets)


def _compute_length_weight(text: str) -> float:
    """Return a sampling weight that grows with the word count up to 19 words, and is 1 at 11 words."""
    return min(len(text.split()) + 1, 20) / 12
