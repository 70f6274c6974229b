"""IoU-based matching of boxes that represent the same object, within a scene and between two scenes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int

from gevlm.data.scene import Scene
from gevlm.geometry.boxes import compute_aligned_sizes, compute_iou, rotate_about_z
from gevlm.text.labels import normalize_label

SCORED_DUPLICATE_IOU = 0.7  # regardless of label, because detectors output one box under several labels
UNSCORED_DUPLICATE_IOU = 0.98  # and the labels must be equal
_MIN_BOX_SIZE = 0.02  # meters; gives flat boxes a nonzero volume
_IOU_BATCH_SIZE = 200  # rows of the IoU matrix


@dataclass(frozen=True)
class DeduplicatedScene:
    """A scene with one box per object, sorted by score and then id, so that the input order has no effect."""

    scene: Scene
    label_scores: list[dict[str, float]]  # per box of `scene`, each merged normalized label's highest score
    merged_indices: Int[np.ndarray, " original_objects"]  # per box of the original scene, its index in `scene`

    @cached_property
    def labels(self) -> list[str]:
        """The distinct keys of `label_scores`, sorted."""
        return sorted(set().union(*self.label_scores))


def merge_duplicate_boxes(scene: Scene) -> DeduplicatedScene:
    """Apply non-maximum suppression to `scene`, keeping the labels and scores of the suppressed boxes.

    A merged box has the room of its highest-scored duplicate that has one.
    """
    duplicates_by_index = _find_duplicates(scene)
    scores, ids = np.nan_to_num(scene.scores, nan=1.0).tolist(), list(map(str, scene.ids))
    merged_indices = [-1] * len(scene)
    kept_indices: list[int] = []
    label_scores: list[dict[str, float]] = []
    rooms: list[str | None] = []
    for index in sorted(range(len(scene)), key=lambda index: (-scores[index], len(ids[index]), ids[index])):
        if merged_indices[index] < 0:
            for duplicate_index in (index, *duplicates_by_index[index]):
                if merged_indices[duplicate_index] < 0:
                    merged_indices[duplicate_index] = len(kept_indices)
            kept_indices.append(index)
            label_scores.append({})
            rooms.append(None)
        rooms[merged_indices[index]] = rooms[merged_indices[index]] or scene.get_room(index)
        score_by_label = label_scores[merged_indices[index]]
        other_labels = scene.other_labels[index] if scene.other_labels else ()
        for raw_label, raw_score in ((scene.labels[index], scores[index]), *other_labels):
            label, score = normalize_label(raw_label), scores[index] if math.isnan(raw_score) else float(raw_score)
            score_by_label[label] = max(score, score_by_label.get(label, score))
    merged_scene = replace(scene.select_objects(kept_indices), rooms=scene.rooms and tuple(rooms))
    return DeduplicatedScene(merged_scene, label_scores, np.array(merged_indices))


def match_boxes_by_iou(source: Scene, target: Scene, min_iou: float) -> Int[np.ndarray, " source_objects"]:
    """Return the index of the `target` box with the highest IoU for each `source` box, or -1 if IoU < `min_iou`."""
    room_yaw = source.room_frame.yaw_in_scene
    source_centers, target_centers = (rotate_about_z(scene.centers, -room_yaw) for scene in (source, target))
    source_sizes, target_sizes = (
        compute_aligned_sizes(scene.sizes, scene.yaws - room_yaw).clip(min=_MIN_BOX_SIZE) for scene in (source, target)
    )
    iou = compute_iou(source_centers[:, None], source_sizes[:, None], target_centers, target_sizes)
    return np.where(iou.max(1) >= min_iou, iou.argmax(1), -1)


def _find_duplicates(scene: Scene) -> list[list[int]]:
    """Return the indices of the boxes that duplicate each box, which may include the box itself."""
    centers, sizes = scene.room_frame.centers, scene.room_frame.extents.clip(min=_MIN_BOX_SIZE)
    labels, is_scored = np.array(list(map(normalize_label, scene.labels))), ~np.isnan(scene.scores)
    duplicates_by_index: list[list[int]] = [[] for _ in scene.ids]
    for start in range(0, len(scene), _IOU_BATCH_SIZE):
        # An IoU above 0.5 requires each box to contain the other's center, which excludes most pairs.
        batch = slice(start, start + _IOU_BATCH_SIZE)
        contains_x, contains_y = (
            np.abs(centers[batch, axis, None] - centers[:, axis]) <= sizes[:, axis] / 2 for axis in range(2)
        )
        batch_rows, columns = np.nonzero(contains_x & contains_y)
        rows = start + batch_rows
        iou = compute_iou(centers[rows], sizes[rows], centers[columns], sizes[columns])
        is_repeated = (iou >= UNSCORED_DUPLICATE_IOU) & (labels[rows] == labels[columns])
        is_duplicate = np.where(is_scored[rows] & is_scored[columns], iou >= SCORED_DUPLICATE_IOU, is_repeated)
        for row, column in zip(rows[is_duplicate].tolist(), columns[is_duplicate].tolist(), strict=True):
            duplicates_by_index[row].append(column)
    return duplicates_by_index
