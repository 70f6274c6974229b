"""The candidate phrases of a caption. Each is true of the boxes, and has named features for a linear scorer.

Saved models store weights by feature name, so a changed feature needs a new name.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.floor_plan import may_have_multiple_rooms
from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import SEAT_NOUNS, ObjectMask, RelationMask, SpatialRelations
from gevlm.data.subscenes import fits_in_one_pass
from gevlm.programs.colors import BASIC_TERMS, has_dull_colors, list_plausible_terms, name_colors
from gevlm.text.labels import STRUCTURAL_LABELS

_NEIGHBOR_COUNT = 48  # of each object in a large scene, because `SpatialRelations` is quadratic
_MAX_LANDMARKS = 5
_SCORE_EPSILON = 0.01
# Bin edges, in meters.
_GAP_BINS, _HEIGHT_BINS, _WALL_DISTANCE_BINS = (0.02, 0.15, 0.35, 0.7), (-0.6, -0.25, 0.25, 0.6), (0.3, 0.6, 1.0)
_SIDES = ("left of", "right of")  # they share their features
_MIN_ROOM_OBJECTS = 8  # the walls are estimated from the boxes
_MASS_NOUNS = ("paper", "clothing", "laundry", "luggage", "furniture", "equipment", "machinery", "storage", "food")
_ROOM_PHRASES = {
    "in corner": "in the corner of the room",
    "in centre": "in the center of the room",
    "against wall": "against the wall",
    "on wall": "on the wall",
    "on floor": "on the floor",
}


class Phrase(NamedTuple):
    text: str
    features: dict[str, float]


class Candidates(NamedTuple):
    label: str
    room: str | None
    slots: tuple[list[Phrase], list[Phrase], list[Phrase]]  # locations, adjectives, and the second sentence's subjects


def list_candidates(scene: Scene, object_indices: Sequence[int]) -> Iterator[Candidates]:
    """Yield the alternatives for each object's caption. Duplicate boxes have the label of the highest-scored one."""
    deduplicated = merge_duplicate_boxes(scene)
    scene, is_dull = deduplicated.scene, has_dull_colors(deduplicated.scene.colors)
    indices = deduplicated.merged_indices[list(object_indices)].tolist()
    has_multiple_rooms = may_have_multiple_rooms(scene) or len(set(scene.rooms or ()) - {None}) > 1
    has_known_walls = len(scene) >= _MIN_ROOM_OBJECTS and not has_multiple_rooms
    for index, (relations, local_index) in zip(indices, _build_relations(scene, indices), strict=True):
        label = relations.labels[local_index]
        locations = _list_relations(relations, local_index, has_known_walls)
        if has_known_walls and label not in STRUCTURAL_LABELS:
            locations += _list_room_locations(relations, local_index)
        pronoun, verb = ("they", "are") if is_plural(label) else ("it", "is")
        subjects = [
            Phrase(f"{pronoun} {verb}", {}),
            Phrase(f"the {label} {verb}", _build_indicators("repeated noun", [label, f"{len(label.split())} words"])),
        ]
        adjectives = _list_adjectives(scene, index, label, is_dull)
        yield Candidates(label, scene.get_room(index), (locations, adjectives, subjects))


def is_plural(label: str) -> bool:
    head = label.partition(" of ")[0]
    return head.endswith("s") and not head.endswith(("ss", "us", "is", "canvas", "lens"))


def is_countable(label: str) -> bool:
    """Return whether `label` takes an indefinite article."""
    return not is_plural(label) and not label.partition(" of ")[0].endswith(_MASS_NOUNS)


def _build_indicators(name: str, contexts: Iterable[str]) -> dict[str, float]:
    """Return the binary feature `name`, and its conjunction with each of `contexts`."""
    return {name: 1.0} | {f"{name}|{context}": 1.0 for context in contexts}


def _build_relations(scene: Scene, indices: list[int]) -> Iterator[tuple[SpatialRelations, int]]:
    """Yield the relations among the neighbors of each object, and the object's index in them."""
    if fits_in_one_pass(scene):
        relations = SpatialRelations(scene)
        yield from ((relations, index) for index in indices)
        return
    from scipy.spatial import KDTree  # slow to import

    tree = KDTree(scene.centers)
    for index in indices:
        neighbors = np.union1d(tree.query(scene.centers[index], _NEIGHBOR_COUNT)[1], [index])
        yield SpatialRelations(scene.select_objects(neighbors)), int(neighbors.searchsorted(index))


def _list_adjectives(scene: Scene, index: int, label: str, is_dull: bool) -> list[Phrase]:
    color, (width, length), height = scene.colors[index], sorted(scene.sizes[index, :2]), scene.sizes[index, 2]
    has_color = not np.isnan(color).any() and set(label.split()).isdisjoint(BASIC_TERMS)
    (named_term,) = name_colors(color[None], is_dull)
    if has_color and named_term and not is_dull:
        return [Phrase(named_term, {})]
    sizes = {"long": length > max(1.5, 2 * width, 1.5 * height), "tall": height > max(1.5, 1.5 * length)}
    phrases = [Phrase("", _build_indicators("no adjective", [label]))]
    phrases += [Phrase(word, _build_indicators(word, [label])) for word in sizes if sizes[word] and word not in label]
    if has_color:
        red, green, blue = map(int, color)
        value, warmth, redness = max(red, green, blue) // 30, (red - blue) // 15, (red - green) // 10
        contexts = (label, f"value {value}", f"warmth {warmth}", f"redness {redness}", f"{value // 2} {warmth // 2}")
        for term in list_plausible_terms(color):
            kind = "named color" if term == named_term else "plausible color"
            phrases.append(Phrase(term, {kind: 1.0} | _build_indicators(term, contexts)))
    return phrases


