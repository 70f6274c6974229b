"""Inference with cached scenes and cross-scene batching equals a single uncached forward pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gevlm import Grounder, Query, Store
from gevlm.data.coordinate_frame import FileFrame
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.scene import ObjectFeatures
from gevlm.models.lora import merge_lora_weights
from gevlm.models.pointer.inputs import build_pointer_inputs
from gevlm.models.pointer.utterance import Utterance
from tests.support.helpers import assert_same_answer, transform_scene

TEXTS = ["the chair on the left", "a lamp", "the couch that is far from the door"]
HEADINGS = [None, 1.0, None]


@pytest.fixture(scope="module")
def scenes(store_directory, office_scene):
    generated_scenes = list(Store(store_directory).read_scenes().values())[:2]
    return [office_scene, *generated_scenes, office_scene.select_objects([3])]


@pytest.fixture
def create_grounders(model_bundle, create_model):
    """A function from config fields to two grounders of one model: with a scene cache, and without."""

    def create(**config_fields):
        model = merge_lora_weights(create_model(**config_fields))
        metadata = model_bundle.metadata.model_copy(update={"model": model.config})
        bundle = model_bundle._replace(model=model, metadata=metadata)
        return Grounder(bundle), Grounder(bundle, cache_mb=0)

    return create


@torch.no_grad()
def test_pointer_scores_from_cached_scenes_equal_forward_pass(model_bundle, scenes):
    model = model_bundle.model
    utterances = [Utterance(text=text, heading=heading) for text, heading in zip(TEXTS, HEADINGS, strict=True)]
    batch = [
        build_pointer_inputs(merge_duplicate_boxes(scene), utterances[index % 3 :], model_bundle.tokenizer).to(
            model.device
        )
        for index, scene in enumerate(scenes)
    ]
    outputs = model.score_queries([(model.encode_scene(inputs.scene), inputs.queries) for inputs in batch])
    for inputs, output in zip(batch, outputs, strict=True):
        assert_close(vars(output), vars(model(inputs).grounding), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("architecture", "prefix_count"), [("pointer", 4), ("object_token", 12)])
def test_mixed_batch_equals_single_queries_and_encodes_each_prefix_once(
    create_grounders, scenes, architecture, prefix_count
):
    cached, uncached = create_grounders(architecture=architecture)
    query_scenes = [replace(scenes[index % 4]) for index in range(50)]  # equal content, distinct objects
    queries = [Query(text=f"chair {index}", heading=[None, 0, 90][index % 3]) for index in range(50)]
    answers = cached.ground_each(query_scenes, queries)
    for index in range(0, 50, 7):
        for grounder in (cached, uncached):
            (answer,) = grounder.ground_many(query_scenes[index], [queries[index]])
            assert_same_answer(answer.model_dump(), answers[index].model_dump())
    assert (cached.scene_cache.miss_count, uncached.scene_cache.miss_count) == (prefix_count, 8)


def test_any_change_to_scene_misses_cache(create_grounders, office_scene):
    cached, uncached = create_grounders(feature_kind="test", feature_dim=4)
    changes = [
        {},
        {"labels": office_scene.labels[::-1]},
        {"ids": office_scene.ids[::-1]},
        {"ids": tuple(map(str, office_scene.ids))},
        {"colors": office_scene.colors[::-1]},
        {"file_frame": FileFrame("mm")},
        {"yaws": office_scene.yaws + 1},
        {"features": ObjectFeatures("test", np.eye(15, 4, 0, np.float32))},
        {"features": ObjectFeatures("test", np.eye(15, 4, 1, np.float32))},
    ]
    for change in changes:
        scene = replace(office_scene, **change)
        assert cached.ground(scene, "the chair") == uncached.ground(scene, "the chair")
    assert cached.scene_cache.miss_count == len(changes)


def test_cache_respects_size_limit_and_evicts_least_recently_used(model_bundle, office_scene):
    grounder = Grounder(model_bundle, cache_mb=2)
    for offset_meters in range(1, 20):
        grounder.ground(office_scene, "the chair")
        grounder.ground(transform_scene(office_scene, shift=(offset_meters, 0, 0)), "the chair")
    assert grounder.scene_cache.miss_count == 20
    assert 1e6 < grounder.scene_cache.size_bytes <= 2e6
