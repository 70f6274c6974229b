"""Annotation: pose retrieval, frame rendering throughput, memory by `.sens` size, and rate limit utilization."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.memory import get_peak_rss_bytes
from benchmarks.scans import DESCRIPTIONS_PER_SCENE, create_retrieval_problem, write_scans
from gevlm import ingest
from gevlm.annotate import plan, run
from gevlm.annotate.allocator import raise_heap_trim_threshold
from gevlm.annotate.config import RECIPES, AnnotateConfig
from gevlm.annotate.pipeline.inputs import SceneChunk
from gevlm.annotate.pipeline.steps import prepare_chunk
from gevlm.distributed.session import count_physical_cores, open_ray_session
from gevlm.geometry.pose_retrieval import PoseRetriever
from gevlm.progress import log_message
from gevlm.store import Store
from tests.support.mock_chat_server import MockChatServer
from tests.support.reference_annotation import ReferenceFrameRenderer, compute_brute_force_pose_distances

FRAME_COUNT, LATENCY_SECONDS, REQUESTS_PER_MINUTE = 2000, 2, 1800
_BRUTE_FORCE_QUERY_COUNT, _UNTUNED_EXAMPLE_COUNT = 5, 8
_ROUND_COUNT = 3
_DATASET = "benchmark/train"


def benchmark_annotation(store: str | None = None, model: str | None = None) -> dict[str, Any]:
    """Benchmark annotation on generated scans of ScanNet's size.

    Args:
        store: Ignored; accepted for consistency with the other benchmarks.
        model: Ignored; accepted for consistency with the other benchmarks.
    """
    retrieval = _measure_pose_retrieval()
    with tempfile.TemporaryDirectory() as temporary_directory, open_ray_session():
        directory = Path(temporary_directory)
        rendering = _measure_rendering(_create_scan_store(directory / "scans", 2 * count_physical_cores(), FRAME_COUNT))
        memory = _measure_memory(directory)
        rate = _measure_rate_utilization(directory / "rooms")
    return {"benchmark": "annotate", "pose_matching": retrieval, "memory": memory, "rate": rate, **rendering}


def _measure_pose_retrieval() -> dict[str, Any]:
    problem = create_retrieval_problem(FRAME_COUNT)
    start_time = time.perf_counter()
    retriever = PoseRetriever(problem.points, problem.poses)  # timed too, since each scene builds one
    frame_indices = [retriever.find_nearest_frame(query_pose) for query_pose in problem.query_poses]
    seconds_per_query = (time.perf_counter() - start_time) / len(frame_indices)

    start_time = time.perf_counter()
    expected_indices = [
        int(compute_brute_force_pose_distances(problem.points, problem.poses, query_pose).argmin())
        for query_pose in problem.query_poses[:_BRUTE_FORCE_QUERY_COUNT]
    ]
    baseline_seconds = (time.perf_counter() - start_time) / len(expected_indices)
    if frame_indices[:_BRUTE_FORCE_QUERY_COUNT] != expected_indices:
        raise AssertionError("retrieval and brute force disagree")
    log_message(f"pose retrieval: {1000 * seconds_per_query:.2f} ms; brute force: {1000 * baseline_seconds:.0f} ms")
    return {
        "points": len(problem.points),
        "poses": len(problem.poses),
        "ms": {"ours": round(1000 * seconds_per_query, 2), "brute_force": round(1000 * baseline_seconds)},
        "vs_brute_force": round(baseline_seconds / seconds_per_query),
    }


def _create_scan_store(directory: Path, scene_count: int, frame_count: int) -> AnnotateConfig:
    examples = write_scans(directory, scene_count, frame_count)
    ingest.import_scannet(directory, directory / "store")
    Store(directory / "store").put_examples("benchmark", "train", "benchmark", examples)
    return AnnotateConfig(store=str(directory / "store"), dataset=_DATASET)


def _read_chunks(config: AnnotateConfig) -> list[SceneChunk]:
    store = Store(config.store or "")
    return plan.create_scene_chunks(config, store, store.read_examples(_DATASET))


def _measure_rendering(config: AnnotateConfig) -> dict[str, Any]:
    from gevlm.annotate.pipeline.executor import render_frames  # imports Ray, which spawned processes must not

    chunks, worker_config = _read_chunks(config), plan.create_worker_config(config, Store(config.store or ""))
    list(render_frames(chunks, worker_config))  # starts the workers

    # The baselines get as many single-threaded processes as Ray has, with the same allocator settings.
    os.environ["OMP_NUM_THREADS"], core_count = "1", count_physical_cores()
    round_rates: dict[str, list[float]] = {"ours": [], "plain": [], "tuned": []}
    with ProcessPoolExecutor(core_count, get_context("spawn"), initializer=raise_heap_trim_threshold) as pool:
        for _ in range(_ROUND_COUNT):
            start_time = time.perf_counter()
            batches = render_frames(chunks * 3, worker_config)
            image_count = sum(task.marked_frame is not None for batch in batches for task in batch.tasks)
            round_rates["ours"].append(image_count / (time.perf_counter() - start_time))
            for name in ("tuned", "plain"):
                measure_rate = partial(_measure_baseline_rate, tuned=name == "tuned")
                round_rates[name].append(sum(pool.map(measure_rate, chunks[:core_count])))
    rates = {name: statistics.median(values) for name, values in round_rates.items()}
    log_message(f"images per second: {rates['ours']:.1f}; baseline: {rates['plain']:.2f}")
    return {
        "descriptions_per_scene": DESCRIPTIONS_PER_SCENE,
        "photos_per_second": {name: round(rate, 2) for name, rate in rates.items()},
        "vs_authors": round(rates["ours"] / rates["plain"], 1),
        "vs_tuned": round(rates["ours"] / rates["tuned"], 1),
    }


def _measure_baseline_rate(chunk: SceneChunk, tuned: bool) -> float:
    """Return images per second. Like the authors' code, the untuned baseline reloads the scan for each example."""
    assert chunk.capture.scan is not None
    start_time, examples = time.perf_counter(), chunk.examples if tuned else chunk.examples[:_UNTUNED_EXAMPLE_COUNT]
    for batch in [examples] if tuned else ([example] for example in examples):
        renderer = ReferenceFrameRenderer(chunk.capture.scan, subsample_points=tuned)
        for example in batch:
            renderer.render_jpeg(example)
    return len(examples) / (time.perf_counter() - start_time)


