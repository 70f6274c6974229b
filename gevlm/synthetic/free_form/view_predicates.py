"""Predicates that depend on the speaker's heading."""

from collections.abc import Iterator

import numpy as np

from gevlm.data.spatial_relations import ObjectMask
from gevlm.synthetic.free_form.grammar import ORDINALS
from gevlm.synthetic.free_form.landmark_predicates import LandmarkPredicateSampler
from gevlm.synthetic.free_form.room import ObjectValues
from gevlm.synthetic.predicates import SpatialPredicate


class ViewPredicateSampler(LandmarkPredicateSampler):
    """The heading must be along an axis of the room."""

    def iter_order_predicates(self, candidates: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield the target's rank among `candidates`, from a side, in depth, or in both."""
        room, target_index = self._room, self._target_index
        ahead, left = self._view_offsets.ahead, self._view_offsets.left
        width = float(self._get_view_extents()[0][target_index])
        margin = float(np.clip(0.5 * width, 0.06, 0.3) + 0.08 * np.ptp(ahead[candidates]))
        for side, values in (("left", left), ("right", -left)):
            offsets = values - values[target_index]
            if self._is_maximum(values, candidates, margin):
                yield self._make_view_predicate(f"{side}most")
                continue
            rank = int((offsets[candidates] > 0).sum())
            is_row = np.ptp(ahead[candidates]) < 0.5 * np.ptp(left[candidates])
            is_separated = (np.abs(offsets[candidates]) < margin).sum() == 1
            if is_row and is_separated and 0 < rank <= min(len(ORDINALS), candidates.sum() - 2, candidates.sum() // 2):
                yield self._make_view_predicate(f"{ORDINALS[rank - 1]} from {side}")
            if offsets[candidates].max() < 2 * margin and offsets[candidates].min() < -2 * margin:
                yield from self._iter_column_predicates(side, candidates & (offsets > -2 * margin))
            if values[target_index] > 0.5 and values[candidates].min() < 0 and not room.is_on[target_index].any():
                yield SpatialPredicate(relation=f"{side} half", matches=values > 0, is_view_dependent=True)
        for relation, values in (("nearest viewer", -ahead), ("at back", ahead)):
            if self._is_maximum(values, candidates, 0.1 + 0.2 * np.ptp(left[candidates])):
                yield self._make_view_predicate(relation)

    def iter_direction_predicates(self, landmark_index: int) -> Iterator[SpatialPredicate]:
        """Yield the target's direction from the landmark, or the side of the landmark that it is on."""
        room, target_index = self._room, self._target_index
        referents, (widths, depths) = self._find_referents(landmark_index), self._get_view_extents()
        ahead, left = (values[:, None] - values for values in (self._view_offsets.ahead, self._view_offsets.left))
        is_close = (room.gaps < room.gaps[target_index, landmark_index] + 0.7) & room.is_other
        is_stacked = room.is_on | room.is_on.T
        is_level = np.abs(ahead) < (depths[:, None] + depths) / 2 + 0.4
        is_in_line = (np.abs(left) < np.maximum(widths[:, None], widths) / 2 + 0.1) & room.is_beside
        is_attached = (room.gaps < 0.25) & (widths[:, None] < 0.7 * widths) & (np.abs(left) < widths / 2)
        masks = {
            "in front of": is_in_line & (ahead < -0.4 * depths - 0.05),
            "behind": is_in_line & (ahead > 0.4 * depths + 0.05),
        }
        for side, offsets in (("left", left), ("right", -left)):
            masks[f"{side} of"] = is_level & ~is_stacked & (offsets > 0.45 * widths + 0.2 * widths[:, None])
            masks[f"{side} side"] = is_attached & (offsets > 0.12 * widths)
        for relation, mask in masks.items():
            if mask[target_index, landmark_index]:
                yield SpatialPredicate(
                    relation=relation,
                    matches=(mask & is_close)[:, referents].any(1),
                    landmark_indices=(landmark_index,),
                    is_view_dependent=True,
                )

    def _iter_column_predicates(self, side: str, column: ObjectMask) -> Iterator[SpatialPredicate]:
        """Yield "back left", "upper right" and so on, where `column` has the candidates that are on `side`."""
        ahead, elevations = self._view_offsets.ahead, self._room.room.centers[:, 2]
        for relation, values, margin in (
            (f"far {side} quadrant", ahead, 0.12),
            (f"near {side} quadrant", -ahead, 0.12),
            (f"upper {side}", elevations, 0.3),
            (f"lower {side}", -elevations, 0.3),
        ):
            if self._is_maximum(values, column, margin):
                yield self._make_view_predicate(relation)

    def _make_view_predicate(self, relation: str) -> SpatialPredicate:
        return self._make_unique_predicate(relation, is_view_dependent=True)

    def _get_view_extents(self) -> tuple[ObjectValues, ObjectValues]:
        """Return the widths and depths of the boxes."""
        extents, depth_axis = self._room.room.extents, int(abs(np.sin(self._room_heading)) > 0.5)
        return extents[:, 1 - depth_axis], extents[:, depth_axis]
