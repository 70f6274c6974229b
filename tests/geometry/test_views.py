import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from gevlm.geometry.boxes import rotate_about_z
from gevlm.geometry.cameras import (
    convert_rotation_to_threejs,
    convert_threejs_to_rotation,
    make_camera_pose,
    make_pitched_rotation,
)
from gevlm.geometry.meshes import make_box_mesh, rasterize_mesh
from gevlm.geometry.pose_retrieval import PoseRetriever
from gevlm.geometry.projection import Camera, find_visible_points
from tests.support.reference_annotation import compute_brute_force_pose_distances

SEEDS = st.integers(0, 2**32)
CAMERA = Camera(fx=30, fy=28, cx=20.3, cy=14.1, width=40, height=30)


def sample_pose(rng):
    return make_camera_pose(rng.normal(0, 3, 3), Rotation.random(rng=rng).as_matrix())


@given(SEEDS, st.integers(1, 600), st.integers(1, 60), st.sampled_from([(4, 3, 1), (4, 3, 0), (0, 0, 0), (900, 1, 1)]))
def test_pose_retrieval_equals_brute_force(seed, point_count, frame_count, extent):
    rng = np.random.default_rng(seed)
    points = rng.normal(0, 1, (point_count, 3)) ** 3 * extent
    poses = np.array([sample_pose(rng) for _ in range(frame_count)])
    poses = np.concatenate([poses, poses[:5], poses[:5] + rng.normal(0, 1e-4, (3, 4))])  # a stationary camera
    query_pose = poses[0] if seed % 5 == 0 else sample_pose(rng)
    distances = compute_brute_force_pose_distances(points, poses, query_pose)
    retriever = PoseRetriever(points, poses)
    assert distances[retriever.find_nearest_frame(query_pose)] == pytest.approx(distances.min(), abs=1e-8)
    candidate_indices = np.flatnonzero(rng.random(len(poses)) < 0.5)
    while len(candidate_indices):
        nearest_index = retriever.find_nearest_frame(query_pose, candidate_indices)
        assert nearest_index in candidate_indices
        assert distances[nearest_index] == pytest.approx(distances[candidate_indices].min(), abs=1e-8)
        candidate_indices = candidate_indices[candidate_indices != nearest_index]


@pytest.mark.parametrize(("scene_offset", "query_offset"), [(0, 0), (1e6, 0), (0, 1e30)])
def test_pose_retrieval_returns_the_first_of_equal_poses_at_any_offset(scene_offset, query_offset):
    rng = np.random.default_rng(0)
    retriever = PoseRetriever(rng.normal(scene_offset, 2, (500, 3)), np.array([sample_pose(rng)] * 3))
    query_poses = [make_camera_pose(rng.normal(query_offset, 2, 3), np.eye(3)) for _ in range(20)]
    assert {retriever.find_nearest_frame(query_pose) for query_pose in query_poses} == {0}


@given(SEEDS, st.booleans())
def test_rasterized_depth_equals_ray_casting(seed, is_closed):
    rng = np.random.default_rng(seed)
    centers, sizes, yaws = rng.normal(0, 1.5, (6, 3)), rng.uniform(0.1, 5, (6, 3)), rng.uniform(-3, 3, 6)
    position, rotation = rng.normal(0, 2, 3), Rotation.random(rng=rng).as_matrix()
    mesh = make_box_mesh(centers, sizes, yaws, subdivisions=1 + seed % 3)._replace(is_closed=is_closed)
    depth = rasterize_mesh(mesh, make_camera_pose(position, rotation), CAMERA).depth

    rows, columns = np.mgrid[: CAMERA.height, : CAMERA.width]
    rays = np.stack([columns, rows, np.ones_like(rows)], -1) @ np.linalg.inv(CAMERA.matrix).T @ rotation
    expected_depth = np.full(rows.shape, np.inf)
    for center, size, yaw in zip(centers, sizes, yaws, strict=True):
        local_origin, local_rays = rotate_about_z(position - center, -yaw), rotate_about_z(rays, -yaw)
        slab_depths = [(sign * size / 2 - local_origin) / local_rays for sign in (-1, 1)]
        entry_depth, exit_depth = np.minimum(*slab_depths).max(-1), np.maximum(*slab_depths).min(-1)
        hit_depth = entry_depth if is_closed else np.where(entry_depth > 0, entry_depth, exit_depth)
        is_hit = (entry_depth < exit_depth) & (hit_depth > 0)
        expected_depth = np.minimum(expected_depth, np.where(is_hit, hit_depth, np.inf))
    np.testing.assert_allclose(depth, np.nan_to_num(expected_depth, posinf=0), rtol=1e-4)


def test_point_is_visible_within_the_depth_tolerance():
    depth = np.full((15, 20), 2.0)  # half the camera's resolution
    depth[:, :5] = 0
    points = np.array([[0, 0, 2.09], [0, 0, 1.91], [0, 0, 2.11], [0, 0, -2], [9, 0, 2], [-0.03, 0, 0.05], [1.2, 0, 2]])
    assert find_visible_points(points.T, depth, CAMERA).tolist() == [0, 1, 6]


@given(st.floats(-3, 3), st.sampled_from([0, 0.4, np.pi / 2]))
def test_rotation_round_trips_through_threejs_angles(heading, downward_pitch):
    rotation = make_pitched_rotation(heading, downward_pitch)
    assert rotation[2, 2] == pytest.approx(-np.sin(downward_pitch))
    np.testing.assert_allclose(convert_threejs_to_rotation(convert_rotation_to_threejs(rotation)), rotation, atol=1e-6)
