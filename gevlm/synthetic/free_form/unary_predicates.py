"""View-independent predicates without a landmark: size, shape, color, and position in the room or in a group."""

from collections.abc import Iterator

import numpy as np

from gevlm.data.spatial_relations import ObjectMask
from gevlm.synthetic.free_form.colors import COLOR_TERMS, sample_color_index
from gevlm.synthetic.free_form.landmark_predicates import LandmarkPredicateSampler
from gevlm.synthetic.free_form.room import ObjectValues
from gevlm.synthetic.predicates import SpatialPredicate

_MIN_COLOR_LOG_RATIO = 1.8  # between the target and an object that the color term excludes


class UnaryPredicateSampler(LandmarkPredicateSampler):
    def iter_size_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        log_sizes = np.log(self._room.room.sizes + 0.03)
        areas, heights, lengths = np.sort(log_sizes)[:, 1:].sum(1), log_sizes[:, 2], log_sizes[:, :2].max(1)
        yield from self._iter_scale_predicates(candidates, areas, 0.3, ("largest", "large"), ("smallest", "small"))
        yield from self._iter_scale_predicates(candidates, heights, 0.2, ("tallest", "tall"), ("shortest", "short"))
        yield from self._iter_scale_predicates(candidates, lengths, 0.3, ("longest", "long"), ("narrowest", "small"))

    def iter_elevation_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        room = self._room
        elevations = (room.bottom_heights + room.room.centers[:, 2]) / 2
        margin = float(np.clip(0.4 * room.room.sizes[self._target_index, 2], 0.07, 0.3))
        if np.ptp(room.bottom_heights[candidates]) > margin:
            names = ("highest", "upper"), ("lowest", "lower")
            yield from self._iter_scale_predicates(candidates, elevations, margin, *names)
        if room.bottom_heights[self._target_index] < 0.15 and room.bottom_heights[candidates].max() > 0.3:
            yield SpatialPredicate(relation="on floor", matches=room.bottom_heights < 0.3)

    def iter_shape_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        room, sizes = self._room, self._room.room.sizes + 0.02
        label, lengths = room.labels[self._target_index], sizes[:, :2].max(1)
        if label.endswith("door"):
            is_open = (sizes[:, :2].min(1) > 0.35) | ((room.wall_gaps + sizes[:, :2] / 2).min(1) > 0.35)
            yield from self._iter_class_predicates(("open", is_open), ("closed", ~is_open))
        elif label.endswith(("table", "can", "bin", "ottoman", "stool", "basket")):
            aspects = lengths / sizes[:, :2].min(1)
            yield from self._iter_class_predicates(("square", aspects < 1.2), ("oblong", aspects > 1.4))
        elif not room.is_seat[self._target_index]:
            aspects = lengths / sizes[:, 2]
            yield from self._iter_class_predicates(("horizontal", aspects > 1.3), ("vertical", aspects < 0.75))

    def iter_clutter_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        counts = self._room.is_on.sum(0)
        yield from self._iter_class_predicates(("empty", counts == 0), ("cluttered", counts > 1))

    def iter_color_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        room, target_index = self._room, self._target_index
        if (term_index := sample_color_index(room.color_log_probs[target_index], self._rng)) is None:
            return
        log_probs = room.color_log_probs[:, term_index]
        matches = ~(log_probs < log_probs[target_index] - _MIN_COLOR_LOG_RATIO)
        yield SpatialPredicate(relation=COLOR_TERMS[term_index], matches=matches)
        log_brightness = np.log(room.scene.colors.mean(1) + 20)
        for relation, sign in (("lightest", 1), ("darkest", -1)):
            if self._is_maximum(sign * log_brightness, candidates, 0.25):
                yield self._make_unique_predicate(relation)

    def iter_location_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield the relations to the corners, the walls and the center of the room."""
        room, target_index = self._room, self._target_index
        corner_distances, wall_gaps = room.corner_distances, room.local_wall_gaps.min(1)
        if room.local_wall_gaps[target_index].max() < self._rng.uniform(0.6, 1.5):
            yield SpatialPredicate(
                relation="in corner", matches=corner_distances < corner_distances[target_index] + 0.4
            )
        if wall_gaps[target_index] < 0.25 and room.bottom_heights[target_index] < 0.3:
            yield SpatialPredicate(relation="against wall", matches=wall_gaps < wall_gaps[target_index] + 0.25)
        if room.location_masks["on wall"][target_index]:
            is_mounted = (room.bottom_heights > 0.25) & (wall_gaps < 0.5) & ~room.is_on.any(1)
            yield SpatialPredicate(relation="on wall", matches=is_mounted)
        yield SpatialPredicate(relation="in centre", matches=room.location_masks["in centre"])
        center_distances = np.linalg.norm(room.positions, axis=1)
        for relation, values, is_plausible in (
            ("nearest corner", -corner_distances, corner_distances[target_index] < 1.8),
            ("nearest centre", -center_distances, wall_gaps[target_index] > 0.6),
            ("nearest wall", -wall_gaps, wall_gaps[target_index] < 1),
            ("farthest from wall", wall_gaps, True),
        ):
            if is_plausible and self._is_maximum(values, candidates, 0.3):
                yield self._make_unique_predicate(relation)

    def iter_grouping_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "alone", "alone on wall" and "in group", among all objects with the target's label."""
        room, target_index = self._room, self._target_index
        peers = room.same_label[target_index]
        if peers.sum() < 3:
            return
        peer_gaps = np.where(room.is_other[:, peers], room.gaps[:, peers], np.inf).min(1)
        if peer_gaps[target_index] > 0.5 and self._is_maximum(peer_gaps / peer_gaps[target_index], peers, 0.45):
            yield self._make_unique_predicate("alone")
        if peer_gaps[target_index] < 0.4:
            yield SpatialPredicate(relation="in group", matches=peer_gaps < 0.9)
        wall_counts = (room.wall_indices[:, None] == room.wall_indices[peers]).sum(1)
        if room.is_at_wall[target_index]:
            yield SpatialPredicate(relation="alone on wall", matches=wall_counts == 1)

    def iter_cluster_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "in cluster" and "on shared wall", which name the size of the largest subgroup of `candidates`."""
        room, target_index = self._room, self._target_index
        is_linked = (room.gaps < 0.7) & candidates & candidates[:, None]
        is_same_wall = (room.wall_indices == room.wall_indices[target_index]) & room.is_at_wall & candidates
        cluster = is_linked[target_index]
        while (grown_cluster := is_linked[cluster].any(0)).sum() > cluster.sum():
            cluster = grown_cluster
        for relation, members in (("in cluster", cluster), ("on shared wall", is_same_wall)):
            if candidates.sum() / 2 < members.sum() < candidates.sum():
                yield SpatialPredicate(relation=relation, matches=members)

    def iter_row_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "middle" and "row end", for candidates that form a row or a stack."""
        if (count := int(candidates.sum())) < 3:
            return
        centers = self._room.room.centers[candidates]
        spreads = np.ptp(centers, axis=0)
        if np.sort(spreads)[1] > 0.85 * spreads.max():
            return
        coordinates = self._room.room.centers[:, spreads.argmax()]
        offsets = coordinates[candidates] - coordinates[self._target_index]
        if np.sort(np.abs(offsets))[1] < 0.25 * spreads.max() / count:
            return
        center_distances = np.linalg.norm(self._room.room.centers - centers.mean(0), axis=1)
        is_central = count > 3 and self._is_maximum(-center_distances, candidates, 0.15 * spreads.max())
        if is_central or 2 * (offsets < 0).sum() + 1 == count:
            yield self._make_unique_predicate("middle")
        is_end = (coordinates <= coordinates[candidates].min()) | (coordinates >= coordinates[candidates].max())
        yield SpatialPredicate(relation="row end", matches=is_end)

    def _iter_scale_predicates(
        self,
        candidates: ObjectMask,
        values: ObjectValues,
        margin: float,
        high_relations: tuple[str, str],
        low_relations: tuple[str, str],
    ) -> Iterator[SpatialPredicate]:
        """Yield a pair's superlative if the target is extreme, or its positive if several candidates are."""
        for (superlative, positive), signed_values in ((high_relations, values), (low_relations, -values)):
            offsets = signed_values - signed_values[self._target_index]
            if self._is_maximum(signed_values, candidates, margin):
                yield self._make_unique_predicate(superlative)
            elif offsets[candidates].min() < -1.7 * margin and offsets[candidates].max() < margin:
                yield SpatialPredicate(relation=positive, matches=offsets > -margin)

    def _iter_class_predicates(
        self, first: tuple[str, ObjectMask], second: tuple[str, ObjectMask]
    ) -> Iterator[SpatialPredicate]:
        """Yield the one of two opposite classes that has the target. It excludes only the other class's members."""
        for (relation, members), (_, opposite_members) in ((first, second), (second, first)):
            if members[self._target_index]:
                yield SpatialPredicate(relation=relation, matches=~opposite_members)
