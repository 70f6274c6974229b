"""Inference with the object-token model, which generates object ids as tokens."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from typing import Literal

import numpy as np
from jaxtyping import Float

from gevlm.data.queries import Query, Viewpoint
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.geometry.cameras import make_level_rotation
from gevlm.models.object_token import prompts
from gevlm.models.object_token.collation import concatenate_prefixes
from gevlm.models.object_token.inputs import (
    ID_TOKEN_OFFSET,
    ObjectTokenInputs,
    PromptSample,
    build_object_token_pack,
    compute_view_key,
    validate_scene,
)
from gevlm.models.object_token.model import CachedBatch, ObjectTokenModel
from gevlm.models.object_token.prompts import Prompt
from gevlm.models.packed_backbone import PrefixKvCache
from gevlm.models.predictions import AnswerPrediction, Prediction, select_single_target
from gevlm.models.scene_cache import SceneCache, group_indices_by_content
from gevlm.models.speaker_requirements import find_required_inputs, reject_inputs
from gevlm.models.tokenizer import TextTokenizer
from gevlm.text.object_tags import assign_tag_numbers, format_tag

_MAX_SAMPLES_PER_BATCH = 32
_MAX_PREFIXES_PER_BATCH = 8


@dataclass(frozen=True, kw_only=True)
class _Pack:
    """Samples of one scene and one view."""

    cache_key: Hashable
    inputs: ObjectTokenInputs[np.ndarray]
    sample_indices: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class _FirstTokenProbabilities:
    best_text_token: float
    id_tokens: Float[np.ndarray, " id_tokens"]


class ObjectTokenPredictor:
    """Implements `Predictor`. `supports_multi_target` is True for a model that was trained on Multi3DRefer's task."""

    def __init__(
        self,
        model: ObjectTokenModel,
        tokenizer: TextTokenizer,
        scene_cache: SceneCache,
        yield_to_scheduler: Callable[[], None],
        *,
        supports_multi_target: bool,
    ) -> None:
        self._model, self._tokenizer, self._scene_cache = model, tokenizer, scene_cache
        self._yield_to_scheduler = yield_to_scheduler
        self._supports_multi_target = supports_multi_target

    def validate_query(self, task: Literal["ground", "ask"], query: Query) -> None:
        if task == "ask":
            reject_inputs(query, ["heading", "position"], "the paper model's answers, which take only a situation")
            return
        reject_inputs(query, ["situation"], "grounding")
        if find_required_inputs(query.text):
            raise InputError(
                "the text is relative to the speaker, and the paper model takes no position",
                field="position",
                hint="describe the object by a landmark, or use the small recipe",
            )
        self.validate_viewpoint(query.get_viewpoint())

    def validate_viewpoint(self, viewpoint: Viewpoint) -> None:
        """Raise `InputError` for a heading that the model would ignore. Evaluation's cameras are always accepted."""
        if viewpoint.camera_rotation is None and not self._model.config.uses_camera_rotation:
            reject_inputs(viewpoint, ["heading"], "this model, which was trained without camera rotations")

    def ground(self, scenes: Sequence[Scene], queries: Sequence[Query], best_only: bool = False) -> list[Prediction]:
        """Rank objects by the answer's first token, then generate the matches with the multi-target prompt."""
        if any(query.position for query in queries):
            raise InputError("not used by the paper model", field="position", hint="omit it, or use the small recipe")

        def build_samples(build_prompt: Callable[[str], Prompt]) -> list[PromptSample]:
            return [
                _build_sample(scene, build_prompt(query.text), query.get_viewpoint())
                for scene, query in zip(scenes, queries, strict=True)
            ]

        first_tokens = self._run_batched(
            self._score_first_tokens, scenes, build_samples(prompts.build_grounding_prompt)
        )
        predictions = list(map(_build_prediction, scenes, first_tokens, strict=True))
        if best_only or not self._supports_multi_target:
            return predictions
        answers = self._run_batched(
            self._model.generate_tokens, scenes, build_samples(prompts.build_multi_target_prompt)
        )
        return list(map(_apply_generated_matches, predictions, answers, strict=True))

    def answer(self, scene: Scene, queries: Sequence[Query], best_only: bool = False) -> list[AnswerPrediction]:
        """Answer in the scene's axes. As in the paper, the speaker's heading is not an input."""
        samples = [PromptSample(prompt=prompts.build_question_prompt(query.text, query.situation)) for query in queries]
        return [AnswerPrediction(text=text, scene=scene) for text in self._generate_texts(scene, samples)]

    def caption(self, scene: Scene, object_indices: Sequence[int], viewpoints: Sequence[Viewpoint | None]) -> list[str]:
        samples = [
            _build_sample(scene, prompts.build_caption_prompt(object_index), viewpoint or Viewpoint())
            for object_index, viewpoint in zip(object_indices, viewpoints, strict=True)
        ]
        return self._generate_texts(scene, samples)

    def _score_first_tokens(self, batch: CachedBatch) -> list[_FirstTokenProbabilities]:
        log_probs, vocabulary_size = self._model.score_first_tokens(batch), self._model.vocabulary_size
        text_probabilities = log_probs[:, :vocabulary_size].amax(1).exp().tolist()
        id_probabilities = log_probs[:, vocabulary_size:].exp().cpu().numpy()
        return [
            _FirstTokenProbabilities(best_text_token=best_text_token, id_tokens=id_tokens)
            for best_text_token, id_tokens in zip(text_probabilities, id_probabilities, strict=True)
        ]

    def _generate_texts(self, scene: Scene, samples: list[PromptSample]) -> list[str]:
        answers = self._run_batched(self._model.generate_tokens, [scene] * len(samples), samples)
        return [self._decode_answer(scene, token_ids) for token_ids in answers]

    def _run_batched[Result](
        self, run_batch: Callable[[CachedBatch], list[Result]], scenes: Sequence[Scene], samples: list[PromptSample]
    ) -> list[Result]:
        """Call `run_batch` on batches of `samples`, and return its results in the order of `samples`."""
        results: dict[int, Result] = {}
        for packs in _batch_packs(self._iter_packs(scenes, samples)):
            sample_indices = [index for pack in packs for index in pack.sample_indices]
            inputs = [pack.inputs.to(self._model.device) for pack in packs]
            batch = list(zip(self._get_prefixes(packs), inputs, strict=True))
            results.update(zip(sample_indices, run_batch(batch), strict=True))
            self._yield_to_scheduler()
        return [results[index] for index in range(len(samples))]

    def _get_prefixes(self, packs: list[_Pack]) -> list[PrefixKvCache]:
        """Return the KV cache of each pack's prefix. Those that are not cached are encoded in one forward pass."""
        inputs_by_key = {pack.cache_key: pack.inputs for pack in packs}

        def encode_prefixes(cache_keys: Sequence[Hashable]) -> list[PrefixKvCache]:
            records = [inputs_by_key[cache_key] for cache_key in cache_keys]
            prefixes = concatenate_prefixes(records).to(self._model.device)
            return self._model.encode_scenes(prefixes, [record.prefix_length for record in records])

        return self._scene_cache.get_or_compute_many([pack.cache_key for pack in packs], encode_prefixes)

    def _iter_packs(self, scenes: Sequence[Scene], samples: list[PromptSample]) -> Iterator[_Pack]:
        """Group `samples` by scene and view. VCPE is part of the prefix, so each view has a separate cache entry."""
        config, max_length = self._model.config, self._model.backbone.config.max_position_embeddings
        for content_key, indices in group_indices_by_content(scenes).items():
            scene = scenes[indices[0]]
            validate_scene(scene, config)
            indices_by_view = defaultdict(list)
            for index in indices:
                indices_by_view[compute_view_key(samples[index], config)].append(index)
            for view_key, view_indices in indices_by_view.items():
                for sample_indices in batched(view_indices, _MAX_SAMPLES_PER_BATCH, strict=False):
                    pack_samples = [samples[index] for index in sample_indices]
                    inputs = build_object_token_pack(scene, pack_samples, config, self._tokenizer).inputs
                    if (length := inputs.positions.max() + 1) > max_length:
                        raise InputError(
                            f"a sequence has {length:,} tokens, and the backbone's limit is {max_length:,}"
                        )
                    yield _Pack(cache_key=(content_key, view_key), inputs=inputs, sample_indices=sample_indices)

    def _decode_answer(self, scene: Scene, token_ids: list[int]) -> str:
        """Decode `token_ids`, writing id tokens as tags such as <OBJ003> and dropping those beyond the scene."""
        tag_numbers, parts = assign_tag_numbers(scene.ids), []
        for is_id, group in groupby(token_ids, lambda token_id: token_id >= ID_TOKEN_OFFSET):
            if is_id:
                object_indices = (token_id - ID_TOKEN_OFFSET for token_id in group)
                parts += [f" {format_tag(tag_numbers[index])}" for index in object_indices if index < len(scene)]
            else:
                text = self._tokenizer.decode(list(group)).strip()
                parts.append(text if text.startswith((".", ",")) else f" {text}")
        return "".join(parts).strip()


