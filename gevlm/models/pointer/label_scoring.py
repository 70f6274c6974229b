"""Label logits for every object of a scene of any size, from which the shortlist is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from jaxtyping import Float, Int

from gevlm.data.scene import Scene
from gevlm.models.pointer.cached_scoring import CachedScene, CachedSceneScorer
from gevlm.models.pointer.inputs import LabelInputs, build_label_inputs
from gevlm.models.pointer.model import PointerModel
from gevlm.models.pointer.slot_encoder import QuerySlots
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.tokenizer import TextTokenizer
from gevlm.text.labels import normalize_label

_LABEL_BATCH_SIZE = 128
_MAX_SAMPLE_OBJECTS = 12
_UTTERANCE_BATCH_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class _SceneLabels:
    """The query-independent inputs of `score_labels`. There is one row for each label of each object."""

    label_batches: list[LabelInputs[torch.Tensor]]  # the distinct labels
    row_label_indices: Int[np.ndarray, " rows"]
    row_object_indices: Int[np.ndarray, " rows"]
    row_score_logits: Float[np.ndarray, " rows"]
    sample: CachedScene
    slots_by_utterance: dict[Utterance, QuerySlots]  # computed in `sample`, on demand


class LabelScorer:
    """Shares a scene's labels between consecutive queries. Use one per predictor call: a scene's arrays can change.

    Args:
        utterances_by_scene: The utterances that will be scored, in order, so that they can be encoded in batches.
    """

    def __init__(
        self,
        model: PointerModel,
        tokenizer: TextTokenizer,
        scorer: CachedSceneScorer,
        yield_to_scheduler: Callable[[], None],
        utterances_by_scene: Mapping[Scene, Sequence[Utterance]],
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._scorer = scorer
        self._yield_to_scheduler = yield_to_scheduler
        self._utterances_by_scene = utterances_by_scene
        self._latest: tuple[Scene, _SceneLabels] | None = None

    def score_labels(self, scene: Scene, utterance: Utterance) -> Float[np.ndarray, "active_slots objects"]:
        """Implement `SceneScorer.score_labels`.

        `QuerySlots` depend only weakly on the scene, so they are computed on a subscene of at most
        `_MAX_SAMPLE_OBJECTS` objects, sampled evenly over the distinct labels.
        """
        if self._latest is None or self._latest[0] is not scene:
            self._latest = scene, self._prepare_labels(scene)
        _, labels = self._latest
        slots, label_logits = self._get_slots(scene, labels, utterance), []
        for label_inputs in labels.label_batches:
            label_logits.append(self._model.score_labels(slots, label_inputs)[0])
            self._yield_to_scheduler()
        row_logits = torch.cat(label_logits, 1).cpu().numpy()[:, labels.row_label_indices] + labels.row_score_logits
        object_logits = np.full((len(scene), len(row_logits)), -np.inf)
        np.maximum.at(object_logits, labels.row_object_indices, row_logits.T)
        is_active_slot = [True, *(slots.landmark_gate_logits[0] > 0).tolist()]
        return object_logits.T[is_active_slot]

    def _get_slots(self, scene: Scene, labels: _SceneLabels, utterance: Utterance) -> QuerySlots:
        if utterance not in labels.slots_by_utterance:
            batch = [utterance]
            if utterance in (utterances := self._utterances_by_scene.get(scene, ())):
                start = utterances.index(utterance)
                batch = list(utterances[start : start + _UTTERANCE_BATCH_SIZE])
            slots = self._scorer.encode_queries(labels.sample, batch)
            for row, encoded_utterance in enumerate(batch):
                labels.slots_by_utterance[encoded_utterance] = slots.select_queries(slice(row, row + 1))
        return labels.slots_by_utterance[utterance]

    def _prepare_labels(self, scene: Scene) -> _SceneLabels:
        rows = [(index, scene.labels[index], score) for index, score in enumerate(scene.scores.tolist())]
        rows += [(index, *pair) for index, pairs in enumerate(scene.other_labels or ()) for pair in pairs]
        object_indices, row_labels, row_scores = zip(*rows, strict=True)
        row_object_indices, device = np.array(object_indices), self._model.device
        labels, first_rows, row_label_indices = np.unique(
            list(map(normalize_label, row_labels)), return_index=True, return_inverse=True
        )
        sampled_rows = first_rows[:: len(labels) // _MAX_SAMPLE_OBJECTS + 1]
        sample_scene = scene.select_objects(np.unique(row_object_indices[sampled_rows]))
        detector_scores = torch.tensor(row_scores, dtype=torch.float32, device=device).nan_to_num(1)
        score_logits = self._model.readout.relation_scorer.compute_detector_score_logits(detector_scores)
        return _SceneLabels(
            label_batches=[
                build_label_inputs(batch, self._tokenizer).to(device)
                for batch in batched(labels.tolist(), _LABEL_BATCH_SIZE, strict=False)
            ],
            row_label_indices=row_label_indices,
            row_object_indices=row_object_indices,
            row_score_logits=score_logits.cpu().numpy(),
            slots_by_utterance={},
            sample=self._scorer.get_cached_scene(sample_scene.compute_cache_key(), sample_scene),
        )
