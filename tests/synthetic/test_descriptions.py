import math
import random
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest

from gevlm.data.scene import Scene
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.geometry.boxes import rotate_about_z
from gevlm.synthetic.description_templates import RELATION_TEMPLATES
from gevlm.synthetic.descriptions import (
    Description,
    generate_grounding_examples,
    sample_description,
    sample_target,
)
from gevlm.synthetic.multi_target import sample_object_group
from gevlm.synthetic.rooms import generate_room
from gevlm.text.labels import is_same_category, pluralize_noun
from tests.support.helpers import transform_scene

ORDINAL_RANKS = {"second": 1, "third": 2, "fourth": 3}


class RelationOracle:
    """A scalar definition of every relation, on the raw axis-aligned boxes. It shares no geometry with gevlm."""

    def __init__(self, scene, heading=0.0, position=(0.0, 0.0)):
        self.labels, self.indices, self.position = scene.labels, range(len(scene)), position
        self.centers, self.sizes, self.colors = scene.centers.tolist(), scene.sizes.tolist(), scene.colors.tolist()
        lower, upper = scene.centers - scene.sizes / 2, scene.centers + scene.sizes / 2
        self.lower, self.upper = lower.tolist(), upper.tolist()
        self.room_lower, self.room_upper = lower.min(0).tolist(), upper.max(0).tolist()
        self.floor_height = sorted(lower[:, 2])[math.ceil(0.1 * (len(scene) - 1))]
        self.forward, self.right = (math.cos(heading), math.sin(heading)), (math.sin(heading), -math.cos(heading))

    def get_category(self, index):
        return [other for other in self.indices if is_same_category(self.labels[index], self.labels[other])]

    def filter_candidates(self, relation, landmark_indices, candidates):
        """Return the `candidates` that satisfy `relation` with any landmarks of the same categories."""
        choices = list(product(*map(self.get_category, landmark_indices)))
        return [
            index
            for index in candidates
            if any(self.is_true(relation, index, choice, candidates) for choice in choices if index not in choice)
        ]

    def is_true(self, relation, index, landmark_indices, candidates):
        if (key := self._get_ranking_key(relation, landmark_indices)) is not None:
            return all(key(index) > key(other) for other in candidates if other != index)
        if ordinal := re.fullmatch(r"(\w+) from (left|right)", relation):
            return self._count_on_side(index, ordinal[2], candidates) == ORDINAL_RANKS[ordinal[1]]
        if relation == "middle":
            return self._count_on_side(index, "left", candidates) == self._count_on_side(index, "right", candidates) > 0
        if relation == "between":
            return self._is_between(index, *landmark_indices)
        if landmark_indices:
            return self._evaluate_binary_relation(relation, index, *landmark_indices)
        return self._evaluate_unary_relation(relation, index)

    def compute_gap(self, first, second):
        return math.hypot(*(min(self._compute_overlap(first, second, axis), 0) for axis in range(3)))

    def _get_ranking_key(self, relation, landmark_indices):
        """Return the function that a superlative maximizes, or None for any other relation."""

        def compute_landmark_distance(index):
            landmarks = self.get_category(landmark_indices[0])
            return min(math.dist(self.centers[index], self.centers[landmark]) for landmark in landmarks)

        keys = {
            ("farthest", "closest"): compute_landmark_distance,
            ("farthest from me", "nearest me"): lambda index: math.dist(self.centers[index][:2], self.position),
            ("rightmost", "leftmost"): lambda index: self._project_center(index, self.right),
            ("at back", "nearest viewer"): lambda index: self._project_center(index, self.forward),
            ("largest", "smallest"): lambda index: math.prod(sorted(self.sizes[index])[1:]),
            ("tallest", "shortest"): lambda index: self.sizes[index][2],
            ("longest", "narrowest"): lambda index: max(self.sizes[index][:2]),
            ("highest", "lowest"): lambda index: self.lower[index][2] + self.centers[index][2],
            ("lightest", "darkest"): lambda index: sum(self.colors[index]),
        }
        key, names = next(((key, names) for names, key in keys.items() if relation in names), (None, ()))
        return key if key is None or relation == names[0] else lambda index: -key(index)

    def _evaluate_unary_relation(self, relation, index):
        lower, upper, center = self.lower[index], self.upper[index], self.centers[index]
        bottom, top = lower[2] - self.floor_height, upper[2] - self.floor_height
        wall_gaps = [min(lower[axis] - self.room_lower[axis], self.room_upper[axis] - upper[axis]) for axis in (0, 1)]
        min_projection = 0.25 * math.dist(center[:2], self.position)
        match relation:
            case "in corner":
                return max(wall_gaps) < 0.5
            case "in centre":
                bounds = zip(center[:2], self.room_lower, self.room_upper, strict=False)
                return all(0.325 < (value - start) / (end - start) < 0.675 for value, start, end in bounds)
            case "against wall":
                return bottom < 0.15 and min(wall_gaps) < 0.25
            case "on wall":
                is_supported = any(self._is_on(index, other) for other in self.indices)
                return bottom > 0.6 and min(wall_gaps) < 0.25 and not is_supported
            case "on floor":
                return bottom < 0.15 and top < 0.8
            case "alone":
                return all(self.compute_gap(index, other) >= 1 for other in self.get_category(index) if other != index)
            case "next to me":
                return math.dist(np.clip(self.position, lower[:2], upper[:2]), self.position) < 1.2
            case "ahead of me":
                return self._project_center(index, self.forward) > min_projection
            case "behind me":
                return self._project_center(index, self.forward) < -min_projection
            case "on my right":
                return self._project_center(index, self.right) > min_projection
            case "on my left":
                return self._project_center(index, self.right) < -min_projection
        raise NotImplementedError(relation)

    def _evaluate_binary_relation(self, relation, index, landmark):
        gap = self.compute_gap(index, landmark)
        match relation:
            case "next to" | "near":
                return self._is_beside(index, landmark) and gap < (0.35 if relation == "next to" else 0.9)
            case "at" | "around":
                return self.labels[landmark].endswith(("table", "desk", "counter")) and gap < 0.4
            case "not near":
                return all(self.compute_gap(index, other) > 0.6 for other in self.get_category(landmark))
            case "on":
                return self._is_on(index, landmark)
            case "holding":
                return self._is_on(landmark, index)
            case "above":
                return self._is_over(index, landmark) and not self._is_on(index, landmark)
            case "under":
                is_on_floor = self.lower[index][2] - self.floor_height < 0.15
                is_lower = self.upper[index][2] < self.upper[landmark][2]
                is_covered = is_on_floor and is_lower and self._compute_coverage(index, landmark) > 0.6
                return is_covered or self._evaluate_binary_relation("above", landmark, index)
        return relation in self._find_view_dependent_relations(index, landmark)

    def _find_view_dependent_relations(self, index, landmark):
        right = self._project_center(index, self.right) - self._project_center(landmark, self.right)
        ahead = self._project_center(index, self.forward) - self._project_center(landmark, self.forward)
        width, landmark_width = self._project_size(index, self.right), self._project_size(landmark, self.right)
        depth_overhang = abs(ahead) - self._project_size(landmark, self.forward) / 2
        gap, side, relations = self.compute_gap(index, landmark), "right" if right > 0 else "left", []
        if gap < 0.25 and width < 0.7 * landmark_width and abs(right) > 0.2 * landmark_width:
            relations.append(f"{side} side")
        if gap < 1.1 and self._is_beside(index, landmark):
            if abs(right) > max(landmark_width / 2, depth_overhang):
                relations += [f"{side} of"] if abs(right) > 0.1 else []
            elif depth_overhang > 0 and abs(right) < (width + landmark_width) / 2 and abs(ahead) > 0.1:
                relations.append("behind" if ahead > 0 else "in front of")
        return relations

    def _is_between(self, index, first, second):
        if not all(self._is_beside(index, other) and self.compute_gap(index, other) < 1.2 for other in (first, second)):
            return False
        x, y, _ = self.centers[index]
        angles = [math.atan2(self.centers[other][1] - y, self.centers[other][0] - x) for other in (first, second)]
        return math.cos(angles[0] - angles[1]) < -0.7

    def _is_on(self, index, landmark):
        is_smaller = math.prod(self.sizes[index][:2]) < math.prod(self.sizes[landmark][:2])
        is_resting = self.lower[landmark][2] + 0.2 < self.lower[index][2] < self.upper[landmark][2] + 0.1
        return is_smaller and is_resting and self._compute_coverage(index, landmark) > 0.6

    def _is_over(self, index, landmark):
        overlaps = [self._compute_overlap(index, landmark, axis) for axis in (0, 1)]
        return (
            min(overlaps) > -0.1
            and max(overlaps) > 0.1
            and self.lower[index][2] > self.centers[landmark][2]
            and self.centers[index][2] > self.centers[landmark][2] + 0.15
            and self.upper[index][2] > self.upper[landmark][2] - 0.1
        )

    def _is_beside(self, index, landmark):
        is_stacked = any(self._is_on(*pair) or self._is_over(*pair) for pair in [(index, landmark), (landmark, index)])
        return not is_stacked and self._compute_coverage(index, landmark) < 0.9

    def _count_on_side(self, index, side, candidates):
        sign, reference = 1 if side == "right" else -1, self._project_center(index, self.right)
        return sum(sign * (self._project_center(other, self.right) - reference) > 0 for other in candidates)

    def _compute_overlap(self, first, second, axis):
        start = max(self.lower[first][axis], self.lower[second][axis])
        return min(self.upper[first][axis], self.upper[second][axis]) - start

    def _compute_coverage(self, index, landmark):
        shared_area = math.prod(max(self._compute_overlap(index, landmark, axis), 0) for axis in (0, 1))
        return shared_area / math.prod(self.sizes[index][:2])

    def _project_center(self, index, direction):
        return sum((self.centers[index][axis] - self.position[axis]) * direction[axis] for axis in (0, 1))

    def _project_size(self, index, direction):
        return sum(self.sizes[index][axis] * abs(direction[axis]) for axis in (0, 1))


