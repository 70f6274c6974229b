"""Training throughput of the default recipe, compared with the authors' recipe."""

import tempfile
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
    TEXTS_PER_SCENE,
    BenchmarkScene,
    add_random_features,
    build_paper_pack,
    load_workload,
)
from gevlm.train.recipes import RECIPES, Recipe

BASELINE_BATCH_SIZE = 8  # at the authors' 32 per GPU, each copy of the logits would take 2 GB
_BASELINE_NAMES: tuple[BaselineName, ...] = ("authors", "tuned", "unpacked")


def benchmark_training(
    store: str | None = None, model: str | None = None, full_depth: bool = True, rounds: int = 3
) -> dict[str, Any]:
    """Time training of gevlm and of the baselines, with the same backbone, layers and cores.

    Args:
        store: A store with scanrefer/val. By default GEVLM_TEST_DATA, or else generated rooms.
        model: A trained model whose backbone and layer count to use. By default, the small recipe's.
        full_depth: Also time the backbone with all of its layers.
        rounds: How many times each side is timed, in turn, on other packs.
    """
    recipe, backbone_directory, layer_count = resolve_benchmark_recipe("small", model)
    with tempfile.TemporaryDirectory() as temporary_directory:
        workload = load_workload(store, Path(temporary_directory), max_packs_per_scene=4)
        compare = partial(_compare_with_baselines, backbone_directory, workload.scenes, Path(temporary_directory))
        result = compare(recipe, timed_steps=20, round_count=rounds)
        if full_depth:
            result["full_depth"] = compare(
                recipe.with_model(layers=layer_count), timed_steps=4, round_count=min(rounds, 2)
            )
    return {
        "benchmark": "train",
        "texts": workload.dataset,
        "objects": OBJECTS_PER_SCENE,
        "texts_per_scene": TEXTS_PER_SCENE,
        **result,
    }


def _compare_with_baselines(
    backbone_directory: Path,
    scenes: list[BenchmarkScene],
    temporary_directory: Path,
    recipe: Recipe,
    timed_steps: int,
    round_count: int,
) -> dict[str, Any]:
    from benchmarks.flops_utilization import measure_training_utilization
    from gevlm.models.backbone import load_tokenizer

    tokenizer = load_tokenizer(backbone_directory)
    model_fields = recipe.model.model_dump(include={"layers", "cpu_quantization"})
    paper_recipe = add_random_features(RECIPES["paper"].with_model(**model_fields))
    workers = plan_benchmark_workers(recipe).workers
    full_packs = [partial(entry.build_pointer_pack, tokenizer) for entry in scenes]
    pointer_examples, paper_examples = [], []
    samples_by_scene = [entry.build_grounding_samples() for entry in scenes]
    for index in range(TEXTS_PER_SCENE):
        for entry, samples in zip(scenes, samples_by_scene, strict=True):
            pointer_examples.append(partial(entry.build_pointer_pack, tokenizer, slice(index, index + 1)))
            paper_examples.append(
                partial(build_paper_pack, entry.scene, [samples[index]], paper_recipe.model, tokenizer)
            )

    def measure_ours(selection: slice) -> Measurement:
        return measure_trainer(
            recipe, full_packs[selection], temporary_directory, warmup_steps=3, timed_steps=timed_steps
        )

    def measure_other(name: BaselineName, selection: slice) -> Measurement:
        side_recipe, examples = (recipe, pointer_examples) if name == "unpacked" else (paper_recipe, paper_examples)
        return measure_baseline(
            name, side_recipe, backbone_directory, workers, examples[selection], BASELINE_BATCH_SIZE
        )

    sides = {"ours": measure_ours} | {name: partial(measure_other, name) for name in _BASELINE_NAMES}
    measurements = measure_in_alternating_rounds(sides, round_count)
    ours = measurements["ours"]
    throughputs = {name: measurement.examples_per_second for name, measurement in measurements.items()}
    sample_packs = [build_pack() for build_pack in full_packs[:8]]
    return {
        "layers": recipe.model.layers,
        "workers": workers.count,
        "threads_per_worker": workers.thread_count,
        "precision": workers.precision,
        "examples_per_second": {name: round(throughput, 2) for name, throughput in throughputs.items()},
        "worker_gb": round(ours.peak_gb, 2),
        "matrix_rate": measure_training_utilization(recipe, sample_packs, ours.examples_per_second, workers.precision),
        "from_a_different_model": round(throughputs["unpacked"] / throughputs["authors"], 1),
        "from_packing": round(throughputs["ours"] / throughputs["unpacked"], 1),
        "vs_authors": round(throughputs["ours"] / throughputs["authors"], 1),
        "vs_tuned": round(throughputs["ours"] / throughputs["tuned"], 1),
    }
