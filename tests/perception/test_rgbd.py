"""`gevlm import rgbd`: convention checks, lifting, fusion and detectors."""

import json
import random
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

from gevlm import Grounder, InputError, Store
from gevlm.data.coordinate_frame import FileFrame
from gevlm.distributed.session import open_ray_session
from gevlm.geometry.boxes import rotate_about_z
from gevlm.perception.rgbd.config import RgbdConfig
from gevlm.perception.rgbd.detectors import SMALL_DETECTOR, Detection, load_detector
from gevlm.perception.rgbd.fusion import fuse_frames
from gevlm.perception.rgbd.planning import plan_lifting
from gevlm.perception.rgbd.posed_frames import read_depth_frame
from gevlm.perception.rgbd.run import import_rgbd
from gevlm.readers.scannet.recordings import open_recording
from gevlm.synthetic.rendering import RenderedFrames, sample_camera_stations
from gevlm.synthetic.rooms import generate_clean_room
from tests.support.ground_truth_lifting import evaluate_lifting
from tests.support.helpers import GEVLM_COMMAND, run_process

ROOM = generate_clean_room(random.Random(3))
FRAMES = RenderedFrames(ROOM, sample_camera_stations(ROOM, random.Random(3))[:2])
OPENCV_FROM_OPENGL = np.diag([1, -1, -1, 1])


@pytest.fixture(scope="module")
def original_recording(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recording") / "room"
    for name in ("color", "depth", "pose", "intrinsic"):
        (directory / name).mkdir(parents=True)
    np.savetxt(directory / "intrinsic/intrinsic_color.txt", FRAMES.color_camera.matrix)
    np.savetxt(directory / "intrinsic/intrinsic_depth.txt", FRAMES.depth_camera.matrix)
    for index, pose in enumerate(FRAMES.poses):
        FRAMES.read_color(index).save(directory / f"color/{index}.jpg")
        Image.fromarray((FRAMES.read_depth(index) * 1000).round().astype("u2")).save(directory / f"depth/{index}.png")
        np.savetxt(directory / f"pose/{index}.txt", pose)
    return directory


@pytest.fixture
def recording(original_recording, tmp_path):
    """A copy that the test may modify."""
    return shutil.copytree(original_recording, tmp_path / "room")


def rewrite_recording(directory, transform_pose=lambda pose: pose, depth_multiplier=1):
    for path in directory.glob("pose/*"):
        np.savetxt(path, transform_pose(np.loadtxt(path)))
    for path in directory.glob("depth/*"):
        Image.fromarray((np.asarray(Image.open(path)) * float(depth_multiplier)).round().astype("u2")).save(path)


def rotate_world(directory, rotation):
    rewrite_recording(directory, lambda pose: np.block([[rotation, np.zeros((3, 1))], [0, 0, 0, 1]]) @ pose)


def create_plan(directory, **options):
    return plan_lifting(open_recording(directory), RgbdConfig(recording=directory, store="", **options))


def read_first_frame_points(directory, **options):
    return create_plan(directory, **options).lifter.transform_to_scene(read_depth_frame(open_recording(directory), 0))


def save_tiny_detector(directory, predicts_masks):
    """Save a randomly initialized model whose classifier always predicts "chair"."""
    import torch
    import transformers

    torch.manual_seed(0)
    stages = ["stage1", "stage2", "stage3", "stage4"]
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32] * 4, depths=[1] * 4, out_features=stages)
    options = {"backbone_config": backbone, "encoder_layers": 1, "num_queries": 2, "id2label": {0: "chair", 1: "cat"}}
    image_size = {"height": 64, "width": 64}
    if predicts_masks:
        config = transformers.Mask2FormerConfig(decoder_layers=2, **options)
        model = transformers.Mask2FormerForUniversalSegmentation(config)
        processor, classifier = transformers.Mask2FormerImageProcessorPil(size=image_size), model.class_predictor
    else:
        model = transformers.DetrForObjectDetection(transformers.DetrConfig(decoder_layers=1, d_model=32, **options))
        processor, classifier = transformers.DetrImageProcessorPil(size=image_size), model.class_labels_classifier
    classifier.bias.data[0] = 20
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def test_ground_truth_masks_recover_the_visible_objects():
    metrics = evaluate_lifting(room_count=2)
    assert metrics["visible_objects"] > 20
    assert min(metrics["recall_at_half"], metrics["precision_at_half"]) >= 90


