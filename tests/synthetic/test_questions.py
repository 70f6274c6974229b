import json
import math
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gevlm import InputError, Store, ingest
from gevlm.data.evidence import SUMMARY_FEATURE_COUNT, Evidence
from gevlm.data.situation import SIDES, SpeakerPose, split_situation
from gevlm.data.spatial_relations import SpatialRelations
from gevlm.readers.scannet.metadata import Scan
from gevlm.synthetic.multi_target import generate_multi_target_examples
from gevlm.synthetic.questions import QuestionGenerator, sample_situation
from gevlm.synthetic.rooms import generate_room
from gevlm.text.answers import NUMBER_WORDS
from gevlm.text.labels import pluralize_noun


@given(st.integers(0, 10_000))
def test_generated_counts_and_plural_targets_match_the_labels(seed):
    rng = random.Random(seed)
    scene = generate_room(rng)

    def find_object_ids(plural_noun):
        plurals = map(pluralize_noun, scene.labels)
        return [str(index) for index, plural in enumerate(plurals) if f" {plural}".endswith(f" {plural_noun}")]

    for example in generate_multi_target_examples(scene, 12, rng):
        assert example.subsets[0][:2] == ("zt", "st", "mt")[min(len(example.targets), 2)]
        if (match := re.fullmatch(r"(?:all )?the (\w+s)\.?", example.text)) and example.subsets[0] in ("mt", "zt_wo_d"):
            assert list(example.targets) == find_object_ids(match[1])
    relations = SpatialRelations(scene)
    generator = QuestionGenerator(relations, sample_situation(relations, rng) if seed % 2 else None, rng)
    for sample in filter(None, (generator.sample_question() for _ in range(40))):
        assert sample.evidence.compute_summary_features().shape == (SUMMARY_FEATURE_COUNT,)
        if match := re.fullmatch(r"how many (\w+) are (?:there )?in the room\?", sample.question):
            assert sample.answer == NUMBER_WORDS[len(find_object_ids(match[1]))]


def test_first_neighbor_is_the_supporting_object(office_scene):
    neighbor, _ = Evidence(SpatialRelations(office_scene), (office_scene.labels.index("lamp"),)).find_neighbors()
    assert (neighbor.relation, office_scene.labels[neighbor.object_index]) == ("on", "desk")


@pytest.mark.parametrize(
    ("left_turn_degrees", "expected_side"), [(0, "ahead"), (90, "right"), (180, "behind"), (270, "left")]
)
def test_side_of_an_object_follows_the_heading(office_scene, left_turn_degrees, expected_side):
    window_index = office_scene.labels.index("window")
    x, y, _ = office_scene.room_frame.centers[window_index]
    heading = math.atan2(y, x) + math.radians(left_turn_degrees)
    speaker_pose = SpeakerPose.from_situation(SpatialRelations(office_scene), None, heading)
    assert SIDES[speaker_pose.side_indices[window_index]] == expected_side


@pytest.mark.parametrize(
    ("text", "expected_situation"),
    [
        ("I am on the bed. What is behind me?", "I am on the bed."),
        ("I am lost.", None),
        ("Where is it? Tell me.", None),
    ],
)
def test_split_situation_separates_a_leading_first_person_sentence(text, expected_situation):
    assert split_situation(text)[0] == expected_situation


@pytest.fixture
def import_examples(tmp_path, office_scene):
    """Return a function that imports JSON content as a dataset of the office scene, and returns its examples."""
    store = Store(tmp_path / "store", create=True)
    store.put_scenes("annotated", "test", [office_scene])
    axis_alignment = np.array([[0, -1, 0, 5], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])  # a yaw of 90 degrees
    store.put_scans("test", [Scan("office", "", "val", axis_alignment)])

    def import_json(dataset_name, content, file_name="rows.json"):
        (tmp_path / file_name).write_text(json.dumps(content))
        ingest.import_dataset(dataset_name, tmp_path / file_name, store.location, "val")
        return store.read_examples(f"{dataset_name}/val")

    return import_json


def test_multi3drefer_rows_have_any_number_of_targets(import_examples):
    row = {"scene_id": "office", "ann_id": 0, "description": "chairs", "object_ids": [5, 6], "eval_type": "mt"}
    zero_target_row = row | {"ann_id": 1, "object_ids": [], "eval_type": "zt_w_d"}
    multi_target, zero_target = import_examples("multi3drefer", [row, zero_target_row])
    assert (multi_target.targets, multi_target.subsets) == (("5", "6"), ("mt",))
    assert (zero_target.targets, zero_target.task) == ((), "find")
    for overrides, message in (({"object_ids": [5, 77]}, "has no object 77"), ({"eval_type": "zt_w_d"}, "eval_type")):
        with pytest.raises(InputError, match=f"row 1: .*{message}"):
            import_examples("multi3drefer", [row | overrides])


def test_3dllm_import_strips_chat_markers(import_examples):
    question = "### human: I am on a chair. What is on the desk? ### assistant:"
    (example,) = import_examples("3dllm", [{"scene_id": "office", "question": question, "answers": ["lamp,"]}])
    assert example.situations == ("I am on a chair.",)
    assert (example.text, example.answers) == ("What is on the desk?", ("lamp",))


def test_sqa3d_speaker_faces_quaternion_negative_x_in_the_aligned_frame(import_examples, tmp_path, office_scene):
    row = {"scene_id": "office", "question_id": 7, "situation": "I sit.", "alternative_situation": ["I rest."]}
    questions = {"questions": [row | {"question": "Is it?"}]}
    annotation = {
        "question_id": 7,
        "answers": [{"answer": "left"}],
        "position": {"x": 1, "y": 0, "z": 0},
        "rotation": {"_x": 0, "_y": 0, "_z": 0, "_w": 1},
    }
    with pytest.raises(InputError, match=r"v1_sqa_annotations\.json: no such file"):
        import_examples("sqa3d", questions, "v1_questions.json")
    (tmp_path / "v1_sqa_annotations.json").write_text(json.dumps({"annotations": [annotation]}))
    (example,) = import_examples("sqa3d", questions, "v1_questions.json")
    assert example.speaker_pose.heading == pytest.approx(-math.pi / 2)
    assert (example.subsets, example.situations) == (("is",), ("I sit.", "I rest."))
    expected_position = office_scene.room_frame.origin[:2] + np.array([0, 1])
    np.testing.assert_allclose(example.known_pose.position[:2], expected_position, atol=1e-6)
