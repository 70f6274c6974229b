"""From ideal class-agnostic masks to a labelled scene; frame selection, vocabularies and object ids."""

import io
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from gevlm import InputError, Store
from gevlm.data.appearance import LOGIT_SCALE
from gevlm.geometry.box_fitting import fit_aligned_box
from gevlm.perception.rgbd.config import RgbdConfig
from gevlm.perception.rgbd.detectors import Detection
from gevlm.perception.rgbd.import_cache import DetectionCache, compute_model_key, serialize_detections
from gevlm.perception.rgbd.labelling import Labeller
from gevlm.perception.rgbd.mask_fusion import _suppress_fragments, fuse_masks
from gevlm.perception.rgbd.masked_frames import MaskedFrame
from gevlm.perception.rgbd.object_ids import assign_object_ids
from gevlm.perception.rgbd.planning import plan_lifting
from gevlm.perception.rgbd.vocabulary import read_vocabulary
from gevlm.readers.recordings.layouts import open_rgbd_recording
from tests.support.appearances import ENCODER_ID, build_appearances
from tests.support.recordings import FRAME_COUNT, RED_PER_OBJECT, ROOM, write_seven_scenes

LABELS = read_vocabulary(None).labels
TILT = Rotation.from_euler("x", 117, degrees=True).as_matrix()


def embed_label(label):
    return (np.array(LABELS) == label).astype(float)


def create_labeller(option=None):
    """An object's logit is 14 for its label, and 0 for the others."""
    vocabulary = read_vocabulary(option)
    embeddings = np.array(list(map(embed_label, vocabulary.labels))) * 14 / LOGIT_SCALE
    return Labeller(vocabulary=vocabulary, embeddings=embeddings, encoder_id=ENCODER_ID)


def make_detection(mask, label):
    return Detection(label="", score=1, mask=mask, embedding=embed_label(label))


def segment_by_color(image):
    red = np.asarray(image)[..., 0]
    return [make_detection(red == RED_PER_OBJECT * (index + 1), label) for index, label in enumerate(ROOM.labels)]


def create_plan(frames, /, frame_groups=(), **options):
    return plan_lifting(frames, RgbdConfig(recording=Path(), store="", **options), frame_groups)


def fuse_recording(directory, edit_detections=lambda index, detections: detections, vocabulary=None, **options):
    frames = open_rgbd_recording(directory)
    plan = create_plan(frames, **options)
    masked_frames = [
        MaskedFrame.build(
            frames, index, plan.lifter, edit_detections(index, segment_by_color(frames.read_color(index)))
        )
        for index in plan.frame_indices
    ]
    return fuse_masks(frames, masked_frames, create_labeller(vocabulary), plan.lifter, "room").scene


def assert_room_is_recovered(scene, world_rotation=None):
    centers = scene.file_frame.convert_boxes_to_file(scene.centers, scene.sizes).centers
    expected_centers = ROOM.centers if world_rotation is None else ROOM.centers @ world_rotation.T
    indices = np.linalg.norm(expected_centers[:, None] - centers, axis=-1).argmin(1)
    assert (len(scene), tuple(scene.labels[index] for index in indices)) == (len(ROOM), ROOM.labels)
    np.testing.assert_allclose(centers[indices], expected_centers, atol=0.08)
    np.testing.assert_allclose(np.sort(scene.sizes[indices]), np.sort(ROOM.sizes), atol=0.12)
    return indices


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return write_seven_scenes(tmp_path_factory.mktemp("masks") / "room")


@pytest.mark.parametrize("rotation", [None, TILT])
def test_masks_become_labelled_boxes_with_embeddings_and_crops(tmp_path, rotation):
    scene = fuse_recording(write_seven_scenes(tmp_path / "room", rotation))
    for room_index, index in enumerate(assert_room_is_recovered(scene, rotation)):
        assert LABELS[scene.appearances.embeddings[index].argmax()] == ROOM.labels[room_index]
        crop = Image.open(io.BytesIO(scene.appearances.crops[index]))
        assert crop.getpixel((64, 64))[0] == pytest.approx(RED_PER_OBJECT * (room_index + 1), abs=10)


def test_single_view_masks_fragments_and_leaked_background_are_removed(recording):
    def add_errors(index, detections):
        table_mask = detections[0].mask
        is_upper_half = np.indices(table_mask.shape)[0] < np.nonzero(table_mask)[0].mean()
        floor_mask = np.zeros_like(table_mask)
        floor_mask[-10:, 10:30] = True
        if index == 0:
            return [make_detection(table_mask | floor_mask, ROOM.labels[0]), *detections[1:]]
        if index == 1:
            return [*detections, make_detection(floor_mask, "doormat")]
        return [*detections, make_detection(table_mask & is_upper_half, ROOM.labels[0])]

    assert_room_is_recovered(fuse_recording(recording, add_errors))


@pytest.mark.parametrize(("second_frames", "expected_count"), [([0, 1, 2], 2), ([3, 4, 5], 1)])
def test_touching_lookalikes_are_distinct_if_they_are_detected_together(second_frames, expected_count):
    first_points = np.random.default_rng(0).uniform(0, 0.09, (200, 3))
    points, proposals = np.vstack([first_points, first_points + np.array([0.09, 0, 0])]), []
    for indices, frames in ((np.arange(200), [0, 1, 2]), (np.arange(200, 400), second_frames)):
        cluster = SimpleNamespace(views=[SimpleNamespace(frame=frame) for frame in frames], point_indices=indices)
        box = fit_aligned_box(points[indices])._asdict()
        ranking = SimpleNamespace(label="mug")
        proposals.append(SimpleNamespace(cluster=cluster, ranking=ranking, embedding=np.ones(1), score=1, yaw=0, **box))
    assert len(_suppress_fragments(proposals, points)) == expected_count


