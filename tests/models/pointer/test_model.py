from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from gevlm import Grounder, Store
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.models.lora import merge_lora_weights
from gevlm.models.pointer import relation_scorer
from gevlm.models.pointer.dataset import PointerDataset
from gevlm.models.pointer.heads import CardinalityOutput
from gevlm.models.pointer.inputs import Cardinality, QueryInputs, build_pointer_inputs
from gevlm.models.pointer.loss import compute_pointer_loss
from gevlm.models.pointer.model import ObjectTokens
from gevlm.models.pointer.utterance import Utterance
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import get_probabilities

UTTERANCES = [
    Utterance("the chair", position=(1, 2)),
    Utterance("the lamp on the desk that is nearest to the window " * 5, heading=0.3),
    Utterance("the chair on the left", heading=2.0, position=(3, 0)),
    Utterance("a bin"),
]


@pytest.fixture
def build_inputs(office_scene, tokenizer):
    def build(utterances=UTTERANCES):
        return build_pointer_inputs(merge_duplicate_boxes(office_scene), utterances, tokenizer).to("cpu")

    return build


@pytest.mark.parametrize(("vcpe", "lora_layers"), [(True, 1), (False, None)])
def test_packed_and_separate_queries_give_equal_outputs(create_model, build_inputs, vcpe, lora_layers):
    model = create_model(vcpe=vcpe, lora_layers=lora_layers)
    packed = model(build_inputs()).grounding
    separate = [model(build_inputs([utterance])).grounding for utterance in UTTERANCES]
    expected = {name: torch.cat([getattr(output, name) for output in separate]) for name in vars(packed)}
    assert_close(vars(packed), expected, atol=2e-4, rtol=1e-4)
    assert (packed.object_log_probs[0] - packed.object_log_probs[3]).abs().max() > 0.1
    assert_close(packed.object_log_probs.exp().sum(-1), torch.ones(len(UTTERANCES)))
    assert any("vcpe" in name for name in model.state_dict()) == vcpe


@pytest.mark.parametrize("lora_layers", [1, None])
def test_forward_equals_score_queries_of_encode_scene(create_model, build_inputs, lora_layers):
    model, inputs = create_model(lora_layers=lora_layers), build_inputs()
    (expected,) = model.score_queries([(model.encode_scene(inputs.scene), inputs.queries)])
    assert_close(vars(model(inputs).grounding), vars(expected), atol=2e-4, rtol=1e-4)


def test_pair_features_are_independent_of_the_chunk_size(create_model, build_inputs, monkeypatch):
    model, inputs = create_model(), build_inputs()
    expected = model(inputs).grounding
    monkeypatch.setattr(relation_scorer, "_PAIRS_PER_CPU_CHUNK", 7 * len(inputs.scene.centers))
    assert_close(vars(model(inputs).grounding), vars(expected), atol=2e-4, rtol=1e-4)


def test_merged_lora_equals_the_adapter(create_model, build_inputs):
    model, inputs = create_model(), build_inputs()
    expected = model(inputs).grounding.object_log_probs
    assert_close(merge_lora_weights(model)(inputs).grounding.object_log_probs, expected, atol=1e-3, rtol=1e-3)


def test_bf16_backbone_gives_close_probabilities_and_a_float32_readout(model_bundle, grounder, office_scene):
    bf16_model, readout_dtypes = deepcopy(model_bundle.model), set()
    bf16_model.backbone.to(torch.bfloat16)
    for module in bf16_model.readout.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _module, _inputs, output: readout_dtypes.add(output.dtype))
    bf16_grounder = Grounder(model_bundle._replace(model=bf16_model))
    query = {"text": "the chair on the left", "heading": 90, "position": (1, 2), "top": len(office_scene)}
    actual = get_probabilities(bf16_grounder.ground(office_scene, **query))
    expected = get_probabilities(grounder.ground(office_scene, **query))
    assert actual != expected
    assert actual == pytest.approx(expected, abs=0.05)
    bf16_grounder.ask(office_scene, "what is on the desk?")
    assert readout_dtypes == {torch.float32}


