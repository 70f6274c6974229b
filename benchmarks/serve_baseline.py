"""Serving baselines. Each runs in a separate process and has no HTTP overhead."""

import time
import warnings
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.baseline import ReferenceModel
from benchmarks.workload import BenchmarkScene, add_random_features, build_paper_pack
from gevlm.data.scene import Scene
from gevlm.inference.grounder import Grounder
from gevlm.models.backbone import fetch_backbone, load_backbone_config, load_tokenizer
from gevlm.models.metadata import read_metadata
from gevlm.models.object_token import prompts
from gevlm.models.object_token.inputs import PromptSample
from gevlm.models.quantization import can_quantize, quantize_linear_layers
from gevlm.train.recipes import RECIPES

BASELINE_NAMES = ("authors", "tuned", "plain")  # "plain" is gevlm's model without caching or batching
MEASUREMENT_SECONDS = 4  # per round
TUNED_BATCH_SIZE = 8
NEW_TOKEN_COUNT = 3

type BatchRunner = Callable[[Sequence[tuple[Scene, str]]], object]


_runners: dict[str, BatchRunner] = {}  # this process's baselines, by name


@torch.inference_mode()
def load_baselines(model_directory: Path, warmup_scene: BenchmarkScene) -> None:
    """Load and warm up each of `BASELINE_NAMES` in this process, on one thread."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Passing `repetition_penalty`")
    for name in BASELINE_NAMES:
        _runners[name] = (
            _load_plain(model_directory) if name == "plain" else _load_reference(model_directory, name == "tuned")
        )
        _runners[name]([(warmup_scene.scene, warmup_scene.texts[-1])])


@torch.inference_mode()
def measure_seconds_per_query(name: str, scenes: list[BenchmarkScene]) -> float:
    """Return the CPU time per query of a loaded baseline. Wall time would include the idle server's background load."""
    batch_size = TUNED_BATCH_SIZE if name == "tuned" else 1
    queries = cycle((entry.scene, text) for entry in scenes for text in entry.texts[:2])
    start_time, query_count = time.process_time(), 0
    while (elapsed_seconds := time.process_time() - start_time) < MEASUREMENT_SECONDS:
        _runners[name](list(islice(queries, batch_size)))
        query_count += batch_size
    return elapsed_seconds / query_count


def _load_plain(model_directory: Path) -> BatchRunner:
    grounder = Grounder.load(model_directory, cache_mb=0)
    return lambda queries: grounder.ground(*queries[0])


def _load_reference(model_directory: Path, tuned: bool) -> BatchRunner:
    """Load the authors' model, with the backbone and layer count of the model in `model_directory`.

    The authors decode with 5 beams and compute logits at every position. The `tuned` variant merges LoRA, decodes
    greedily, computes logits only at the last position, and runs its layers in int8 if gevlm's model does.
    """
    metadata, tokenizer = read_metadata(model_directory), load_tokenizer(model_directory)
    layer_count = load_backbone_config(model_directory).num_hidden_layers
    config = add_random_features(RECIPES["paper"].with_model(layers=layer_count)).model
    backbone_directory, _ = fetch_backbone(metadata.model.backbone, metadata.model.revision)
    reference = ReferenceModel.load(backbone_directory, config, getattr(torch, metadata.dtype), tuned=True).eval()
    llm = reference.llm.merge_and_unload() if tuned else reference.llm
    if tuned and metadata.model.cpu_quantization and can_quantize(next(llm.model.layers.parameters())):
        quantize_linear_layers(llm.model.layers)
    generation_options: dict[str, Any] = {
        "max_new_tokens": NEW_TOKEN_COUNT,
        "min_new_tokens": NEW_TOKEN_COUNT,
        "do_sample": False,
        "pad_token_id": 0,
    }
    if not tuned:
        generation_options |= {"num_beams": 5, "repetition_penalty": 3.0, "logits_to_keep": 0}

    def run_batch(queries: Sequence[tuple[Scene, str]]) -> object:
        sequences = []
        for scene, text in queries:
            sample = PromptSample(prompt=prompts.build_grounding_prompt(text))
            inputs = build_paper_pack(scene, [sample], config, tokenizer).inputs.to("cpu")
            sequences.append(reference.embed_sequence(inputs).to(reference.dtype))
        masks = [torch.ones(len(sequence), dtype=torch.long) for sequence in sequences]
        return llm.generate(
            inputs_embeds=pad_sequence(sequences, batch_first=True, padding_side="left"),
            attention_mask=pad_sequence(masks, batch_first=True, padding_side="left"),
            **generation_options,
        )

    return run_batch
