from copy import deepcopy

import pytest
import torch
from torch import nn

from gevlm import Grounder
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.data.queries import Query
from gevlm.models.lora import merge_lora_weights
from gevlm.models.metadata import ModelMetadata
from gevlm.models.pointer.inputs import build_pointer_inputs
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.quantization import Int8Linear, can_quantize, quantize_linear_layers
from gevlm.models.serialization import ModelBundle
from gevlm.train.config import TrainConfig

pytestmark = pytest.mark.skipif(not can_quantize(torch.zeros(1)), reason="int8 layers need an x86 CPU")

TEXTS = ["the chair nearest the window", "a lamp", "the monitor that is on the left side of the desk by the door"]


def quantize_copy(linear):
    module = nn.Sequential(deepcopy(linear))
    quantize_linear_layers(module)
    return module


@pytest.mark.parametrize("has_bias", [False, True])
def test_int8_linear_approximates_rows_of_any_magnitude(has_bias):
    torch.manual_seed(0)
    linear = nn.Linear(96, 40, has_bias).requires_grad_(False)
    inputs = torch.randn(2, 5, 96) * torch.tensor([0, 1e-6, 1, 1e3, 1e6])[:, None]
    expected = linear(inputs)
    assert ((quantize_copy(linear)(inputs) - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


def test_int8_linear_does_not_saturate_on_extreme_values():
    linear = nn.Linear(512, 32, bias=False).requires_grad_(False)
    linear.weight.fill_(1)[::2] = -1
    inputs = torch.tensor([[1.0], [-1.0]]).expand(2, 512)
    torch.testing.assert_close(quantize_copy(linear)(inputs), linear(inputs))


def test_int8_hidden_states_approximate_the_float_ones(create_model, office_scene, tokenizer):
    inputs = build_pointer_inputs(merge_duplicate_boxes(office_scene), list(map(Utterance, TEXTS)), tokenizer).to("cpu")
    model, hidden_states = merge_lora_weights(create_model(cpu_quantization="int8")), []
    model.backbone.norm.register_forward_hook(lambda *arguments: hidden_states.append(arguments[2]))
    with torch.inference_mode():
        model(inputs)
        model.quantize_for_cpu()
        model(inputs)
    expected, actual = hidden_states
    assert 0 < (actual - expected).norm() < 0.15 * expected.norm()  # large random weights amplify the error


def test_int8_hidden_states_are_independent_of_the_batch(create_model, office_scene, tokenizer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = merge_lora_weights(create_model(cpu_quantization="int8"))
    grounder = Grounder(ModelBundle(model, tokenizer, ModelMetadata(recipe="small", model=model.config, training={})))
    scenes = [office_scene, office_scene.select_objects(range(7))] * 6
    queries = [Query(text=text) for text in TEXTS] * 4
    hidden_states = []
    model.backbone.norm.register_forward_hook(lambda *arguments: hidden_states.append(arguments[2]))

    def compute_row_set(scenes, queries):
        grounder.ground_each(scenes, queries)
        return {row.numpy().tobytes() for row in hidden_states[-1].flatten(0, -2)}

    single_rows = [compute_row_set([scene], [query]) for scene, query in zip(scenes, queries, strict=True)]
    assert compute_row_set(scenes, queries) == set().union(*single_rows)


def test_int8_input_gradient_approximates_the_float_one(create_model):
    layer = create_model().backbone.layers[-1].mlp
    inputs = torch.randn(1, 5, layer.up_proj.in_features, requires_grad=True)
    output_gradient = torch.randn(1, 5, layer.up_proj.out_features) * torch.tensor([0, 1e-9, 1e-3, 1, 1e3])[:, None]
    (expected,) = torch.autograd.grad(layer.up_proj.base_layer(inputs), inputs, output_gradient)
    quantize_linear_layers(layer)
    (actual,) = torch.autograd.grad(layer.up_proj.base_layer(inputs), inputs, output_gradient)
    assert not actual.equal(expected)
    assert ((actual - expected).norm(dim=-1) <= 0.03 * expected.norm(dim=-1)).all()


def test_quantization_keeps_the_adapters_and_the_tensor_names(create_model):
    model = create_model(cpu_quantization="int8")
    names = list(model.state_dict())
    model.quantize_for_cpu()
    is_trainable_by_class = {
        (type(module), module.weight.requires_grad)
        for module in model.backbone.layers.modules()
        if isinstance(module, nn.Linear | Int8Linear)
    }
    assert is_trainable_by_class == {(nn.Linear, True), (Int8Linear, False)}
    assert list(model.state_dict()) == names


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "int8"), ({"precision": "fp32"}, None), ({"backbone": "other"}, None), ({"recipe": "large"}, None)],
)
def test_only_the_default_backbone_and_precision_use_int8(options, expected):
    assert TrainConfig(store="S", out="R", **options).resolve_recipe().model.cpu_quantization == expected


@torch.inference_mode()
def test_memoized_bos_equals_the_computed_one(create_model, office_scene, tokenizer):
    model = merge_lora_weights(create_model(cpu_quantization="int8"))
    model.quantize_for_cpu()
    scene_inputs = build_pointer_inputs(merge_duplicate_boxes(office_scene), [], tokenizer).scene.to("cpu")
    model.encode_scene(scene_inputs)
    prefix = model.pack_inputs(objects=model.encode_scene(scene_inputs).object_tokens)
    torch.testing.assert_close(model.prefill_cache(prefix)[0], model.compute_hidden_states(prefix), atol=0, rtol=0)
