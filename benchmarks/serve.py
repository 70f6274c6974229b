"""Throughput and latency over HTTP of `gevlm serve` with its defaults, compared with the authors' inference code."""

import math
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from itertools import chain, count, cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.memory import measure_descendant_pss_bytes
from benchmarks.serve_traffic import (
    ACTIVE_SCENE_COUNT,
    QUERIES_PER_SCENE,
    RequestBody,
    get_translated_rows,
    prepare_scene_queries,
    prepare_traffic,
)
from benchmarks.training_throughput import resolve_benchmark_recipe
from benchmarks.workload import OBJECTS_PER_SCENE, BenchmarkScene, load_workload
from gevlm.distributed.session import count_physical_cores
from gevlm.errors import GevlmError
from gevlm.io.filesystem import Directory
from gevlm.models.builtin_assembly import fetch_model_location
from gevlm.progress import log_message
from gevlm.train.recipes import Recipe
from serve_app.config import ServeConfig
from serve_app.run import serving
from tests.support.http_load import (
    TimedResponse,
    count_running_replicas,
    require_success,
    send_ground_requests,
)

if TYPE_CHECKING:
    from serve_app.app import ReplicaPlan

CLIENTS_PER_CORE = 16
LOAD_CLIENTS_PER_REPLICA = 6  # above the autoscaler's target
ROUND_COUNT = 3
WARMUP_SCENES_PER_REPLICA = 60  # more than the default cache holds
SCALE_UP_TIMEOUT_SECONDS = 300
MEMORY_SAMPLE_COUNT = 5


def benchmark_serving(store: str | None = None, model: str | None = None, full_depth: bool = True) -> dict[str, Any]:
    """Time the server and the baselines, with the same backbone, layers and cores.

    Args:
        store: A store with scanrefer/val. By default GEVLM_TEST_DATA, or else generated rooms.
        model: The model to serve. By default an untrained model of the small recipe, which has the same speed.
        full_depth: Also time an untrained model with every layer of the backbone.
    """
    recipe, _, backbone_layer_count = resolve_benchmark_recipe("small", model)
    with tempfile.TemporaryDirectory() as temporary_path:
        temporary_directory = Path(temporary_path)
        _, dataset, workload = load_workload(store, temporary_directory)
        model_directory = Path(
            fetch_model_location(model) if model else save_untrained_model(recipe, temporary_directory)
        )
        results = _compare_with_baselines(model_directory, workload)
        if full_depth:
            model_directory = save_untrained_model(recipe.with_model(layers=backbone_layer_count), temporary_directory)
            full_depth_results = _compare_with_baselines(model_directory, workload[:30])
            results["full_depth"] = {"layers": backbone_layer_count, **full_depth_results}
    settings = {"texts": dataset, "objects": OBJECTS_PER_SCENE, "layers": recipe.model.layers}
    return {"benchmark": "serve", **settings, **results}


