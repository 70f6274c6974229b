"""From a recording in each layout, level or tilted, to answers in the recording's frame."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from gevlm import InputError, Scene, Store
from gevlm.data.coordinate_frame import FileFrame
from gevlm.data.queries import Query
from gevlm.inference.answers import build_best_object
from gevlm.perception.rgbd.config import RgbdConfig
from gevlm.perception.rgbd.detectors import Detection, detect_upright
from gevlm.perception.rgbd.fusion import fuse_frames
from gevlm.perception.rgbd.planning import plan_lifting
from gevlm.readers.recordings.layouts import open_rgbd_recording
from gevlm.readers.table_export import encode_scenes
from gevlm.store.content import compute_content_id
from serve_app.parsing import parse_table_upload
from serve_app.rendering import render_table
from serve_app.serialized_scene import SerializedScene
from tests.support.recordings import (
    CAMERA,
    RED_PER_OBJECT,
    ROOM,
    render_frame,
    write_nerfstudio,
    write_seven_scenes,
    write_tum,
)

TILT = Rotation.from_euler("x", 117, degrees=True).as_matrix()  # up is (0, -0.891, -0.454)
TILTED_ROOM = replace(ROOM, file_frame=FileFrame(up="-y", up_vector=tuple(TILT[:, 2].round(9).tolist())))


def detect_by_color(image):
    red = np.asarray(image)[..., 0]
    masks = [red == RED_PER_OBJECT * (index + 1) for index in range(len(ROOM))]
    return [Detection(label=label, score=1, mask=mask) for label, mask in zip(ROOM.labels, masks, strict=True)]


def create_plan(directory, **options):
    return plan_lifting(open_rgbd_recording(directory), RgbdConfig(recording=directory, store="", **options))


def assert_room_is_recovered(directory, world_rotation, **options):
    frames, plan = open_rgbd_recording(directory), create_plan(directory, **options)
    observations = []
    for index in plan.frame_indices:
        quarter_turns = plan.lifter.count_quarter_turns(frames, index)
        detections = detect_upright(detect_by_color, frames.read_color(index), quarter_turns)
        observations.append(plan.lifter.lift_detections(frames, index, detections))
    scene = fuse_frames(observations, "room", plan.lifter.file_frame, plan.lifter.floor_height).scene
    centers = scene.file_frame.convert_boxes_to_file(scene.centers, scene.sizes).centers
    distances = np.linalg.norm((ROOM.centers @ world_rotation.T)[:, None] - centers, axis=-1)
    assert (len(scene), distances.min(1).max()) == (len(ROOM), pytest.approx(0, abs=0.08))
    np.testing.assert_allclose(scene.sizes[distances.argmin(1), 2], ROOM.sizes[:, 2], atol=0.06)
    np.testing.assert_allclose(scene.file_frame.rotation[2], world_rotation[:, 2], atol=0.005)
    return scene


@pytest.mark.parametrize("write_recording", [write_seven_scenes, write_tum, write_nerfstudio])
def test_each_layout_recovers_the_room_with_no_options(tmp_path, write_recording):
    assert assert_room_is_recovered(write_recording(tmp_path / "room"), np.eye(3)).file_frame == FileFrame()


@pytest.mark.parametrize("rotation", [TILT, *Rotation.random(3, rng=0).as_matrix()])
def test_tilted_world_is_levelled(tmp_path, rotation):
    assert_room_is_recovered(write_seven_scenes(tmp_path / "room", rotation), rotation)


def test_sideways_images_need_the_up_axis_and_reach_the_detector_upright(tmp_path):
    directory = write_seven_scenes(tmp_path / "room", roll_degrees=90)
    with pytest.raises(InputError, match=r"up direction is ambiguous.*sideways"):
        create_plan(directory)
    assert_room_is_recovered(directory, np.eye(3), up="z")
    images = []
    frames, lifter = open_rgbd_recording(directory), create_plan(directory, up="z").lifter
    detect_upright(
        lambda image: images.append(image) or [], frames.read_color(0), lifter.count_quarter_turns(frames, 0)
    )
    assert np.array_equal(images[0], np.rot90(render_frame(0, CAMERA, 90).color))


def test_recording_with_no_horizontal_surface_needs_the_up_axis(tmp_path):
    directory = write_nerfstudio(tmp_path / "room")
    index_path = directory / "transforms.json"
    document = json.loads(index_path.read_text())
    document["frames"] = [document["frames"][0] | {"depth_file_path": "wall.npy"}]
    index_path.write_text(json.dumps(document))
    np.save(directory / "wall.npy", np.full((72, 96), 2000))
    with pytest.raises(InputError, match="no horizontal surface"):
        create_plan(directory)
    assert create_plan(directory, up="z").lifter.file_frame == FileFrame()


def test_query_and_answer_are_in_the_tilted_frame():
    prediction = SimpleNamespace(scene=TILTED_ROOM, best_index=2, probabilities=np.ones(len(ROOM)))
    position = TILT @ [3.2, 0.2, 1.6]  # 2 m in front of the chair, at a heading of 90 degrees
    chair = build_best_object(prediction, Query(text="the chair", position=tuple(position), heading=60))
    assert (chair.distance, chair.bearing, chair.yaw) == pytest.approx((2, 30, 60))
    np.testing.assert_allclose([chair.center, chair.size], [[3.2, -1.4, 1.756], [0.5, 0.9, 0.6]], atol=0.001)
    x_axis, y_axis, z_axis = (TILT @ Rotation.from_euler("z", 60, degrees=True).as_matrix()).T
    np.testing.assert_allclose(chair.axes, [x_axis, -z_axis, y_axis], atol=1e-5)
    with pytest.raises(InputError, match=r"position: needs all three coordinates.*27°"):
        TILTED_ROOM.convert_position_from_file([1, 2])


def test_tilt_is_kept_by_store_export_and_server(tmp_path):
    level_room = replace(ROOM, name="level", file_frame=FileFrame(up="-y"))
    Store(tmp_path / "store", create=True).put_scenes("annotated", "source", [TILTED_ROOM, level_room])
    assert Store(tmp_path / "store").scene("level").file_frame == level_room.file_frame
    assert compute_content_id(TILTED_ROOM) != compute_content_id(level_room)
    assert TILTED_ROOM.compute_cache_key() != level_room.compute_cache_key()
    (tmp_path / "room.csv").write_bytes(encode_scenes([TILTED_ROOM], "room.csv"))
    (tmp_path / "room.json").write_bytes(table := render_table(SerializedScene.from_scene(TILTED_ROOM)))
    for scene in (
        Store(tmp_path / "store").scene(ROOM.name),
        Scene.read(tmp_path / "room.csv"),
        Scene.read(tmp_path / "room.json"),
        parse_table_upload(table, ROOM.name).scene.deserialize(),
    ):
        assert scene.file_frame == TILTED_ROOM.file_frame
        np.testing.assert_allclose([scene.centers, scene.sizes], [ROOM.centers, ROOM.sizes], atol=1e-6)


@pytest.mark.parametrize("up_vector", ["0,1", "0,nan,1", "0,0,2", "0,0,-1", "up"])
def test_invalid_up_vector_is_rejected(up_vector):
    with pytest.raises(InputError, match="up_vector"):
        FileFrame.from_options(None, "z", up_vector=up_vector)


def test_real_kitchen_is_levelled_to_its_gravity_direction(real_data_directory):
    directory = real_data_directory / "7scenes-kitchen"
    up_direction = create_plan(directory, frames=12).lifter.file_frame.rotation[2]
    assert -np.loadtxt(directory / "gravity-direction.txt") @ up_direction > np.cos(np.radians(3))
