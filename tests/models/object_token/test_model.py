from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks.baseline import ReferenceModel
from gevlm import Grounder, InputError
from gevlm.data.queries import CameraQuery
from gevlm.data.scene import ObjectFeatures
from gevlm.geometry.cameras import make_pitched_rotation
from gevlm.io.filesystem import Directory
from gevlm.models.generation import GenerationConfig
from gevlm.models.lora import merge_lora_weights
from gevlm.models.metadata import ModelMetadata
from gevlm.models.object_token import prompts
from gevlm.models.object_token.collation import concatenate_prefixes
from gevlm.models.object_token.inputs import (
    ID_TOKEN_OFFSET,
    PromptSample,
    build_object_token_pack,
    select_prompt_objects,
)
from gevlm.models.registry import get_model_spec
from gevlm.models.serialization import ModelBundle, save_model
from gevlm.train.memory import build_meta_model, estimate_footprint
from gevlm.train.recipes import RECIPES

PAPER_CONFIG = RECIPES["paper"].model.model_dump(exclude={"backbone"}) | {"layers": 2}
FEATURE_CONFIG = PAPER_CONFIG | {"feature_kind": "test", "feature_dim": 24}
DACE_TEMPERATURE = 0.03
ROTATION, OTHER_ROTATION = make_pitched_rotation(0.5, 0.3), make_pitched_rotation(2, 0.1)
SAMPLES = [
    PromptSample(prompt=prompt, answer=answer, camera_rotation=rotation)
    for prompt, answer, rotation in [
        (prompts.build_grounding_prompt("the chair on the left"), (4, "."), ROTATION),
        (prompts.build_question_prompt("How many chairs?", None), prompts.format_sentence("four"), None),
        (prompts.build_caption_prompt(4), ("a red chair by the desk.",), ROTATION),
        (prompts.build_multi_target_prompt("the chairs"), prompts.format_multi_target_answer([7, 4, 5]), None),
        (prompts.build_grounding_prompt("the lamp"), (9, "."), OTHER_ROTATION),
        (prompts.build_multi_target_prompt("a piano"), prompts.format_multi_target_answer([]), None),
    ]
]


@pytest.fixture(scope="module")
def scene(office_scene):
    values = np.random.default_rng(0).normal(size=(15, 24)).astype(np.float32)
    return replace(office_scene, features=ObjectFeatures("test", values))


@pytest.fixture(scope="module")
def model(create_model):
    return create_model(**FEATURE_CONFIG)


@pytest.fixture
def build_pack(scene, model, tokenizer):
    return lambda samples: build_object_token_pack(scene, samples, model.config, tokenizer).to("cpu")


@pytest.fixture(scope="module")
def reference(backbone_directory, model):
    """The authors' implementation, with the weights of `model`."""
    reference = ReferenceModel.load(backbone_directory, model.config, torch.float32, tuned=True).eval()
    causal_lm, readout = reference.llm.get_base_model(), model.readout
    for name, parameter in model.backbone.get_base_model().named_parameters():
        causal_lm.model.get_parameter(name).data[: len(parameter)] = parameter.data
    causal_lm.model.embed_tokens.weight.data[reference.id_token_offset :] = readout.id_embeddings.data
    causal_lm.lm_head.weight.data[reference.id_token_offset :] = readout.id_lm_head.data
    reference.vcpe.load_state_dict(readout.vcpe.state_dict())
    reference.object_projector.load_state_dict(readout.object_projection.state_dict())
    return reference


def build_bundle(model, tokenizer):
    return ModelBundle(
        model, tokenizer, ModelMetadata(recipe="paper", model=model.config, training={"tasks": ["find"]})
    )


def test_packed_loss_and_gradients_match_reference(model, reference, build_pack, scene, tokenizer):
    spec = get_model_spec(model.config)
    pack = spec.collate_packs(model.config, [build_object_token_pack(scene, SAMPLES, model.config, tokenizer)]).to(
        "cpu"
    )
    assert len(pack.inputs.view_centers) == 3  # samples with the same view share a prefix
    loss = spec.compute_loss(model, pack, DACE_TEMPERATURE).total / pack.targets.loss_normalizer
    expected_loss = reference([build_pack([sample]) for sample in SAMPLES], DACE_TEMPERATURE)
    assert_close(loss, expected_loss)
    (loss + expected_loss).backward()

    causal_lm = reference.llm.get_base_model()
    reference_parameters = [
        *causal_lm.model.named_parameters("backbone.base_model.model"),
        *reference.vcpe.named_parameters("readout.vcpe"),
        *reference.object_projector.named_parameters("readout.object_projection"),
    ]
    expected = {name: parameter.grad for name, parameter in reference_parameters}
    expected["readout.id_embeddings"] = causal_lm.model.embed_tokens.weight.grad[reference.id_token_offset :]
    expected["readout.id_lm_head"] = causal_lm.lm_head.weight.grad[reference.id_token_offset :]
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert len(trainable) == 2 * 7 * 2 + 12  # layers * projections * LoRA matrices + readout
    for name, parameter in trainable.items():
        assert parameter.grad.abs().max() > 0
        assert_close(parameter.grad, expected[name], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("beam_count", "repetition_penalty"), [(1, 1.0), (5, 3.0)])