@pytest.mark.parametrize(
    ("modification", "expected_message", "correct_options"),
    [
        ({"transform_pose": np.linalg.inv}, "with poses='world-to-camera';", {"poses": "world-to-camera"}),
        (
            {"transform_pose": lambda pose: pose @ OPENCV_FROM_OPENGL},
            "with camera_axes='opengl';",
            {"camera_axes": "opengl"},
        ),
        ({"depth_multiplier": 5}, r"depth_scale.*\b5000\b", {"depth_scale": 5000}),
        ({"depth_multiplier": 10}, r"depth_scale.*\b10000\b", {"depth_scale": 10_000}),
        ({"depth_multiplier": 0.1}, r"depth_scale.*\b100\b", {"depth_scale": 100}),
    ],
)
def test_wrong_convention_error_suggests_the_correct_option(
    original_recording, recording, modification, expected_message, correct_options
):
    rewrite_recording(recording, **modification)
    with pytest.raises(InputError, match=expected_message):
        create_plan(recording)
    points = read_first_frame_points(recording, **correct_options)
    np.testing.assert_allclose(points, read_first_frame_points(original_recording), atol=0.01)


def test_up_axis_is_estimated_and_validated(original_recording, recording):
    rotate_world(recording, FileFrame(up="y").rotation.T)
    expected_points = read_first_frame_points(original_recording)
    np.testing.assert_allclose(read_first_frame_points(recording), expected_points, atol=1e-6)
    with pytest.raises(InputError, match="pass up='y'"):
        create_plan(recording, up="z")
    rotate_world(recording, rotate_about_z(np.eye(3), 0.4))
    assert "23° from y" in create_plan(recording).notes[-1]
    np.testing.assert_allclose(read_first_frame_points(recording)[..., 2], expected_points[..., 2], atol=0.02)


def test_unusable_frames_are_skipped_and_counted(recording):
    (recording / "pose/0.txt").unlink()
    (recording / "pose/1.txt").write_text("-inf " * 16)
    Image.fromarray(np.zeros((120, 160), "u2")).save(recording / "depth/2.png")
    (recording / "color/3.jpg").write_bytes(b"corrupt")
    plan = create_plan(recording, frames=4)
    assert (len(plan.frame_indices), set(plan.frame_indices) & {0, 1, 2, 3}) == (4, set())
    assert plan.notes[:2] == ["skipped 2 frames with no pose", "skipped 1 frames with no depth"]
    assert "frame 3: unreadable colo" in plan.notes[2]
    shutil.rmtree(recording / "pose")
    with pytest.raises(InputError, match="no frame has a pose"):
        create_plan(recording)


def test_conflicting_labels_are_fused_into_one_object_with_both(original_recording):
    frames, lifter = open_recording(original_recording), create_plan(original_recording).lifter
    mask = np.pad(np.ones((80, 80), bool), [(200, 200), (280, 280)])

    def lift_detection(label, score):
        return lifter.lift_detections(frames, 0, [Detection(label=label, score=score, mask=mask)])

    observations = [lift_detection("couch", 0.9), lift_detection("couch", 0.7), lift_detection("bed", 0.8)]
    fused = fuse_frames(observations, "room", lifter.file_frame, lifter.floor_height)
    scene = fused.scene
    assert (scene.labels, scene.scores.tolist(), scene.other_labels) == (("couch",), [0.9], ((("bed", 0.4),),))
    assert set(fused.point_cloud.object_indices) == {-1, 0}


def test_segmentation_masks_have_the_image_size(tmp_path):
    detections = load_detector(str(save_tiny_detector(tmp_path, predicts_masks=True)))(FRAMES.read_color(0))
    properties = {(detection.label, detection.mask.shape, detection.is_box) for detection in detections}
    assert properties == {("chair", (480, 640), False)}


