"""The geometric annotator."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gevlm import Scene, Store, ingest
from gevlm.annotate.config import RECIPES
from gevlm.annotate.pipeline.inputs import SceneChunk
from gevlm.annotate.pipeline.steps import prepare_chunk, run_task
from gevlm.annotate.records import RejectionReason
from gevlm.annotate.rule_based.annotator import RuleBasedAnnotator
from gevlm.captures.capture import Capture
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.geometry.cameras import make_level_rotation
from gevlm.text.object_tags import TAG_PATTERN, parse_tag_numbers

COLUMNS = ("label", "x", "y", "z", "size_x", "size_y", "size_z")
BOXES = [
    ("desk", 0, 2, 0.4, 1.4, 0.7, 0.8),
    ("desk", 4, 2, 0.4, 1.4, 0.7, 0.8),
    ("office chair", 0, 1.3, 0.5, 0.6, 0.6, 1),
    ("lamp", 0.3, 2, 1, 0.2, 0.2, 0.4),
    ("lamp", 4.3, 2, 1, 0.2, 0.2, 0.4),
    ("trash can", -1, 2, 0.2, 0.3, 0.3, 0.4),
    ("trash can", 1, 2, 0.2, 0.3, 0.3, 0.4),
    ("office chair", 0.8, 1.2, 0.5, 0.6, 0.6, 1),
    ("door", 6, -2, 1, 0.9, 0.1, 2),
]
SCENE = Scene.from_rows([dict(zip(COLUMNS, box, strict=True)) for box in BOXES])


def annotate_example(example, scene=SCENE):
    chunk, recipe = SceneChunk(capture=Capture(scene), examples=[example]), RECIPES["default"]
    (task,) = prepare_chunk(chunk, recipe, render_frames=False).tasks
    return asyncio.run(run_task(task, RuleBasedAnnotator(), recipe, rating_fraction=1))


@pytest.mark.parametrize(
    ("expected_text", "heading"),
    [
        ("The chair <OBJ002> at the computer desk <OBJ000>", None),
        ("a desk <OBJ001>. the desk <OBJ001> has a lamp <OBJ004> on it", None),
        ("a desk <OBJ000>. it is to the right of the bin <OBJ005>", np.pi / 2),
        ("a desk <OBJ000>. it is to the right of the bin <OBJ006>", -np.pi / 2),
        ("a desk <OBJ000>. there is a wastebasket <OBJ006> to its right.", np.pi / 2),
        ("the light brown chair <OBJ007> next to another chair <OBJ002>", None),
        ("the chair <OBJ002>, of the two chairs, farthest from the door <OBJ008>", None),
        ("the lamp <OBJ003> beside the piano", None),
        ("a workbench thing, the table <OBJ001> by the bed", None),
    ],
)
def test_mentions_are_linked_by_label_viewpoint_and_relation(expected_text, heading):
    camera_pose = Pose(rotation=None if heading is None else make_level_rotation(heading))
    text, target = TAG_PATTERN.sub("", expected_text), str(parse_tag_numbers(expected_text)[0])
    result = annotate_example(Example("key", "room", text, target, "it", camera_pose=camera_pose))
    assert (result.tagged_text, result.rejection_reason) == (expected_text, None)


@pytest.mark.parametrize(
    ("text", "expected_reason"),
    [
        ("the desk beside the trash can", RejectionReason.NAN),  # there is one on each side
        ("the big one", RejectionReason.NAN),
        ("facing the door, the desk on the right", RejectionReason.WRONG_FIRST_ID),
        ("the desk <OBJ001>", RejectionReason.ALREADY_TAGGED),
    ],
)
def test_ambiguous_or_invalid_description_is_rejected(text, expected_reason):
    assert annotate_example(Example("key", "room", text, "0", "desk")).rejection_reason == expected_reason


@given(st.lists(st.from_regex("the|desk|lamp|chairs|between|and|not|on|it|of|left|[.,İß]", fullmatch=True), min_size=1))
def test_description_text_is_never_altered(words):
    result = annotate_example(Example("key", "room", " ".join(words), "0", "desk"))
    assert result.rejection_reason in (None, RejectionReason.NAN, RejectionReason.WRONG_FIRST_ID)


def test_dataset_landmarks_are_ignored_and_string_ids_are_supported():
    scene = replace(SCENE, ids=tuple(f"id-{index}" for index in range(len(SCENE))))
    result = annotate_example(Example("key", "room", "the lamp on the desk", "id-4", "lamp", ("id-8",)), scene)
    assert (result.tagged_text, result.landmarks) == ("the lamp <OBJ004> on the desk <OBJ001>", ("id-1",))


def test_landmarks_match_sr3d_anchors(real_data_directory, tmp_path):
    ingest.import_objects(real_data_directory / "objects/annotated.parquet", tmp_path)
    ingest.import_dataset("sr3d", real_data_directory / "referit3d/sr3d_test.csv", tmp_path, "test")
    scenes, examples = Store(tmp_path).read_scenes(), Store(tmp_path).read_examples("sr3d/test")[::40]
    is_correct = [
        set(result.landmarks) == set(example.landmarks)
        for example in examples
        if (result := annotate_example(example, scenes[example.scene_id])).is_kept
    ]
    assert len(is_correct) > 0.85 * len(examples)
    assert np.mean(is_correct) > 0.95
