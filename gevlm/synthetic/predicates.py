"""Sampling of the spatial predicates that are true of a target object."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from gevlm.data.spatial_relations import ObjectMask, RelationMask, SpatialRelations, ViewOffsets

_ORDINALS = {1: "second", 2: "third", 3: "fourth"}  # by the number of preceding objects


@dataclass(frozen=True, kw_only=True)
class SpatialPredicate:
    relation: str  # a key of `RELATION_TEMPLATES`, or the prefix of rules of the free-form grammar
    matches: ObjectMask  # every object that satisfies the predicate, with any landmark of the same category
    landmark_indices: tuple[int, ...] = ()
    is_view_dependent: bool = False


class PredicateSampler:
    """Sample predicates that are true of the object at `target_index`.

    In every method, `candidates` are the objects that the description has not yet excluded. Superlatives and
    ordinals rank the target among them.

    Args:
        relations: The scene's spatial relations.
        target_index: The object to describe.
        heading: The speaker's heading in the scene frame, in radians.
        rng: The source of randomness.
        position: The speaker's position in the scene frame, which `sample_egocentric_predicate` requires.
    """

    def __init__(
        self,
        relations: SpatialRelations,
        target_index: int,
        heading: float,
        rng: random.Random,
        position: Float[np.ndarray, "3"] | None = None,
    ) -> None:
        self._relations, self._target_index, self._rng = relations, target_index, rng
        self._room_position = None if position is None else relations.room.transform_to_room(position)
        self._room_heading = heading - relations.room.yaw_in_scene
        self.same_category: ObjectMask = relations.same_category[target_index]

    @property
    def has_position(self) -> bool:
        return self._room_position is not None

    def sample_predicate(self, candidates: ObjectMask, allow_view_dependent: bool) -> SpatialPredicate | None:
        """Sample a family of relations, then one of its true predicates. Return None if it has none."""
        weights: dict[Callable[[ObjectMask], Iterator[SpatialPredicate]], float] = {
            self._iter_proximity_predicates: 3.0,
            self.iter_vertical_predicates: 3.5,
            self._iter_distance_predicates: 2.0,
            self.iter_between_predicates: 1.0,
            self.iter_room_location_predicates: 1.0,
            self.iter_attribute_predicates: 1.2,
        }
        if allow_view_dependent:
            weights |= {
                self._iter_directional_predicates: 6.0,
                self.iter_ordinal_predicates: 3.0,
                self.iter_landmark_end_predicates: 1.2,
            }
        (iter_predicates,) = self._rng.choices(list(weights), list(weights.values()))
        predicates = list(iter_predicates(candidates))
        return self._rng.choice(predicates) if predicates else None

    def sample_distance_predicate(self) -> SpatialPredicate | None:
        """Sample "closest" or "farthest" among the objects that have exactly the target's label."""
        labels = self._relations.labels
        same_label = np.array(labels) == labels[self._target_index]
        for _ in range(3):
            for predicate in self._iter_distance_predicates(same_label, accept_gap_only=True):
                if predicate.relation != "not near":
                    return predicate
        return None

    def sample_egocentric_predicate(self, candidates: ObjectMask) -> SpatialPredicate | None:
        """Sample a relation to the speaker. `matches` has looser thresholds, so it includes borderline objects."""
        assert self._room_position is not None
        target_index, predicates = self._target_index, []
        offsets = self._relations.compute_view_offsets(self._room_position, self._room_heading)
        distances, gaps = offsets.distances, self._relations.room.compute_horizontal_gaps(self._room_position)
        for relation, sign in (("nearest me", -1), ("nearest me", -1), ("farthest from me", 1)):
            if self._is_maximum(sign * distances, candidates, 0.25) and self._is_maximum(sign * gaps, candidates, 0.05):
                predicates.append(self._make_unique_predicate(relation))
        if gaps[target_index] < 0.6:
            predicates.append(SpatialPredicate(relation="next to me", matches=gaps < 1.2))
        projections = {
            "ahead of me": offsets.ahead,
            "behind me": -offsets.ahead,
            "on my left": offsets.left,
            "on my right": -offsets.left,
        }
        for relation, projection in projections.items():
            if gaps[target_index] > 0 and projection[target_index] > 0.6 * distances[target_index]:
                matches = projection > 0.25 * distances
                predicates.append(SpatialPredicate(relation=relation, matches=matches, is_view_dependent=True))
        return self._rng.choice(predicates) if predicates else None

    def sample_faced_landmark(self) -> int | None:
        """Sample a landmark for "facing the ...": unique in its category, and ahead of the room's center."""
        ahead, left = self._view_offsets.ahead, self._view_offsets.left
        is_in_view = (ahead > 1.2 * np.abs(left)) & (ahead > ahead[self._target_index] - 0.4) & (ahead > 0.8)
        is_unique = self._relations.same_category.sum(1) == 1
        return self._sample_landmark(is_in_view & is_unique & ~self.same_category, gap_scale=3)

    @cached_property
    def _view_offsets(self) -> ViewOffsets:
        """The offsets of the objects from the room's center, along the speaker's axes."""
        return self._relations.compute_view_offsets(np.zeros(3), self._room_heading)

    def _sample_landmark(self, is_allowed: ObjectMask, gap_scale: float = 0.7) -> int | None:
        """Sample an object with a weight of its salience times `exp(-gap / gap_scale)`, with the gap in meters."""
        relations, target_index = self._relations, self._target_index
        weights = is_allowed * relations.is_other[target_index] * relations.salience
        weights = weights * np.exp(-relations.gaps[target_index] / gap_scale) * np.where(self.same_category, 0.3, 1)
        return self._rng.choices(range(len(weights)), weights.tolist())[0] if weights.any() else None

    def _find_referents(self, landmark_index: int) -> ObjectMask:
        """Return a mask of the objects that a mention of the landmark may refer to."""
        return self._relations.same_category[landmark_index]

    def _make_unique_predicate(
        self, relation: str, landmark_indices: tuple[int, ...] = (), is_view_dependent: bool = False
    ) -> SpatialPredicate:
        """Return a predicate that only the target satisfies."""
        return SpatialPredicate(
            relation=relation,
            matches=~self._relations.is_other[self._target_index],
            landmark_indices=landmark_indices,
            is_view_dependent=is_view_dependent,
        )

    def _is_maximum(self, values: Float[np.ndarray, " objects"], candidates: ObjectMask, margin: float) -> bool:
        """Return whether there are other candidates, and the target's value exceeds all of theirs by `margin`."""
        distractors = candidates & self._relations.is_other[self._target_index]
        return bool(distractors.any() and values[self._target_index] > values[distractors].max() + margin)

    def _iter_binary_predicate(
        self, relation: str, mask: RelationMask, is_view_dependent: bool = False
    ) -> Iterator[SpatialPredicate]:
        """Yield `relation` with one sampled landmark, or nothing if `mask` relates the target to none."""
        if (landmark_index := self._sample_landmark(mask[self._target_index])) is not None:
            yield SpatialPredicate(
                relation=relation,
                matches=(mask & self._relations.is_other)[:, self._find_referents(landmark_index)].any(1),
                landmark_indices=(landmark_index,),
                is_view_dependent=is_view_dependent,
            )

    def _iter_proximity_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        relations = self._relations
        yield from self._iter_binary_predicate("next to", relations.is_next_to)
        if self._rng.random() < 0.5:
            yield from self._iter_binary_predicate("near", relations.is_near)
        if relations.labels[self._target_index].endswith(("chair", "stool")):
            yield from self._iter_binary_predicate("at", relations.is_at_table)

    def iter_vertical_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        relations = self._relations
        yield from self._iter_binary_predicate("on", relations.is_on)
        yield from self._iter_binary_predicate("holding", relations.is_on.T)
        yield from self._iter_binary_predicate("above", relations.is_above)
        yield from self._iter_binary_predicate("under", relations.is_under)

    def _iter_distance_predicates(
        self, candidates: ObjectMask, accept_gap_only: bool = False
    ) -> Iterator[SpatialPredicate]:
        """Yield "closest", "farthest" and "not near".

        The rankings by center distance and by surface gap must agree. With `accept_gap_only`, the ranking by gap,
        which is the one that people mostly use, is sufficient.
        """
        relations = self._relations
        is_allowed = (relations.same_category.sum(1) <= 2) & ~self.same_category
        if (landmark_index := self._sample_landmark(is_allowed, gap_scale=self._rng.choice([1.5, 20]))) is None:
            return
        landmarks = relations.same_category[landmark_index]
        distances, gaps = relations.center_distances[:, landmarks].min(1), relations.gaps[:, landmarks].min(1)

        def is_ranked_first(sign: int, margin: float) -> bool:
            if accept_gap_only and self._is_maximum(sign * gaps, candidates, margin):
                return True
            is_first_by_center = self._is_maximum(sign * distances, candidates, margin)
            return is_first_by_center and self._is_maximum(sign * gaps, candidates, -0.01)

        if is_ranked_first(-1, margin=0.2):
            yield self._make_unique_predicate("closest", (landmark_index,))
        if is_ranked_first(1, margin=0.25):
            yield self._make_unique_predicate("farthest", (landmark_index,))
            if gaps[self._target_index] > 0.9 and gaps[candidates].min() < 0.4:
                yield SpatialPredicate(relation="not near", matches=gaps > 0.6, landmark_indices=(landmark_index,))

    def iter_between_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        relations, target_index = self._relations, self._target_index
        if (first_index := self._sample_landmark(relations.is_flanked_by[target_index])) is None:
            return
        if (
            second_index := self._sample_landmark(relations.find_opposite_landmarks(target_index, first_index))
        ) is None:
            return
        matches = relations.find_objects_between(self._find_referents(first_index), self._find_referents(second_index))
        yield SpatialPredicate(relation="between", matches=matches, landmark_indices=(first_index, second_index))

    def iter_room_location_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        masks = self._relations.compute_room_location_masks()
        if candidates.sum() > 2:
            masks["alone"] = self._relations.is_isolated
        for relation, matches in masks.items():
            if matches[self._target_index]:
                yield SpatialPredicate(relation=relation, matches=matches)

    def iter_attribute_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield the superlatives of size, elevation and brightness."""
        relations = self._relations
        log_sizes = np.log(relations.room.sizes.clip(min=0.02))
        attributes = [
            ("largest", "smallest", np.sort(log_sizes)[:, 1:].sum(1), 0.35),
            ("tallest", "shortest", log_sizes[:, 2], 0.25),
            ("longest", "narrowest", log_sizes[:, :2].max(1), 0.3),
            ("highest", "lowest", relations.bottom_heights + relations.room.centers[:, 2], 0.5),
            ("lightest", "darkest", relations.scene.colors.mean(1), 35),
        ]
        for max_relation, min_relation, values, margin in attributes:
            for relation, sign in ((max_relation, 1), (min_relation, -1)):
                if self._is_maximum(sign * values, candidates, margin):
                    yield self._make_unique_predicate(relation)

    def _iter_directional_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        masks = self._relations.compute_directional_masks(self._room_heading)
        for relation in ("left of", "right of"):
            yield from self._iter_binary_predicate(relation, masks[relation], is_view_dependent=True)
        if self._rng.random() < 0.6:
            for relation in ("in front of", "behind"):
                yield from self._iter_binary_predicate(relation, masks[relation], is_view_dependent=True)

    def iter_landmark_end_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        for relation, mask in self._relations.compute_landmark_end_masks(self._room_heading).items():
            yield from self._iter_binary_predicate(relation, mask, is_view_dependent=True)

    def iter_ordinal_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield the target's rank from the left or right, or by depth if the candidates extend mainly in depth."""
        ahead, left = self._view_offsets.ahead, self._view_offsets.left
        for relation, values in (("leftmost", left), ("rightmost", -left)):
            if self._is_maximum(values, candidates, 0.25):
                yield self._make_unique_predicate(relation, is_view_dependent=True)
        if np.ptp(ahead[candidates]) > np.ptp(left[candidates]):
            for relation, values in (("nearest viewer", -ahead), ("at back", ahead)):
                if not self.has_position and self._is_maximum(values, candidates, 0.4):
                    yield self._make_unique_predicate(relation, is_view_dependent=True)
            return
        offsets = left[candidates & self._relations.is_other[self._target_index]] - left[self._target_index]
        if len(offsets) < 2 or np.abs(offsets).min() < 0.25:
            return
        left_count, right_count = int((offsets > 0).sum()), int((offsets < 0).sum())
        if left_count == right_count:
            yield self._make_unique_predicate("middle")
        for side, count_before, count_after in (("left", left_count, right_count), ("right", right_count, left_count)):
            if count_before in _ORDINALS and count_after >= max(count_before - 1, 1):
                yield self._make_unique_predicate(f"{_ORDINALS[count_before]} from {side}", is_view_dependent=True)
