"""View-independent predicates with landmarks, with the tolerances that speakers allow themselves."""

import random
from collections.abc import Callable, Iterator

import numpy as np

from gevlm.data.spatial_relations import ObjectMask
from gevlm.synthetic.free_form.room import ObjectValues, SpeakerRoom
from gevlm.synthetic.predicates import PredicateSampler, SpatialPredicate

type ReferentFinder = Callable[[int], ObjectMask]

_MAX_DISTANCE_REFERENTS = 4  # a landmark with more referents is too ambiguous for a distance predicate


class LandmarkPredicateSampler(PredicateSampler):
    """`find_referents` returns the objects that the mention of a landmark may refer to.

    `room_heading` is the speaker's heading in the room frame.
    """

    def __init__(
        self,
        room: SpeakerRoom,
        target_index: int,
        rng: random.Random,
        find_referents: ReferentFinder,
        room_heading: float = 0,
    ) -> None:
        super().__init__(room, target_index, room_heading + room.room.yaw_in_scene, rng)
        self._room, self._referent_finder = room, find_referents
        self._is_other_label = ~room.same_label[target_index]

    def iter_nearness_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "next to" or "near", which also match the objects that are only slightly farther away."""
        room, target_index = self._room, self._target_index
        is_allowed = (room.gaps[target_index] < 1.4) & ~room.is_on_or_over[target_index] & self._is_other_label
        is_allowed &= ~room.is_on[:, target_index]
        if (landmark_index := self._sample_landmark(is_allowed, gap_scale=0.45)) is None:
            return
        gap = room.gaps[target_index, landmark_index]
        matches = room.gaps[:, self._find_referents(landmark_index)].min(1) < 1.3 * gap + 0.3
        relation = "next to" if gap < self._rng.uniform(0.15, 0.8) and self._rng.random() < 0.8 else "near"
        if gap < 0.35 and self._rng.random() < 0.6:
            if room.is_seat[target_index] and room.is_table[landmark_index]:
                relation = "at"
            elif room.is_table[target_index] and room.is_seat[landmark_index]:
                relation = "seating"
        yield SpatialPredicate(relation=relation, matches=matches, landmark_indices=(landmark_index,))

    def iter_closest_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        if (landmark := self._sample_distance_landmark(gap_scale=self._rng.choice([0.7, 1.5, 4]))) is None:
            return
        landmark_index, distances = landmark
        distance, other_distances = distances[self._target_index], np.sort(distances[candidates])
        if self._is_maximum(-distances, candidates, 0.12 + 0.12 * distance):
            is_loose = self._room.gaps[self._target_index, landmark_index] < 2 and self._rng.random() < 0.1
            yield self._make_unique_predicate("near" if is_loose else "closest", (landmark_index,))
        elif len(other_distances) > 2 and other_distances[1] == distance and np.diff(other_distances[:3]).min() > 0.3:
            yield self._make_unique_predicate("second closest", (landmark_index,))

    def iter_farthest_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        if (landmark := self._sample_distance_landmark(gap_scale=20)) is None:
            return
        landmark_index, distances = landmark
        if self._is_maximum(distances, candidates, 0.12 + 0.08 * distances[self._target_index]):
            yield self._make_unique_predicate("farthest", (landmark_index,))

    def iter_comparison_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "closer to the door than to the window"."""
        near, far = self._sample_distance_landmark(gap_scale=1), self._sample_distance_landmark(gap_scale=20)
        if near is None or far is None:
            return
        (near_index, near_distances), (far_index, far_distances) = near, far
        is_ranked = self._is_maximum(-near_distances, candidates, 0.2) and self._is_maximum(
            far_distances, candidates, 0
        )
        if is_ranked and near_distances[self._target_index] < far_distances[self._target_index]:
            yield self._make_unique_predicate("closer than", (near_index, far_index))

    def iter_support_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "on", "inside", "above", "under", "holding" and "containing"."""
        room = self._room
        is_inside = room.is_on & (room.top_heights[:, None] < room.top_heights + 0.1) & (self._rng.random() < 0.3)
        yield from self._iter_binary_predicate("on", room.is_loosely_on)
        yield from self._iter_binary_predicate("holding", room.is_loosely_on.T)
        yield from self._iter_binary_predicate("inside", is_inside)
        yield from self._iter_binary_predicate("containing", is_inside.T)
        is_loose = self._rng.random() < 0.5
        yield from self._iter_binary_predicate("above", room.is_loosely_above if is_loose else room.is_above)
        yield from self._iter_binary_predicate("under", room.is_loosely_under if is_loose else room.is_under)

    def iter_count_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield predicates on the number of objects of one label that rest on the target."""
        room, target_index = self._room, self._target_index
        if (landmark_index := self._sample_landmark(room.is_on[:, candidates].any(1) & self._is_other_label)) is None:
            return
        counts = room.is_on[room.same_label[landmark_index]].sum(0)
        matches, landmark_indices = counts == counts[target_index], (landmark_index,)
        if counts[target_index] == 0:
            yield SpatialPredicate(relation="lacking", matches=matches, landmark_indices=landmark_indices)
        elif room.is_on[landmark_index, target_index]:
            if counts[target_index] > 1:
                yield SpatialPredicate(relation="holding several", matches=matches, landmark_indices=landmark_indices)
            for relation, sign in (("holding most", 1), ("holding fewest", -1)):
                if self._is_maximum(sign * counts, candidates, 0):
                    yield self._make_unique_predicate(relation, landmark_indices)

    def iter_flanking_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "between", or "between pair" if the two landmarks have one label."""
        for predicate in self.iter_between_predicates(candidates):
            first_index, second_index = predicate.landmark_indices
            if not self._room.same_label[first_index, second_index]:
                yield predicate
            elif self._is_other_label[first_index]:
                pair = self._room.same_label[first_index]
                matches = self._room.find_objects_between(pair, pair)
                yield SpatialPredicate(relation="between pair", matches=matches, landmark_indices=(first_index,))

    def iter_wall_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "same wall" and "across from"."""
        room, target_index = self._room, self._target_index
        wall_index = room.wall_indices[target_index]
        is_same_wall = (room.wall_indices[:, None] == room.wall_indices) & room.is_at_wall & room.is_at_wall[:, None]
        is_aligned = np.abs(room.positions[:, None] - room.positions)[..., 1 - wall_index % 2] < 1.2
        is_across = ((room.wall_indices[:, None] + 2) % 4 == room.wall_indices) & is_aligned & (room.gaps > 0.7)
        for relation, mask in (("same wall", is_same_wall), ("across from", is_across)):
            if (index := self._sample_landmark(mask[target_index] & self._is_other_label, gap_scale=20)) is not None:
                matches = mask[:, self._find_referents(index)].any(1)
                yield SpatialPredicate(relation=relation, matches=matches, landmark_indices=(index,))

    def iter_orientation_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "facing" and "facing away" for a seat."""
        room, target_index = self._room, self._target_index
        if not room.labels[target_index].endswith(("chair", "couch", "sofa")):
            return
        offsets = room.positions - room.positions[:, None]
        cosines = np.cos(np.arctan2(offsets[..., 1], offsets[..., 0]) - room.facing_headings[:, None])
        for relation, sign in (("facing", 1), ("facing away", -1)):
            is_allowed = (sign * cosines[target_index] > 0.85) & self._is_other_label
            if (landmark_index := self._sample_landmark(is_allowed, gap_scale=1.5)) is not None:
                matches = (sign * cosines[:, self._find_referents(landmark_index)] > 0.5).any(1)
                yield SpatialPredicate(relation=relation, matches=matches, landmark_indices=(landmark_index,))

    def iter_part_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield the target's position along a longer landmark, such as "at the head of the table"."""
        room, target_index = self._room, self._target_index
        extents = room.room.extents[:, :2]
        is_long = (extents.max(1) > 1.2 * extents.min(1)) & (extents.max(1) > 1.8 * extents[target_index].max())
        if (index := self._sample_landmark(is_long & (room.gaps[target_index] < 0.45))) is None:
            return
        axis, is_close = extents[index].argmax(), room.gaps[:, index] < 0.7
        offsets = (room.positions - room.positions[index]) / (extents[index] / 2)
        along, across = offsets[:, axis], offsets[:, 1 - axis]
        masks = {"at end of": np.abs(along) > 0.85, "at middle of": np.abs(along) < 0.3}
        if room.labels[index] == "bed":
            heading = room.front_view_headings[index]
            toward_head = along * (np.cos(heading), np.sin(heading))[axis]
            masks = {"at bed head": toward_head > 0.5, "at bed foot": toward_head < -0.6}
        elif room.is_table[index] and room.is_seat[target_index]:
            masks["at head of"] = masks.pop("at end of") & (np.abs(across) < 0.8)
            is_same_side = across * np.sign(across[target_index]) > 0.8
            if (side_index := self._sample_landmark(is_same_side & self._is_other_label, gap_scale=2)) is not None:
                matches, landmark_indices = is_same_side & is_close, (index, side_index)
                yield SpatialPredicate(relation="same table side", matches=matches, landmark_indices=landmark_indices)
        for relation, mask in masks.items():
            yield SpatialPredicate(relation=relation, matches=mask & is_close, landmark_indices=(index,))

    def _find_referents(self, landmark_index: int) -> ObjectMask:
        return self._referent_finder(landmark_index)

    def _sample_distance_landmark(self, gap_scale: float) -> tuple[int, ObjectValues] | None:
        """Return a landmark, and each object's distance to the nearest of its referents."""
        if (landmark_index := self._sample_landmark(self._is_other_label, gap_scale)) is None:
            return None
        if (referents := self._find_referents(landmark_index)).sum() > _MAX_DISTANCE_REFERENTS:
            return None
        nearest_index = int(np.where(referents, self._room.distances[self._target_index], np.inf).argmin())
        return nearest_index, self._room.distances[:, referents].min(1)