@dataclass(frozen=True)
class DescriptionCase:
    description: Description
    oracle: RelationOracle


def generate_perturbed_room(rng):
    """Generate a room, and perturb its millimeter-rounded boxes so that no length equals a threshold exactly."""
    scene, numpy_rng = generate_room(rng), np.random.default_rng(rng.getrandbits(64))
    center_noise, size_noise = numpy_rng.normal(0, 1e-5, (2, len(scene), 3))
    return replace(scene, centers=scene.centers + center_noise, sizes=scene.sizes + size_noise)


def make_chair_row():
    """Return a scene for the higher ordinals, which are rare in generated rooms."""
    return Scene(
        name="row",
        ids=tuple(range(7)),
        labels=("chair",) * 7,
        centers=np.array([[0.9 * index, 0, 0.45] for index in range(7)]),
        sizes=np.tile([0.5, 0.7, 0.9], (7, 1)),
        yaws=np.zeros(7),
        colors=np.full((7, 3), 100.0),
        scores=np.full(7, np.nan),
    )


@pytest.fixture(scope="module")
def description_cases():
    """The generator sees each room rotated and translated, and the oracle sees it axis-aligned."""
    rng, cases = random.Random(0), []
    for scene in [generate_perturbed_room(rng) for _ in range(200)] + [make_chair_row()] * 8:
        yaw, translation = rng.uniform(-math.pi, math.pi), np.array([7, -3, 2])
        relations = SpatialRelations(transform_scene(scene, yaw, translation))
        for attempt in range(40):
            heading, position = rng.uniform(-math.pi, math.pi), (rng.uniform(-1.5, 1.5), rng.uniform(-1.5, 1.5))
            scene_position = rotate_about_z(np.array([*position, 0]), yaw) + translation if attempt % 5 == 0 else None
            target_index = sample_target(relations, rng)
            if description := sample_description(relations, target_index, heading + yaw, rng, position=scene_position):
                cases.append(DescriptionCase(description, RelationOracle(scene, heading, position)))
    return cases


