"""Concatenated packs equal one pack at a time, in training and in inference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gevlm.data.scene import ObjectFeatures
from gevlm.geometry.cameras import make_level_rotation
from gevlm.models.generation import GenerationConfig
from gevlm.models.object_token import prompts
from gevlm.models.object_token.collation import concatenate_prefixes
from gevlm.models.object_token.inputs import PromptSample, build_object_token_pack
from gevlm.models.object_token.spec import ObjectTokenSpec
from tests.support.training_steps import compute_loss_and_gradients, record_step

SPEC = ObjectTokenSpec()
OBJECT_COUNTS = (15, 6, 11, 9)


@pytest.fixture(scope="module")
def model(create_model):
    return create_model(architecture="object_token", lora_layers=None, layers=2)


@pytest.fixture(scope="module")
def scenes(office_scene):
    features = ObjectFeatures("test", np.random.default_rng(0).normal(size=(15, 6)).astype(np.float32))
    scene = replace(office_scene, features=features)
    return [scene.select_objects(list(range(15 - count, 15))) for count in OBJECT_COUNTS]


def build_packs(scenes, config, tokenizer):
    """Return packs that differ in their numbers of objects, views and samples, and in their object order."""
    packs = []
    for scene_index, scene in enumerate(scenes):
        samples = [PromptSample(prompt=prompts.build_caption_prompt(2), answer=("a red chair.",))]
        for view in range(scene_index):
            prompt = prompts.build_grounding_prompt("the chair" + " on the left" * view)
            samples.append(PromptSample(prompt=prompt, answer=(view, "."), camera_rotation=make_level_rotation(view)))
        object_order = np.random.default_rng(scene_index).permutation(len(scene))
        packs.append(build_object_token_pack(scene, samples, config, tokenizer, object_order))
    return packs


@pytest.mark.parametrize(
    ("config_fields", "dace_temperature"), [({}, 0.5), ({"vcpe": False, "feature_kind": "test", "feature_dim": 6}, 0)]
)
def test_loss_and_gradients_equal_those_of_single_packs(
    create_model, scenes, tokenizer, config_fields, dace_temperature
):
    model = create_model(architecture="object_token", lora_layers=None, layers=2, **config_fields)
    packs = build_packs(scenes, model.config, tokenizer)
    micro_batch = SPEC.collate_packs(model.config, packs)
    assert micro_batch.inputs.key_indices.shape[1] < len(micro_batch.inputs.token_ids) / 2
    assert micro_batch.targets.query_count == sum(pack.targets.query_count for pack in packs)
    assert micro_batch.targets.loss_normalizer == sum(pack.targets.loss_normalizer for pack in packs)

    expected_loss, expected_gradients = compute_loss_and_gradients(model, packs, dace_temperature)
    loss, gradients = compute_loss_and_gradients(model, [micro_batch], dace_temperature)
    assert_close(loss, expected_loss, atol=0, rtol=1e-5)
    for name, expected in expected_gradients.items():
        assert (gradients[name] - expected).norm() <= 1e-3 * expected.norm() + 1e-4, name


def test_correct_count_ignores_later_tokens_and_ids_of_padding_objects(model, scenes, tokenizer, monkeypatch):
    micro_batch = SPEC.collate_packs(model.config, build_packs(scenes[:2], model.config, tokenizer)).to("cpu")
    logits = torch.zeros(len(micro_batch.targets.token_ids), model.vocabulary_size + model.config.object_tokens)
    logits[:, model.vocabulary_size] = 1  # the answer of the only grounding sample, whose scene has 6 objects
    logits[:, model.vocabulary_size + 6] = 2
    monkeypatch.setattr(model, "forward", lambda _: logits.log_softmax(-1))
    assert SPEC.compute_loss(model, micro_batch, 0.03).task_sums[:, 1].sum() == 1


def test_step_has_a_constant_operator_count_and_no_host_synchronization(model, scenes, tokenizer):
    packs = build_packs(scenes, model.config, tokenizer)[:2]
    small_step, large_step = (record_step(model, packs * repeat_count) for repeat_count in (2, 32))
    assert large_step.counts.total() <= 1.01 * small_step.counts.total()
    assert small_step.synchronizing_operators == []


@pytest.mark.cluster
def test_step_compiles_to_one_graph_for_different_shapes(model, scenes, tokenizer):
    packs = build_packs(scenes, model.config, tokenizer)
    compute_loss = torch.compile(SPEC.compute_loss, backend="eager", fullgraph=True)
    micro_batches = [packs[1:3], [packs[0], *packs], packs[1:] * 3]  # the second one makes every axis dynamic
    for selected_packs, stance in zip(micro_batches, ("default", "default", "fail_on_recompile"), strict=True):
        micro_batch = SPEC.collate_packs(model.config, selected_packs).to("cpu")
        with torch.compiler.set_stance(stance):
            loss = compute_loss(model, micro_batch, 0.03)
        assert_close(vars(loss), vars(SPEC.compute_loss(model, micro_batch, 0.03)))


@torch.no_grad()
def test_prefixes_encoded_together_give_the_scores_and_answers_of_single_scenes(model, scenes, tokenizer):
    records = []
    for index, scene in enumerate(scenes):
        samples = [
            PromptSample(prompt=prompts.build_grounding_prompt(text), camera_rotation=make_level_rotation(index))
            for text in ("the chair", "a lamp on the desk")
        ]
        records.append(build_object_token_pack(scene, samples, model.config, tokenizer).inputs)

    def build_batch(records):
        lengths = [record.prefix_length for record in records]
        prefixes = model.encode_scenes(concatenate_prefixes(records).to("cpu"), lengths)
        return [(prefix, record.to("cpu")) for prefix, record in zip(prefixes, records, strict=True)]

    batch, config = build_batch(records), GenerationConfig(max_new_tokens=3, beam_count=2)
    expected = torch.cat([model(record.to("cpu")) for record in records])
    assert_close(model.score_first_tokens(batch), expected, atol=2e-4, rtol=1e-4)
    expected_answers = [answer for record in records for answer in model.generate_tokens(build_batch([record]), config)]
    assert model.generate_tokens(batch, config) == expected_answers
