"""A classifier's ranked labels for the annotated boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gevlm.data.scene import RANK_SCORES, OtherLabels, Scene
from gevlm.errors import InputError
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.readers.object_columns import parse_label


class RankedLabels(NamedTuple):
    row: TableRow
    scene_id: str
    object_id: str
    top_label: str
    other_labels: OtherLabels


def read_ranked_labels(path: Path) -> list[RankedLabels]:
    return list(map(_parse_row, read_rows(path, ("scene_id", "object_id", "label_1"))))


def relabel_scenes(predictions: Sequence[RankedLabels], scenes: Mapping[str, Scene]) -> list[Scene]:
    """Return the scenes that `predictions` refer to, with the predicted labels in place of the annotated ones."""
    predictions_by_scene: dict[str, dict[str, RankedLabels]] = {}
    for prediction in predictions:
        scene_id, object_id = prediction.scene_id, prediction.object_id
        if scene_id not in scenes or object_id not in scenes[scene_id].index_by_id:
            raise prediction.row.make_error(f"the annotated objects have no {object_id} in {scene_id}")
        predictions_by_scene.setdefault(scene_id, {})[object_id] = prediction
    return [
        _relabel_scene(scenes[scene_id], prediction_by_id, source=predictions[0].row.source)
        for scene_id, prediction_by_id in predictions_by_scene.items()
    ]


def _parse_row(row: TableRow) -> RankedLabels:
    top_label = parse_label(row, "label_1")
    other_labels = tuple(
        (parse_label(row, f"label_{rank}"), score)
        for rank, score in enumerate(RANK_SCORES[1:], 2)
        if row.has_value(f"label_{rank}")
    )
    return RankedLabels(row, row.get_text("scene_id"), row.get_id("object_id"), top_label, other_labels)


def _relabel_scene(scene: Scene, prediction_by_id: dict[str, RankedLabels], source: str) -> Scene:
    if unlabeled_ids := scene.index_by_id.keys() - prediction_by_id:  # these would leak their ground-truth labels
        raise InputError(f"{source}: it has no label for object {min(unlabeled_ids)} of {scene.name}")
    predictions = [prediction_by_id[object_id] for object_id in scene.index_by_id]
    return replace(
        scene,
        labels=tuple(prediction.top_label for prediction in predictions),
        scores=np.full(len(scene), RANK_SCORES[0]),
        other_labels=tuple(prediction.other_labels for prediction in predictions),
    )