def benchmark_serving_memory(store: str | None = None, scenes: int = 10_000) -> dict[str, Any]:
    """Measure the total PSS of the server's processes while it answers one query about each of many distinct scenes.

    Args:
        store: A store with scanrefer/val. By default GEVLM_TEST_DATA, or else generated rooms.
        scenes: The number of scenes. For speed, each has 10 to 40 objects, and the model has one layer.
    """
    recipe, rng = resolve_benchmark_recipe("small", None)[0].with_model(layers=1), random.Random(0)

    def build_body(offset: int, item: BenchmarkScene) -> RequestBody:
        scene = item.scene.select_objects(range(rng.randint(10, 40)))
        return {"objects": get_translated_rows(scene, offset), "text": item.texts[0]}

    with tempfile.TemporaryDirectory() as temporary_path:
        _, _, workload = load_workload(store, Path(temporary_path))
        bodies = map(build_body, count(), cycle(workload))
        model_directory = save_untrained_model(recipe, Path(temporary_path))
        config = ServeConfig(model=str(model_directory), min_replicas=count_physical_cores())
        with serving(config, port=0) as url:
            megabytes_by_scene_count = {}
            for sample_number in range(1, MEMORY_SAMPLE_COUNT + 1):
                require_success(send_ground_requests(url, islice(bodies, scenes // MEMORY_SAMPLE_COUNT), 16))
                pss_bytes = measure_descendant_pss_bytes()
                megabytes_by_scene_count[sample_number * scenes // MEMORY_SAMPLE_COUNT] = round(pss_bytes / 1e6)
                log_message(f"Megabytes by scene count: {megabytes_by_scene_count}")
    return {"benchmark": "serve-memory", "replicas": config.min_replicas, "megabytes_after": megabytes_by_scene_count}


def measure_server_under_load(
    model_directory: Path, workload: list[BenchmarkScene], seconds: float = 20
) -> dict[str, Any]:
    """Start `gevlm serve` with its defaults, and send it requests from one process per ingress replica.

    The load lasts about `seconds`. Texts recur on translated copies of the scenes, but no query repeats.
    """
    with _start_warm_server(model_directory, workload) as (url, plan), ExitStack() as stack:
        pools = [stack.enter_context(_start_process()) for _ in range(plan.ingress_replicas)]
        clients_per_process = math.ceil(LOAD_CLIENTS_PER_REPLICA * plan.max_replicas / len(pools))

        def run_round(offsets: range) -> tuple[float, list[float]]:
            uploads = [
                pool.submit(prepare_traffic, url, workload, offsets[index :: len(pools)])
                for index, pool in enumerate(pools)
            ]
            wait(uploads)
            futures = [
                pool.submit(_time_requests, url, upload.result(), clients_per_process)
                for pool, upload in zip(pools, uploads, strict=True)
            ]
            start_times, end_times, latency_lists = zip(*(future.result() for future in futures), strict=True)
            latencies = list(chain.from_iterable(latency_lists))
            return len(latencies) / (max(end_times) - min(start_times)), latencies

        calibration_count = ACTIVE_SCENE_COUNT * plan.max_replicas
        estimated_throughput, _ = run_round(range(calibration_count))
        scene_count = max(len(pools), round(seconds * estimated_throughput / QUERIES_PER_SCENE))
        throughput, latencies = run_round(range(calibration_count, calibration_count + scene_count))
    return {
        "queries_per_second": round(throughput, 1),
        **{f"p{percentile}_ms": round(1000 * np.percentile(latencies, percentile)) for percentile in (50, 99)},
        "clients": clients_per_process * len(pools),
        "replicas": plan.max_replicas,
        "ingress_replicas": plan.ingress_replicas,
    }


def _compare_with_baselines(model_directory: Path, workload: list[BenchmarkScene]) -> dict[str, Any]:
    """Time the server and each baseline in `ROUND_COUNT` alternating rounds, each on other scenes of `workload`."""
    from benchmarks.flops_utilization import measure_serving_utilization
    from benchmarks.serve_baseline import BASELINE_NAMES, load_baselines

    core_count = count_physical_cores()
    client_count = CLIENTS_PER_CORE * core_count
    load_responses, seconds_by_side = list[TimedResponse](), defaultdict[str, list[float]](list)
    with ExitStack() as stack:
        pools = [stack.enter_context(_start_process()) for _ in range(core_count)]
        for future in [pool.submit(load_baselines, model_directory, workload[0]) for pool in pools]:
            future.result()
        with _start_warm_server(model_directory, workload) as (url, _):
            for offsets in np.array_split(np.arange(len(workload)), min(ROUND_COUNT, len(workload))):
                bodies = prepare_traffic(url, workload, offsets.tolist())
                start_time = time.perf_counter()
                load_responses += require_success(send_ground_requests(url, bodies, client_count))
                seconds_by_side["ours"].append((time.perf_counter() - start_time) / len(bodies))
                for name in BASELINE_NAMES:
                    scenes = [workload[offset] for offset in offsets]
                    seconds_by_side[name].append(_time_baseline(name, scenes, pools) / core_count)
                rates = ", ".join(f"{name} {1 / seconds[-1]:.2f}" for name, seconds in seconds_by_side.items())
                log_message(f"Queries per second: {rates}")
            unused_texts = slice(QUERIES_PER_SCENE, QUERIES_PER_SCENE + 2)
            serial_bodies = [
                body
                for offset, item in enumerate(workload, len(workload))
                for body in prepare_scene_queries(url, item, offset, unused_texts)
            ]
            serial_latencies = _summarize_latencies(require_success(send_ground_requests(url, serial_bodies, 1)))
        authors_serial_ms = 1000 * _time_baseline("authors", workload, pools[:1])
    throughputs = {name: 1 / fmean(seconds) for name, seconds in seconds_by_side.items()}
    throughput = throughputs["ours"]
    round_ratios = np.divide(seconds_by_side["authors"], seconds_by_side["ours"])
    return {
        "cores": core_count,
        "clients": client_count,
        "queries": len(load_responses),
        "queries_per_second": {name: round(value, 2) for name, value in throughputs.items()},
        "ms_alone": serial_latencies | {"authors": round(authors_serial_ms)},
        "ms_under_load": _summarize_latencies(load_responses),
        "new_scene_p99_vs_authors": round(authors_serial_ms / serial_latencies["new"]["p99"], 1),
        "matrix_rate": measure_serving_utilization(model_directory, workload[:20], QUERIES_PER_SCENE, throughput),
        "from_a_different_model": round(throughputs["plain"] / throughputs["authors"], 1),
        "from_cache_and_batches": round(throughput / throughputs["plain"], 1),
        "vs_authors_by_round": round_ratios.round(1).tolist(),
        "vs_authors": round(throughput / throughputs["authors"], 1),
        "vs_tuned": round(throughput / throughputs["tuned"], 1),
    }


@contextmanager
def _start_warm_server(model_directory: Path, workload: list[BenchmarkScene]) -> Iterator[tuple[str, ReplicaPlan]]:
    """Yield the URL and plan of a default server that has scaled up, and has filled its replicas' scene caches."""
    config = ServeConfig(model=str(model_directory))
    with serving(config, port=0) as url:
        from serve_app.app import plan_replicas  # Serve reads the session's environment at import

        plan, deadline = plan_replicas(config), time.monotonic() + SCALE_UP_TIMEOUT_SECONDS
        # The offsets are negative, so that no timed query is about these scenes.
        bodies = (
            {"objects": get_translated_rows(item.scene, -offset), "text": "the chair"}
            for offset, item in enumerate(cycle(workload), 1)
        )

        def send_new_scenes(scenes_per_replica: int) -> None:
            next_bodies = islice(bodies, scenes_per_replica * plan.max_replicas)
            require_success(send_ground_requests(url, next_bodies, LOAD_CLIENTS_PER_REPLICA * plan.max_replicas))

        while (replica_count := count_running_replicas()) < plan.max_replicas:
            if time.monotonic() > deadline:
                raise GevlmError(f"only {replica_count} of {plan.max_replicas} replicas started before the timeout")
            send_new_scenes(4 * LOAD_CLIENTS_PER_REPLICA)
        send_new_scenes(WARMUP_SCENES_PER_REPLICA)
        yield url, plan


def _start_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def _time_requests(url: str, bodies: list[RequestBody], client_count: int) -> tuple[float, float, list[float]]:
    """Return the start time, the end time and each request's latency."""
    start_time = time.monotonic()
    responses = require_success(send_ground_requests(url, bodies, client_count))
    return start_time, time.monotonic(), [response.seconds for response in responses]


def _summarize_latencies(responses: list[TimedResponse]) -> dict[str, Any]:
    def compute_percentiles_ms(is_new_scene: bool) -> dict[str, int]:
        seconds = [response.seconds for response in responses if ("objects" in response.request_body) == is_new_scene]
        return {f"p{percentile}": round(1000 * np.percentile(seconds, percentile)) for percentile in (50, 99)}

    return {"cached": compute_percentiles_ms(False), "new": compute_percentiles_ms(True)}


def _time_baseline(name: str, scenes: list[BenchmarkScene], pools: list[ProcessPoolExecutor]) -> float:
    """Return the mean seconds per query of the processes of `pools`, which run the baseline concurrently."""
    from benchmarks.serve_baseline import measure_seconds_per_query

    futures = [pool.submit(measure_seconds_per_query, name, scenes) for pool in pools]
    return fmean(future.result() for future in futures)


def save_untrained_model(recipe: Recipe, parent_directory: Path, has_interpreter: bool = True) -> Path:
    import torch

    from gevlm.models.backbone import fetch_backbone, load_tokenizer
    from gevlm.models.lora import build_trainable_model, merge_lora_weights
    from gevlm.models.metadata import ModelMetadata
    from gevlm.models.serialization import ModelBundle, save_model
    from gevlm.programs.packaging import write_interpreter_files

    config, model_directory = recipe.model, parent_directory / f"model-{recipe.model.layers}"
    interpreter_directory = Path(tempfile.mkdtemp(dir=parent_directory)) if has_interpreter else None
    if interpreter_directory:
        write_interpreter_files(interpreter_directory, scenes={})
    bundle = ModelBundle(
        model=merge_lora_weights(build_trainable_model(config, torch.float32, seed=0)),
        tokenizer=load_tokenizer(fetch_backbone(config.backbone, config.revision)[0]),
        metadata=ModelMetadata(recipe="small", model=config, training={}),
        interpreter_directory=interpreter_directory,
    )
    save_model(bundle, Directory.from_location(model_directory))
    return model_directory
