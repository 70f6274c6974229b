"""Times gevlm's trainer, and the baselines with the same number of processes and threads."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Literal, NamedTuple

import benchmarks
from benchmarks.memory import get_peak_rss_bytes
from gevlm.distributed.session import open_ray_session
from gevlm.errors import InputError
from gevlm.io.filesystem import Directory
from gevlm.models.metadata import read_metadata
from gevlm.models.packs import PackDataset, TrainingPack
from gevlm.progress import log_message
from gevlm.train.config import TrainConfig
from gevlm.train.recipes import RECIPES, Recipe
from gevlm.train.state import StepRecord, StepReport
from gevlm.train.trainer_config import TrainerConfig

if TYPE_CHECKING:
    from gevlm.train.hardware import WorkerGroup
    from gevlm.train.memory import WorkerPlan

_DEFAULT_OPTIONS = TrainConfig(store="", out="")

type PackFactories = Sequence[Callable[[], TrainingPack]]
# "authors" is `ReferenceModel`; "tuned" has no activation checkpointing, and gevlm's quantization;
# "unpacked" is gevlm's model.
type BaselineName = Literal["authors", "tuned", "unpacked"]


class BenchmarkRecipe(NamedTuple):
    recipe: Recipe
    backbone_directory: Path
    backbone_layer_count: int  # before truncation


@dataclass(frozen=True, kw_only=True)
class Measurement:
    examples_per_second: float  # summed over processes
    peak_gb: float  # of one process
    workers: WorkerGroup
    records: list[StepRecord] = field(default_factory=list)  # of gevlm's trainer, including the warmup


@dataclass(frozen=True)
class _FactoryDataset:
    """A `PackDataset` of the results of `pack_factories`."""

    pack_factories: PackFactories
    packs_per_epoch = None

    def __getitem__(self, index: int) -> TrainingPack:
        return self.pack_factories[index]()

    def summarize(self) -> list[str]:
        return []


def resolve_benchmark_recipe(recipe_name: str, model_location: str | None) -> BenchmarkRecipe:
    """Return the named recipe with the backbone and layer count of a trained model, or else of `small`."""
    from gevlm.models.backbone import fetch_backbone, load_backbone_config

    source = read_metadata(model_location).model if model_location else RECIPES["small"].model
    backbone_directory, _ = fetch_backbone(source.backbone, source.revision)
    layer_count = load_backbone_config(backbone_directory).num_hidden_layers
    recipe = RECIPES[recipe_name].with_model(
        backbone=source.backbone, revision=source.revision, layers=min(source.layers or layer_count, layer_count)
    )
    return BenchmarkRecipe(recipe, backbone_directory, layer_count)


def measure_in_alternating_rounds(
    sides: Mapping[str, Callable[[slice], Measurement]], round_count: int
) -> dict[str, Measurement]:
    """Return each side's mean over `round_count` rounds, so that a change in the host's load affects all sides alike.

    A side must take its pack factories at the slice that it receives, which is disjoint from those of other rounds.
    """
    measurements: dict[str, list[Measurement]] = {name: [] for name in sides}
    for round_index in range(round_count):
        for name in reversed(list(sides)) if round_index % 2 else sides:
            measurements[name].append(sides[name](slice(round_index, None, round_count)))
    return {
        name: Measurement(
            examples_per_second=fmean(measurement.examples_per_second for measurement in rounds),
            peak_gb=max(measurement.peak_gb for measurement in rounds),
            workers=rounds[0].workers,
        )
        for name, rounds in measurements.items()
    }


def plan_benchmark_workers(recipe: Recipe, options: TrainConfig = _DEFAULT_OPTIONS) -> WorkerPlan:
    """Return the default workers and sharding for the batch size of `recipe`."""
    from gevlm.train.memory import plan_workers

    return plan_workers(replace(options, packs_per_step=recipe.packs_per_step), recipe, precision=None)


def measure_trainer(
    recipe: Recipe,
    pack_factories: PackFactories,
    temporary_directory: Path,
    *,
    warmup_steps: int,
    timed_steps: int,
    options: TrainConfig = _DEFAULT_OPTIONS,
) -> Measurement:
    """Time gevlm's trainer on Ray, with the workers and sharding of `options`. No pack is used twice."""
    from gevlm.train.device_defaults import choose_compile_backend

    workers, sharding = plan_benchmark_workers(recipe, options)
    steps = min(warmup_steps + timed_steps, len(pack_factories) // recipe.packs_per_step)
    if steps <= warmup_steps:
        raise InputError(f"the workload has {len(pack_factories)} packs, too few for {warmup_steps + 1} steps")
    config = TrainerConfig(
        recipe=recipe,
        run_directory=Directory.from_location(tempfile.mkdtemp(dir=temporary_directory)),
        steps=steps,
        checkpoint_interval=steps,
        precision=workers.precision,
        sharding=sharding,
        compile_backend=choose_compile_backend(options, workers),
    )
    reports = record_training_steps(config, workers, _FactoryDataset(pack_factories))
    records = [report.record for report in reports]
    throughput = compute_throughput(records[warmup_steps:])
    log_message(f"{recipe.model.layers or 'All'} layers, ours ({sharding}): {throughput:.1f} examples per second")
    peak_gb = max(report.peak_memory_bytes for report in reports) / 1e9
    return Measurement(examples_per_second=throughput, peak_gb=peak_gb, workers=workers, records=records)


def record_training_steps(
    config: TrainerConfig, workers: WorkerGroup, dataset: PackDataset, validation_packs: Sequence[TrainingPack] = ()
) -> list[StepReport]:
    reports: list[StepReport] = []
    with open_ray_session():
        import ray

        from gevlm.train.ray_train import run_workers

        ray.cloudpickle.register_pickle_by_value(benchmarks)  # workers may be unable to import this package
        run_workers(config, workers, dataset, validation_packs, reports.append)
    return reports


def compute_throughput(records: Sequence[StepRecord]) -> float:
    """Return the examples per second of `records`."""
    return sum(record.query_count for record in records) / sum(record.seconds for record in records)


def measure_baseline(
    name: BaselineName,
    recipe: Recipe,
    backbone_directory: Path,
    workers: WorkerGroup,
    pack_factories: PackFactories,
    batch_size: int,
) -> Measurement:
    """Time a baseline in `workers.count` independent processes, which favors it: they synchronize no gradients."""
    measure = partial(_measure_baseline_process, name, recipe, backbone_directory, workers, batch_size)
    with ProcessPoolExecutor(workers.count, get_context("spawn")) as pool:
        futures = [pool.submit(measure, pack_factories[rank :: workers.count], rank) for rank in range(workers.count)]
        measurements = [future.result() for future in futures]
    throughput = sum(measurement.examples_per_second for measurement in measurements)
    log_message(f"{recipe.model.layers} layers, {name}: {throughput:.2f} examples per second")
    peak_gb = max(measurement.peak_gb for measurement in measurements)
    return Measurement(examples_per_second=throughput, peak_gb=peak_gb, workers=workers)


def _measure_baseline_process(
    name: BaselineName,
    recipe: Recipe,
    backbone_directory: Path,
    workers: WorkerGroup,
    batch_size: int,
    pack_factories: PackFactories,
    rank: int,
) -> Measurement:
    import torch

    from benchmarks.baseline import ReferenceModel, measure_model_throughput, measure_reference_throughput
    from gevlm.models.lora import build_trainable_model
    from gevlm.models.quantization import can_quantize, quantize_linear_layers

    torch.set_num_threads(workers.thread_count)
    device = torch.device("cuda", rank) if workers.uses_gpus else torch.device("cpu")
    if workers.uses_gpus:
        torch.cuda.set_device(device)
    dtype = torch.bfloat16 if workers.precision == "bf16" else torch.float32
    if name == "unpacked":
        model = build_trainable_model(recipe.model, dtype, seed=0, device=device)
        model.quantize_for_cpu()
        throughput = measure_model_throughput(model, recipe, pack_factories, batch_size)
    else:
        reference = ReferenceModel.load(backbone_directory, recipe.model, dtype, tuned=name == "tuned").to(device)
        if (
            name == "tuned"
            and recipe.model.cpu_quantization
            and can_quantize(torch.zeros(0, dtype=dtype, device=device))
        ):
            quantize_linear_layers(reference.llm.get_decoder().layers)
        throughput = measure_reference_throughput(reference, recipe, pack_factories, batch_size)
    return Measurement(examples_per_second=throughput, peak_gb=get_peak_rss_bytes() / 1e9, workers=workers)
