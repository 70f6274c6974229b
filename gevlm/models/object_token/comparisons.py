"""The curriculum's generated descriptions, such as "the larger chair". Does not import torch.

They come in opposite pairs about the same objects, so that only the adjective predicts the answer.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import Scene
from gevlm.models.object_token import prompts
from gevlm.models.object_token.inputs import PromptSample
from gevlm.models.object_token.relative_attributes import ATTRIBUTE_MARGINS, measure_attributes
from gevlm.text.labels import normalize_label

# The wordings of each attribute's maximum and minimum, separated by "|".
_WORDINGS = {
    "size": ("largest {}|bigger {}|larger {}|big {}|large {}", "smallest {}|smaller {}|small {}|little {}"),
    "height": ("tallest {}|taller {}|tall {}", "shortest {}|shorter {}|short {}"),
    "elevation": ("top {}|upper {}|higher {}|{} on top", "bottom {}|lower {}|lowest {}|{} on the floor"),
    "brightness": ("lighter {}|white {}|light {}", "darker {}|black {}|dark {}"),
    "cornerness": ("corner {}|{} in the corner", "middle {}|center {}|{} in the middle"),
    "leftness": ("left {}|leftmost {}|{} on the left", "right {}|rightmost {}|{} on the right"),
    "distance": ("{} far from {}|{} farthest from {}", "{} near {}|{} closest to {}|{} next to {}|{} by {}"),
}
_LEFTNESS_MARGIN, _DISTANCE_MARGIN = 0.5, 1.0  # in meters
_MAX_LANDMARK_DISTANCE = 1.5  # from the nearest object of a label


@dataclass(frozen=True, kw_only=True)
class ComparisonSampler:
    """Compares the objects of `object_indices` that have the same label.

    Attributes:
        camera_rotation: The samples' view. "Left" and "right" are used only if there is one.
        wording_count: The number of wordings to use for each extreme; None for all.
    """

    scene: Scene
    object_indices: Sequence[int]
    rng: random.Random
    camera_rotation: Float[np.ndarray, "3 3"] | None = None
    wording_count: int | None = None

    def sample_attribute_comparisons(self, max_pair_count: int) -> list[PromptSample]:
        values = dict(zip(ATTRIBUTE_MARGINS, measure_attributes(self.scene).T, strict=True))
        if self.camera_rotation is not None:
            values["leftness"] = -self.scene.centers @ self.camera_rotation[0] / _LEFTNESS_MARGIN
        pairs = [
            list(self._describe_extremes(attribute, attribute_values[indices], indices, label))
            for label, indices in self._indices_by_label.items()
            if len(indices) > 1
            for attribute, attribute_values in values.items()
        ]
        return self._sample_pairs(pairs, max_pair_count)

    def sample_distance_comparisons(self, max_pair_count: int) -> list[PromptSample]:
        """Compare the distances from landmarks whose label is unique."""
        centers, groups, pairs = self.scene.centers, self._indices_by_label.items(), []
        landmark_indices = {f"the {label}": indices[0] for label, indices in groups if len(indices) == 1}
        for label, indices in (group for group in groups if len(group[1]) > 1):
            for landmark, landmark_index in landmark_indices.items():
                distances = np.linalg.norm(centers[indices] - centers[landmark_index], axis=1)
                if distances.min() < _MAX_LANDMARK_DISTANCE:
                    values = distances / _DISTANCE_MARGIN
                    pairs.append(list(self._describe_extremes("distance", values, indices, label, landmark)))
        return self._sample_pairs(pairs, max_pair_count)

    @cached_property
    def _indices_by_label(self) -> dict[str, list[int]]:
        return group_by_label(self.scene, self.object_indices)

    def _describe_extremes(
        self, attribute: str, values: Float[np.ndarray, " objects"], indices: list[int], *nouns: str
    ) -> Iterator[PromptSample]:
        """Describe the maximum and the minimum of `values`, each only if it differs from the others by more than 1."""
        for sign, wordings in zip((1, -1), _WORDINGS[attribute], strict=True):
            *_, second, first = np.argsort(sign * values)  # NaN is sorted last, and fails the comparison
            if sign * (values[first] - values[second]) > 1:
                wording = self.rng.choice(wordings.split("|")[: self.wording_count])
                yield PromptSample(
                    task="compare",
                    prompt=prompts.build_grounding_prompt(f"the {wording.format(*nouns)}"),
                    answer=(indices[first],),
                    camera_rotation=self.camera_rotation,
                )

    def _sample_pairs(self, pairs: list[list[PromptSample]], max_count: int) -> list[PromptSample]:
        pairs = list(filter(None, pairs))
        return [sample for pair in self.rng.sample(pairs, min(len(pairs), max_count)) for sample in pair]


def group_by_label(scene: Scene, object_indices: Sequence[int]) -> dict[str, list[int]]:
    """Return `object_indices` by normalized label, in their order."""
    indices_by_label = defaultdict(list)
    for index in object_indices:
        indices_by_label[normalize_label(scene.labels[index])].append(index)
    return dict(indices_by_label)
