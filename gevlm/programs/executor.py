"""Evaluation of a `Selector` on the boxes of a scene."""

import contextlib
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from gevlm.programs.colors import find_basic_term, find_plausible_colors, match_colors, name_colors
from gevlm.programs.compiler import WordingError
from gevlm.programs.geometry import (
    MAX_DIRECTION_ANGLE,
    BoxPairs,
    Indices,
    PairMask,
    compute_direction_angles,
    measure_boxes,
)
from gevlm.programs.program import Constraint, LengthBound, Selector
from gevlm.programs.scene_index import SceneIndex

_MAX_SPEAKER_NEAR_GAP = 2.5
_RANK_TIE_TOLERANCE = 0.01  # relative
_EQUAL_HEIGHT_TOLERANCE = 0.05  # relative; among objects of equal height, "shortest" is about length
_MIN_PREFERENCE_MARGIN = 0.3  # meters
_MAX_FLOOR_GAP = 0.1
_MAX_CHUNK_PAIRS = 250_000  # bounds memory
_DIRECTIONS = ("left", "right", "front", "behind")
_RELATIONS = ("on", "in", "above", "under", "supports", "contains", "near", *_DIRECTIONS)
_CATEGORICAL_OPERATORS = ("on", "in", "supports", "contains", "on-floor", "color", "room")  # not a matter of degree
# Each value is a dimension, and the sign that makes the first rank the smallest key.
_SIZE_RANKINGS = {
    "tallest": ("height", -1), "shortest": ("height", 1), "largest": ("volume", -1), "smallest": ("volume", 1),
    "widest": ("width", -1), "narrowest": ("width", 1), "longest": ("length", -1), "highest": ("elevation", -1),
    "lowest": ("elevation", 1),
}  # fmt: skip
_COMPARISONS = {f"{name.removesuffix('st')}r": value for name, value in _SIZE_RANKINGS.items()}
_RANKINGS = {*_SIZE_RANKINGS, "closest", "farthest", "me-closest", "me-farthest", "leftmost", "rightmost"}


@dataclass(frozen=True, kw_only=True)
class Selection:
    indices: Indices
    is_complete: bool = False  # the selector asks for this many objects, so they are not alternatives
    failure: str | None = None  # why `indices` is empty
    is_phrase_unmatched: bool = False  # `failure` is about a name, possibly a landmark's, and not a constraint
    missing_fact: str | None = None  # what the scene would have to record for `indices` to be certain


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One constraint's result for each candidate."""

    mask: Bool[np.ndarray, " candidates"]
    rank_keys: Float[np.ndarray, " candidates"] | None = None  # ascending
    costs: Float[np.ndarray, " candidates"] | float = 0  # comparable to a gap in meters; lower fits better
    doubts: Float[np.ndarray, " candidates"] | float = 0  # the part of `costs` that is for uncertainty about `mask`
    failed_landmark: Selection | None = None
    missing_fact: str | None = None


