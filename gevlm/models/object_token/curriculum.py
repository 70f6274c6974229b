"""The training packs of `--curriculum`, for a model that is too small to learn from the paper's. Does not import torch.

The first steps teach the lookup from a label to its id token, and the next ones the comparison of objects with the same
label. Then the real rows follow, on subscenes that grow to the whole scene. A pack's stage depends only on its step, so
it is independent of the run's length and worker count.
"""

import math
import random
from collections import Counter
from dataclasses import replace
from itertools import chain
from typing import override

import numpy as np
from jaxtyping import Int

from gevlm.data.pose import Pose
from gevlm.data.scene import Scene
from gevlm.geometry.boxes import rotate_about_z
from gevlm.geometry.cameras import make_level_rotation
from gevlm.models.object_token import prompts
from gevlm.models.object_token.comparisons import ComparisonSampler, group_by_label
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.object_token.dataset import ObjectTokenDataset
from gevlm.models.object_token.inputs import PromptSample, build_object_token_pack, select_prompt_objects
from gevlm.models.packs import TrainingPack
from gevlm.models.tokenizer import TextTokenizer
from gevlm.text.labels import normalize_label
from gevlm.text.landmarks import LandmarkFinder
from gevlm.training_data.corpus import Corpus

LOOKUP_STEP_COUNT = 40
COMPARISON_STEP_COUNT = 460  # SmolLM2-135M learns no attribute in the first 200 or so
GROWTH_STEP_COUNT = 80
GROWTH_START_STEP = LOOKUP_STEP_COUNT + COMPARISON_STEP_COUNT
RAMP_STEP_COUNT = GROWTH_START_STEP + GROWTH_STEP_COUNT  # later steps list the whole scene
REHEARSAL_INTERVAL = 8  # after the ramp, one of this many steps has only comparisons
LOOKUP_OBJECT_COUNT = 12
MAX_SUBSCENE_OBJECT_COUNT = 48
HEADING_SECTOR_COUNT = 4  # the rows of a pack whose cameras face into one sector share a view
_COMPARED_LABEL_COUNT, _MAX_COMPARED_GROUP_SIZE, _UNIQUE_LABEL_COUNT = 3, 4, 2  # of a comparison pack's subscene
_MIN_COMPARISON_COUNT, _MAX_SCENE_ATTEMPTS = 8, 20
_FIRST_WORDING_COUNT = 2
_EXTRA_PAIR_COUNT = 2  # of attribute comparisons and of distance comparisons, in each pack of real rows


