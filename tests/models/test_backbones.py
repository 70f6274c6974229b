"""A supported backbone trains, exports and loads. One that the packed forward pass miscomputes is rejected first."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from gevlm import Grounder, Store
from gevlm.io.filesystem import Directory
from gevlm.models.backbone import fetch_backbone, load_backbone, load_backbone_with_head, load_tokenizer
from gevlm.models.backbone_compatibility import validate_backbone
from gevlm.models.lora import build_trainable_model, merge_lora_weights
from gevlm.models.metadata import ModelMetadata
from gevlm.models.serialization import ModelBundle, save_model
from gevlm.train.recipes import RECIPES
from tests.support.helpers import GEVLM_COMMAND, OFFICE_CSV, assert_same_answer, run_process

TINY_CONFIG = {"vocab_size": 900, "hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 6}
TINY_CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TINY_CONFIG |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture
def write_backbone(tmp_path, backbone_directory):
    def write(model_type, **config_changes):
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **TINY_CONFIG | config_changes)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "backbone")
        shutil.copy(backbone_directory / "tokenizer.json", tmp_path / "backbone")
        return str(tmp_path / "backbone")

    return write


def export_model(backbone, tokenizer, output_directory):
    config = RECIPES["small"].with_model(backbone=backbone, layers=4).model
    model = merge_lora_weights(build_trainable_model(config, torch.float32, 0))
    bundle = ModelBundle(model, tokenizer, ModelMetadata(recipe="small", model=config, training={}))
    save_model(bundle, Directory.from_location(output_directory))
    return bundle


def assert_export_gives_same_answer(bundle, export_directory, scene):
    actual, expected = (
        grounder.ground(scene, "the couch").model_dump()
        for grounder in (Grounder.load(export_directory), Grounder(bundle))
    )
    assert_same_answer(actual, expected)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_truncated_backbone_is_accepted_and_its_export_loads(
    tmp_path, write_backbone, tokenizer, office_scene, model_type
):
    bundle = export_model(write_backbone(model_type), tokenizer, tmp_path / "model")
    validate_backbone(bundle.metadata.model)
    assert_export_gives_same_answer(bundle, tmp_path / "model", office_scene)
    assert AutoConfig.from_pretrained(tmp_path / "model").num_hidden_layers == 4


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3", "smollm3", "gemma2"])
def test_export_with_untruncated_layer_types_loads(tmp_path, write_backbone, tokenizer, office_scene, model_type):
    """Format version 1 wrote config.json this way."""
    bundle = export_model(write_backbone(model_type), tokenizer, tmp_path / "model")
    original_config = json.loads((tmp_path / "backbone/config.json").read_text())
    assert len(original_config["layer_types"]) == 6
    (tmp_path / "model/config.json").write_text(json.dumps(original_config | {"num_hidden_layers": 4}))
    assert_export_gives_same_answer(bundle, tmp_path / "model", office_scene)


@pytest.mark.parametrize(
    ("model_type", "config_changes", "message"),
    [
        ("gemma2", {}, "differs from the reference"),
        ("granite", {"embedding_multiplier": 12.0}, "differs from the reference"),
        ("mistral", {"sliding_window": 64}, "differs from the reference"),
        ("gemma3_text", {}, "its layers raise TypeError"),
        ("gpt_neox", {}, "has no norm"),
        ("gpt2", {}, "not a Llama-like decoder"),
    ],
)
def test_unsupported_backbone_is_rejected_before_training(
    tmp_path, write_backbone, run_failing_command, store_directory, model_type, config_changes, message
):
    backbone = write_backbone(model_type, **config_changes)
    arguments = ["--store", store_directory, "--out", tmp_path / "run", "--backbone", backbone]
    assert message in run_failing_command("train", *arguments, "--steps", 1)
    assert not (tmp_path / "run/run.json").exists()


def test_backbone_uses_no_hub_kernels(backbone_directory):
    assert not load_backbone(backbone_directory, torch.float32).use_kernels


def test_text_cannot_produce_special_tokens(tokenizer):
    assert min(tokenizer.encode("the chair </s><s>")) > 2


def test_backbone_with_bin_weights_and_sentencepiece_tokenizer_loads(backbone_directory, store_directory, tmp_path):
    """Vicuna is published in these formats."""
    import sentencepiece

    shutil.copy(backbone_directory / "config.json", tmp_path)
    weights = load_file(backbone_directory / "model.safetensors")
    torch.save(weights, tmp_path / "pytorch_model.bin")
    texts = (example.text for example in Store(store_directory).read_examples("generated/train"))
    options = {"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_prefix=tmp_path / "tokenizer", **options)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))

    directory, _ = fetch_backbone(str(tmp_path))
    _, untied_head = load_backbone_with_head(directory, torch.float32)
    assert_close(untied_head, weights["lm_head.weight"])
    tokenizer = load_tokenizer(directory)
    reference_tokenizer = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert tokenizer.encode("The red chair") == reference_tokenizer.encode("the red chair")
    assert tokenizer.decode(tokenizer.encode_cased("A Lamp.")).strip() == "A Lamp."


@pytest.mark.cluster
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3", "smollm3"])
def test_backbone_trains_exports_loads_and_grounds(tmp_path, write_backbone, store_directory, office_scene, model_type):
    arguments = ["--store", store_directory, "--out", tmp_path / "run", "--backbone", write_backbone(model_type)]
    run_process(*GEVLM_COMMAND, "train", *arguments, "--layers", 4, "--steps", 2, "--packs-per-step", 1)
    process = run_process(*GEVLM_COMMAND, "ground", tmp_path / "run/model", OFFICE_CSV, "the couch", "--json")
    # Two steps do not train a random backbone, so only the loaded weights and the answer's structure are checked.
    answer, grounder = json.loads(process.stdout), Grounder.load(tmp_path / "run/model")
    assert_same_answer(answer, grounder.ground(office_scene, "the couch").model_dump(mode="json"))
    assert len(answer["objects"]) == 5
    assert answer["objects"][0]["probability"] > 0
    assert (grounder.metadata.training["steps"], grounder.metadata.model.layers) == (2, 4)
