"""The properties of a GPU training step that a CPU can count: operators, host synchronizations and compilations."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.random_backbone import write_random_backbone
from gevlm.io.filesystem import Directory
from gevlm.models.packs import PackDataset, TrainingPack
from gevlm.models.pointer.dataset import PointerDataset
from gevlm.models.registry import get_model_spec
from gevlm.models.tokenizer import TextTokenizer
from gevlm.train.config import TrainConfig
from gevlm.train.micro_batches import MicroBatchDataset
from gevlm.train.recipes import Recipe
from gevlm.train.trainer_config import Sharding, TrainerConfig
from gevlm.training_data.corpus import Corpus

_PACK_COUNTS = (4, 64)
_NARROW_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 2000,
    "tie_word_embeddings": True,
}
_worker_dataset: MicroBatchDataset | None = None


class _StepInterruptedError(Exception):
    """Ends a step once it has done everything that is counted."""


def benchmark_step(store: str, backbone: str | None = None, steps: int = 500) -> dict[str, Any]:
    """Count what the default recipe does in its GPU configuration. This needs neither a GPU nor Ray.

    Args:
        store: A store with training data.
        backbone: By default, the small recipe's.
        steps: The number of steps over which compilations are counted.
    """
    from gevlm.train.device_defaults import PACKS_PER_GPU
    from gevlm.train.run import load_run_corpus
    from gevlm.train.run_plan import resolve_run

    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        options = TrainConfig(store=store, out=directory, backbone=backbone, steps=steps)
        corpus = load_run_corpus(options)
        training = resolve_run(options, corpus, None, time.time()).training
        assert training is not None
        recipe, dataset = training.trainer_config.recipe, training.dataset
        return {
            "benchmark": "step",
            **count_operators(recipe, corpus, Path(directory)),
            **count_compilations(_build_config(recipe, PACKS_PER_GPU, Path(directory)), dataset, steps),
        }


def count_operators(recipe: Recipe, corpus: Corpus, directory: Path) -> dict[str, Any]:
    """Record `Trainer.train_step`, including DeepSpeed and the optimizers, until it reads the loss.

    The model is narrow and the packs are short, so that 64 fit in a laptop's memory. Neither changes a count.
    """
    os.environ |= {"LOCAL_RANK": "0", "RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": "cpu"}
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

    import torch
    import torch.distributed as dist

    from gevlm.train.trainer import Trainer
    from tests.support.operators import OperatorRecorder

    texts = (example.text for examples in corpus.datasets.values() for example in examples[:1000])
    backbone = write_random_backbone(
        directory / "backbone", _NARROW_SHAPE | {"num_hidden_layers": recipe.model.layers}, texts
    )
    recipe = recipe.with_model(backbone=str(backbone), revision=None, object_hidden_size=16, pair_hidden_size=16)
    dataset = PointerDataset(corpus, TextTokenizer.from_directory(backbone), pack_tokens=128, seed=0)

    dist.init_process_group("gloo", (directory / "rendezvous").as_uri(), rank=0, world_size=1)
    operator_counts, synchronizations = {}, 0
    for pack_count in _PACK_COUNTS:
        config = _build_config(recipe, pack_count, directory)
        trainer = Trainer(config)
        trainer.train_step([(0, MicroBatchDataset(dataset, _build_config(recipe, 2, directory))[0])], 0.0)  # warmup
        micro_batch = MicroBatchDataset(dataset, config)[0]
        with (
            OperatorRecorder() as recorder,
            patch.object(torch.Tensor, "tolist", side_effect=_StepInterruptedError),
            contextlib.suppress(_StepInterruptedError),
        ):
            trainer.train_step([(0, micro_batch)], recipe.learning_rate)
        operator_counts[pack_count] = recorder.counts.total()
        # The micro-batch's arrays and the step's query counts are copied to the device asynchronously.
        synchronizations += len(recorder.synchronizing_operators) - len(micro_batch.get_shapes()) - 1
    dist.destroy_process_group()
    return {"operators_by_pack_count": operator_counts, "host_synchronizations": synchronizations}


def count_compilations(config: TrainerConfig, dataset: PackDataset, steps: int) -> dict[str, Any]:
    """Call the compiled loss on every step's micro-batch, which evaluates its guards, but do not execute its graph.

    Every shape is compiled here, whereas the trainer runs rare shapes eagerly. A graph break raises an error.
    """
    import torch

    from gevlm.models.lora import build_trainable_model

    step_counts: list[int] = []  # per graph

    def record_graph(*_: Any) -> Callable[..., None]:
        graph_index = len(step_counts)
        step_counts.append(0)

        def interrupt_step(*_: Any) -> None:
            step_counts[graph_index] += 1
            raise _StepInterruptedError

        return interrupt_step

    recipe = config.recipe
    model = build_trainable_model(recipe.model, torch.bfloat16, seed=0)
    compute_loss = torch.compile(
        get_model_spec(recipe.model).compute_loss, backend=record_graph, fullgraph=True, dynamic=False
    )
    with ProcessPoolExecutor(
        None, get_context("spawn"), _set_worker_dataset, (MicroBatchDataset(dataset, config),)
    ) as pool:
        for micro_batch in pool.map(_build_micro_batch, range(steps)):
            with contextlib.suppress(_StepInterruptedError):
                compute_loss(model, micro_batch.to("cpu"), recipe.dace_temperature)
    return {"steps": steps, "graph_breaks": 0, "compilations": len(step_counts), "steps_per_graph": step_counts}


def _build_config(recipe: Recipe, pack_count: int, directory: Path) -> TrainerConfig:
    """Return a GPU's configuration, in which a step is one micro-batch of `pack_count` packs."""
    return TrainerConfig(
        recipe=replace(recipe.with_model(cpu_quantization=None), packs_per_step=pack_count),
        run_directory=Directory.from_location(directory),
        checkpoint_interval=1,
        steps=1,
        sharding=Sharding(packs_per_micro_batch=pack_count),
    )


def _set_worker_dataset(dataset: MicroBatchDataset) -> None:
    global _worker_dataset
    _worker_dataset = dataset


def _build_micro_batch(index: int) -> TrainingPack:
    assert _worker_dataset is not None
    return _worker_dataset[index]