class CurriculumDataset(ObjectTokenDataset):
    """Implements `PackDataset`. With `skip_ramp`, for a trained model, packs have only real rows, on whole scenes."""

    def __init__(
        self,
        corpus: Corpus,
        config: ObjectTokenConfig,
        tokenizer: TextTokenizer,
        rows_per_pack: int,
        seed: int,
        packs_per_step: int = 1,
        skip_ramp: bool = False,
    ) -> None:
        super().__init__(corpus, config, tokenizer, rows_per_pack, seed)
        self._rows_per_pack, self._packs_per_step, self._skip_ramp = rows_per_pack, packs_per_step, skip_ramp

    @override
    def __getitem__(self, index: int) -> TrainingPack:
        step, rng = index // self._packs_per_step, random.Random(f"{self._seed} pack {index}")
        is_rehearsal = step >= RAMP_STEP_COUNT and step % REHEARSAL_INTERVAL == 0
        is_comparison = not self._skip_ramp and (LOOKUP_STEP_COUNT <= step < GROWTH_START_STEP or is_rehearsal)
        if is_comparison and (pack := self._build_comparison_pack(rng, is_rehearsal)):
            return pack
        plan = self._get_plan(index)
        scene, samples = self._scenes[plan.scene_id], plan.samples
        object_indices = self._shuffle_prompt_objects(scene, rng)
        if not self._skip_ramp and step < RAMP_STEP_COUNT:
            samples, object_indices = self._build_subscene(scene, samples, object_indices, step, rng)
        if self._config.coordinates != "camera":  # in that frame, each camera's position is an input
            samples = _share_camera_rotations(samples)
        if not self._skip_ramp and step >= GROWTH_START_STEP:
            rotation = samples[0].camera_rotation if self._config.uses_camera_rotation else None
            sampler = ComparisonSampler(scene=scene, object_indices=object_indices, rng=rng, camera_rotation=rotation)
            samples = [
                *samples,
                *sampler.sample_attribute_comparisons(_EXTRA_PAIR_COUNT),
                *sampler.sample_distance_comparisons(_EXTRA_PAIR_COUNT),
            ]
        return self._build_pack(scene, samples, object_indices, rng.sample(range(len(scene)), len(scene)), rng)

    @override
    def summarize(self) -> list[str]:
        stages = (
            f"Curriculum: {LOOKUP_STEP_COUNT} steps of lookups, {COMPARISON_STEP_COUNT} of comparisons, "
            f"then {GROWTH_STEP_COUNT} of the datasets' rows on growing subscenes"
        )
        return super().summarize() + ([] if self._skip_ramp else [stages])

    @override
    def _order_samples(self, samples: list[PromptSample], rng: random.Random) -> list[PromptSample]:
        """Shuffle `samples`, and keep those of one heading sector adjacent, so that a pack has few views."""
        rng.shuffle(samples)
        return sorted(samples, key=_get_heading_sector)

    def _shuffle_prompt_objects(self, scene: Scene, rng: random.Random) -> list[int]:
        object_indices = select_prompt_objects(scene, self._config).tolist()
        return rng.sample(object_indices, len(object_indices))

    def _build_pack(
        self,
        scene: Scene,
        samples: list[PromptSample],
        object_indices: list[int],
        id_order: list[int],
        rng: random.Random,
    ) -> TrainingPack:
        """Give object `id_order[i]` the id `i`. The order is random, so that the model cannot memorize ids."""
        scene, new_indices = scene.select_objects(id_order), np.argsort(id_order)
        samples = [_renumber_objects(sample, new_indices) for sample in samples]
        if all(sample.camera_rotation is None for sample in samples):
            scene = _rotate_scene(scene, rng.randrange(4) * math.pi / 2)
        return build_object_token_pack(scene, samples, self._config, self._tokenizer, new_indices[object_indices])

    def _build_comparison_pack(self, rng: random.Random, is_rehearsal: bool) -> TrainingPack | None:
        """Return comparisons on a subscene, or None if the sampled scenes have too few objects that share a label."""
        for scene_id in rng.choices(list(self._pack_counts), list(self._pack_counts.values()), k=_MAX_SCENE_ATTEMPTS):
            scene = self._scenes[scene_id]
            groups = group_by_label(scene, self._shuffle_prompt_objects(scene, rng)).values()
            compared_groups = [group for group in groups if 1 < len(group) <= _MAX_COMPARED_GROUP_SIZE]
            unique_indices = [group[0] for group in groups if len(group) == 1][:_UNIQUE_LABEL_COUNT]
            indices = [*chain.from_iterable(compared_groups[:_COMPARED_LABEL_COUNT]), *unique_indices]
            has_camera = self._config.uses_camera_rotation and (is_rehearsal or rng.random() < 0.5)
            sampler = ComparisonSampler(
                scene=scene,
                object_indices=indices,
                rng=rng,
                camera_rotation=make_level_rotation(rng.uniform(0, math.tau)) if has_camera else None,
                wording_count=None if is_rehearsal else _FIRST_WORDING_COUNT,
            )
            if len(samples := sampler.sample_attribute_comparisons(self._rows_per_pack // 2)) < _MIN_COMPARISON_COUNT:
                continue
            samples += sampler.sample_distance_comparisons(_EXTRA_PAIR_COUNT if is_rehearsal else 0)
            lookups = _build_lookup_samples(list(map(normalize_label, scene.labels)), unique_indices)
            samples += [replace(sample, camera_rotation=sampler.camera_rotation) for sample in lookups]
            # The subscene gets the lowest ids, since a few ids' logits become calibrated sooner than all.
            id_order = [*rng.sample(indices, len(indices)), *sorted(set(range(len(scene))) - set(indices))]
            return self._build_pack(scene, samples, rng.sample(indices, len(indices)), id_order, rng)
        return None

    def _build_subscene(
        self, scene: Scene, samples: list[PromptSample], object_indices: list[int], step: int, rng: random.Random
    ) -> tuple[list[PromptSample], list[int]]:
        """Return the samples of a pack of the ramp, and those of `object_indices` that it lists, in the same order."""
        labels = list(map(normalize_label, scene.labels))
        if step < GROWTH_START_STEP:
            distinct_indices = list({labels[index]: index for index in object_indices}.values())[:LOOKUP_OBJECT_COUNT]
            return _build_lookup_samples(labels, distinct_indices) or samples, distinct_indices

        progress = (step - GROWTH_START_STEP) / GROWTH_STEP_COUNT
        max_object_count = round(LOOKUP_OBJECT_COUNT + progress * (MAX_SUBSCENE_OBJECT_COUNT - LOOKUP_OBJECT_COUNT))
        landmark_finder, kept_samples, kept_indices = LandmarkFinder(labels), list[PromptSample](), set[int]()
        for sample in samples:
            union = kept_indices | _find_required_objects(sample, labels, landmark_finder).intersection(object_indices)
            if len(union) <= max_object_count or not kept_samples:
                kept_samples.append(sample)
                kept_indices = union
        other_indices = [index for index in object_indices if index not in kept_indices]
        kept_indices.update(other_indices[: max(max_object_count - len(kept_indices), 0)])
        object_indices = [index for index in object_indices if index in kept_indices]
        lookup_samples = _build_lookup_samples(labels, object_indices)
        lookup_count = min(len(lookup_samples), math.ceil((1 - progress) * LOOKUP_OBJECT_COUNT))
        return (kept_samples + rng.sample(lookup_samples, lookup_count))[: self._rows_per_pack], object_indices


def _build_lookup_samples(labels: list[str], object_indices: list[int]) -> list[PromptSample]:
    """Return a sample such as "the chair" for each of `object_indices` whose label is unique among them."""
    label_counts = Counter(labels[index] for index in object_indices)
    return [
        PromptSample(task="lookup", prompt=prompts.build_grounding_prompt(f"the {labels[index]}"), answer=(index,))
        for index in object_indices
        if label_counts[labels[index]] == 1
    ]


def _find_required_objects(sample: PromptSample, labels: list[str], landmark_finder: LandmarkFinder) -> set[int]:
    """Return a description's target, its same-label distractors and its landmarks. Other tasks need every object."""
    if sample.task != "ground":
        return set(range(len(labels)))
    assert sample.answer is not None
    target_index, text = int(sample.answer[0]), str(sample.prompt.parts[0])
    same_label_indices = {index for index, label in enumerate(labels) if label == labels[target_index]}
    return same_label_indices.union(*landmark_finder.find_landmark_groups(text, None))


def _renumber_objects(sample: PromptSample, new_indices: Int[np.ndarray, " objects"]) -> PromptSample:
    """Map the object indices of `sample`. A grounding answer keeps only its id, the one token that inference reads."""

    def renumber_parts(parts: prompts.PromptParts) -> prompts.PromptParts:
        return tuple(part if isinstance(part, str) else int(new_indices[part]) for part in parts)

    answer, is_grounding = renumber_parts(sample.answer or ()), sample.task in ("ground", "lookup", "compare")
    if sample.task == "find":
        answer = prompts.format_multi_target_answer([part for part in answer if isinstance(part, int)])
    prompt = replace(sample.prompt, parts=renumber_parts(sample.prompt.parts))
    return replace(sample, prompt=prompt, answer=answer[:1] if is_grounding else answer, has_eos=not is_grounding)


def _get_heading_sector(sample: PromptSample) -> int:
    """Return the index of the sector that contains the camera's heading, or -1 without a camera."""
    if (heading := Pose(rotation=sample.camera_rotation).heading) is None:
        return -1
    return round(heading / math.tau * HEADING_SECTOR_COUNT) % HEADING_SECTOR_COUNT


def _share_camera_rotations(samples: list[PromptSample]) -> list[PromptSample]:
    """Give the samples of each heading sector the rotation of its first one, so that they share an object list."""
    rotations: dict[int, np.ndarray | None] = {}
    return [
        replace(sample, camera_rotation=rotations.setdefault(_get_heading_sector(sample), sample.camera_rotation))
        for sample in samples
    ]


def _rotate_scene(scene: Scene, yaw: float) -> Scene:
    return replace(scene, centers=rotate_about_z(scene.centers, yaw), yaws=scene.yaws + yaw)