@pytest.mark.cluster
def test_import_command_stores_a_scene_with_points(
    tmp_path, original_recording, run_command, run_failing_command, model_directory, backbone_directory
):
    store_path = tmp_path / "store"
    command = ["import", "rgbd", original_recording, "--store", store_path, "--frames", 5, "--workers", 1, "--detector"]
    assert "--detector: must detect instances" in run_failing_command(*command, backbone_directory)
    detector_directory = save_tiny_detector(tmp_path / "detector", predicts_masks=False)
    assert "scene room" in run_process(*GEVLM_COMMAND, *command, detector_directory).stdout
    store = Store(store_path)
    object_points = store.read_captures({"room": store.scene("room")})["room"].load_object_points()
    assert (np.abs(object_points.points) < np.abs(ROOM.centers).max(0) + 2).all()
    assert min(map(len, object_points.point_indices)) > 5
    answer = json.loads(run_command("ground", model_directory, "room", "a chair", "--store", store_path, "--json"))
    assert answer["objects"][0]["label"] == "chair"


@pytest.mark.cluster
def test_second_import_detects_only_new_frames_and_keeps_the_ids(tmp_path, recording, run_command):
    store_path, detector_directory = tmp_path / "store", save_tiny_detector(tmp_path / "detector", predicts_masks=False)
    config = RgbdConfig(
        recording=recording, store=str(store_path), detector=str(detector_directory), frames=3, workers=1
    )

    def import_recording():
        result = import_rgbd(config)
        cache_times = {path: path.stat().st_mtime_ns for path in store_path.rglob("*.npz")}
        return result.changed, Store(store_path).scene("room"), cache_times

    new_paths = [path.rename(path.with_suffix(".new")) for path in sorted(recording.glob("pose/*"))[-2:]]
    with open_ray_session():
        _, first_scene, first_times = import_recording()
        is_changed, _, repeated_times = import_recording()
        assert (is_changed, len(first_times), repeated_times) == (False, 3, first_times)
        for path in new_paths:
            path.rename(path.with_suffix(".txt"))
        _, scene, cache_times = import_recording()
        assert (len(cache_times), cache_times.items() >= first_times.items()) == (5, True)
        assert set(scene.ids) >= set(first_scene.ids)
        next(iter(first_times)).write_bytes(b"truncated")
        assert not import_recording()[0]
    run_command("remove", recording, "--store", store_path)
    assert not list(store_path.rglob("*.npz"))


@pytest.mark.cluster
def test_default_models_find_a_real_object_that_the_vocabulary_lacks(tmp_path, real_data_directory):
    recording = tmp_path / "kitchen"
    recording.mkdir()
    for pattern in ("camera-intrinsics.txt", "frame-000380.*", "frame-000420.*"):
        for path in (real_data_directory / "7scenes-kitchen").glob(pattern):
            path.copy_into(recording)
    run_process(*GEVLM_COMMAND, "import", "rgbd", recording, "--store", tmp_path / "store", "--vocabulary", "mug,table")
    scene, grounder = Store(tmp_path / "store").scene("kitchen"), Grounder.load("builtin")
    assert set(scene.labels) == {"table", "object"}  # the mug is whole in only one frame
    answer = grounder.ground(scene, "the red game controller")
    assert (answer.status, answer.objects[0].label) == ("found", "object")
    assert max(answer.objects[0].size) == pytest.approx(0.16, abs=0.05)
    assert grounder.ground(scene, "the umbrella").status == "none"


def test_real_recording_passes_validation_with_y_up(real_data_directory):
    plan = create_plan(real_data_directory / "hololens/000")
    assert (len(plan.frame_indices), plan.lifter.file_frame.up) == (12, "y")
    assert plan.lifter.floor_height == pytest.approx(-1.55, abs=0.05)
    with pytest.raises(InputError, match="with poses='camera-to-world';"):
        create_plan(real_data_directory / "hololens/000", poses="world-to-camera")


@pytest.mark.skipif(not find_spec("timm"), reason="the rgbd extra is not installed")
def test_detr_recovers_the_lengths_of_a_real_couch_and_table(tmp_path, real_data_directory):
    recording = real_data_directory / "hololens/000"
    run_process(*GEVLM_COMMAND, "import", "rgbd", recording, "--store", tmp_path, "--detector", SMALL_DETECTOR)
    scene = Store(tmp_path).scene("000")
    lengths = {label: scene.sizes[scene.labels.index(label)].max() for label in ("couch", "dining table")}
    assert lengths == {"couch": pytest.approx(1.9, abs=0.3), "dining table": pytest.approx(3.1, abs=0.4)}
