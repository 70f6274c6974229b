"""Grounding from cached scene encodings, which minimizes arithmetic and therefore suits a CPU."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.scene import Scene
from gevlm.models.pointer.decoding import decode_predictions
from gevlm.models.pointer.inputs import QueryInputs, build_query_inputs, build_scene_inputs
from gevlm.models.pointer.model import EncodedScene, PointerModel
from gevlm.models.pointer.screening import screen_tiles
from gevlm.models.pointer.shortlist import TileScreener
from gevlm.models.pointer.slot_encoder import QuerySlots
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import Prediction
from gevlm.models.scene_cache import SceneCache, group_indices_by_content
from gevlm.models.tokenizer import TextTokenizer

_MAX_BATCH_TOKENS = 1024
_MAX_BATCH_PAIRS = 400_000  # object pairs, summed over the queries; bounds the relation scorer's memory


@dataclass(frozen=True, kw_only=True)
class CachedScene:
    scene: Scene  # with duplicate boxes merged
    encoding: EncodedScene


@dataclass(frozen=True, kw_only=True)
class _QueryGroup:
    """The queries of a batch that share a scene."""

    cached_scene: CachedScene
    query_indices: list[int]


class CachedSceneScorer:
    """Calls `yield_to_scheduler` between scene encodings and batches."""

    def __init__(
        self,
        model: PointerModel,
        tokenizer: TextTokenizer,
        scene_cache: SceneCache,
        yield_to_scheduler: Callable[[], None],
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._scene_cache = scene_cache
        self._yield_to_scheduler = yield_to_scheduler
        self._device = model.device

    def ground(
        self, scenes: Sequence[Scene], utterances: Sequence[Utterance], max_tokens: int = _MAX_BATCH_TOKENS
    ) -> list[Prediction]:
        """Implement `SceneScorer.ground`, with at most `max_tokens` query tokens per backbone pass."""
        prediction_by_index: dict[int, Prediction] = {}
        for batch in self._iterate_batches(scenes, utterances, max_tokens):
            model_inputs = [
                self._prepare_queries(group.cached_scene, [utterances[index] for index in group.query_indices])
                for group in batch
            ]
            outputs = self._model.score_queries(model_inputs)
            predictions = decode_predictions([group.cached_scene.scene for group in batch], outputs)
            query_indices = [index for group in batch for index in group.query_indices]
            prediction_by_index.update(zip(query_indices, predictions, strict=True))
            self._yield_to_scheduler()
        return [prediction_by_index[index] for index in range(len(utterances))]

    def build_screener(self, reference: Scene, utterance: Utterance) -> TileScreener:
        """Implement `SceneScorer.build_screener`, with one backbone pass for all tiles."""
        cached_scene = self.get_cached_scene(reference.compute_cache_key(), reference)
        slots, object_state = self.encode_queries(cached_scene, [utterance]), cached_scene.encoding.mean_object_state

        def screen_batch(tiles: Sequence[Scene]) -> list[Prediction]:
            predictions = screen_tiles(self._model, self._tokenizer, utterance, slots, object_state, tiles)
            self._yield_to_scheduler()
            return predictions

        return screen_batch

    def encode_queries(self, cached_scene: CachedScene, utterances: Sequence[Utterance]) -> QuerySlots:
        return self._model.encode_queries([self._prepare_queries(cached_scene, utterances)])[0]

    def _iterate_batches(
        self, scenes: Sequence[Scene], utterances: Sequence[Utterance], max_tokens: int
    ) -> Iterator[list[_QueryGroup]]:
        """Yield batches lazily, so that few encoded scenes are in memory outside the cache."""
        batch: list[_QueryGroup] = []
        batch_token_count = batch_pair_count = 0
        for cache_key, query_indices in group_indices_by_content(scenes).items():
            cached_scene = self.get_cached_scene(cache_key, scenes[query_indices[0]])
            pair_count = len(cached_scene.scene) ** 2
            for index in query_indices:
                token_count = len(self._tokenizer.encode(utterances[index].text))
                if batch and (
                    batch_token_count + token_count > max_tokens or batch_pair_count + pair_count > _MAX_BATCH_PAIRS
                ):
                    yield batch
                    batch, batch_token_count, batch_pair_count = [], 0, 0
                if not batch or batch[-1].cached_scene is not cached_scene:
                    batch.append(_QueryGroup(cached_scene=cached_scene, query_indices=[]))
                batch[-1].query_indices.append(index)
                batch_token_count += token_count
                batch_pair_count += pair_count
        if batch:
            yield batch

    def get_cached_scene(self, cache_key: bytes, scene: Scene) -> CachedScene:
        def encode_scene() -> CachedScene:
            deduplicated = merge_duplicate_boxes(scene)
            encoding = self._model.encode_scene(build_scene_inputs(deduplicated, self._tokenizer).to(self._device))
            self._yield_to_scheduler()
            return CachedScene(scene=deduplicated.scene, encoding=encoding)

        return self._scene_cache.get_or_compute(cache_key, encode_scene)

    def _prepare_queries(
        self, cached_scene: CachedScene, utterances: Sequence[Utterance]
    ) -> tuple[EncodedScene, QueryInputs[torch.Tensor]]:
        queries = build_query_inputs(cached_scene.scene, utterances, self._tokenizer)
        return cached_scene.encoding, queries.to(self._device)