@dataclass(frozen=True, kw_only=True)
class Executor:
    """If `is_lenient`, a constraint excludes only the objects that certainly violate it, and rankings are ignored."""

    index: SceneIndex
    position: Float[np.ndarray, "3"] | None = None  # the speaker's, in the room frame
    heading: float | None = None  # radians, in the room frame
    is_lenient: bool = False

    def select(self, selector: Selector, *, exhaustive: bool = False, within: Indices | None = None) -> Selection:
        """Return the objects that satisfy `selector`, out of `within` or the whole scene.

        If several satisfy a singular selector, keep those that fit it best, unless `exhaustive`.
        """
        name_costs = self._match_phrase(selector)
        indices = np.flatnonzero(np.isfinite(name_costs))
        indices = indices if within is None else np.intersect1d(indices, within)
        if not len(indices):
            failure = f'nothing in the scene matches "{selector.phrase}"'
            return Selection(indices=indices, failure=failure, is_phrase_unmatched=True)
        costs, doubts, rank_keys, missing_fact = name_costs[indices], name_costs.copy(), None, None
        for constraint in sorted(selector.constraints, key=lambda constraint: constraint.operator in _RANKINGS):
            if constraint.operator in _RANKINGS and rank_keys is None:
                indices, costs = (values[self._find_contenders(doubts[indices])] for values in (indices, costs))
            outcome = (self._evaluate_leniently if self.is_lenient else self._evaluate)(constraint, indices)
            mask, missing_fact = outcome.mask, missing_fact or outcome.missing_fact
            if not mask.any():
                if outcome.failed_landmark:
                    return outcome.failed_landmark
                failure = f'no "{selector.phrase}" satisfies {_describe(constraint)}'
                return Selection(indices=indices[:0], failure=failure, missing_fact=missing_fact)
            keys = rank_keys if outcome.rank_keys is None else outcome.rank_keys
            doubts[indices] += outcome.doubts
            indices, costs = indices[mask], (costs + outcome.costs)[mask]
            rank_keys = None if keys is None else keys[mask]
        if rank_keys is None:
            indices, costs = (values[self._find_contenders(doubts[indices])] for values in (indices, costs))
        if self.is_lenient and len(indices) >= abs(selector.ordinal) + (selector.count or 1) - 1:
            return Selection(indices=indices, missing_fact=missing_fact)
        if self.is_lenient:
            return Selection(indices=indices[:0], failure=f'only {len(indices)} match "{selector.phrase}"')
        if rank_keys is None and selector.ordinal != 1:
            if not costs.any():
                raise WordingError(f'the text does not say in which order to count each "{selector.phrase}"')
            rank_keys = costs
        if rank_keys is not None:
            return replace(_select_ranks(selector, indices, rank_keys), missing_fact=missing_fact)
        if selector.count and selector.count > len(indices):
            return Selection(indices=indices[:0], failure=f'fewer than {selector.count} match "{selector.phrase}"')
        if not (selector.is_plural or exhaustive):
            indices = indices[costs <= 1.5 * costs.min() + _MIN_PREFERENCE_MARGIN]
        is_complete = len(indices) == selector.count if selector.count else selector.is_plural or len(indices) == 1
        return Selection(indices=indices, is_complete=is_complete, missing_fact=missing_fact)

    def compute_speaker_distances(self, indices: Indices) -> Float[np.ndarray, " selected"]:
        return np.linalg.norm(self._compute_speaker_offsets(indices)[:, :2], axis=1)

    def name_colors(self, indices: Indices) -> list[str | None]:
        """Return each object's basic color term, or None if it is unknown or uncertain."""
        return name_colors(self.index.scene.colors[indices], self.index.has_dull_colors)

    def find_landmarks(self, selector: Selector, object_index: int) -> list[int]:
        """Return, for each landmark of `selector`, the closest object with which `object_index` satisfies it."""
        room, object_indices, landmark_indices = self.index.scene.room_frame, np.array([object_index]), list[int]()
        for constraint in selector.constraints:
            for landmark in constraint.landmarks:
                indices = np.setdiff1d(
                    self.select(landmark, exhaustive=True).indices, [object_index, *landmark_indices]
                )
                pairs = BoxPairs(room, object_indices, indices)
                gaps = pairs.gaps[0]
                if constraint.operator in _RELATIONS and not constraint.negated:
                    gaps = np.where(self._compute_relation_mask(constraint.operator, pairs)[0], gaps, np.inf)
                landmark_indices += indices[np.argsort(gaps, kind="stable")[:1]].tolist()
        return landmark_indices

    def _find_contenders(self, doubts: Float[np.ndarray, " candidates"]) -> Bool[np.ndarray, " candidates"]:
        """Return which of the objects that satisfy a selector's filters are ranked, counted or returned."""
        return np.ones(len(doubts), bool)

    def _match_phrase(self, selector: Selector) -> Float[np.ndarray, " objects"]:
        """Return the `NameMatch.costs` of the selector's phrase."""
        if selector.phrase_type == "any":
            return np.where((self.index.is_confident | self.is_lenient) & ~self.index.is_structural, 0, np.inf)
        return self.index.labels.match_phrase(selector.phrase, selector.phrase_type == "purpose", self.is_lenient).costs

    def _evaluate_leniently(self, constraint: Constraint, indices: Indices) -> Outcome:
        with contextlib.suppress(WordingError):
            if not constraint.negated:
                return self._evaluate(constraint, indices)
            if constraint.operator in _CATEGORICAL_OPERATORS:
                return replace(self, is_lenient=False)._evaluate(constraint, indices)
        return Outcome(mask=np.ones(len(indices), bool))

    def _evaluate(self, constraint: Constraint, indices: Indices) -> Outcome:
        evaluate = self._evaluate_relation if constraint.landmarks else self._evaluate_attribute
        outcome = evaluate(constraint, indices)
        if not constraint.negated or (outcome.missing_fact and not constraint.landmarks):
            return outcome
        mask = outcome.mask
        if outcome.rank_keys is not None:  # "not the tallest"
            mask = outcome.rank_keys == outcome.rank_keys.min()
        elif constraint.operator == "near" and mask.all():  # in a small room, "not by the door" excludes the closest
            mask = outcome.costs <= np.min(outcome.costs) + _MIN_PREFERENCE_MARGIN
        return Outcome(mask=~mask, missing_fact=outcome.missing_fact)

    def _evaluate_attribute(self, constraint: Constraint, indices: Indices) -> Outcome:
        operator, room, everything = constraint.operator, self.index.scene.room_frame, np.ones(len(indices), bool)
        if operator == "color":
            if (term := find_basic_term(constraint.phrase)) is None:
                raise WordingError(f'"{constraint.phrase}" is not a known color')
            if np.isnan(colors := self.index.scene.colors[indices]).any(1).all():
                return Outcome(mask=everything, missing_fact="color")
            if self.is_lenient:
                return Outcome(mask=find_plausible_colors(colors, term, self.index.has_dull_colors))
            fits = match_colors(colors, term)
            return Outcome(mask=fits.is_match, costs=1 - fits.probabilities)
        if operator == "on-floor":
            max_gap = _MAX_FLOOR_GAP * (3 if self.is_lenient else 1)
            return Outcome(mask=room.centers[indices, 2] - room.sizes[indices, 2] / 2 < max_gap)
        if operator == "room":
            if self.index.scene.rooms is None:
                return Outcome(mask=everything, missing_fact="room")
            match = self.index.rooms.match_phrase(constraint.phrase, is_lenient=self.is_lenient)
            is_unnamed = self.is_lenient & (self.index.room_names[indices] == "")
            return Outcome(mask=np.isfinite(match.costs[indices]) | is_unnamed)
        if operator in _SIZE_RANKINGS:
            dimension, sign = _SIZE_RANKINGS[operator]
            values = measure_boxes(room, dimension)[indices]
            if operator == "shortest" and np.ptp(values) < _EQUAL_HEIGHT_TOLERANCE * values.max():
                values = measure_boxes(room, "length")[indices]
            return Outcome(mask=everything, rank_keys=sign * values)
        if operator in ("leftmost", "rightmost"):
            heading = self._require_heading()
            leftness = room.centers[indices, :2] @ [-np.sin(heading), np.cos(heading)]
            return Outcome(mask=everything, rank_keys=-leftness if operator == "leftmost" else leftness)
        if constraint.bound and operator != "me-gap":
            return _test_bound(constraint.bound, measure_boxes(room, operator)[indices])
        distances = self.compute_speaker_distances(indices)
        if constraint.bound:
            return _test_bound(constraint.bound, distances)
        if operator in _RANKINGS:
            return Outcome(mask=everything, rank_keys=distances if operator == "me-closest" else -distances)
        if operator == "me-near":
            return Outcome(mask=distances < _MAX_SPEAKER_NEAR_GAP, costs=distances)
        offsets, direction = self._compute_speaker_offsets(indices), operator.removeprefix("me-")
        angles = compute_direction_angles(offsets, self._require_heading(), direction)
        return Outcome(mask=angles < MAX_DIRECTION_ANGLE, costs=distances * (0.25 + np.sin(angles)))

    def _evaluate_relation(self, constraint: Constraint, indices: Indices) -> Outcome:
        room = self.index.scene.room_frame
        selections = [self.select(landmark, exhaustive=True) for landmark in constraint.landmarks]
        missing_fact = next((selection.missing_fact for selection in selections if selection.missing_fact), None)
        for selection in selections:
            if selection.failure:
                return Outcome(mask=np.zeros(len(indices), bool), failed_landmark=selection)
        first, last = selections[0].indices, selections[-1].indices
        chunk_count = min(len(indices), 1 + len(indices) * max(len(first), len(last)) // _MAX_CHUNK_PAIRS)
        outcomes = [
            self._evaluate_pairs(constraint, BoxPairs(room, chunk, first), BoxPairs(room, chunk, last))
            for chunk in np.array_split(indices, chunk_count)
        ]
        rank_keys = [outcome.rank_keys for outcome in outcomes if outcome.rank_keys is not None]
        return Outcome(
            mask=np.concatenate([outcome.mask for outcome in outcomes]),
            rank_keys=np.concatenate(rank_keys) if rank_keys else None,
            costs=np.concatenate([np.broadcast_to(outcome.costs, outcome.mask.shape) for outcome in outcomes]),
            missing_fact=missing_fact,
        )

    def _evaluate_pairs(self, constraint: Constraint, pairs: BoxPairs, other_pairs: BoxPairs) -> Outcome:
        """`other_pairs` has the second landmarks of "between"."""
        operator = constraint.operator
        distances = np.where(pairs.is_distinct, pairs.center_distances, np.inf).min(1)
        if constraint.bound:
            return _test_bound(constraint.bound, distances)
        if operator in ("closest", "farthest", "distance"):
            return Outcome(mask=np.isfinite(distances), rank_keys=-distances if operator == "farthest" else distances)
        if operator in _COMPARISONS:
            dimension, sign = _COMPARISONS[operator]
            keys = sign * measure_boxes(pairs.room, dimension)
            landmark_keys = keys[pairs.landmark_indices]
            return Outcome(mask=keys[pairs.object_indices] < (max if self.is_lenient else min)(landmark_keys))
        if operator == "far" and self.is_lenient:
            return Outcome(mask=(~pairs.compute_relation_mask("near") & pairs.is_distinct).any(1))
        if operator == "far":
            is_far = (pairs.compute_relation_mask("far") | ~pairs.is_distinct).all(1)
            return Outcome(mask=is_far, costs=4 / distances.clip(min=1))
        if operator == "between" and self.is_lenient:
            mask = pairs.compute_between_mask(other_pairs, max_cosine=0)
        elif operator == "between":
            mask = pairs.compute_between_mask(other_pairs) & self._compute_same_room_mask(pairs)
        else:
            mask = self._compute_relation_mask(operator, pairs)
        return Outcome(mask=mask.any(1), costs=np.where(mask, pairs.gaps, np.inf).min(1))

    def _compute_relation_mask(self, operator: str, pairs: BoxPairs) -> PairMask:
        if self.is_lenient:
            mask = pairs.compute_lenient_mask(operator)
            if operator in ("left", "right") and self.heading is not None:
                mask = (compute_direction_angles(pairs.offsets, self.heading, operator) < np.pi / 2) & pairs.is_distinct
        elif operator in _DIRECTIONS and (self.heading is not None or operator in ("left", "right")):
            mask = pairs.compute_directional_mask(operator, self._require_heading())
        else:  # boxes have no front, so without a heading "in front of" and "behind" mean only proximity
            mask = pairs.compute_relation_mask("near" if operator in _DIRECTIONS else operator)
        return mask & self._compute_same_room_mask(pairs)

    def _compute_same_room_mask(self, pairs: BoxPairs) -> PairMask:
        """Boxes that touch count as being in one room, as a door does with both of its rooms."""
        rooms = self.index.room_names
        object_rooms, landmark_rooms = rooms[pairs.object_indices, None], rooms[pairs.landmark_indices]
        return (object_rooms == landmark_rooms) | (object_rooms == "") | (landmark_rooms == "") | (pairs.gaps < 0.05)

    def _compute_speaker_offsets(self, indices: Indices) -> Float[np.ndarray, "selected 3"]:
        if self.position is None:
            raise WordingError("the text refers to the speaker, and the query has no position")
        return self.index.scene.room_frame.centers[indices] - self.position

    def _require_heading(self) -> float:
        if self.heading is None:
            raise WordingError("the text depends on the viewpoint, and the query has no heading")
        return self.heading


def _test_bound(bound: LengthBound, lengths: Float[np.ndarray, " candidates"]) -> Outcome:
    lower, upper = bound.interval
    return Outcome(mask=(lengths >= lower) & (lengths <= upper) & np.isfinite(lengths))


def _select_ranks(selector: Selector, indices: Indices, keys: Float[np.ndarray, " candidates"]) -> Selection:
    """Select `selector.count` objects from rank `selector.ordinal`, and any that tie with them."""
    count, sorted_keys = selector.count or 1, np.sort(keys)
    start = selector.ordinal - 1 if selector.ordinal > 0 else len(indices) + selector.ordinal
    if start < 0 or start + count > len(indices):
        return Selection(indices=indices[:0], failure=f'only {len(indices)} match "{selector.phrase}"')
    lower, upper = sorted_keys[start], sorted_keys[start + count - 1]
    mask = (keys >= lower - _RANK_TIE_TOLERANCE * abs(lower)) & (keys <= upper + _RANK_TIE_TOLERANCE * abs(upper))
    is_complete = mask.sum() == count or (selector.is_plural and not selector.count)
    return Selection(indices=indices[mask], is_complete=bool(is_complete))


def _describe(constraint: Constraint) -> str:
    phrase = " and ".join(landmark.phrase for landmark in constraint.landmarks) or constraint.phrase
    bound = f" {constraint.bound.comparator} {constraint.bound.meters:.3g} m" if constraint.bound else ""
    return f'{"not " * constraint.negated}{constraint.operator}("{phrase}"){bound}'
