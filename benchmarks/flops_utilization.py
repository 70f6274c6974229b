"""Model FLOPs utilization: achieved FLOP/s as a fraction of this CPU's measured matrix multiplication rate."""

import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baseline import accumulate_gradients
from benchmarks.workload import BenchmarkScene
from gevlm.data.queries import Query
from gevlm.distributed.session import count_physical_cores
from gevlm.inference.grounder import Grounder
from gevlm.models.lora import build_trainable_model
from gevlm.models.packs import TrainingPack
from gevlm.models.serialization import load_model
from gevlm.train.recipes import Recipe

_MATRIX_SIZE = 1024


def measure_training_utilization(
    recipe: Recipe, packs: list[TrainingPack], examples_per_second: float, precision: str
) -> dict[str, float]:
    """Count the FLOPs of the forward and backward passes. The optimizer's are excluded."""
    model = build_trainable_model(recipe.model, torch.float32, seed=0)
    calls_per_second = examples_per_second / sum(pack.targets.query_count for pack in packs)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return _compute_utilization(partial(accumulate_gradients, model, recipe, packs), calls_per_second, dtype)


def measure_serving_utilization(
    model_directory: Path, scenes: Sequence[BenchmarkScene], queries_per_scene: int, queries_per_second: float
) -> dict[str, float]:
    bundle = load_model(model_directory)
    bundle.model.config = bundle.model.config.with_changes(cpu_quantization=None)  # torch counts no int8 FLOPs
    grounder = Grounder(bundle)

    def run_queries() -> None:
        for entry in scenes:
            grounder.ground_many(entry.scene, [Query(text=text) for text in entry.texts[:queries_per_scene]])

    calls_per_second = queries_per_second / (len(scenes) * queries_per_scene)
    return _compute_utilization(run_queries, calls_per_second, getattr(torch, grounder.metadata.dtype))


def _compute_utilization(
    function: Callable[[], object], calls_per_second: float, dtype: torch.dtype
) -> dict[str, float]:
    with FlopCounterMode(display=False) as counter:
        function()
    achieved_flops = counter.get_total_flops() * calls_per_second

    torch.set_num_threads(1)
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype)
    matmul_seconds = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=20))
    peak_flops = count_physical_cores() * 2 * _MATRIX_SIZE**3 / matmul_seconds
    return {
        "gflops": round(achieved_flops / 1e9),
        "processor_gflops": round(peak_flops / 1e9),
        "share": round(achieved_flops / peak_flops, 2),
    }
