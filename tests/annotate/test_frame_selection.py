"""Frame retrieval, mark placement, and the handling of corrupt recordings."""

import io
import json
import shutil
import zlib
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gevlm import InputError, Scene, Store, ingest
from gevlm.annotate.candidates import CandidateObjects
from gevlm.annotate.config import RECIPES
from gevlm.annotate.frame_selection import FrameSelector, SkippedFrames
from gevlm.annotate.pipeline.inputs import SceneChunk
from gevlm.annotate.pipeline.steps import prepare_chunk
from gevlm.annotate.records import RejectionReason
from gevlm.annotate.visual_prompt import marks
from gevlm.annotate.visual_prompt.resizing import resize_bilinear, resize_supersampled
from gevlm.annotate.vlm import legacy_cache_key
from gevlm.captures.capture import Capture
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.geometry.cameras import make_camera_pose, make_level_rotation
from gevlm.geometry.meshes import rasterize_mesh
from gevlm.readers.scannet.sens import SensFrames, encode_frame, write_sens
from tests.support.reference_annotation import compute_brute_force_pose_distances

SCENE_ID = "generated-00000"
DEFAULT_RECIPE, PAPER_RECIPE = RECIPES["default"], RECIPES["paper"]
COLOR_BLOCK, DEPTH_BLOCK = 0, 1  # indices into an encoded frame


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    ingest.generate_rooms(directory / "store", rooms=2, export=directory)
    return directory


@pytest.fixture
def chunk(export_directory, tmp_path):
    """A generated room in ScanNet's format, in files that the test may modify."""
    shutil.copytree(export_directory / "scans" / SCENE_ID, tmp_path / "scans" / SCENE_ID)
    ingest.import_scannet(tmp_path, tmp_path / "store")
    store = Store(tmp_path / "store")
    examples = Store(export_directory / "store").read_examples("generated/train")
    return SceneChunk(capture=store.read_captures(store.read_scenes())[SCENE_ID], examples=examples)


def render_chunk(chunk, recipe=DEFAULT_RECIPE):
    return prepare_chunk(chunk, recipe, render_frames=True)


def get_frame_numbers(prepared_chunk):
    return [task.result.frame_number for task in prepared_chunk.tasks]


def rewrite_recording(chunk, modify):
    """Call `modify(poses, encoded_frames)`, which edits them in place, and overwrite the `.sens` file."""
    frames = chunk.capture.open_frames()
    poses, encoded_frames = frames.poses.copy(), [list(encode_frame(frames, index)) for index in frames.frame_numbers]
    modify(poses, encoded_frames)
    write_sens(chunk.capture.recording, (frames.color_camera, frames.depth_camera), poses, encoded_frames)


def remove_depth(poses, encoded_frames):
    for encoded_frame in encoded_frames:
        encoded_frame[DEPTH_BLOCK] = b""


def test_paper_recipe_selects_the_same_frame_as_brute_force(chunk):
    rng = np.random.default_rng(0)
    examples = [
        replace(example, camera_pose=replace(example.camera_pose, position=rng.normal(0, 1.5, 3)))
        for example in chunk.examples
    ]
    points, poses = chunk.capture.load_object_points().points, np.linalg.inv(chunk.capture.open_frames().poses)[:, :3]
    query_poses = [make_camera_pose(example.known_pose.position, example.known_pose.rotation) for example in examples]
    expected = [compute_brute_force_pose_distances(points, poses, query_pose).argmin() for query_pose in query_poses]
    assert get_frame_numbers(render_chunk(replace(chunk, examples=examples), PAPER_RECIPE)) == expected


@pytest.mark.parametrize("has_depth", [True, False])
def test_anchors_lie_on_their_objects(chunk, has_depth):
    if not has_depth:
        rewrite_recording(chunk, remove_depth)
    capture, candidates = chunk.capture, CandidateObjects(chunk.capture.scene, None, DEFAULT_RECIPE)
    frames, mesh = capture.open_frames(), capture.load_object_points().mesh
    selector = FrameSelector(frames, capture, candidates, DEFAULT_RECIPE, SkippedFrames(scene_id=SCENE_ID))
    is_on_object = []
    for index in range(0, len(frames.poses), 3):
        face_indices = rasterize_mesh(mesh, np.linalg.inv(frames.poses[index])[:3], frames.color_camera).face_indices
        segmentation = face_indices // (len(mesh.faces) // len(candidates.scene))
        layout = selector.compute_layout(index)
        is_on_object += [
            segmentation[int(mark.anchor[1]), int(mark.anchor[0])] == mark.tag_number
            for mark in layout.marks
            if mark.tag_number in layout.target_tags
        ]
    assert len(is_on_object) > 40
    assert np.mean(is_on_object) > 0.9


