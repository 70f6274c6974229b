import pickle
from dataclasses import asdict, replace
from unittest.mock import Mock

import numpy as np
import pytest

from gevlm import Store
from gevlm.data.example import MODEL_LABELED_SUBSET, USER_TEXT_SUBSET, Example
from gevlm.data.pose import UNKNOWN_POSE, Pose
from gevlm.geometry.cameras import make_level_rotation
from gevlm.models.pointer import dataset as dataset_module
from gevlm.models.pointer.dataset import PointerDataset
from gevlm.models.pointer.inputs import Cardinality
from gevlm.text.landmarks import LandmarkFinder
from gevlm.training_data.corpus import load_corpus

PACK_TOKENS = 384
# Longer than a noun phrase, which the sampler would extend with relations that hold from the camera's heading.
DESCRIPTION = "this is the big one that you would notice first"
QUESTION, CAPTION = "what is it made of?", "a plain wooden thing"


@pytest.fixture(scope="module")
def corpus(store_directory):
    return load_corpus(Store(store_directory))


def build_dataset(corpus, tokenizer, examples):
    """Return a dataset of `examples`, which must share a scene, and of no other scene."""
    scene_id = examples[0].scene_id
    corpus = replace(
        corpus, datasets={"custom/train": examples}, candidate_scenes={scene_id: corpus.candidate_scenes[scene_id]}
    )
    return PointerDataset(corpus, tokenizer, pack_tokens=PACK_TOKENS, seed=0)


def build_examples(corpus, **poses):
    """Return one example of each task that can have a recorded camera."""
    source = corpus.datasets["generated/train"][0]
    common_fields = {"key": "0", "scene_id": source.scene_id, **poses}
    return [
        Example(text=DESCRIPTION, target=source.target, **common_fields),
        Example(text=DESCRIPTION, target=source.target, landmarks=(), **common_fields),
        Example(text=DESCRIPTION, task="find", targets=(source.target,), **common_fields),
        Example(text=CAPTION, task="caption", target=source.target, **common_fields),
        Example(text=QUESTION, task="answer", targets=(source.target,), answers=("wood",), **common_fields),
    ]


def decode_texts(pack, tokenizer):
    generation_tokens = [] if pack.inputs.generation is None else pack.inputs.generation.tokens
    return tokenizer.decode([int(token) for token in (*pack.inputs.queries.tokens, *generation_tokens) if token >= 0])


@pytest.mark.parametrize("example_index", range(3))
def test_speaker_pose_of_every_grounding_example_reaches_the_model(corpus, tokenizer, example_index):
    pose = Pose(rotation=make_level_rotation(1.0), position=np.array([1.0, 2.0]))
    example = build_examples(corpus, speaker_pose=pose)[example_index]
    dataset, tokens = build_dataset(corpus, tokenizer, [example]), tokenizer.encode(DESCRIPTION)
    is_pose_given = [
        np.isfinite([heading, *position]).all()
        for queries in (dataset[index].inputs.queries for index in range(8))
        for query_tokens, heading, position in zip(
            np.split(queries.tokens, queries.lengths.cumsum()[:-1]), queries.headings, queries.positions, strict=True
        )
        if query_tokens.tolist() == list(tokens)
    ]
    assert set(is_pose_given) == {True}


@pytest.mark.parametrize(("subsets", "expected"), [((), True), ((MODEL_LABELED_SUBSET,), False)])
def test_only_model_labeled_landmarks_may_be_incomplete(corpus, tokenizer, subsets, expected):
    example = build_examples(corpus, speaker_pose=Pose(rotation=make_level_rotation(1.0)), subsets=subsets)[1]
    dataset, tokens = build_dataset(corpus, tokenizer, [example]), list(tokenizer.encode(DESCRIPTION))
    flags = {
        has_all_landmarks
        for pack in (dataset[index] for index in range(8))
        for query_tokens, has_all_landmarks in zip(
            np.split(pack.inputs.queries.tokens, pack.inputs.queries.lengths.cumsum()[:-1]),
            pack.targets.has_all_landmarks,
            strict=True,
        )
        if query_tokens.tolist() == tokens
    }
    assert flags == {expected}


def test_scenes_without_text_get_zero_target_and_plural_descriptions(corpus, tokenizer):
    dataset = PointerDataset(replace(corpus, datasets={}), tokenizer, pack_tokens=PACK_TOKENS, seed=0)
    packs = [pack for pack in map(dataset.__getitem__, range(20)) if pack.inputs.generation is None]
    assert {cardinality for pack in packs for cardinality in pack.targets.cardinalities} == set(Cardinality)