def test_frames_with_no_masks_are_tolerated_unless_nothing_has_two_views(recording):
    assert_room_is_recovered(fuse_recording(recording, lambda index, detections: detections * (index != 3)))
    for kept_indices in ([], [0]):
        with pytest.raises(InputError, match="no object was detected in two frames"):
            fuse_recording(recording, lambda index, detections, kept=kept_indices: detections * (index in kept))
    assert set(fuse_recording(recording, frames=1).labels) <= set(ROOM.labels)


def test_objects_outside_the_users_vocabulary_are_not_given_its_labels(recording):
    labels = fuse_recording(recording, vocabulary="Chair, torque_wrench").labels
    assert sorted(labels) == sorted(label if label == "chair" else "object" for label in ROOM.labels)


def test_length_decides_between_labels_that_look_alike():
    embedding = embed_label("mug") + embed_label("trash can")
    labels = [create_labeller().rank_labels(embedding, length).label for length in (0.1, 0.5)]
    assert labels == ["mug", "trash can"]


def test_common_and_user_labels_win_a_tie():
    embedding = embed_label("door") + 1.02 * embed_label("elevator door")
    labels = [create_labeller(option).rank_labels(embedding, 2).label for option in (None, "door,elevator door")]
    assert labels == ["door", "elevator door"]


@pytest.mark.parametrize(
    "content",
    [
        b"mug\npallet jack",
        b"\xef\xbb\xbf# tools\r\n\r\nMug \r\n\r\nPallet_Jack\r\nmug\r\n",
        '"mug";"pallet jack";\n'.encode("utf-16"),
    ],
)
def test_vocabulary_file_is_read_as_people_save_it(tmp_path, content):
    (path := tmp_path / "names, 2.txt").write_bytes(content)
    vocabulary = read_vocabulary(str(path))
    assert np.array(vocabulary.labels)[vocabulary.is_selectable].tolist() == ["mug", "pallet jack"]


@pytest.mark.parametrize(
    ("option", "message"),
    [("0,mug", "'0' is not a label"), ('["a","b"]', "not a label"), (",", "not 0"), ("names.txt", "no such file")],
)
def test_invalid_vocabulary_is_rejected(option, message):
    with pytest.raises(InputError, match=message):
        read_vocabulary(option)


def test_selection_skips_repeated_views_and_keeps_earlier_frames(tmp_path):
    directory = write_seven_scenes(tmp_path / "room")
    for number in range(1, 10):  # the camera stands still
        for path in directory.glob("frame-000000.*"):
            path.copy(directory / path.name.replace("000000", f"{number:06}"))
    frames = open_rgbd_recording(directory)
    indices = create_plan(frames, frames=FRAME_COUNT).frame_indices
    assert [frames.frame_numbers[index] // 10 for index in indices] == list(range(FRAME_COUNT))

    for path in directory.glob("frame-0000[67]0.pose.txt"):
        path.rename(path.with_suffix(".new"))
    first_plan = create_plan(open_rgbd_recording(directory), frames=3)
    plan = create_plan(frames, first_plan.frame_groups, frames=3)
    assert plan.frame_indices == [*first_plan.frame_indices, 15, 16]
    assert create_plan(frames, plan.frame_groups, frames=3).frame_indices == plan.frame_indices


def test_ids_follow_the_boxes_and_are_never_reused():
    previous = replace(ROOM.select_objects([0, 1, 2]), ids=(7, 3, 5))
    scene = ROOM.select_objects([3, 2, 0])
    scene = replace(scene, centers=scene.centers + 0.05, sizes=scene.sizes * 1.5)
    assert assign_object_ids(scene, previous, next_id=9) == (9, 5, 7)
    assert assign_object_ids(scene, previous, next_id=0) == (8, 5, 7)
    assert assign_object_ids(scene, None, next_id=0) == (0, 1, 2)


def test_cache_returns_the_detections_until_the_model_changes(tmp_path):
    (model_directory := tmp_path / "model").mkdir()

    def open_cache(weights):
        (model_directory / "model.safetensors").write_bytes(weights)
        return DetectionCache(
            Store(tmp_path, create=True).get_import_cache("a"), [compute_model_key(str(model_directory))]
        )

    cache, mask = open_cache(b"1"), np.eye(4, dtype=bool)
    cache.write("masks", serialize_detections([make_detection(mask, "mug")]))
    cache.write("boxes", serialize_detections([Detection(label="cup", score=0.7, mask=mask, is_box=True)]))
    cache.write("empty", serialize_detections([]))
    (detection,), (box,) = cache.read("masks"), cache.read("boxes")
    assert (detection.mask.tolist(), LABELS[detection.embedding.argmax()]) == (mask.tolist(), "mug")
    assert (box.label, box.score, box.is_box, box.embedding) == ("cup", 0.7, True, None)
    assert (cache.read("empty"), cache.read("missing"), open_cache(b"12").read("masks")) == ([], None, None)


def test_store_keeps_appearances_with_their_objects(tmp_path):
    store, scene = Store(tmp_path, create=True), replace(ROOM, appearances=build_appearances(np.eye(len(ROOM))))
    store.put_scenes("annotated", "frames", [scene])
    store.put_scenes("annotated", "unedited export", [ROOM])
    assert store.scene(ROOM.name).appearances.digest == scene.appearances.digest
    updated = replace(ROOM, appearances=build_appearances(-np.eye(len(ROOM))))
    assert store.put_scenes("annotated", "frames", [updated.select_objects([3, 1, 0, 2])])
    assert store.scene(ROOM.name).appearances.digest == updated.appearances.digest
    assert len({item.compute_cache_key() for item in (ROOM, scene, updated)}) == 3