def _batch_packs(packs: Iterator[_Pack]) -> Iterator[list[_Pack]]:
    """Group consecutive packs up to the limits on prefixes and samples per batch."""
    batch: list[_Pack] = []
    sample_count = 0
    for pack in packs:
        if len(batch) == _MAX_PREFIXES_PER_BATCH or sample_count + len(pack.sample_indices) > _MAX_SAMPLES_PER_BATCH:
            yield batch
            batch, sample_count = [], 0
        batch.append(pack)
        sample_count += len(pack.sample_indices)
    if batch:
        yield batch


def _build_sample(scene: Scene, prompt: Prompt, viewpoint: Viewpoint) -> PromptSample:
    if viewpoint.camera_rotation is not None:
        return PromptSample(
            prompt=prompt,
            camera_rotation=np.reshape(viewpoint.camera_rotation, (3, 3)),
            camera_position=None if viewpoint.camera_position is None else np.array(viewpoint.camera_position),
        )
    if viewpoint.heading is None:
        return PromptSample(prompt=prompt)
    heading = scene.file_frame.convert_heading_from_file(viewpoint.heading)
    return PromptSample(prompt=prompt, camera_rotation=make_level_rotation(heading))


def _build_prediction(scene: Scene, first_token: _FirstTokenProbabilities) -> Prediction:
    """The status is "none" unless the most likely first token is the id of an object in `scene`."""
    probabilities, best_index = first_token.id_tokens[: len(scene)], int(first_token.id_tokens.argmax())
    is_object = best_index < len(scene) and first_token.id_tokens[best_index] > first_token.best_text_token
    match_indices, status = select_single_target(probabilities) if is_object else ([], "none")
    return Prediction(
        scene=scene,
        probabilities=probabilities,
        match_indices=match_indices,
        status=status,
        landmark_probabilities={},
        best_index=best_index if is_object else None,
    )


def _apply_generated_matches(prediction: Prediction, token_ids: list[int]) -> Prediction:
    """Replace the matches of `prediction` with the distinct valid id tokens in `token_ids`."""
    object_indices = dict.fromkeys(token_id - ID_TOKEN_OFFSET for token_id in token_ids)
    match_indices = [index for index in object_indices if 0 <= index < len(prediction.scene)]
    return replace(prediction, match_indices=match_indices, status="found" if match_indices else "none")