def test_pack_depends_only_on_seed_and_index(corpus, tokenizer):
    dataset = PointerDataset(corpus, tokenizer, pack_tokens=PACK_TOKENS, seed=3)
    unpickled_dataset = pickle.loads(pickle.dumps(dataset))
    packs = [dataset[index] for index in range(12)]
    for index in (11, 4):
        np.testing.assert_equal(asdict(unpickled_dataset[index]), asdict(packs[index]))
    assert len({pack.inputs.queries.tokens.tobytes() for pack in packs}) == len(packs)
    for pack in packs:
        assert 340 < 1 + len(pack.inputs.scene.centers) + len(pack.inputs.queries.tokens) <= PACK_TOKENS


def test_recorded_camera_changes_view_targets_but_no_input(corpus, tokenizer):
    camera_pose = Pose(rotation=make_level_rotation(2.0), position=np.array([3.0, 2, 1]))
    with_camera, without_camera = (
        build_dataset(corpus, tokenizer, build_examples(corpus, camera_pose=pose))
        for pose in (camera_pose, UNKNOWN_POSE)
    )
    texts, has_changed_view_mask = "", False
    for index in range(14):
        actual, expected = with_camera[index], without_camera[index]
        np.testing.assert_equal(asdict(actual.inputs), asdict(expected.inputs))
        has_changed_view_mask |= not np.array_equal(actual.targets.view_mask, expected.targets.view_mask)
        texts += decode_texts(actual, tokenizer)
    assert has_changed_view_mask
    assert [text for text in (DESCRIPTION, CAPTION, QUESTION) if text not in texts] == []  # both samplers used them


def test_stated_speaker_pose_is_an_input(corpus, tokenizer, monkeypatch):
    monkeypatch.setattr(dataset_module, "MIRROR_PROBABILITY", 0)
    monkeypatch.setattr(dataset_module, "simulate_user_table", lambda scene, _: scene)
    monkeypatch.setattr(dataset_module, "DETECTOR_NOISE_PROBABILITY", 0)
    position = np.array([1.0, 2, 0])
    example = build_examples(corpus, speaker_pose=Pose(rotation=make_level_rotation(2.0), position=position))[0]
    queries = build_dataset(corpus, tokenizer, [replace(example, subsets=(USER_TEXT_SUBSET,))])[4].inputs.queries
    token_lists = [tokens.tolist() for tokens in np.split(queries.tokens, queries.lengths.cumsum()[:-1])]
    row, room_frame = token_lists.index(tokenizer.encode(DESCRIPTION)), corpus.scenes[example.scene_id].room_frame
    assert queries.headings[row] == pytest.approx(2.0 - room_frame.yaw_in_scene, abs=1e-5)
    assert queries.positions[row] == pytest.approx(room_frame.transform_to_room(position)[:2], abs=1e-5)


@pytest.mark.parametrize(("german_count", "is_ever_mirrored"), [(1, True), (4, False)])
def test_unmirrorable_text_appears_only_in_unmirrored_packs(
    corpus, tokenizer, monkeypatch, german_count, is_ever_mirrored
):
    german_text = "der stuhl links vom tisch"
    source = replace(corpus.datasets["generated/train"][0], subsets=(USER_TEXT_SUBSET,))
    texts = [german_text] * german_count + ["the chair on the left"] * (4 - german_count)
    dataset = build_dataset(corpus, tokenizer, [replace(source, text=text) for text in texts])
    mirror_scene = Mock(wraps=dataset_module.mirror_scene)
    monkeypatch.setattr(dataset_module, "mirror_scene", mirror_scene)
    has_german_by_mirroring = {True: [], False: []}
    for index in range(12):
        mirror_scene.reset_mock()
        has_german = german_text in decode_texts(dataset[index], tokenizer)
        has_german_by_mirroring[mirror_scene.called].append(has_german)
    assert any(has_german_by_mirroring[False])
    assert not any(has_german_by_mirroring[True])
    assert bool(has_german_by_mirroring[True]) == is_ever_mirrored


def test_landmark_groups_match_synonyms_and_exclude_the_target_category(office_scene):
    text = "The chair between the sofa and the desks, by a chair"
    assert LandmarkFinder(office_scene.labels).find_landmark_groups(text, 4) == [{11}, {2, 3}]