@torch.no_grad()
def test_packed_beam_search_matches_transformers(
    model, reference, scene, tokenizer, monkeypatch, beam_count, repetition_penalty
):
    config = GenerationConfig(max_new_tokens=7, beam_count=beam_count, repetition_penalty=repetition_penalty)
    records = [
        build_object_token_pack(scene, [replace(sample, answer=None)], model.config, tokenizer).inputs
        for sample in SAMPLES
    ]
    prefixes = model.encode_scenes(
        concatenate_prefixes(records).to("cpu"), [record.prefix_length for record in records]
    )
    prompt_inputs = [record.to("cpu") for record in records]
    batch = list(zip(prefixes, prompt_inputs, strict=True))

    def to_reference_id(token_id):
        return token_id - ID_TOKEN_OFFSET + reference.id_token_offset if token_id >= ID_TOKEN_OFFSET else token_id

    eos_token_id = to_reference_id(model.generate_tokens(batch, config)[0][3])  # so that some answers end early
    monkeypatch.setattr(model, "eos_token_id", eos_token_id)
    for inputs, token_ids in zip(prompt_inputs, model.generate_tokens(batch, config), strict=True):
        (expected,) = reference.llm.generate(
            inputs_embeds=reference.embed_sequence(inputs)[None],
            eos_token_id=eos_token_id,
            pad_token_id=0,
            num_beams=beam_count,
            repetition_penalty=repetition_penalty,
            max_new_tokens=7,
        ).tolist()
        assert list(map(to_reference_id, token_ids)) == [token_id for token_id in expected if token_id != eos_token_id]


@pytest.mark.parametrize(
    ("coordinates", "uses_rotation", "uses_position"),
    [("world", False, False), ("rotated", True, False), ("camera", True, True)],
)
@torch.no_grad()
def test_only_camera_coordinates_use_camera_position(
    create_model, tokenizer, office_scene, coordinates, uses_rotation, uses_position
):
    grounder = Grounder(build_bundle(create_model(**PAPER_CONFIG | {"coordinates": coordinates}), tokenizer))

    def compute_probabilities(rotation, position):
        query = CameraQuery(text="the chair", camera_rotation=tuple(rotation.ravel()), camera_position=position)
        return grounder._predictor.ground([office_scene], [query], best_only=True)[0].probabilities

    baseline = compute_probabilities(ROTATION, (1, 1, 1))
    assert (baseline != compute_probabilities(OTHER_ROTATION, (1, 1, 1))).any() == uses_rotation
    assert (baseline != compute_probabilities(ROTATION, (3, 0, 2))).any() == uses_position
    assert grounder.metadata.get_capabilities().reads_camera_position == uses_position


def test_prompt_omits_excluded_labels_and_objects_without_features(scene, model):
    values = scene.features.values.copy()
    values[3] = np.nan
    labels = ("Wall", "ceiling light", "object", *scene.labels[3:])
    scene = replace(scene, labels=labels, features=ObjectFeatures("test", values))
    assert select_prompt_objects(scene, model.config).tolist() == [1, *range(4, 15)]


def test_saved_model_gives_same_answers_and_rejects_incompatible_input(create_model, tokenizer, scene, tmp_path):
    bundle = build_bundle(merge_lora_weights(create_model(**FEATURE_CONFIG | {"object_tokens": 15})), tokenizer)
    save_model(bundle, Directory.from_location(tmp_path))
    original, loaded = Grounder(bundle), Grounder.load(tmp_path)
    assert loaded.ground(scene, "a chair", 30) == original.ground(scene, "a chair", 30)
    assert loaded.ask(scene, "why?") == original.ask(scene, "why?")
    assert loaded.caption(scene, 5) == original.caption(scene, 5)

    values = scene.features.values
    for invalid_scene, message in [
        (replace(scene, features=None), "needs test features, and office has none"),
        (replace(scene, features=ObjectFeatures("uni3d-s", values)), "has uni3d-s features of dimension 24"),
        (replace(scene, features=ObjectFeatures("test", values[:, :8])), "dimension 8, and the model takes test"),
        (scene.select_objects([*range(15), 0]), "16 objects, and the model accepts at most 15"),
    ]:
        with pytest.raises(InputError, match=message):
            loaded.ground(invalid_scene, "a chair")
    with pytest.raises(InputError, match=r"^position: not used"):
        loaded.ground(scene, "a chair", position=(1, 2))
    with pytest.raises(InputError, match=r"a sequence has \d,\d+ tokens"):
        loaded.ask(scene, "中" * 900)


def test_text_cannot_produce_id_tokens(build_pack):
    pack = build_pack([PromptSample(prompt=prompts.build_grounding_prompt("<OBJ003>"))])
    assert (pack.inputs.token_ids == ID_TOKEN_OFFSET + 3).sum() == 1  # only in the object list


def test_parameter_counts_on_vicuna():
    recipe = RECIPES["paper"].with_model(feature_kind="uni3d-g", feature_dim=1024)
    trainable_sizes = {
        name: parameter.numel()
        for name, parameter in build_meta_model(recipe.model).named_parameters()
        if parameter.requires_grad and parameter.is_meta
    }
    lora_count = 32 * 64 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert sum(size for name, size in trainable_sizes.items() if "lora" in name) == lora_count == 159_907_840
    readout_count = 2 * 100 * 4096 + 257 * 256 + 4 * 257 * 256 + 1281 * 4096 + 4097 * 4096
    footprint = estimate_footprint(recipe)
    assert (footprint.frozen_parameters, footprint.trainable_parameters) == (6_738_415_616, lora_count + readout_count)
