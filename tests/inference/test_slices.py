"""`Grounder.between_slices` lets other requests run during a long one, on the same thread."""

import random
from unittest.mock import Mock

import pytest

from gevlm import Grounder
from gevlm.data.subscenes import MAX_OBJECTS_PER_PASS
from gevlm.synthetic.rooms import generate_room
from tests.support.scene_joining import pad_with_scenes

REQUESTS = {
    "ground": lambda grounder, scene: grounder.ground(scene, "something to sit on", top=50),
    "ask": lambda grounder, scene: grounder.ask(scene, "what is on the desk?"),
    "caption": lambda grounder, scene: grounder.caption(scene, scene.ids[-1]),
}


@pytest.fixture(scope="module")
def large_scene():
    rng = random.Random(0)
    return pad_with_scenes(generate_room(rng), lambda: generate_room(rng), 200, gap=0)


@pytest.mark.parametrize("run_request", REQUESTS.values(), ids=REQUESTS)
def test_requests_between_slices_change_no_answer(model_bundle, grounder, office_scene, large_scene, run_request):
    preemptible_grounder, nested_answers = Grounder(model_bundle), []

    def run_nested_request():
        if len(nested_answers) == 8:
            return
        preemptible_grounder.between_slices = None
        nested_answers.append(preemptible_grounder.ground(office_scene, "the chair"))
        preemptible_grounder.between_slices = run_nested_request

    preemptible_grounder.between_slices = run_nested_request
    assert run_request(preemptible_grounder, large_scene) == run_request(grounder, large_scene)
    assert nested_answers
    assert nested_answers == [grounder.ground(office_scene, "the chair")] * len(nested_answers)


def test_object_token_model_ends_a_slice_after_each_batch(create_model, model_bundle, office_scene):
    model = create_model(architecture="object_token")
    metadata = model_bundle.metadata.model_copy(update={"model": model.config})
    grounder = Grounder(model_bundle._replace(model=model, metadata=metadata))
    grounder.between_slices = Mock()
    grounder.ground(office_scene, "the chair")
    assert grounder.between_slices.call_count == 1


def test_slice_encodes_at_most_one_tile(model_bundle, large_scene, monkeypatch):
    grounder, encode_scene = Grounder(model_bundle), model_bundle.model.encode_scene
    tile_sizes_by_slice = [[]]

    def record_tile_size(scene_inputs):
        tile_sizes_by_slice[-1].append(len(scene_inputs.centers))
        return encode_scene(scene_inputs)

    monkeypatch.setattr(model_bundle.model, "encode_scene", record_tile_size)
    grounder.between_slices = lambda: tile_sizes_by_slice.append([])
    grounder.ground(large_scene, "something to sit on")
    assert sum(map(len, tile_sizes_by_slice)) > 1
    for tile_sizes in tile_sizes_by_slice:
        assert len(tile_sizes) <= 1
        assert sum(tile_sizes) <= MAX_OBJECTS_PER_PASS
