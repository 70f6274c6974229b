"""The speedup from one single-core worker to two, in training and in annotation. Linux only."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.training_throughput import measure_trainer, resolve_benchmark_recipe
from benchmarks.workload import load_workload
from gevlm import ingest
from gevlm.annotate.config import AnnotateConfig
from gevlm.annotate.plan import create_scene_chunks, create_worker_config
from gevlm.distributed.session import open_ray_session
from gevlm.errors import InputError
from gevlm.store import Store

_ANNOTATION_ROOM_COUNT = 80
_WARMUP_BATCH_COUNT = 3  # the first batches include the workers' start-up


def benchmark_scaling(store: str | None = None) -> dict[str, Any]:
    """Time each job on one core and on two, excluding start-up. Ray's system processes share those cores.

    Args:
        store: A store with scanrefer/val. By default GEVLM_TEST_DATA, or else generated rooms.
    """
    core_ids = sorted(os.sched_getaffinity(0))
    if len(core_ids) < 2:
        raise InputError("the scaling benchmark needs two cores")
    result: dict[str, Any] = {"benchmark": "scaling"}
    for name, measure in (("training", partial(_measure_training, store)), ("annotation", _measure_annotation)):
        one_core, two_cores = (_run_pinned(core_ids[:count], measure) for count in (1, 2))
        result[name] = {
            "per_second": [round(one_core, 1), round(two_cores, 1)],
            "two_vs_one": round(two_cores / one_core, 2),
        }
    return result


def _run_pinned(core_ids: list[int], measure: Callable[[Path], float]) -> float:
    """Call `measure` with a temporary directory, in a new process that is pinned to `core_ids`."""
    pool = ProcessPoolExecutor(1, get_context("spawn"), os.sched_setaffinity, (0, core_ids))
    with tempfile.TemporaryDirectory() as temporary_directory, pool:
        return pool.submit(measure, Path(temporary_directory)).result()


def _measure_training(store: str | None, temporary_directory: Path) -> float:
    from gevlm.models.backbone import load_tokenizer

    recipe, backbone_directory, _ = resolve_benchmark_recipe("small", None)
    tokenizer = load_tokenizer(backbone_directory)
    packs = [partial(entry.build_pointer_pack, tokenizer) for entry in load_workload(store, temporary_directory).scenes]
    return measure_trainer(recipe, packs, temporary_directory, warmup_steps=2, timed_steps=8).examples_per_second


def _measure_annotation(temporary_directory: Path) -> float:
    """Return the descriptions per second of a dry run, which prepares every image and request but sends none."""
    ingest.generate_rooms(temporary_directory, rooms=_ANNOTATION_ROOM_COUNT)
    config = AnnotateConfig(store=str(temporary_directory), model="gpt-6.2-sol", dry_run=True)
    store = Store(temporary_directory)
    chunks = create_scene_chunks(config, store, store.read_examples(config.dataset))
    with open_ray_session():
        from gevlm.annotate.pipeline.executor import annotate_without_requests

        batches = annotate_without_requests(chunks, create_worker_config(config, store))
        arrivals = [(time.perf_counter(), len(batch.results)) for batch in batches]
    timestamps, result_counts = zip(*arrivals[_WARMUP_BATCH_COUNT:], strict=True)
    return sum(result_counts[1:]) / (timestamps[-1] - timestamps[0])
