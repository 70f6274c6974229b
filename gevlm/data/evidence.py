"""The objects on which the pointer model's text generation is conditioned.

The question generator derives its answers from the same selection, so a synthetic answer depends only on its evidence.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gevlm.data.situation import SIDES, SpeakerPose
from gevlm.data.spatial_relations import NEIGHBOR_RELATIONS, SpatialRelations

FOCUS_SLOT_COUNT = 3
NEIGHBOR_SLOT_COUNT = 2
EVIDENCE_SLOT_COUNT = FOCUS_SLOT_COUNT + NEIGHBOR_SLOT_COUNT + len(SIDES)
MAX_COUNT_PER_SIDE = 12  # all larger counts share one class
_TENS_CLASS_COUNT = 3  # 0 to 9, 10 to 19, and 20 or more
_SIDE_COUNT_CLASS_COUNT = MAX_COUNT_PER_SIDE + 2
SUMMARY_FEATURE_COUNT = (  # in the order of `Evidence.compute_summary_features`
    _TENS_CLASS_COUNT
    + 10
    + len(SIDES) * _SIDE_COUNT_CLASS_COUNT
    + 2 * (1 + len(SIDES))
    + NEIGHBOR_SLOT_COUNT * len(NEIGHBOR_RELATIONS)
    + 1
)
_MAX_NEIGHBOR_GAP = 1.5  # meters


@dataclass(frozen=True, kw_only=True)
class Neighbor:
    object_index: int
    relation: str  # of the focus object to this neighbor; one of NEIGHBOR_RELATIONS


@dataclass(frozen=True)
class Evidence:
    """The objects that a prompt is about (its focus), and their spatial context."""

    relations: SpatialRelations
    focus_indices: tuple[int, ...]  # most probable first
    speaker_pose: SpeakerPose | None = None

    def select_label_representatives(self) -> list[int]:
        """Return the most prominent focus object of each label, for at most `FOCUS_SLOT_COUNT` labels.

        Labels are in descending order of their least prominent object's prominence.
        """
        descending = sorted(self.focus_indices, key=lambda index: -self.relations.prominence[index])
        index_by_label = {self.relations.labels[index]: index for index in reversed(descending)}
        return list(reversed(index_by_label.values()))[:FOCUS_SLOT_COUNT]

    def find_neighbors(self) -> list[Neighbor]:
        """Return landmarks with distinct labels for the first representative, preferring its support surface."""
        if not self.focus_indices:
            return []
        relations, focus_index = self.relations, self.select_label_representatives()[0]
        relation_masks, gaps = relations.compute_neighbor_masks(focus_index), relations.gaps[focus_index]
        weights = relations.prominence * np.exp(-gaps / 0.5) * (1 + 4 * relations.is_on[focus_index])
        weights *= relation_masks.any(0) & ~relations.same_category[focus_index] & (gaps < _MAX_NEIGHBOR_GAP)
        neighbor_by_label: dict[str, Neighbor] = {}
        for index in np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)].tolist():
            relation = NEIGHBOR_RELATIONS[relation_masks[:, index].argmax()]
            neighbor_by_label.setdefault(relations.labels[index], Neighbor(object_index=index, relation=relation))
        return list(neighbor_by_label.values())[:NEIGHBOR_SLOT_COUNT]

    def count_focus_objects(self) -> list[int]:
        """Return the number of focus objects, followed by their number on each of the speaker's `SIDES`."""
        side_indices = self.speaker_pose.side_indices[list(self.focus_indices)].tolist() if self.speaker_pose else []
        return [len(self.focus_indices), *(side_indices.count(side_index) for side_index in range(len(SIDES)))]

    def get_slot_indices(self) -> list[int | None]:
        """Return the object index in each focus, neighbor and side slot, or None if the slot is empty."""
        neighbor_indices = [neighbor.object_index for neighbor in self.find_neighbors()]
        pose = self.speaker_pose
        return [
            *_pad_slots(self.select_label_representatives(), FOCUS_SLOT_COUNT),
            *_pad_slots(neighbor_indices, NEIGHBOR_SLOT_COUNT),
            *(pose.find_prominent_object(side_index) if pose else None for side_index in range(len(SIDES))),
        ]

    def compute_summary_features(self) -> Float[np.ndarray, " summary_features"]:
        """Encode the focus counts, the neighbors' relations, and whether the speaker's pose is known."""
        relation_one_hots = np.zeros((NEIGHBOR_SLOT_COUNT, len(NEIGHBOR_RELATIONS)))
        for slot, neighbor in enumerate(self.find_neighbors()):
            relation_one_hots[slot, NEIGHBOR_RELATIONS.index(neighbor.relation)] = 1
        counts, has_pose = np.array(self.count_focus_objects()), self.speaker_pose is not None
        tens, units = divmod(len(self.focus_indices), 10)
        side_one_hots = np.eye(_SIDE_COUNT_CLASS_COUNT)[counts[1:].clip(max=_SIDE_COUNT_CLASS_COUNT - 1)] * has_pose
        return np.concatenate(
            [
                np.eye(_TENS_CLASS_COUNT)[min(tens, _TENS_CLASS_COUNT - 1)],
                np.eye(10)[units],
                side_one_hots.ravel(),
                counts % 2,  # for "odd or even" questions
                counts > 0,
                relation_one_hots.ravel(),
                np.array([has_pose]),
            ]
        )


def _pad_slots(object_indices: list[int], slot_count: int) -> list[int | None]:
    return [*object_indices, *[None] * (slot_count - len(object_indices))]