def test_every_relation_is_true_of_the_target_and_excludes_all_distractors(description_cases):
    checked_counts = Counter()
    for case in description_cases:
        description, oracle = case.description, case.oracle
        candidates = oracle.get_category(description.target_index)
        for predicate in description.predicates:
            relation, landmark_indices = predicate.relation, predicate.landmark_indices
            assert oracle.is_true(relation, description.target_index, landmark_indices, candidates), relation
            candidates = oracle.filter_candidates(relation, landmark_indices, candidates)
            checked_counts[relation] += 1
        assert candidates == [description.target_index], description.text
    assert checked_counts.keys() == RELATION_TEMPLATES.keys() - {"around"}  # which only describes groups


def test_group_contains_exactly_the_objects_that_satisfy_its_clause():
    rng, checked_relations = random.Random(0), set()
    for _ in range(40):
        scene = generate_perturbed_room(rng)
        relations, oracle = SpatialRelations(scene), RelationOracle(scene)
        for group in (sample_object_group(relations, rng) for _ in range(20)):
            if group is None or not group.clause:
                continue
            relation = next(
                relation
                for relation in ("on", "next to", "around")
                for template in RELATION_TEMPLATES[relation].clauses
                if group.clause.startswith(template.removesuffix("{0}"))
            )
            landmarks = oracle.get_category(group.landmark_indices[0])
            members = [
                index
                for index in oracle.indices
                if f" {pluralize_noun(scene.labels[index])}".endswith(f" {group.plural_noun}")
            ]
            if relation == "next to":  # a group allows a gap of 0.4 m
                expected = [
                    index
                    for index in oracle.filter_candidates("near", group.landmark_indices, members)
                    if min(oracle.compute_gap(index, landmark) for landmark in landmarks) < 0.4
                ]
            else:
                expected = oracle.filter_candidates(relation, group.landmark_indices, members)
            assert list(group.object_indices) == expected, group
            checked_relations.add(relation)
    assert checked_relations == {"on", "next to", "around"}


