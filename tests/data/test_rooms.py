"""`Scene.rooms` follows the objects through every transformation."""

import random
from dataclasses import replace

import numpy as np
import pytest

from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.score_filter import drop_low_scores
from gevlm.synthetic.detector_noise import LabelConfusionModel, simulate_proposals
from gevlm.training_data.augmentation import mirror_scene, randomize_domain, simulate_user_table


@pytest.fixture
def scene(office_scene):
    return replace(office_scene, rooms=tuple(f"room {object_id}" for object_id in office_scene.ids))


def test_rooms_change_the_cache_key_but_not_the_digest(office_scene, scene):
    scenes = [office_scene, scene, replace(scene, rooms=scene.rooms[::-1])]
    assert {item.digest().hex() for item in scenes} == {
        "c10097be826b076c098b95840577b20f42765d17fdd66c78563c57eff82ae6ee"
    }
    assert len({item.compute_cache_key() for item in scenes}) == 3


def test_cache_key_without_rooms_is_stable(office_scene):
    """Evaluation derives report names from it."""
    assert office_scene.compute_cache_key().hex() == "93c20c679e10b0b50df99d4be03035500fac1f9e7a8c9ca5d84e92f9347e6c2f"


@pytest.mark.parametrize(
    "transform",
    [
        lambda scene, rng: scene.select_objects([9, 2, 4]),
        lambda scene, rng: merge_duplicate_boxes(scene.select_objects([9, 2, 4])).scene,
        lambda scene, rng: drop_low_scores(replace(scene, scores=np.linspace(0, 0.1, len(scene)))),
        lambda scene, rng: mirror_scene(scene),
        randomize_domain,
        simulate_user_table,
    ],
)
def test_transformation_keeps_the_room_of_each_object(office_scene, scene, transform):
    for seed in range(20):
        result = transform(scene, random.Random(seed))
        assert result.rooms == tuple(f"room {object_id}" for object_id in result.ids)
        assert transform(office_scene, random.Random(seed)).rooms is None


def test_merged_box_has_the_room_of_its_highest_scored_duplicate_with_one(office_scene):
    scene = replace(
        office_scene.select_objects([4, 4, 4, 5]),
        ids=(0, 1, 2, 3),
        scores=np.array([0.2, 0.9, 0.5, 0.1]),
        rooms=("hall", None, "study", None),
    )
    assert merge_duplicate_boxes(scene).scene.rooms == ("study", None)


def test_simulated_proposals_have_the_room_of_their_source_box(office_scene, scene):
    confusion_model = LabelConfusionModel([scene])
    proposals, proposals_without_rooms = (
        simulate_proposals(source, confusion_model, random.Random(0)) for source in (scene, office_scene)
    )
    assert (proposals_without_rooms.digest(), proposals_without_rooms.rooms) == (proposals.digest(), None)
    index_pairs = np.argwhere(np.isclose(proposals.centers[:, None], scene.centers).all(axis=2))
    assert len(index_pairs) > 0
    assert all(proposals.rooms[index] == scene.rooms[source_index] for index, source_index in index_pairs)
