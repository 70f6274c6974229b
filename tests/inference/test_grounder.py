import json
import math
import os
import shutil
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gevlm import Grounder, InputError, Query
from gevlm.data.scene import MAX_OBJECTS
from gevlm.inference.grounder import _cast_backbone
from gevlm.models.pointer.inputs import Cardinality
from gevlm.models.serialization import load_model, load_model_weights
from tests.support.helpers import GEVLM_COMMAND, OFFICE_CSV, get_probabilities, run_process, transform_scene

TEXT = "the chair to the left of the desk"


def compute_all_probabilities(grounder, scene, heading=None):
    return get_probabilities(grounder.ground(scene, TEXT, heading, top=len(scene)))


def approximately(probabilities):
    return pytest.approx(probabilities, abs=2e-4)


@pytest.fixture
def create_grounder_with_cardinality(model_bundle):
    """Untrained weights predict an arbitrary cardinality, so this overwrites the classifier to predict a given one."""

    @torch.no_grad()
    def create(cardinality):
        model = deepcopy(model_bundle.model)
        output_layer = model.readout.relation_scorer.cardinality_head.classifier[-1]
        output_layer.weight.zero_()
        output_layer.bias.copy_(20 * torch.eye(3)[cardinality])
        return Grounder(model_bundle._replace(model=model))

    return create


@settings(max_examples=12)
@given(st.floats(-360, 360), st.floats(-6e6, 6e6), st.none() | st.floats(0, 360))
def test_answer_is_invariant_to_rigid_transform_of_scene_and_heading(grounder, office_scene, degrees, offset, heading):
    transformed = transform_scene(office_scene, math.radians(degrees), (offset, -offset / 3, 30))
    rotated_heading = None if heading is None else heading + degrees
    expected = compute_all_probabilities(grounder, office_scene, heading)
    assert compute_all_probabilities(grounder, transformed, rotated_heading) == approximately(expected)


@pytest.mark.parametrize(("heading", "rotated_heading"), [(None, None), (20, 110)])
def test_answer_is_invariant_to_quarter_turn_expressed_by_swapped_sizes(
    grounder, office_scene, heading, rotated_heading
):
    rotated = transform_scene(office_scene, math.pi / 2)
    rotated = replace(rotated, yaws=office_scene.yaws, sizes=office_scene.sizes[:, [1, 0, 2]])
    expected = compute_all_probabilities(grounder, office_scene, heading)
    assert compute_all_probabilities(grounder, rotated, rotated_heading) == approximately(expected)


@settings(max_examples=8)
@given(st.permutations(range(15)))
def test_answer_is_invariant_to_object_order_and_ids(grounder, office_scene, order):
    shuffled = replace(office_scene.select_objects(order), ids=tuple(range(15)))
    probabilities = compute_all_probabilities(grounder, shuffled, 40)
    by_original_id = {office_scene.ids[order[index]]: probability for index, probability in probabilities.items()}
    assert by_original_id == approximately(compute_all_probabilities(grounder, office_scene, 40))


def test_heading_changes_answer_without_affecting_later_queries(grounder, office_scene):
    first, opposite, repeated = (
        compute_all_probabilities(grounder, office_scene, heading) for heading in (90, 270, 90)
    )
    assert first == repeated
    assert first != pytest.approx(opposite, abs=1e-3)


def test_duplicate_boxes_do_not_change_answer(grounder, office_scene):
    duplicated = replace(office_scene.select_objects([*range(15)] * 2), ids=tuple(range(1, 31)))
    expected = compute_all_probabilities(grounder, office_scene)
    assert compute_all_probabilities(grounder, duplicated) == approximately(expected)


def test_batched_queries_equal_single_queries(grounder, office_scene):
    queries = [Query(text=f"{TEXT} number {index} " * 4, heading=index if index % 3 else None) for index in range(40)]
    answers = grounder.ground_many(office_scene, queries, top=15)
    for index in (0, 22, 39):
        expected = grounder.ground(office_scene, queries[index].text, queries[index].heading, top=15)
        assert get_probabilities(answers[index]) == approximately(get_probabilities(expected))


def test_every_object_of_maximum_size_scene_is_ranked(create_grounder_with_cardinality, office_scene):
    indices = np.arange(MAX_OBJECTS)
    scene = office_scene.select_objects(indices % 15)
    scene = replace(scene, ids=tuple(indices.tolist()), centers=scene.centers + np.outer(indices // 15, [6, 0, 0]))
    probabilities = compute_all_probabilities(create_grounder_with_cardinality(Cardinality.ONE), scene, 30)
    assert len(probabilities) == MAX_OBJECTS
    assert sum(probabilities.values()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("cardinality", "status", "matches", "probability"),
    [(Cardinality.ONE, "found", [2], 1.0), (Cardinality.NONE, "none", [], 0.0)],
)
def test_single_flat_object_is_matched_only_if_model_predicts_one_target(
    create_grounder_with_cardinality, office_scene, cardinality, status, matches, probability
):
    scene = replace(office_scene.select_objects([1]), sizes=np.array([[0, 1.0, 1.0]]))
    answer = create_grounder_with_cardinality(cardinality).ground(scene, TEXT, 10)
    assert (answer.status, answer.matches, answer.landmarks) == (status, matches, [])
    assert get_probabilities(answer) == {2: probability}


def test_saved_model_gives_identical_answer_offline(grounder, model_directory, office_scene):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(model_directory / "no-cache")}
    process = run_process(*GEVLM_COMMAND, "ground", model_directory, OFFICE_CSV, TEXT, "--json", env=environment)
    assert json.loads(process.stdout) == grounder.ground(office_scene, TEXT).model_dump(mode="json")


@pytest.mark.parametrize(
    ("text", "heading", "message"),
    [(" ", None, "empty"), ("a " * 600, None, "limit is 1000"), ("a", math.nan, "heading"), ("a", "up", "heading")],
)
def test_invalid_query_is_rejected(grounder, office_scene, text, heading, message):
    with pytest.raises(InputError, match=message):
        grounder.ground(office_scene, text, heading)


def test_invalid_caption_heading_is_rejected(grounder, office_scene):
    with pytest.raises(InputError, match=r"heading: .*finite"):
        grounder.caption(office_scene, 5, math.nan)


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("gevlm.json", b'{"format_version": 99}', "format 99"),
        ("gevlm.json", None, "not a model directory"),
        ("readout.safetensors", b"truncated", "damaged"),
        ("model.safetensors", b"truncated", "damaged"),
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer.json", b"{", "tokenizer.json"),
    ],
)
def test_invalid_model_directory_is_rejected(tmp_path, model_directory, file_name, content, message):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    if content is None:
        (directory / file_name).unlink()
    else:
        (directory / file_name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        Grounder.load(directory)


def test_cast_backbone_equals_one_loaded_in_bf16(model_directory, office_scene):
    bundle = load_model(model_directory)
    _cast_backbone(bundle.model, torch.bfloat16)
    bf16_model = load_model_weights(Path(model_directory), bundle.metadata.model, torch.bfloat16)
    expected = Grounder(bundle._replace(model=bf16_model)).ground(office_scene, "the chair")
    assert Grounder(bundle).ground(office_scene, "the chair") == expected