def test_predicates_that_change_with_the_heading_are_marked_view_dependent(description_cases):
    pattern = re.compile(r"left|right|front|behind|ahead|back|viewer")
    for predicate in (predicate for case in description_cases for predicate in case.description.predicates):
        assert predicate.is_view_dependent == bool(pattern.search(predicate.relation)), predicate.relation


@pytest.mark.parametrize(("side", "opposite_side"), [("left", "right"), ("right", "left")])
def test_side_templates_name_the_correct_side(side, opposite_side):
    for relation, templates in RELATION_TEMPLATES.items():
        if side in relation:
            assert all(side in template for template in (*templates.clauses, *templates.adjectives))
            # The sentences of "left of" and "right of" locate the landmark relative to the target.
            expected_side = opposite_side if relation == f"{side} of" else side
            assert all(expected_side in template for template in templates.sentences)


def test_texts_are_varied_and_well_formed(description_cases):
    texts = [case.description.text for case in description_cases]
    assert len(set(texts)) > 0.9 * len(texts)
    assert not [text for text in texts if re.search(r"[{}A-Z]|  |\.\.", text)]


def test_heading_is_uncorrelated_with_the_direction_of_the_target():
    rng, cosines = random.Random(0), []
    for _ in range(60):
        scene = generate_room(rng)
        for example in generate_grounding_examples(scene, 24, rng):
            x, y, _ = scene.room_frame.centers[scene.index_by_id[example.target]]
            cosines.append(math.cos(example.known_pose.heading - math.atan2(y, x)))
    assert abs(np.mean(cosines)) < 0.06


def test_examples_are_generated_for_imported_and_single_object_scenes(office_scene):
    assert len(generate_grounding_examples(office_scene, 20, random.Random(0))) == 20
    examples = generate_grounding_examples(office_scene.select_objects([2]), 3, random.Random(0))
    assert {example.target for example in examples} == {"3"}
