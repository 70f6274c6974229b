"""Training throughput and memory of the paper's model, in gevlm's trainer and in the authors' recipe."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.training_throughput import (
    BaselineName,
    Measurement,
    measure_baseline,
    measure_in_alternating_rounds,
    measure_trainer,
    plan_benchmark_workers,
    resolve_benchmark_recipe,
)
from benchmarks.workload import (
    OBJECTS_PER_SCENE,
    SAMPLES_PER_TASK,
    TaskMix,
    add_random_features,
    build_paper_pack,
    build_task_mixes,
    list_question_datasets,
    load_workload,
)
from gevlm.train.recipes import Recipe

AUTHORS_BATCH_SIZE = 32
_FULL_DEPTH_BATCH_SIZE = 8


def benchmark_paper_model(
    store: str | None = None, model: str | None = None, full_depth: bool = False, rounds: int = 3
) -> dict[str, Any]:
    """Time the paper's model in gevlm's trainer and in the authors' recipe, on an approximation of its task mix.

    Args:
        store: A store with scanrefer/val. By default GEVLM_TEST_DATA, or else generated rooms.
        model: A trained model whose backbone and layer count to use. By default, the small recipe's.
        full_depth: Use all of the backbone's layers. The baselines then use a batch size of 8, to fit in memory.
        rounds: How many times each side is timed, in turn, on other packs.
    """
    recipe, backbone_directory, layer_count = resolve_benchmark_recipe("paper", model)
    recipe = add_random_features(recipe.with_model(layers=layer_count) if full_depth else recipe)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = load_workload(store, Path(temporary_directory))
        datasets, mixes = [workload.dataset, *list_question_datasets(workload.store)], build_task_mixes(workload)
        result = _compare_with_baselines(
            recipe, backbone_directory, mixes, Path(temporary_directory), full_depth, rounds
        )
    return {
        "benchmark": "paper",
        "texts": datasets,
        "objects": OBJECTS_PER_SCENE,
        "rows_in_16": SAMPLES_PER_TASK,
        **result,
    }


def _compare_with_baselines(
    recipe: Recipe,
    backbone_directory: Path,
    mixes: list[TaskMix],
    temporary_directory: Path,
    full_depth: bool,
    round_count: int,
) -> dict[str, Any]:
    from gevlm.models.backbone import load_tokenizer

    timed_steps, batch_size = (1, _FULL_DEPTH_BATCH_SIZE) if full_depth else (2, recipe.pack_size)
    build_pack = partial(build_paper_pack, config=recipe.model, tokenizer=load_tokenizer(backbone_directory))
    full_packs = [partial(build_pack, mix.scene, mix.samples) for mix in mixes]
    single_examples = [partial(build_pack, mix.scene, [sample]) for mix in mixes for sample in mix.samples]
    random.Random(0).shuffle(single_examples)
    workers = plan_benchmark_workers(recipe).workers

    def measure_ours(selection: slice) -> Measurement:
        return measure_trainer(
            recipe, full_packs[selection], temporary_directory, warmup_steps=1, timed_steps=timed_steps
        )

    def measure_other(name: BaselineName, selection: slice) -> Measurement:
        return measure_baseline(name, recipe, backbone_directory, workers, single_examples[selection], batch_size)

    sides: dict[str, Callable[[slice], Measurement]] = {
        "authors": partial(measure_other, "authors"),
        "ours": measure_ours,
        "tuned": partial(measure_other, "tuned"),
    }
    measurements = measure_in_alternating_rounds(sides, round_count)
    ours = measurements["ours"]
    throughputs = {name: measurement.examples_per_second for name, measurement in measurements.items()}
    peak_gb = {name: round(measurement.peak_gb, 2) for name, measurement in measurements.items()}
    if not full_depth:  # in a single process, since one per core may exceed the machine's memory
        one_worker = replace(workers, count=1, thread_count=workers.count * workers.thread_count)
        full_batch = measure_baseline(
            "authors", recipe, backbone_directory, one_worker, single_examples, AUTHORS_BATCH_SIZE
        )
        peak_gb[f"authors_at_{AUTHORS_BATCH_SIZE}_rows"] = round(full_batch.peak_gb, 2)
    return {
        "layers": recipe.model.layers,
        "workers": workers.count,
        "baselines_batch": batch_size,
        "precision": workers.precision,
        "examples_per_second": {name: round(throughput, 2) for name, throughput in throughputs.items()},
        "peak_gb": peak_gb,
        "memory_vs": {name: round(ours.peak_gb / peak, 2) for name, peak in peak_gb.items() if name != "ours"},
        "vs_authors": round(throughputs["ours"] / throughputs["authors"], 1),
        "vs_tuned": round(throughputs["ours"] / throughputs["tuned"], 1),
    }