def _measure_memory(directory: Path) -> list[dict[str, int]]:
    measurements = []
    for frame_count in (FRAME_COUNT // 4, 10 * FRAME_COUNT // 4):
        scan_directory = directory / str(frame_count)
        config = _create_scan_store(scan_directory, 1, frame_count)
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peak_bytes = pool.submit(_measure_peak_rss_bytes, config).result()
        sens_bytes = next(scan_directory.rglob("*.sens")).stat().st_size
        measurements.append(
            {"frames": frame_count, "sens_mb": round(sens_bytes / 1e6), "peak_mb": round(peak_bytes / 1e6)}
        )
    return measurements


def _measure_peak_rss_bytes(config: AnnotateConfig) -> int:
    (chunk,) = _read_chunks(config)
    prepare_chunk(chunk, RECIPES[config.recipe], render_frames=True)
    return get_peak_rss_bytes()


def _measure_rate_utilization(store_directory: Path) -> dict[str, Any]:
    ingest.generate_rooms(store_directory, rooms=70)
    with MockChatServer(latency=LATENCY_SECONDS) as server:
        config = AnnotateConfig(
            store=str(store_directory), model="mock", base_url=server.url, requests_per_minute=REQUESTS_PER_MINUTE
        )
        run.annotate(config)
    arrival_times = np.array([call.arrival_time for call in server.calls])
    achieved_per_minute = 60 * (len(arrival_times) - 1) / np.ptp(arrival_times)
    return {
        "requests": len(arrival_times),
        "permitted_per_minute": REQUESTS_PER_MINUTE,
        "share": round(achieved_per_minute / REQUESTS_PER_MINUTE, 3),
    }
