from dataclasses import replace

import numpy as np

from gevlm.data.deduplication import SCORED_DUPLICATE_IOU, _find_duplicates, merge_duplicate_boxes
from gevlm.geometry.boxes import compute_iou


def test_duplicate_proposals_merge_and_keep_all_labels(office_scene):
    scene = replace(office_scene.select_objects([4, 4, 5]), ids=(0, 1, 2), labels=("stool", "chair", "chair"))
    deduplicated = merge_duplicate_boxes(replace(scene, scores=np.array([0.2, 0.9, 0.5])))
    assert deduplicated.scene.ids == (1, 2)
    assert deduplicated.label_scores == [{"chair": 0.9, "stool": 0.2}, {"chair": 0.5}]
    assert deduplicated.merged_indices.tolist() == [0, 0, 1]


def test_unscored_boxes_merge_only_if_labels_are_equal(office_scene):
    scene = replace(office_scene.select_objects([0, 0, 0]), ids=(0, 1, 2), labels=("door", "doorframe", "door"))
    assert merge_duplicate_boxes(scene).scene.ids == (0, 1)


def test_label_keeps_its_highest_score(office_scene):
    scene = replace(
        office_scene.select_objects([4, 4]),
        ids=(0, 1),
        labels=("chair", "stool"),
        scores=np.array([0.9, 0.6]),
        other_labels=((("stool", 0.1), ("bench", 0.3)), (("bench", 0.2),)),
    )
    assert merge_duplicate_boxes(scene).label_scores == [{"chair": 0.9, "stool": 0.6, "bench": 0.3}]


def test_duplicates_equal_those_of_the_full_iou_matrix(office_scene):
    rng, box_count = np.random.default_rng(0), 450
    scene = replace(
        office_scene.select_objects([0] * box_count),
        centers=rng.uniform(0, 1, (box_count, 3)),
        sizes=rng.uniform(1, 1.5, (box_count, 3)),
        scores=np.ones(box_count),
    )
    centers, sizes = scene.room_frame.centers, scene.room_frame.extents
    is_duplicate = compute_iou(centers[:, None], sizes[:, None], centers, sizes) >= SCORED_DUPLICATE_IOU
    assert is_duplicate.sum() > box_count
    assert _find_duplicates(scene) == [np.flatnonzero(row).tolist() for row in is_duplicate]
