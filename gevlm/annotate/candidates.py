"""The objects of one scene that an annotation may refer to."""

from functools import cached_property

import numpy as np

from gevlm.annotate.config import AnnotationRecipe
from gevlm.data.deduplication import match_boxes_by_iou, merge_duplicate_boxes
from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.text.labels import normalize_label
from gevlm.text.object_tags import assign_tag_numbers

_MIN_LANDMARK_IOU = 0.25


class CandidateObjects:
    """The `proposals` of a scene, or its `ground_truth` objects if `proposals` is None.

    Attributes:
        scene: The candidates, after deduplication if the recipe enables it.
        labels: The normalized labels of each candidate, highest score first.
        tag_numbers: The number in each candidate's tag, such as 18 for `<OBJ018>`.
        index_by_ground_truth_id: The candidate index of each ground-truth object that has a match.
        ground_truth_id_by_tag: The ground-truth id of each tag number that has a match.
    """

    def __init__(self, ground_truth: Scene, proposals: Scene | None, recipe: AnnotationRecipe) -> None:
        source_scene = proposals or ground_truth
        if recipe.merge_duplicate_boxes:
            deduplicated = merge_duplicate_boxes(source_scene)
            self.scene = deduplicated.scene
            self.labels = [list(label_scores) for label_scores in deduplicated.label_scores]
            merged_indices = deduplicated.merged_indices
        else:
            self.scene = source_scene
            self.labels = [[normalize_label(label)] for label in source_scene.labels]
            merged_indices = np.arange(len(source_scene))
        tag_by_id = dict(zip(source_scene.ids, assign_tag_numbers(source_scene.ids), strict=True))
        self.tag_numbers = [tag_by_id[object_id] for object_id in self.scene.ids]

        if proposals is None:
            candidate_indices, matched_ids = merged_indices, list(self.scene.ids)
        else:
            candidate_indices = match_boxes_by_iou(ground_truth, self.scene, recipe.min_target_iou)
            ground_truth_indices = match_boxes_by_iou(self.scene, ground_truth, _MIN_LANDMARK_IOU)
            matched_ids = [ground_truth.ids[index] if index >= 0 else "" for index in ground_truth_indices]
        self.index_by_ground_truth_id = {
            str(object_id): int(index)
            for object_id, index in zip(ground_truth.ids, candidate_indices, strict=True)
            if index >= 0
        }
        self.ground_truth_id_by_tag = {
            tag_number: str(object_id)
            for tag_number, object_id in zip(self.tag_numbers, matched_ids, strict=True)
            if object_id != ""
        }

    @cached_property
    def relations(self) -> SpatialRelations:
        return SpatialRelations(self.scene)