def test_every_trainable_parameter_gets_a_gradient_and_the_loss_decreases(create_model, store_directory, tokenizer):
    dataset = PointerDataset(load_corpus(Store(store_directory)), tokenizer, pack_tokens=256, seed=0)
    pack = next(pack for index in range(20) if (pack := dataset[index]).inputs.generation).to("cpu")
    model = create_model()
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer, target_losses = torch.optim.Adam(parameters.values(), 2e-3), []
    for _ in range(25):
        optimizer.zero_grad()
        loss = compute_pointer_loss(model(pack.inputs), pack.inputs, pack.targets, dace_temperature=0.03)
        loss.total.backward()
        optimizer.step()
        target_losses.append(loss.dace.item())
    for name, parameter in parameters.items():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
    assert target_losses[-1] < 0.4 * target_losses[0]


def test_frozen_layers_need_no_backward_pass(create_model, build_inputs):
    model, requires_grad_by_layer = create_model(lora_layers=1), []
    for layer in model.backbone.layers:
        layer.register_forward_hook(
            lambda _module, _inputs, output: requires_grad_by_layer.append(output.requires_grad)
        )
    model(build_inputs())
    assert requires_grad_by_layer == [False, True]


def test_object_tokens_skip_the_frozen_layers(create_model, build_inputs, office_scene):
    kv_cache = create_model(lora_layers=1).encode_scene(build_inputs().scene).kv_cache
    assert [keys.shape[-2] for keys, _ in kv_cache.layers] == [1, 1 + len(office_scene)]


def test_attention_to_a_label_is_independent_of_its_object_count(create_model):
    model = create_model()
    chair_embedding, desk_embedding = model.embed_tokens(torch.tensor([5, 6]))
    queries = QueryInputs(
        tokens=torch.arange(7, 10), lengths=torch.tensor([3]), headings=None, heading_indices=None, positions=None
    )

    def compute_query_states(chair_count):
        label_embeddings = torch.stack([desk_embedding, *[chair_embedding] * chair_count])
        objects = ObjectTokens(
            label_embeddings=label_embeddings,
            learned_embeddings=torch.zeros_like(label_embeddings),
            label_counts=torch.tensor([1, *[chair_count] * chair_count]),
        )
        return model.compute_hidden_states(model.pack_inputs(objects=objects, queries=queries))[-3:]

    assert_close(compute_query_states(90), compute_query_states(1), atol=1e-4, rtol=1e-4)


def test_label_matches_its_synonym(create_model, build_inputs, office_scene, tokenizer):
    model = create_model()
    features = model.encode_scene(build_inputs().scene).features.invariant
    name_embedding = model._embed_centered(torch.tensor(tokenizer.encode("bin"))).sum(0)
    slots = SimpleNamespace(
        name_embeddings=name_embedding[None, None], label_queries=torch.zeros(1, 1, model.config.object_hidden_size)
    )
    similarities = model.readout.relation_scorer.match_object_labels(slots, features).name_similarities
    assert office_scene.labels[similarities.argmax()] == "trash can"
    assert similarities.max().item() == pytest.approx(0.8)


@pytest.mark.parametrize("best_index", [2, 9])
def test_landmarks_belong_to_the_best_of_multiple_matches(create_model, build_inputs, best_index):
    def force_multiple_matches(_module, _arguments, output):
        cardinality_logits = torch.full_like(output.cardinality_log_probs, -20)
        cardinality_logits[:, Cardinality.MULTIPLE] = 0
        match_logits = torch.zeros_like(output.match_logits)
        match_logits[:, best_index] = 5
        return CardinalityOutput(cardinality_log_probs=cardinality_logits, match_logits=match_logits)

    model = create_model()
    model.readout.relation_scorer.cardinality_head.register_forward_hook(force_multiple_matches)
    landmark_log_probs = model(build_inputs()).grounding.landmark_log_probs
    assert (landmark_log_probs.argmin(-1) == best_index).all()  # a target is never its own landmark
