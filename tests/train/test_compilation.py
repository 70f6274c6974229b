"""Which code is compiled, and how often. test_sharding.py compares compiled runs with eager ones."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from gevlm import Store
from gevlm.io.filesystem import Directory
from gevlm.models.pointer.collation import stack_packs
from gevlm.models.pointer.dataset import PointerDataset
from gevlm.models.pointer.spec import PointerSpec
from gevlm.train import compilation
from gevlm.train.recipes import RECIPES
from gevlm.train.trainer_config import Sharding, TrainerConfig
from gevlm.training_data.corpus import load_corpus

CONFIG = TrainerConfig(
    recipe=RECIPES["small"],
    run_directory=Directory.from_location("."),
    checkpoint_interval=1,
    sharding=Sharding(packs_per_micro_batch=2),
)


@pytest.fixture(scope="module")
def micro_batches(store_directory, tokenizer):
    """Two micro-batches of different sequence lengths."""
    corpus = load_corpus(Store(store_directory))
    datasets = [PointerDataset(corpus, tokenizer, pack_tokens=pack_tokens, seed=0) for pack_tokens in (100, 250)]
    return [stack_packs([dataset[0], dataset[1]], 0).to("cpu") for dataset in datasets]


def test_whole_step_is_compiled_only_for_frequent_shapes(create_model, micro_batches, monkeypatch):
    compiled_loss = Mock()
    monkeypatch.setattr(torch, "compile", Mock(return_value=compiled_loss))
    monkeypatch.setattr(PointerSpec, "compute_loss", Mock())
    monkeypatch.setattr(compilation, "EAGER_CALLS_BEFORE_RECOMPILATION", 3)
    compute_loss = compilation.build_loss_function(create_model(), replace(CONFIG, compile_backend="eager"))
    indices = (1, 0, 0, 0, 1, 1, 1, 0)
    is_compiled = [compute_loss(micro_batches[index]) is compiled_loss.return_value for index in indices]
    assert is_compiled == [False, False, False, True, False, False, True, True]


def test_layers_of_a_deep_backbone_share_their_graphs(create_model, micro_batches, monkeypatch):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    model = create_model(lora_layers=None, dropout=0, pair_hidden_size=4).train()
    assert len(model.backbone.layers) > 1
    expected_losses = [compilation.build_loss_function(model, CONFIG)(batch).total for batch in micro_batches]
    monkeypatch.setattr(compilation, "MAX_WHOLE_STEP_LAYERS", 1)
    compute_loss = compilation.build_loss_function(model, replace(CONFIG, compile_backend=record_graph))
    assert_close([compute_loss(batch).total for batch in micro_batches], expected_losses)
    assert len(graphs) == 2  # the first length, then any length