def test_frames_with_occluded_target_are_skipped_except_in_paper_recipe():
    boxes = [("box", 3, 0, 0.8, 0.5), ("wardrobe", 1.5, 0, 1, 1.6), ("box", 1.5, 0, 1, 0.2)]
    rows = [
        {"label": label, "x": x, "y": y, "z": z} | dict.fromkeys(("size_x", "size_y", "size_z"), size)
        for label, x, y, z, size in boxes
    ]
    capture = Capture(Scene.from_rows(rows), camera_stations=np.array([[-1, 0, 1.5, 0], [3, -2.5, 1.5, np.pi / 2]]))
    camera_pose = Pose(rotation=make_level_rotation(0), position=np.array([-1, 0, 1.5]))
    examples = [Example(target, "room", "a box", target, "box", camera_pose=camera_pose) for target in ("0", "2")]
    chunk = SceneChunk(capture=capture, examples=examples)
    assert get_frame_numbers(render_chunk(chunk, PAPER_RECIPE)) == [0, 0]
    behind_wardrobe, inside_wardrobe = render_chunk(chunk).tasks
    assert behind_wardrobe.result.frame_number == 8
    assert inside_wardrobe.result.rejection_reason == RejectionReason.TARGET_OCCLUDED
    pixels = np.asarray(Image.open(io.BytesIO(behind_wardrobe.marked_frame.jpeg)), int)
    assert (pixels[..., 0] - pixels[..., 1] > 120).sum() > 100  # the tags are red


def test_near_duplicates_of_an_occluded_view_are_not_decoded(chunk, monkeypatch):
    examples = [replace(chunk.examples[0], target=str(object_id)) for object_id in chunk.capture.scene.ids]
    chunk = replace(chunk, examples=examples)
    original_numbers = get_frame_numbers(render_chunk(chunk))
    frames, copy_count = chunk.capture.open_frames(), 3
    encoded_frames = [encode_frame(frames, index) for index in frames.frame_numbers]
    cameras, poses = (frames.color_camera, frames.depth_camera), np.tile(frames.poses, (copy_count, 1, 1))
    write_sens(chunk.capture.recording, cameras, poses, encoded_frames * copy_count)

    decoded_indices, read_depth = set(), SensFrames.read_depth
    monkeypatch.setattr(
        SensFrames, "read_depth", lambda self, index: decoded_indices.add(index) or read_depth(self, index)
    )
    assert get_frame_numbers(render_chunk(chunk)) == original_numbers
    assert decoded_indices > set(original_numbers) - {None}  # some views were occluded
    assert max(decoded_indices) < len(encoded_frames)


@pytest.mark.parametrize("defect", ["invalid pose", "empty depth", "corrupt depth", "corrupt color"])
def test_unusable_frame_is_counted_and_replaced_by_the_next_nearest(chunk, defect):
    original_numbers = get_frame_numbers(render_chunk(chunk, PAPER_RECIPE))
    bad_number = original_numbers[0]

    def corrupt_frame(poses, encoded_frames):
        encoded_frame = encoded_frames[bad_number]
        if defect == "invalid pose":
            poses[bad_number] = -np.inf
        elif defect == "empty depth":
            encoded_frame[DEPTH_BLOCK] = zlib.compress(bytes(2 * 160 * 120))
        else:
            block_index = DEPTH_BLOCK if defect == "corrupt depth" else COLOR_BLOCK
            encoded_frame[block_index] = bytes(20) + encoded_frame[block_index][20:]

    rewrite_recording(chunk, corrupt_frame)
    prepared = render_chunk(chunk, PAPER_RECIPE)
    frame_numbers, skipped = get_frame_numbers(prepared), prepared.skipped_frames
    assert None not in frame_numbers and bad_number not in frame_numbers
    assert all(
        original in (number, bad_number) for number, original in zip(frame_numbers, original_numbers, strict=True)
    )
    assert skipped.untracked_count == (defect == "invalid pose")
    assert skipped.empty_depth_frames == ({bad_number} if defect == "empty depth" else set())
    if defect.startswith("corrupt"):
        modality = "depth" if defect == "corrupt depth" else "colo"
        assert f"{SCENE_ID}.sens, frame {bad_number}: unreadable {modality}" in skipped.read_errors[bad_number]


def test_legacy_jpeg_of_a_downscaled_frame_uses_the_bilinear_filter(chunk, monkeypatch):
    monkeypatch.setattr(marks, "MAX_LONG_SIDE", 500)
    chunk = replace(chunk, examples=chunk.examples[:1])
    (task,) = prepare_chunk(chunk, PAPER_RECIPE, render_frames=True, needs_legacy_jpeg=True).tasks
    capture, frame = chunk.capture, task.marked_frame
    frames = capture.open_frames()
    selector = FrameSelector(frames, capture, task.candidates, PAPER_RECIPE, SkippedFrames(scene_id=SCENE_ID))
    expected_image = frames.read_color(frame.frame_number).resize((500, 375), Image.Resampling.BILINEAR)
    marks.draw_marks(expected_image, selector.compute_layout(frame.frame_number).marks)
    assert frame.legacy_jpeg == legacy_cache_key.encode_jpeg(expected_image) != frame.jpeg
    assert render_chunk(chunk, PAPER_RECIPE).tasks[0].marked_frame == replace(frame, legacy_jpeg=b"")


