"""The object-token model's training packs. Does not import torch."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from gevlm.data.deduplication import match_boxes_by_iou
from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.models.object_token import prompts
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.object_token.inputs import (
    PromptSample,
    build_object_token_pack,
    compute_view_key,
    encode_prompt_parts,
    select_prompt_objects,
    validate_scene,
)
from gevlm.models.object_token.prompts import Prompt, PromptParts
from gevlm.models.packs import TrainingPack
from gevlm.models.tokenizer import TextTokenizer
from gevlm.models.training_tasks import TrainingTask
from gevlm.readers.datasets.registry import get_dataset_spec
from gevlm.text.object_tags import TAG_PATTERN, assign_tag_numbers
from gevlm.training_data.corpus import Corpus

MIN_PROPOSAL_IOU = 0.75  # an example is dropped unless each of its targets has a proposal with this IoU
_TOKEN_MARGIN = 4  # for BOS, and because the fixed texts are tokenized separately in a pack

type Row = list[PromptSample]  # alternative phrasings of one training example, of which each epoch samples one


@dataclass(frozen=True, kw_only=True)
class _PackPlan:
    scene_id: str
    samples: list[PromptSample]


class ObjectTokenDataset:
    """Implements `PackDataset`. An epoch contains each row once, in packs of at most `rows_per_pack` rows."""

    def __init__(
        self, corpus: Corpus, config: ObjectTokenConfig, tokenizer: TextTokenizer, rows_per_pack: int, seed: int
    ) -> None:
        self._config, self._tokenizer, self._seed = config, tokenizer, seed
        self._scenes, self._object_set = corpus.candidate_scenes, corpus.object_set
        for scene in self._scenes.values():
            validate_scene(scene, config)
        proposal_indices = {
            scene_id: _match_proposals(corpus.scenes[scene_id], scene) for scene_id, scene in self._scenes.items()
        }
        self._rows_by_scene: dict[str, list[Row]] = defaultdict(list)
        self.row_counts = Counter[str]()  # by dataset
        for dataset, examples in corpus.datasets.items():
            for example in examples:
                scene_id = example.scene_id
                for row in _build_rows(dataset, example, proposal_indices[scene_id], self._scenes[scene_id]):
                    self._rows_by_scene[scene_id].append(row)
                    self.row_counts[dataset] += 1
            if not self.row_counts[dataset]:
                raise InputError(
                    f"{dataset} has no row for this recipe whose target has a proposal at IoU {MIN_PROPOSAL_IOU}"
                )
        self._pack_counts = {
            scene_id: math.ceil(len(rows) / rows_per_pack) for scene_id, rows in sorted(self._rows_by_scene.items())
        }
        self.packs_per_epoch = sum(self._pack_counts.values())
        self._cached_epoch = -1
        self._cached_plans: list[_PackPlan] = []

    def __getitem__(self, index: int) -> TrainingPack:
        plan = self._get_plan(index)
        scene, rng = self._scenes[plan.scene_id], np.random.default_rng([self._seed % 2**32, index])
        object_order = rng.permutation(select_prompt_objects(scene, self._config))
        return build_object_token_pack(scene, plan.samples, self._config, self._tokenizer, object_order)

    def summarize(self) -> list[str]:
        object_inputs = self._config.feature_kind or "labels and attributes, as there are no features"
        row_counts = ", ".join(f"{count:,} of {dataset}" for dataset, count in self.row_counts.items())
        return [
            f"Objects: the set {self._object_set}, by {object_inputs}",
            f"Rows at IoU {MIN_PROPOSAL_IOU}: {row_counts}",
        ]

    def validate_sequence_lengths(self, max_length: int) -> None:
        """Raise `InputError` if any sample's full sequence would have more than `max_length` tokens."""
        frame = self._config.prompt_frame
        fixed_text = f"{frame.preamble} {frame.after_objects} {frame.before_answer}"
        fixed_length = len(self._tokenizer.encode_cased(fixed_text)) + _TOKEN_MARGIN
        for scene_id, rows in self._rows_by_scene.items():
            budget = max_length - fixed_length - 2 * len(select_prompt_objects(self._scenes[scene_id], self._config))
            for sample in chain.from_iterable(rows):
                parts = (sample.prompt.instruction, *sample.prompt.parts, *(sample.answer or ()))
                # A token covers at least one byte, so short texts need not be tokenized.
                if len(ascii(parts)) > budget and len(encode_prompt_parts(parts, self._tokenizer)) > budget:
                    text = f"{sample.prompt.parts[0]!r:.60}"
                    raise InputError(
                        f"{scene_id}: the sequence for {text} is over the backbone's {max_length:,} tokens"
                    )

    def _get_plan(self, index: int) -> _PackPlan:
        epoch, index_in_epoch = divmod(index, self.packs_per_epoch)
        if self._cached_epoch != epoch:
            self._cached_plans = self._shuffle_epoch(random.Random(f"{self._seed} epoch {epoch}"))
            self._cached_epoch = epoch
        return self._cached_plans[index_in_epoch]

    def _shuffle_epoch(self, rng: random.Random) -> list[_PackPlan]:
        """Split each scene's rows into packs."""
        plans = []
        for scene_id, pack_count in self._pack_counts.items():
            samples = self._order_samples(list(map(rng.choice, self._rows_by_scene[scene_id])), rng)
            boundaries = [len(samples) * index // pack_count for index in range(pack_count + 1)]
            plans += [_PackPlan(scene_id=scene_id, samples=samples[start:end]) for start, end in pairwise(boundaries)]
        rng.shuffle(plans)
        return plans

    def _order_samples(self, samples: list[PromptSample], rng: random.Random) -> list[PromptSample]:
        """Shuffle one scene's `samples`. Those with the same camera stay adjacent, so that they share a prefix."""
        groups: dict[int | bytes, list[PromptSample]] = defaultdict(list)
        for row_index, sample in enumerate(samples):
            if sample.camera_rotation is None:
                groups[row_index].append(sample)
            else:
                # The key omits the rotation without VCPE. Append it, so that all ablation runs get equal packs.
                groups[compute_view_key(sample, self._config) + sample.camera_rotation.tobytes()].append(sample)
        return list(chain.from_iterable(rng.sample(list(groups.values()), len(groups))))


def _match_proposals(annotated: Scene, proposals: Scene) -> dict[str, int]:
    """Map the id of each ground-truth object to the index of its proposal, omitting objects that have none."""
    if proposals.digest() == annotated.digest():
        return annotated.index_by_id
    indices = match_boxes_by_iou(annotated, proposals, MIN_PROPOSAL_IOU).tolist()
    return {str(object_id): index for object_id, index in zip(annotated.ids, indices, strict=True) if index >= 0}


def _build_rows(dataset: str, example: Example, proposal_indices: dict[str, int], scene: Scene) -> Iterator[Row]:
    """Yield one row per distinct answer of a question, and otherwise at most one row."""
    if example.task == "answer":  # as in the paper, a question is answered without the speaker's pose
        for answer in map(prompts.format_sentence, dict.fromkeys(example.answers)):
            yield [
                PromptSample(
                    task="answer", prompt=prompts.build_question_prompt(example.text, situation), answer=answer
                )
                for situation in example.situations or [None]
            ]
    elif prompt_and_answer := _build_prompt_and_answer(dataset, example, proposal_indices, scene):
        prompt, answer = prompt_and_answer
        # A speaker's position is in the file frame and is not an input of this architecture.
        rotation, position = example.known_pose.rotation, example.camera_pose.position
        task: TrainingTask = "tag" if example.task == "ground" and example.answers else example.task
        yield [
            PromptSample(task=task, prompt=prompt, answer=answer, camera_rotation=rotation, camera_position=position)
        ]


def _build_prompt_and_answer(
    dataset: str, example: Example, proposal_indices: dict[str, int], scene: Scene
) -> tuple[Prompt, PromptParts] | None:
    """Return None if a target has no proposal, or if two targets have the same one."""
    if example.task == "find":
        indices = {proposal_indices.get(target, -1) for target in example.targets}
        if -1 in indices or len(indices) != len(set(example.targets)):
            return None
        return prompts.build_multi_target_prompt(example.text), prompts.format_multi_target_answer(list(indices))
    if (target_index := proposal_indices.get(example.target)) is None:
        return None
    if example.task == "caption":
        is_referring = get_dataset_spec(dataset).has_referring_captions
        build_prompt = prompts.build_referring_caption_prompt if is_referring else prompts.build_caption_prompt
        return build_prompt(target_index), (example.text,)
    if example.task == "name":
        return prompts.build_naming_prompt(target_index), (target_index, f"is the {example.text}.")
    if example.answers:
        return prompts.build_tagging_prompt(example.text), _parse_tagged_answer(dataset, example, scene)
    return prompts.build_grounding_prompt(example.text), (target_index, ".")


def _parse_tagged_answer(dataset: str, example: Example, scene: Scene) -> PromptParts:
    """Replace each tag, such as <OBJ003>, in the example's annotated text with that object's index."""
    index_by_number = {number: index for index, number in enumerate(assign_tag_numbers(scene.ids))}
    parts = TAG_PATTERN.split(example.answers[0])  # text and tag numbers alternate
    if unknown := [number for number in parts[1::2] if int(number) not in index_by_number]:
        raise InputError(f"{dataset}, description {example.key}: {scene.name} has no object numbered {unknown[0]}")
    return tuple(index_by_number[int(part)] if index % 2 else part for index, part in enumerate(parts))
