"""A micro-batch of stacked packs equals its packs in turn, and its step has static shapes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gevlm import Store
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.models.pointer.dataset import PointerDataset, build_training_pack
from gevlm.models.pointer.grounding_sampler import GroundingSample
from gevlm.models.pointer.spec import PointerSpec
from gevlm.training_data.corpus import load_corpus
from tests.support.training_steps import compute_loss_and_gradients, record_step

SPEC = PointerSpec()
SMALL_READOUT = {"text_hidden_size": 16, "object_hidden_size": 8, "pair_hidden_size": 4}


@pytest.fixture(scope="module")
def packs(store_directory, office_scene, tokenizer):
    """Sampled packs, and one that has a single object and no heading, position or generation sample."""
    dataset = PointerDataset(load_corpus(Store(store_directory)), tokenizer, pack_tokens=128, seed=0)
    candidates = merge_duplicate_boxes(office_scene.select_objects([4]))
    samples = [GroundingSample(text="the chair", target_indices=(0,), has_all_targets=True)]
    sampled_packs = [dataset[index] for index in range(1, 7)]
    assert {pack.inputs.generation is None for pack in sampled_packs} == {False, True}
    assert len({pack.inputs.scene.label_indices.shape[1] for pack in sampled_packs}) > 1
    assert any(len(pack.inputs.queries.heading_indices) for pack in sampled_packs)
    assert any(pack.inputs.queries.positions is not None for pack in sampled_packs)
    return [build_training_pack(candidates, samples, candidates.merged_indices, tokenizer), *sampled_packs]


def add_point_features(pack, feature_dim):
    scene = pack.inputs.scene
    features = np.random.default_rng(0).normal(size=(len(scene.centers), feature_dim)).astype(np.float32)
    return replace(pack, inputs=replace(pack.inputs, scene=replace(scene, point_features=features)))


@pytest.mark.parametrize(
    ("config_fields", "dace_temperature"),
    [({"lora_layers": 1}, 0.5), ({"lora_layers": None, "vcpe": False, "feature_kind": "test", "feature_dim": 6}, 0)],
)
def test_stacked_loss_and_gradients_equal_those_of_single_packs(
    create_model, packs, config_fields, dace_temperature, monkeypatch
):
    for name in ("relu", "relu_"):  # at ReLU's discontinuity, a rounding difference would change the gradient
        monkeypatch.setattr(torch.Tensor, name, lambda tensor: torch.nn.functional.softplus(tensor, beta=20))
    model = create_model(dropout=0, **config_fields).train()
    packs = [*packs[:-1], add_point_features(packs[-1], 6)]
    micro_batch = SPEC.collate_packs(model.config, packs)
    expected_loss, expected_gradients = compute_loss_and_gradients(model, packs, dace_temperature)
    loss, gradients = compute_loss_and_gradients(model, [micro_batch], dace_temperature)
    assert micro_batch.targets.query_count == sum(pack.targets.query_count for pack in packs)
    assert_close(loss, expected_loss, atol=0, rtol=1e-5)
    for name, expected in expected_gradients.items():
        assert (gradients[name] - expected).norm() <= 3e-4 * expected.norm() + 1e-4, name


def test_single_pack_is_not_padded(create_model, packs):
    assert SPEC.collate_packs(create_model().config, packs[:1]) is packs[0]


def test_stacked_packs_get_different_dropout_masks(create_model, packs):
    model = create_model(dropout=0.5, **SMALL_READOUT).train()
    output = model(SPEC.collate_packs(model.config, [packs[1]] * 2).inputs.to("cpu"))
    assert not torch.allclose(*output.grounding.object_log_probs)


@pytest.mark.cluster
def test_operator_count_is_independent_of_the_pack_count(create_model, packs):
    model = create_model(**SMALL_READOUT).train()
    small_step, large_step = (record_step(model, packs[:4] * repeat_count) for repeat_count in (1, 16))
    assert large_step.counts == small_step.counts


def test_stacked_step_does_not_synchronize_with_the_host(create_model, packs):
    model = create_model(**SMALL_READOUT).train()
    assert record_step(model, packs[:2]).synchronizing_operators == []
    assert record_step(model, packs[:1]).synchronizing_operators  # block attention reads its key count


def test_stacked_step_compiles_to_one_graph_for_different_packs(create_model, packs):
    model = create_model(dropout=0, **SMALL_READOUT).train()
    compute_loss = torch.compile(SPEC.compute_loss, backend="eager", fullgraph=True, dynamic=False)
    for selected_packs, stance in ((packs[:2], "default"), (packs[1::-1], "fail_on_recompile")):
        micro_batch = SPEC.collate_packs(model.config, selected_packs).to("cpu")
        with torch.compiler.set_stance(stance):
            loss = compute_loss(model, micro_batch, 0.03)
        assert_close(vars(loss), vars(SPEC.compute_loss(model, micro_batch, 0.03)))