def test_supersampled_image_approximates_the_bilinear_one():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (121, 162, 3), np.uint8))
    image = image.resize((1296, 968), Image.Resampling.BICUBIC)
    supersampled, bilinear = (resize(image, (1024, 765)) for resize in (resize_supersampled, resize_bilinear))
    assert 0 < np.abs(np.asarray(supersampled, int) - np.asarray(bilinear, int)).mean() < 2  # out of 255
    for size in (image.size, (600, 448), (1400, 1046)):
        assert resize_supersampled(image, size) == resize_bilinear(image, size)


def test_truncated_sens_file_is_reported_and_its_complete_frames_are_used(chunk):
    sens_path = chunk.capture.recording
    sens_path.write_bytes(sens_path.read_bytes()[: sens_path.stat().st_size // 2])
    complete_count = len(SensFrames(sens_path).frame_numbers)
    prepared = render_chunk(chunk, PAPER_RECIPE)
    assert max(get_frame_numbers(prepared)) < complete_count < 48
    assert f"{SCENE_ID}.sens, frame {complete_count}: the file is" in prepared.skipped_frames.read_errors[None]


def test_frame_count_in_scan_metadata_is_ignored(chunk):
    expected = get_frame_numbers(render_chunk(chunk))
    chunk.capture.scan.get_file_path(".txt").write_text("numColorFrames = 2\nnumDepthFrames = 9000\n")
    assert get_frame_numbers(render_chunk(chunk)) == expected
    assert max(filter(None, expected)) > 2


def test_segmentation_of_another_mesh_is_rejected(chunk):
    chunk.capture.scan.get_file_path("_vh_clean_2.0.010000.segs.json").write_text(json.dumps({"segIndices": [0, 1]}))
    with pytest.raises(InputError, match=r"segs\.json has 2 vertices but .*_2\.ply has \d+"):
        render_chunk(chunk)


def test_duplicate_proposals_share_one_tag_except_in_paper_recipe(chunk):
    scene = chunk.capture.scene
    count = len(scene)
    proposals = replace(
        scene.select_objects([*range(count)] * 2), ids=tuple(range(2 * count)), scores=np.repeat([0.4, 0.9], count)
    )
    for recipe, first_tag in ((DEFAULT_RECIPE, count), (PAPER_RECIPE, 0)):
        tasks = render_chunk(replace(chunk, proposals=proposals), recipe).tasks
        expected_tags = [first_tag + int(example.target) for example in chunk.examples]
        assert [task.result.target_tag for task in tasks] == expected_tags
        marked_tags = {tag for task in tasks if task.marked_frame for tag in task.marked_frame.marked_tags}
        assert first_tag <= min(marked_tags) < first_tag + count


@given(st.lists(st.tuples(st.floats(0, 1023), st.floats(0, 764)), max_size=60), st.booleans())
def test_labels_stay_inside_the_image_and_never_overlap(pixels, share_one_anchor):
    anchors = {tag: np.array(pixels[0] if share_one_anchor else pixel) for tag, pixel in enumerate(pixels)}
    boxes = [mark.label_box for mark in marks.layout_marks(anchors, anchors, (1024, 765))]
    assert len(boxes) == len(pixels)
    assert all(left >= 0 and top >= 0 and right <= 1024 and bottom <= 765 for left, top, right, bottom in boxes)
    for (left, top, right, bottom), (other_left, other_top, other_right, other_bottom) in combinations(boxes, 2):
        assert right <= other_left or other_right <= left or bottom <= other_top or other_bottom <= top


def test_real_frames_mark_their_visible_objects(real_data_directory, tmp_path):
    ingest.import_scannet(real_data_directory / "scannet/scans/scene0000_00", tmp_path)
    capture = Store(tmp_path).read_captures(Store(tmp_path).read_scenes())["scene0000_00"]
    examples = [Example(target, "scene0000_00", "it", target, "it") for target in ("15", "14")]
    tv_frame, bin_frame = (
        task.marked_frame for task in render_chunk(SceneChunk(capture=capture, examples=examples)).tasks
    )
    assert (tv_frame.frame_number, bin_frame.frame_number, tv_frame.size) == (102, 11, (1024, 765))
    assert {32, 34, 56} < tv_frame.marked_tags  # the couch, the coffee table and the shelf
    assert tv_frame.marked_tags & bin_frame.marked_tags == {9}  # the floor
