"""What a program needs of a scene, computed once for all queries."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.scene import Scene
from gevlm.data.score_filter import drop_low_scores
from gevlm.models.predictions import Prediction
from gevlm.programs.appearance_index import AppearanceIndex
from gevlm.programs.colors import has_dull_colors
from gevlm.programs.lexicon import Lexicon
from gevlm.programs.name_index import MIN_CONFIDENT_SCORE, NameIndex, NameScorer
from gevlm.programs.vocabulary import LabelClassifier
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label

_BYTES_PER_OBJECT = 1500
_UNFAMILIAR_LABEL_WEIGHT = 0.3


class SceneIndex:
    """Object indices refer to `scene`, in which duplicate boxes are merged and those with low scores are dropped."""

    def __init__(
        self,
        source_scene: Scene,
        scorer: NameScorer,
        lexicon: Lexicon,
        classifier: LabelClassifier,
    ) -> None:
        self._source_scene, self._classifier = copy.deepcopy(source_scene), classifier  # its arrays are mutable
        filtered_scene = drop_low_scores(source_scene) or source_scene
        deduplicated = merge_duplicate_boxes(filtered_scene)
        self._index_by_source_id = dict(zip(filtered_scene.ids, deduplicated.merged_indices.tolist(), strict=True))
        self.scene = deduplicated.scene
        self.labels = (
            AppearanceIndex(scorer, deduplicated.label_scores, lexicon, self.scene)
            if self.scene.appearances
            else NameIndex(scorer, deduplicated.label_scores, lexicon)
        )
        self.rooms = NameIndex(scorer, [{room: 1.0} for room in self.room_names.tolist()], lexicon)

    @property
    def nbytes(self) -> int:
        """An upper estimate of the memory that this index holds, for `SceneCache`."""
        features, appearances = self._source_scene.features, self._source_scene.appearances
        optional_bytes = (2 * features.values.nbytes if features else 0) + (
            4 * appearances.nbytes if appearances else 0
        )
        return _BYTES_PER_OBJECT * len(self._source_scene) + optional_bytes

    def map_prediction(self, prediction: Prediction) -> Prediction:
        """Re-index a prediction about `model_scene` for `scene`."""
        indices = [self._index_by_source_id[object_id] for object_id in prediction.scene.ids]
        return prediction.map_to_scene(self.scene, indices)

    @cached_property
    def model_scene(self) -> Scene:
        """The model's input. An unfamiliar label is replaced by its probable classes, and becomes a weaker label."""
        scene = self._source_scene
        if not (classes_by_label := self._classifier.classify_labels(scene)):
            return scene
        labels, other_labels = list(scene.labels), list(scene.other_labels or [()] * len(scene))
        for index, score in enumerate(np.nan_to_num(scene.scores, nan=1).tolist()):
            if classes := classes_by_label.get(normalize_label(labels[index])):
                (best_class, _), *alternatives = classes.items()
                weights = [(labels[index], _UNFAMILIAR_LABEL_WEIGHT), *alternatives]
                labels[index] = best_class
                other_labels[index] += tuple((label, score * weight) for label, weight in weights)
        return replace(scene, labels=tuple(labels), other_labels=tuple(other_labels))

    @cached_property
    def is_confident(self) -> Bool[np.ndarray, " objects"]:
        """False for a detection that is more likely to be spurious than real."""
        return ~(self.scene.scores < MIN_CONFIDENT_SCORE)

    @cached_property
    def has_dull_colors(self) -> bool:
        return has_dull_colors(self.scene.colors)

    @cached_property
    def is_structural(self) -> Bool[np.ndarray, " objects"]:
        return np.array([normalize_label(label) in STRUCTURAL_LABELS for label in self.scene.labels])

    @cached_property
    def room_names(self) -> np.ndarray:
        """The room of each object, or an empty string."""
        return np.array([room or "" for room in self.scene.rooms or [None] * len(self.scene)])
