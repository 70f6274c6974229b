"""Heuristic scores of spatial relations, as log-odds that are 0 for a perfect match. Distances are in meters."""

import numpy as np
from jaxtyping import Bool, Float

from gevlm.annotate.rule_based.mention_parser import MIN_LOG_ODDS
from gevlm.data.spatial_relations import SpatialRelations

# These do not imply that the two objects are close. None is a mention without a relation.
DISTANCE_INDEPENDENT_RELATIONS = frozenset({"view", "closest", "farthest", "across", "between", "front", None})


def score_relation(
    relations: SpatialRelations, relation: str | None, subject_index: int, heading: float | None, inverse: bool = False
) -> Float[np.ndarray, " objects"]:
    """Score "the subject is `relation` object j" for each j, or "object j is `relation` the subject" with `inverse`.

    `heading` is the speaker's viewing direction in radians, in the scene's frame, or None if it is unknown.
    """
    gaps, distances = relations.gaps[subject_index], relations.center_distances[subject_index]
    centers = relations.room.centers
    proximity = _score_proximity(gaps, distances)

    def select_subject(pair_mask: Bool[np.ndarray, "objects objects"]) -> Bool[np.ndarray, " objects"]:
        return pair_mask[:, subject_index] if inverse else pair_mask[subject_index]

    match relation:
        case "on" | "at":
            return proximity - 1.5 * ~select_subject(relations.is_on_or_over)
        case "above" | "under":
            is_under = relation == "under"
            is_stacked = select_subject(relations.is_under_or_supporting if is_under else relations.is_on_or_over)
            height_margins = (centers[subject_index, 2] - centers[:, 2]) * (-1) ** (inverse + is_under)
            horizontal_proximity = _score_proximity(relations.compute_horizontal_box_gaps(subject_index), distances)
            return horizontal_proximity - 1.5 * ~is_stacked - 3 * (height_margins < 0)
        case "left" | "right" | "front" | "behind":
            if heading is None:
                return 0.7 * proximity
            # These are the offsets of each object from the subject, so the subject is left of those with left < 0.
            offsets = relations.compute_view_offsets(centers[subject_index], heading - relations.room.yaw_in_scene)
            margins = {"left": -offsets.left, "right": offsets.left, "front": offsets.ahead, "behind": -offsets.ahead}
            cosines = margins[relation] * (-1 if inverse else 1) / (distances + 0.05)
            # "In front of" refers to the object's intrinsic front as often as to the speaker's view.
            direction_weight = 3 if relation in ("left", "right") else 0.7
            return 0.7 * proximity - direction_weight * (1 - cosines).clip(0, 1.2)
        case "closest" | "farthest":
            sign = 1 if relation == "closest" else -1
            is_distractor = relations.same_category[subject_index] & relations.is_other[subject_index]
            distractor_distances = relations.center_distances[is_distractor]
            violations = sign * (distances - distractor_distances) * relations.is_other[is_distractor]
            distance_scores = 0.5 * proximity if relation == "closest" else 0.5 * (distances - distances.max())
            return -4 * violations.max(0, initial=0) + distance_scores
        case "near" | "has":
            return proximity
        case "across":
            return -0.3 * np.abs(gaps - 1.2)
        case _:
            return 0.4 * proximity


def score_between(relations: SpatialRelations, subject_index: int) -> Float[np.ndarray, "objects objects"]:
    """Score "the subject is between objects j and k" for each pair."""
    offsets = relations.room.centers[:, :2] - relations.room.centers[subject_index, :2]
    directions = offsets / (np.linalg.norm(offsets, axis=1, keepdims=True) + 0.05)
    proximity = -1.2 * np.log1p(relations.gaps[subject_index] / 0.4)
    return proximity[:, None] + proximity - 4 * (1 + directions @ directions.T) + MIN_LOG_ODDS * ~relations.is_other


def _score_proximity(
    gaps: Float[np.ndarray, " objects"], center_distances: Float[np.ndarray, " objects"]
) -> Float[np.ndarray, " objects"]:
    return -3 * np.log1p(gaps / 0.25) - 0.5 * center_distances
