import math
import random
from collections import Counter

import numpy as np
import pytest

from gevlm.geometry.boxes import compute_axis_overlaps
from gevlm.readers.frame_validation import validate_scene_frame
from gevlm.synthetic.furniture import FURNITURE_SPECS, ROOM_SPECS
from gevlm.synthetic.rooms import generate_clean_room, generate_furnished_room, generate_room
from gevlm.text.labels import STRUCTURAL_LABELS

SEEDS = range(100)


@pytest.fixture(scope="module")
def rooms():
    return [generate_furnished_room(random.Random(seed)) for seed in SEEDS]


@pytest.fixture(scope="module")
def clean_scenes():
    return [generate_clean_room(random.Random(seed)) for seed in SEEDS]


def find_indices(scene, *labels):
    return np.flatnonzero(np.isin(scene.labels, labels))


def select_furniture(scene):
    return scene.select_objects(np.flatnonzero([label not in STRUCTURAL_LABELS for label in scene.labels]))


def test_specs_reference_exactly_the_defined_object_types():
    referenced_names = {"doorframe", "light switch", "outlet", "thermostat", "vent"}  # referenced by the code
    counts = [count for spec in ROOM_SPECS.values() for count in (spec.doors, *spec.run, *spec.objects)]
    for spec in FURNITURE_SPECS.values():
        counts += [*spec.on, *spec.inside, *spec.beside, *spec.front, *spec.around, *spec.above]
        referenced_names |= {spec.cover} - {None}
    assert referenced_names.union(*(count.names for count in counts)) == set(FURNITURE_SPECS)


def test_same_seed_generates_same_room(rooms):
    for seed in range(10):
        scene, expected = generate_room(random.Random(seed)), rooms[seed].scene
        assert scene.labels == expected.labels
        for attribute in ("centers", "sizes", "colors"):
            np.testing.assert_array_equal(getattr(scene, attribute), getattr(expected, attribute))


def test_rooms_have_valid_boxes_colors_and_headings(rooms):
    for room in rooms:
        scene = room.scene
        assert 5 <= len(scene) <= 100
        assert np.isfinite(scene.centers).all() and (scene.sizes > 0).all()
        assert ((scene.colors >= 0) & (scene.colors <= 255)).all()
        assert room.facing_headings.shape == (len(scene),)
        assert np.isnan(room.facing_headings[find_indices(scene, "floor", "wall", "trash can")]).all()
        assert np.isfinite(room.facing_headings[find_indices(scene, "bed", "couch", "chair", "desk")]).all()


def test_most_rooms_have_several_repeated_labels(rooms):
    label_counts = [Counter(select_furniture(room.scene).labels) for room in rooms]
    assert np.median([sum(2 <= count <= 6 for count in counts.values()) for counts in label_counts]) >= 3
    assert len(set().union(*label_counts)) >= 150


def test_wall_furniture_has_wall_behind_its_facing_heading():
    checked_count = 0
    for seed in SEEDS:
        room = generate_furnished_room(random.Random(seed), scan_probability=0.0)
        scene, wall_indices = room.scene, find_indices(room.scene, "wall")
        for index in find_indices(scene, "dresser", "whiteboard", "refrigerator", "tv stand"):
            direction = np.array([math.cos(room.facing_headings[index]), math.sin(room.facing_headings[index]), 0])
            back_center = scene.centers[index] - direction * scene.sizes[index] / 2
            distances = (np.abs(back_center - scene.centers[wall_indices]) - scene.sizes[wall_indices] / 2).max(1)
            assert distances.min() < 0.1
            checked_count += 1
    assert checked_count > 30


def test_clean_rooms_have_closed_walls_around_furniture(clean_scenes):
    for scene in clean_scenes:
        floor_size, furniture = scene.sizes[scene.labels.index("floor")], select_furniture(scene)
        assert (np.abs(furniture.centers) + furniture.sizes / 2 <= floor_size / 2 + 0.01)[:, :2].all()
        # An L-shaped room has the perimeter of its bounding rectangle.
        wall_length = scene.sizes[find_indices(scene, "wall"), :2].max(1).sum()
        assert wall_length == pytest.approx(2 * floor_size[:2].sum(), abs=0.01)
        validate_scene_frame(furniture, "room", units=None, up=None)


def test_floor_objects_in_clean_rooms_intersect_only_containers(clean_scenes):
    container_labels = {spec.label for spec in FURNITURE_SPECS.values() if spec.inside} | {"doorframe"}
    for scene in map(select_furniture, clean_scenes):
        is_on_floor = (scene.centers[:, 2] - scene.sizes[:, 2] / 2 < 0.01) & (scene.sizes[:, 2] > 0.03)
        indices = np.flatnonzero(is_on_floor & ~np.isin(scene.labels, list(container_labels)))
        centers, sizes = scene.centers[indices], scene.sizes[indices]
        overlaps = compute_axis_overlaps(centers[:, None], sizes[:, None], centers, sizes)
        assert (overlaps > 0.01).all(-1).sum() == len(indices)  # the diagonal only


def test_chairs_intersect_tables_only_outside_clean_rooms(rooms, clean_scenes):
    def count_intersections(scene):
        chairs, tables = find_indices(scene, "chair", "office chair"), find_indices(scene, "table", "desk")
        centers, sizes = scene.centers, scene.sizes
        overlaps = compute_axis_overlaps(centers[chairs, None], sizes[chairs, None], centers[tables], sizes[tables])
        return (overlaps > 0.01).all(-1).sum()

    assert sum(count_intersections(room.scene) for room in rooms) > 50
    assert sum(map(count_intersections, clean_scenes)) == 0
