"""A fast approximation of the model's scores for the tiles of a large scene, which skips the backbone.

The relation scorer reads each object's labels, attributes and geometry directly. The query slots and the objects'
backbone states vary little between tiles, so all tiles use those of one reference scene.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from gevlm.data.deduplication import DeduplicatedScene, merge_duplicate_boxes
from gevlm.data.scene import Scene
from gevlm.models.pointer.collation import stack_field
from gevlm.models.pointer.decoding import decode_stacked_predictions
from gevlm.models.pointer.grounding_output import GroundingOutput
from gevlm.models.pointer.inputs import PAD_INDEX, PointerInputs, SceneInputs, build_label_inputs, build_pointer_inputs
from gevlm.models.pointer.model import PointerModel
from gevlm.models.pointer.slot_encoder import QuerySlots
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.pointer.vectorization import map_packs
from gevlm.models.predictions import Prediction
from gevlm.models.tokenizer import TextTokenizer

_SCENE_FIELDS = ("label_scores", "attributes", "centers", "sizes", "yaws", "half_extent")


def screen_tiles(
    model: PointerModel,
    tokenizer: TextTokenizer,
    utterance: Utterance,
    slots: QuerySlots,
    object_state: Float[Tensor, " backbone_hidden"],
    tiles: Sequence[Scene],
) -> list[Prediction]:
    """Score `tiles` in one vectorized pass, with `object_state` as the backbone state of every object."""
    candidates = list(map(merge_duplicate_boxes, tiles))
    stacked_inputs = _stack_tiles(candidates, utterance, tokenizer).to(model.device)
    labels = stacked_inputs.scene.labels
    object_states = object_state.expand(stacked_inputs.scene.centers.shape[1], -1)

    def score_tile(inputs: PointerInputs[Tensor]) -> GroundingOutput:
        features = model.compute_scene_features(replace(inputs.scene, labels=labels), object_states)
        return model.readout.relation_scorer(features, slots, inputs.queries)

    # `map_packs` skips None fields, so the shared labels are encoded once.
    output = map_packs(score_tile, replace(stacked_inputs, scene=replace(stacked_inputs.scene, labels=None)))
    return decode_stacked_predictions([tile.scene for tile in candidates], [1] * len(tiles), output)


def _stack_tiles(
    tiles: Sequence[DeduplicatedScene], utterance: Utterance, tokenizer: TextTokenizer
) -> PointerInputs[np.ndarray]:
    """Pad `tiles` to the largest, without buckets. They share one label table, so `labels` has no axis of packs."""
    records = [build_pointer_inputs(tile, [utterance], tokenizer) for tile in tiles]
    labels_by_tile = [sorted(set().union(*tile.label_scores)) for tile in tiles]  # the columns of `label_scores`
    labels = sorted(set().union(*labels_by_tile))
    scenes = []
    for record, tile_labels in zip(records, labels_by_tile, strict=True):
        columns = np.searchsorted(labels, tile_labels)
        label_scores = np.zeros((len(record.scene.centers), len(labels)), np.float32)
        label_scores[:, columns] = record.scene.label_scores
        scenes.append(
            replace(record.scene, label_scores=label_scores, label_indices=columns[record.scene.label_indices])
        )
    object_counts = np.array([len(tile.scene) for tile in tiles])
    scene_inputs = SceneInputs(
        labels=build_label_inputs(labels, tokenizer),
        object_mask=np.arange(object_counts.max()) < object_counts[:, None],
        label_indices=stack_field(scenes, "label_indices", pad_value=PAD_INDEX),
        **{name: stack_field(scenes, name) for name in _SCENE_FIELDS},
    )
    queries = [record.queries for record in records]
    query_fields: dict[str, Any] = {
        name: None if value is None else stack_field(queries, name) for name, value in vars(queries[0]).items()
    }
    return PointerInputs(scene=scene_inputs, queries=replace(queries[0], **query_fields))
