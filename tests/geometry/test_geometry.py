import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gevlm.geometry.boxes import compute_aligned_sizes, compute_footprint, compute_iou
from gevlm.geometry.cameras import compute_heading, convert_threejs_to_rotation, make_level_rotation
from gevlm.geometry.room_frame import RoomFrame
from gevlm.synthetic.rooms import generate_room
from tests.support.helpers import transform_scene

ANGLES = st.floats(-math.pi, math.pi)
POINTS = st.tuples(*[st.floats(-5, 5)] * 3).map(np.array)
SIZES = st.tuples(*[st.floats(0.1, 4)] * 3).map(np.array)


def test_iou_of_half_overlapping_and_disjoint_cubes():
    assert compute_iou(np.zeros(3), np.ones(3), np.array([0.5, 0, 0]), np.ones(3)) == pytest.approx(1 / 3)
    assert compute_iou(np.zeros(3), np.ones(3), np.array([2.0, 2, 0]), np.ones(3)) == 0


@given(POINTS, SIZES, POINTS, SIZES)
def test_iou_is_symmetric_and_in_the_unit_interval(center_a, size_a, center_b, size_b):
    assert 0 <= compute_iou(center_a, size_a, center_b, size_b) == compute_iou(center_b, size_b, center_a, size_a) <= 1
    assert compute_iou(center_a, size_a, center_a, size_a) == pytest.approx(1, abs=1e-4)


@given(POINTS, SIZES, ANGLES)
def test_aligned_size_equals_the_extent_of_the_rotated_corners(center, size, yaw):
    aligned_size = compute_aligned_sizes(size[None], np.array([yaw]))[0]
    np.testing.assert_allclose(np.ptp(compute_footprint(center, size, yaw), axis=0), aligned_size[:2], atol=1e-9)


def test_camera_facing_positive_y_has_positive_x_on_the_right():
    np.testing.assert_allclose(make_level_rotation(math.pi / 2) @ [1, 2, 3], [1, -3, 2], atol=1e-12)


@given(ANGLES)
def test_heading_round_trips_through_a_rotation(heading):
    assert np.linalg.det(make_level_rotation(heading)) == pytest.approx(1)
    assert math.cos(compute_heading(make_level_rotation(heading)) - heading) == pytest.approx(1)


def test_threejs_conversion_of_level_and_downward_cameras():
    level_rotation = convert_threejs_to_rotation(np.array([math.pi / 2, 0, 0]))
    np.testing.assert_allclose(level_rotation, make_level_rotation(math.pi / 2), atol=1e-12)
    downward_rotation = convert_threejs_to_rotation(np.zeros(3))
    np.testing.assert_allclose(downward_rotation[2], [0, 0, -1])
    assert compute_heading(downward_rotation) == pytest.approx(math.pi / 2)


@given(st.integers(0, 1000), ANGLES, POINTS)
def test_room_coordinates_are_invariant_to_yaw_and_translation(seed, yaw, translation):
    scene = generate_room(random.Random(seed))
    transformed_scene = transform_scene(scene, yaw, 1e5 * translation)
    np.testing.assert_allclose(transformed_scene.room_frame.centers, scene.room_frame.centers, atol=1e-6)


def test_room_frame_ignores_a_distant_rotated_outlier(office_scene):
    centers, sizes = np.vstack([[60, 40, -3], office_scene.centers]), np.vstack([[1, 1, 1], office_scene.sizes])
    room_frame = RoomFrame.from_boxes(centers, sizes, np.append(0.6, office_scene.yaws))
    np.testing.assert_allclose(room_frame.centers[1:], office_scene.room_frame.centers, atol=1e-9)
    np.testing.assert_allclose(room_frame.half_extent, office_scene.room_frame.half_extent)
