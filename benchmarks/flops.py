"""The floating-point operations and gradient size of the 7B recipes, counted on two randomly initialized layers."""

import copy
import re
import tempfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.workload import add_random_features, build_paper_pack, build_task_mixes, load_workload
from gevlm.models.packs import TrainingPack
from gevlm.train.recipes import RECIPES, VICUNA_LAYER_COUNT, VICUNA_SHAPE, Recipe

if TYPE_CHECKING:
    from torch import nn


class HashingTokenizer:
    """An offline substitute for Vicuna's tokenizer, with one token per word or punctuation mark."""

    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size

    def encode(self, text: str) -> list[int]:
        return [zlib.crc32(word.encode()) % self._vocabulary_size for word in re.findall(r"\w+|\S", text)]

    encode_cased = encode


def benchmark_flops(store: str | None = None) -> dict[str, Any]:
    """Count the FLOPs per example and the gradient bytes of `paper` and `large` at Vicuna's shape.

    Args:
        store: A store with scanrefer/val. By default GEVLM_TEST_DATA, or else generated rooms.
    """
    from transformers import LlamaConfig

    return {"benchmark": "flops", **count_recipes(LlamaConfig(**VICUNA_SHAPE, num_hidden_layers=2), store)}


def count_recipes(backbone_config: Any, store: str | None) -> dict[str, dict[str, float]]:
    tokenizer: Any = HashingTokenizer(backbone_config.vocab_size)
    paper_recipe = add_random_features(RECIPES["paper"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = load_workload(store, Path(temporary_directory))
        mix = build_task_mixes(workload)[0]
    paper_pack = build_paper_pack(mix.scene, mix.samples, paper_recipe.model, tokenizer)
    return {
        "paper": _count_pack(backbone_config, paper_recipe, paper_pack),
        "large": _count_pack(backbone_config, RECIPES["large"], workload.scenes[0].build_pointer_pack(tokenizer)),
    }


def _count_pack(backbone_config: Any, recipe: Recipe, pack: TrainingPack) -> dict[str, float]:
    """Count one forward and backward pass, and extrapolate from the first layer, because the last one skips tokens."""
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    from benchmarks.baseline import accumulate_gradients
    from gevlm.models.lora import build_model_with_lora

    llm = AutoModelForCausalLM.from_config(copy.deepcopy(backbone_config))
    model = build_model_with_lora(recipe.model, llm.base_model, llm.get_output_embeddings().weight.detach())
    with FlopCounterMode(display=False) as counter:
        accumulate_gradients(model, recipe, [pack])
    flops_by_module = counter.get_flop_counts()
    layer_flops = next(sum(counts.values()) for name, counts in flops_by_module.items() if name.endswith("layers.0"))
    omitted_layer_count = VICUNA_LAYER_COUNT - len(model.backbone.layers)
    total_flops = counter.get_total_flops() + omitted_layer_count * layer_flops
    parameter_count = _count_trainable(model) + omitted_layer_count * _count_trainable(model.backbone.layers[0])
    return {
        "teraflop_per_example": round(total_flops / pack.targets.query_count / 1e12, 3),
        "gradient_gb": round(4 * parameter_count / 1e9, 3),
    }


def _count_trainable(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
