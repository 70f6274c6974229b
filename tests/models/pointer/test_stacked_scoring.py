"""The GPU's inference path, run on the CPU, equals the path that caches encoded scenes."""

import random
from dataclasses import replace
from unittest.mock import Mock

import pytest

from gevlm import Grounder, Query
from gevlm.models.pointer import predictor, stacked_scoring
from gevlm.models.pointer.cached_scoring import CachedSceneScorer
from gevlm.synthetic.rooms import generate_room
from tests.support.helpers import assert_same_answer
from tests.support.scene_joining import pad_with_scenes


@pytest.fixture
def stacking_grounder(model_bundle, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(predictor, "_STACKING_DEVICE_TYPES", {"cpu"})
        return Grounder(model_bundle)


def test_stacked_answers_equal_those_from_cached_scenes(
    stacking_grounder, grounder, model_bundle, office_scene, monkeypatch
):
    monkeypatch.setattr(stacked_scoring, "_MAX_PACK_TOKENS", 12)
    monkeypatch.setattr(stacked_scoring, "_MAX_BATCH_PACKS", 4)
    forward = Mock(wraps=model_bundle.model.forward)
    monkeypatch.setattr(model_bundle.model, "forward", forward)
    distinct_scenes = [office_scene, generate_room(random.Random(0)), office_scene.select_objects([3])]
    poses = [{}, {"heading": 90}, {"position": (1, 1)}, {"heading": 0, "position": (2, 1)}]
    scenes = [replace(distinct_scenes[index % 3]) for index in range(12)]
    queries = [Query(text=f"the chair near desk {index}", **poses[index % 4]) for index in range(12)]

    answers = stacking_grounder.ground_each(scenes, queries)

    assert 1 < forward.call_count <= 3
    assert stacking_grounder.scene_cache.miss_count == len(distinct_scenes)
    for answer, expected in zip(answers, grounder.ground_each(scenes, queries), strict=True):
        assert_same_answer(answer.model_dump(), expected.model_dump())


def test_stacked_tiles_equal_unscreened_tiles(stacking_grounder, grounder, monkeypatch):
    rng = random.Random(0)
    scene = pad_with_scenes(generate_room(rng), lambda: generate_room(rng), 170, gap=0)
    monkeypatch.setattr(CachedSceneScorer, "build_screener", None)
    answer, expected = (instance.ground(scene, "the red one") for instance in (stacking_grounder, grounder))
    assert_same_answer(answer.model_dump(), expected.model_dump())


def test_padded_headings_may_outnumber_padded_queries(stacking_grounder, grounder, office_scene):
    queries = [Query(text="the chair", heading=20 * index) for index in range(13)]  # 20 queries and 24 headings
    answers, expected = (instance.ground_many(office_scene, queries) for instance in (stacking_grounder, grounder))
    for answer, expected_answer in zip(answers, expected, strict=True):
        assert_same_answer(answer.model_dump(), expected_answer.model_dump())
