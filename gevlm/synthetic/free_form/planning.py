"""Content selection: which predicates, landmarks and view a speaker uses to single out an object."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gevlm.data.spatial_relations import ObjectMask
from gevlm.synthetic.free_form.grammar import has_rule
from gevlm.synthetic.free_form.room import SpeakerRoom
from gevlm.synthetic.free_form.unary_predicates import UnaryPredicateSampler
from gevlm.synthetic.free_form.view_predicates import ViewPredicateSampler
from gevlm.synthetic.free_form.viewpoints import Viewpoint, sample_group_viewpoint, sample_landmark_viewpoint
from gevlm.synthetic.predicates import SpatialPredicate

type PredicateFamily = Callable[[Any, ObjectMask], Iterator[SpatialPredicate]]

_Sampler = UnaryPredicateSampler
# The weights are per attempt. A family that rarely applies needs a high weight to reach its frequency in human text.
_FAMILY_WEIGHTS: dict[PredicateFamily, float] = {
    _Sampler.iter_closest_predicates: 17,
    _Sampler.iter_farthest_predicates: 11,
    _Sampler.iter_comparison_predicates: 2,
    _Sampler.iter_nearness_predicates: 6,
    _Sampler.iter_support_predicates: 14,
    _Sampler.iter_count_predicates: 4,
    _Sampler.iter_flanking_predicates: 1.5,
    _Sampler.iter_wall_predicates: 1.2,
    _Sampler.iter_orientation_predicates: 1.5,
    _Sampler.iter_part_predicates: 2.5,
    _Sampler.iter_size_predicates: 15,
    _Sampler.iter_elevation_predicates: 17,
    _Sampler.iter_shape_predicates: 4,
    _Sampler.iter_clutter_predicates: 1.5,
    _Sampler.iter_color_predicates: 6,
    _Sampler.iter_location_predicates: 7,
    _Sampler.iter_grouping_predicates: 7,
    _Sampler.iter_cluster_predicates: 16,
    _Sampler.iter_row_predicates: 50,
}
_ORDER_WEIGHT, _DIRECTION_WEIGHT, _NEGATION_WEIGHT = 8.5, 4.5, 6
# The families that identify a landmark, and those whose predicates can be negated.
_QUALIFIER_WEIGHTS: dict[PredicateFamily, float] = {
    _Sampler.iter_color_predicates: 4,
    _Sampler.iter_size_predicates: 3,
    _Sampler.iter_support_predicates: 2,
    _Sampler.iter_closest_predicates: 1.5,
    _Sampler.iter_nearness_predicates: 1,
    _Sampler.iter_farthest_predicates: 0.5,
    _Sampler.iter_location_predicates: 1,
    _Sampler.iter_shape_predicates: 1,
    _Sampler.iter_count_predicates: 0.5,
}
_NEGATABLE_WEIGHTS: dict[PredicateFamily, float] = {
    _Sampler.iter_nearness_predicates: 4,
    _Sampler.iter_support_predicates: 5,
    _Sampler.iter_location_predicates: 1,
    _Sampler.iter_color_predicates: 1,
    _Sampler.iter_size_predicates: 0.5,
}
# The probability that a speaker uses a true predicate, for the relations for which it is below 1.
_RELATION_PROBABILITIES = {
    **dict.fromkeys(("second closest", "holding fewest", "row end", "farthest from wall", "nearest centre"), 0.15),
    **dict.fromkeys(("narrowest", "shortest", "lightest", "darkest", "in group", "alone on wall", "facing away"), 0.25),
    **dict.fromkeys(("near left quadrant", "near right quadrant", "far left quadrant", "far right quadrant"), 0.6),
    **dict.fromkeys(("nearest viewer", "at back", "left half", "right half", "nearest corner", "nearest wall"), 0.35),
    **dict.fromkeys(("tallest", "longest", "tall", "short", "long", "holding most", "at middle of", "on wall"), 0.5),
}
_MAX_ATTEMPTS = 24
_MAX_STATEMENTS = 3
_QUALIFIER_PROBABILITY = 0.45  # for a landmark whose label is not unique
_RESTRICTION_PROBABILITY = 0.45  # that a predicate which leaves several candidates is used
_REDUNDANCY_PROBABILITY = 0.2


@dataclass(frozen=True, kw_only=True)
class Statement:
    """A predicate in context. If `is_negated`, the predicate is false of the target and true of a distractor."""

    predicate: SpatialPredicate
    candidates: ObjectMask  # the objects that the earlier statements leave, among which a superlative ranks
    is_negated: bool = False

    @property
    def remaining_candidates(self) -> ObjectMask:
        return self.candidates & (self.predicate.matches != self.is_negated)


@dataclass(kw_only=True)
class DescriptionPlan:
    target_index: int
    statements: list[Statement] = field(default_factory=list)
    viewpoint: Viewpoint | None = None
    # By landmark index, the statement that distinguishes it from the other objects of its label, or None.
    qualifiers: dict[int, Statement | None] = field(default_factory=dict)


class DescriptionPlanner:
    """Plans one description of the object at `target_index`."""

    def __init__(self, room: SpeakerRoom, target_index: int, rng: random.Random) -> None:
        self._room, self._target_index, self._rng = room, target_index, rng
        self._plan = DescriptionPlan(target_index=target_index)
        self._sampler = _Sampler(room, target_index, rng, self._find_referents)

    def plan_identification(self, peers: ObjectMask) -> DescriptionPlan | None:
        """Add statements until they exclude all other `peers`. Return None if `_MAX_ATTEMPTS` do not suffice."""
        plan, candidates, rng = self._plan, peers, self._rng
        for _ in range(_MAX_ATTEMPTS):
            # A speaker who has named a group usually picks its member by rank.
            is_group_named = any(has_rule(f"{item.predicate.relation} group") for item in plan.statements)
            statement, viewpoint = self._sample_statement(candidates, order_factor=5 if is_group_named else 1)
            if statement is None or (count := statement.remaining_candidates.sum()) == candidates.sum():
                continue
            is_restriction_useful = count <= max(2, 0.8 * candidates.sum()) and not plan.statements
            if count > 1 and not (is_restriction_useful and rng.random() < _RESTRICTION_PROBABILITY):
                continue
            plan.statements.append(statement)
            plan.viewpoint, candidates = viewpoint, statement.remaining_candidates
            if count == 1:
                if rng.random() < _REDUNDANCY_PROBABILITY:
                    self._add_true_statement(peers, attempts=5)
                return plan
        return None

    def plan_listing(self, peers: ObjectMask) -> DescriptionPlan | None:
        """Add true statements that need not identify the target, as the speakers of ScanRefer do."""
        for _ in range(self._rng.choice([1, 1, 2, 2, _MAX_STATEMENTS])):
            self._add_true_statement(peers, attempts=8, is_listing=True)
        return self._plan if self._plan.statements else None

    def _add_true_statement(self, peers: ObjectMask, attempts: int, is_listing: bool = False) -> None:
        """Add a statement that mostly excludes at least one of `peers`."""
        for _ in range(attempts):
            statement, viewpoint = self._sample_statement(peers, direction_factor=8 if is_listing else 1)
            if statement is None:
                continue
            is_informative = statement.remaining_candidates.sum() < peers.sum() or peers.sum() == 1
            if is_informative or self._rng.random() < 0.2:
                self._plan.statements.append(statement)
                self._plan.viewpoint = viewpoint
                return

    def _sample_statement(
        self, candidates: ObjectMask, order_factor: float = 1, direction_factor: float = 1
    ) -> tuple[Statement | None, Viewpoint | None]:
        """Sample a true statement that repeats no relation or landmark, with the plan's view after adding it."""
        viewpoint, is_negated = self._plan.viewpoint, False
        view_weights = order_factor * _ORDER_WEIGHT, direction_factor * _DIRECTION_WEIGHT
        weights = [sum(_FAMILY_WEIGHTS.values()), *view_weights, _NEGATION_WEIGHT]
        match self._rng.choices(["invariant", "order", "direction", "negation"], weights)[0]:
            case "invariant":
                predicate = self._sample_family(self._sampler, self._target_index, _FAMILY_WEIGHTS, candidates)
            case "order":
                predicate, viewpoint = self._sample_order(candidates)
            case "direction":
                predicate, viewpoint = self._sample_direction()
            case _:
                predicate, is_negated = self._sample_distractor_predicate(candidates), True
        if predicate is None or any(self._is_repetition(predicate, other.predicate) for other in self._plan.statements):
            return None, None
        return Statement(predicate=predicate, candidates=candidates, is_negated=is_negated), viewpoint

    def _is_repetition(self, predicate: SpatialPredicate, earlier: SpatialPredicate) -> bool:
        labels = self._room.labels
        earlier_labels = {labels[index] for index in earlier.landmark_indices}
        shares_landmark = any(labels[index] in earlier_labels for index in predicate.landmark_indices)
        return shares_landmark or predicate.relation == earlier.relation

    def _sample_family(
        self, sampler: _Sampler, object_index: int, weights: dict[PredicateFamily, float], candidates: ObjectMask
    ) -> SpatialPredicate | None:
        (family,) = self._rng.choices(list(weights), list(weights.values()))
        return self._choose_predicate(family(sampler, candidates), object_index, candidates)

    def _choose_predicate(
        self, predicates: Iterator[SpatialPredicate], object_index: int, candidates: ObjectMask
    ) -> SpatialPredicate | None:
        """Choose a predicate that is true of `object_index`, preferring those that match few `candidates`."""
        usable = [
            predicate
            for predicate in predicates
            if predicate.matches[object_index]
            and self._rng.random() < _RELATION_PROBABILITIES.get(predicate.relation, 1)
        ]
        weights = [float((predicate.matches & candidates).sum()) ** -2 for predicate in usable]
        return self._rng.choices(usable, weights)[0] if usable else None

    def _sample_order(self, candidates: ObjectMask) -> tuple[SpatialPredicate | None, Viewpoint | None]:
        room, rng, viewpoint = self._room, self._rng, self._plan.viewpoint
        if viewpoint is None and rng.random() < 0.72:
            viewpoint = sample_group_viewpoint(room, candidates, rng)
        elif viewpoint is None:
            viewpoint = sample_landmark_viewpoint(room, self._target_index, rng)
        if viewpoint is None or candidates.sum() < 2:
            return None, None
        predicates = self._make_view_sampler(viewpoint).iter_order_predicates(candidates)
        return self._choose_predicate(predicates, self._target_index, candidates), viewpoint

    def _sample_direction(self) -> tuple[SpatialPredicate | None, Viewpoint | None]:
        """Sample a direction from a nearby landmark, which the speaker faces unless the plan has a view."""
        room, target_index, rng = self._room, self._target_index, self._rng
        gaps, peers = room.gaps[target_index], room.same_label[target_index]
        weights = room.salience * room.is_other[target_index] * (gaps < 1.8) * np.exp(-gaps / 0.6) * (1 - 0.7 * peers)
        if not weights.any():
            return None, None
        index = rng.choices(range(len(weights)), weights.tolist())[0]
        viewpoint = self._plan.viewpoint or Viewpoint(room_heading=float(room.front_view_headings[index]))
        predicates = self._make_view_sampler(viewpoint).iter_direction_predicates(index)
        predicate = self._choose_predicate(predicates, target_index, peers)
        is_lateral = predicate and predicate.relation.startswith(("left", "right"))
        if is_lateral and viewpoint is not self._plan.viewpoint and not peers[index] and rng.random() < 0.2:
            viewpoint = replace(viewpoint, kind="facing", landmark_index=index)
        return predicate, viewpoint

    def _sample_distractor_predicate(self, candidates: ObjectMask) -> SpatialPredicate | None:
        """Sample a predicate that is true of another candidate and false of the target."""
        if not (distractors := np.flatnonzero(candidates & self._room.is_other[self._target_index]).tolist()):
            return None
        index = self._rng.choice(distractors)
        sampler = _Sampler(self._room, index, self._rng, self._find_referents)
        predicate = self._sample_family(sampler, index, _NEGATABLE_WEIGHTS, candidates)
        return None if predicate is None or predicate.matches[self._target_index] else predicate

    def _make_view_sampler(self, viewpoint: Viewpoint) -> ViewPredicateSampler:
        heading = viewpoint.room_heading
        return ViewPredicateSampler(self._room, self._target_index, self._rng, self._find_referents, heading)

    def _find_referents(self, landmark_index: int) -> ObjectMask:
        """Return the landmark alone if it has a qualifier, which the first call samples, and otherwise its label."""
        qualifiers, peers = self._plan.qualifiers, self._room.same_label[landmark_index]
        if landmark_index not in qualifiers:
            needs_qualifier = peers.sum() > 1 and self._rng.random() < _QUALIFIER_PROBABILITY
            qualifiers[landmark_index] = self._sample_qualifier(landmark_index, peers) if needs_qualifier else None
        return ~self._room.is_other[landmark_index] if qualifiers[landmark_index] else peers

    def _sample_qualifier(self, landmark_index: int, peers: ObjectMask) -> Statement | None:
        same_label = self._room.same_label
        sampler = _Sampler(self._room, landmark_index, self._rng, same_label.__getitem__)
        for _ in range(2):
            predicate = self._sample_family(sampler, landmark_index, _QUALIFIER_WEIGHTS, peers)
            if predicate is None or (predicate.matches & peers).sum() > 1:
                continue
            if not same_label[self._target_index, list(predicate.landmark_indices)].any():
                return Statement(predicate=predicate, candidates=peers)
        return None
