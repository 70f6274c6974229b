"""Grounding in padded, stacked packs, as in training, which minimizes kernel launches and therefore suits a GPU.

The operator count of a batch is independent of its scene count. Scenes are encoded again in every batch, and the cache
holds only their input arrays.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.scene import Scene
from gevlm.models.pointer.collation import stack_inputs
from gevlm.models.pointer.decoding import decode_stacked_predictions
from gevlm.models.pointer.inputs import PointerInputs, SceneInputs, build_query_inputs, build_scene_inputs
from gevlm.models.pointer.model import PointerModel
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import Prediction
from gevlm.models.scene_cache import SceneCache, group_indices_by_content
from gevlm.models.tokenizer import TextTokenizer

_MAX_PACK_TOKENS = 256  # every pack of a batch is padded to the longest
_MAX_BATCH_PACKS = 64
_MAX_BATCH_PAIRS = 600_000  # the pack count times the object pairs of the largest scene; bounds the readout's memory


@dataclass(frozen=True, kw_only=True)
class _PreparedScene:
    scene: Scene  # with duplicate boxes merged
    inputs: SceneInputs[np.ndarray]


@dataclass(frozen=True, kw_only=True)
class _Pack:
    prepared_scene: _PreparedScene
    query_indices: list[int]


class StackedSceneScorer:
    """Calls `yield_to_scheduler` after each batch."""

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

    def ground(self, scenes: Sequence[Scene], utterances: Sequence[Utterance]) -> list[Prediction]:
        """Implement `SceneScorer.ground`."""
        prediction_by_index: dict[int, Prediction] = {}
        for batch in _batch_packs(self._iterate_packs(scenes, utterances)):
            records = [self._build_inputs(pack, utterances) for pack in batch]
            output = self._model(stack_inputs(records, self._model.config.feature_dim).to(self._model.device))
            predictions = decode_stacked_predictions(
                [pack.prepared_scene.scene for pack in batch],
                [len(pack.query_indices) for pack in batch],
                output.grounding,
            )
            query_indices = [index for pack in batch for index in pack.query_indices]
            prediction_by_index.update(zip(query_indices, predictions, strict=True))
            self._yield_to_scheduler()
        return [prediction_by_index[index] for index in range(len(utterances))]

    def _iterate_packs(self, scenes: Sequence[Scene], utterances: Sequence[Utterance]) -> Iterator[_Pack]:
        for cache_key, query_indices in group_indices_by_content(scenes).items():
            prepare_scene = partial(self._prepare_scene, scenes[query_indices[0]])
            prepared_scene = self._scene_cache.get_or_compute((_PreparedScene, cache_key), prepare_scene)
            pack, pack_token_count = _Pack(prepared_scene=prepared_scene, query_indices=[]), 0
            for index in query_indices:
                token_count = len(self._tokenizer.encode(utterances[index].text))
                if pack.query_indices and pack_token_count + token_count > _MAX_PACK_TOKENS:
                    yield pack
                    pack, pack_token_count = replace(pack, query_indices=[]), 0
                pack.query_indices.append(index)
                pack_token_count += token_count
            yield pack

    def _prepare_scene(self, scene: Scene) -> _PreparedScene:
        deduplicated = merge_duplicate_boxes(scene)
        return _PreparedScene(scene=deduplicated.scene, inputs=build_scene_inputs(deduplicated, self._tokenizer))

    def _build_inputs(self, pack: _Pack, utterances: Sequence[Utterance]) -> PointerInputs[np.ndarray]:
        pack_utterances = [utterances[index] for index in pack.query_indices]
        queries = build_query_inputs(pack.prepared_scene.scene, pack_utterances, self._tokenizer)
        return PointerInputs(scene=pack.prepared_scene.inputs, queries=queries)


def _batch_packs(packs: Iterator[_Pack]) -> Iterator[list[_Pack]]:
    batch: list[_Pack] = []
    for pack in packs:
        object_count = max(len(member.prepared_scene.scene) for member in (*batch, pack))
        if len(batch) == _MAX_BATCH_PACKS or (batch and (len(batch) + 1) * object_count**2 > _MAX_BATCH_PAIRS):
            yield batch
            batch = []
        batch.append(pack)
    if batch:
        yield batch