def _list_room_locations(relations: SpatialRelations, index: int) -> list[Phrase]:
    wall_gaps, masks = sorted(relations.room.wall_gaps[index]), relations.compute_room_location_masks()
    contexts = [f"wall {rank} gap {bisect(_GAP_BINS, gap)}" for rank, gap in enumerate(wall_gaps)]
    return [
        Phrase(text, _build_indicators(text, [relations.labels[index], *contexts]))
        for name, text in _ROOM_PHRASES.items()
        if masks[name][index]
    ]


def _list_relations(relations: SpatialRelations, index: int, has_known_walls: bool) -> list[Phrase]:
    scene, room, label, gaps = relations.scene, relations.room, relations.labels[index], relations.gaps[index]
    is_at = relations.is_at_table[index] & label.endswith(SEAT_NOUNS) & ~relations.is_on[index]
    masks = {
        "on": relations.is_on[index],
        "on top of": relations.is_on[index] & (relations.bottom_heights[index] > relations.top_heights - 0.25),
        "under": relations.is_under[index] & ~is_at,
        "above": relations.is_above[index],
        "at": is_at,
        "next to": relations.is_next_to[index] | is_at,
        "near": relations.is_near[index] & ~relations.is_next_to[index],
    }
    if has_known_walls:
        masks |= {name: mask[index] for name, mask in _compute_directional_masks(relations).items()}
    wall_bin = bisect(_WALL_DISTANCE_BINS, min(room.half_extent - np.abs(room.centers[index, :2])))
    wall_contexts = [f"wall {wall_bin}"] if has_known_walls else []
    phrases = []
    for rank, other in enumerate(_select_landmarks(relations, index, np.any(list(masks.values()), 0))):
        landmark, height = relations.labels[other], room.centers[other, 2] - room.centers[index, 2]
        features = {
            "gap": gaps[other],
            "distance": relations.center_distances[index, other],
            "landmark size": math.log(min(max(math.prod(sorted(room.extents[other])[1:]), 0.02), 1.5)),
            "landmark score": math.log(np.fmin(scene.scores[other] + _SCORE_EPSILON, 1)),  # 0 for a NaN score
            "landmark count": math.log(max(1, int(np.sum(relations.same_category[other] & (gaps < 1))))),
            "same category": float(relations.same_category[index, other]),
        } | dict.fromkeys((f"rank {rank}", f"landmark|{landmark}", f"pair|{label}|{landmark}"), 1.0)
        contexts = [label, f"to {landmark}", f"{label}|{landmark}", *wall_contexts]
        contexts += [f"gap {bisect(_GAP_BINS, gaps[other])}", f"height {bisect(_HEIGHT_BINS, height)}"]
        article = "the" if landmark != label else "another" if is_countable(label) else "the other"
        for name, mask in masks.items():
            if mask[other]:
                indicators = _build_indicators("beside" if name.endswith(_SIDES) else name, contexts)
                phrases.append(Phrase(f"{name} {article} {landmark}", features | indicators))
    return phrases


def _select_landmarks(relations: SpatialRelations, index: int, is_related: ObjectMask) -> list[int]:
    """Return the most salient related object of each of at most `_MAX_LANDMARKS` labels, in the object's room."""
    saliences = relations.prominence * np.exp(-relations.gaps[index] / 0.4) * (1 + 3 * relations.is_on[index])
    saliences *= is_related & relations.is_other[index]
    index_by_label = dict[str, int]()
    for other in np.argsort(-saliences, kind="stable")[: np.count_nonzero(saliences)].tolist():
        if len({relations.scene.get_room(index), relations.scene.get_room(other)} - {None}) < 2:
            index_by_label.setdefault(relations.labels[other], other)
    return list(index_by_label.values())[:_MAX_LANDMARKS]


@lru_cache(maxsize=1)
def _compute_directional_masks(relations: SpatialRelations) -> dict[str, RelationMask]:
    """Return the directions for a viewer inside the room, who faces the wall that is nearest to each pair of boxes."""
    midpoints = (relations.room.centers[:, None, :2] + relations.room.centers[:, :2]) / 2
    quarter_turns = (np.tile(relations.room.half_extent, 2) - np.concatenate([midpoints, -midpoints], -1)).argmin(-1)
    views = [relations.compute_directional_masks(turns * math.pi / 2) for turns in range(4)]
    return {
        f"to the {name}" if name in _SIDES else name: np.choose(quarter_turns, [view[name] for view in views])
        for name in views[0]
    }
