"""Fixtures shared by all tests. They import torch lazily, so that tests which need no model start quickly."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from gevlm import Scene, Store, ingest
from gevlm.cli.main import main
from tests.support.helpers import OFFICE_CSV
from tests.support.ray_head import start_ray_head

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real, research-only data that docs/development.md describes."""
    if "GEVLM_TEST_DATA" not in os.environ:
        pytest.skip("GEVLM_TEST_DATA is not set")
    return Path(os.environ["GEVLM_TEST_DATA"])


@pytest.fixture(scope="session")
def office_scene():
    return Scene.read(OFFICE_CSV)


@pytest.fixture(scope="session")
def store_directory(tmp_path_factory):
    """A store of 20 generated rooms. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("store")
    ingest.generate_rooms(directory, rooms=20)
    return directory


@pytest.fixture(scope="session")
def backbone_directory(tmp_path_factory, store_directory):
    """A tiny, randomly initialized Llama with its tokenizer, which needs no download."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, LlamaForCausalLM

    directory = tmp_path_factory.mktemp("backbone")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    examples = Store(store_directory).read_examples("generated/train")
    tokenizer.train_from_iterator([f" {example.text}" for example in examples], trainer)
    tokenizer.save(str(directory / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=900, num_hidden_layers=2, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def create_model(backbone_directory):
    """A function from config fields to an untrained model, randomized so that LoRA's weights affect the output too."""
    import torch

    from gevlm.models.lora import build_trainable_model
    from gevlm.models.registry import parse_model_config

    def create(**config_fields):
        defaults = {"architecture": "pointer", "backbone": str(backbone_directory), "lora_layers": 1}
        model = build_trainable_model(parse_model_config(defaults | config_fields), torch.float32, seed=0)
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.ndim == 2:
                torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
        return model.eval()

    return create


@pytest.fixture(scope="session")
def tokenizer(backbone_directory):
    from gevlm.models.tokenizer import TextTokenizer

    return TextTokenizer.from_directory(backbone_directory)


@pytest.fixture(scope="session")
def model_bundle(create_model, tokenizer):
    """An untrained pointer model with merged LoRA weights."""
    from gevlm.models.lora import merge_lora_weights
    from gevlm.models.metadata import ModelMetadata
    from gevlm.models.serialization import ModelBundle

    model = merge_lora_weights(create_model())
    training = {"sources": {}, "scenes": [], "minutes": 0, "workers": "none"}
    return ModelBundle(model, tokenizer, ModelMetadata(recipe="small", model=model.config, training=training))


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory, model_bundle):
    from gevlm.io.filesystem import Directory
    from gevlm.models.serialization import save_model

    directory = tmp_path_factory.mktemp("run") / "model"
    save_model(model_bundle, Directory.from_location(directory))
    return directory


@pytest.fixture(scope="session")
def interpreting_model_directory(tmp_path_factory, model_bundle, store_directory):
    """The untrained model with the real interpreter, whose encoder is downloaded."""
    from gevlm.io.filesystem import Directory
    from gevlm.models.serialization import save_model
    from gevlm.programs.packaging import write_interpreter_files

    interpreter_directory, directory = tmp_path_factory.mktemp("interpreter"), tmp_path_factory.mktemp("interpreting")
    store = Store(store_directory)
    scene_ids = {example.scene_id for example in store.read_examples("generated/train")}
    write_interpreter_files(interpreter_directory, {scene_id: store.scene(scene_id) for scene_id in scene_ids})
    save_model(model_bundle._replace(interpreter_directory=interpreter_directory), Directory.from_location(directory))
    return directory


@pytest.fixture(scope="session")
def grounder(model_bundle):
    from gevlm import Grounder

    return Grounder(model_bundle)


@pytest.fixture
def run_command(capsys):
    """A function that runs a gevlm command in process, asserts that it succeeds, and returns its stdout."""

    def run(*arguments):
        exit_code = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert exit_code == 0, output.err
        return output.out

    return run


@pytest.fixture
def run_failing_command(capsys):
    """A function that runs a gevlm command in process, asserts that it fails with one line, and returns that line."""

    def run(*arguments):
        capsys.readouterr()
        exit_code = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert exit_code != 0
        assert len(output.err.splitlines()) == 1, output.err
        return output.err

    return run


@pytest.fixture
def ray_cluster(tmp_path):
    """A running Ray head node: the command that submits a job to it, and that command's environment."""
    options = ["--num-cpus=2", "--object-store-memory=300000000"]
    with start_ray_head(tmp_path / "head.log", *options, XDG_CACHE_HOME=str(tmp_path / "cache")) as head:
        yield head
