"""Slowdown of `Grounder` and of training beside one busy process, with default thread settings."""

import csv
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

from benchmarks.timing import GEVLM_COMMAND, measure_command_seconds
from gevlm import ingest
from gevlm.synthetic.descriptions import generate_grounding_examples
from gevlm.synthetic.rooms import generate_room
from tests.support.scene_joining import pad_with_scenes

_GROUNDER_ROUND_COUNT, _GROUNDER_ROUND_SECONDS = 3, 2
_WARMUP_STEPS, _TIMED_STEPS = 2, 8


def benchmark_shared_machine(model: str, training: bool = True) -> dict[str, Any]:
    """Compare seconds per query and per training step, alone and beside a busy process. The machine must be idle.

    Args:
        model: The model directory. Training uses the default recipe.
        training: Also time `gevlm train`, with one worker and with the default worker count.
    """
    result: dict[str, Any] = {"benchmark": "shared-machine", "cpus": psutil.cpu_count()}
    result["grounder"] = _measure_grounder(model)
    if training:
        with tempfile.TemporaryDirectory() as temporary_directory:
            store = Path(temporary_directory, "store")
            ingest.generate_rooms(store, rooms=40, frames=False)
            result["one_worker"] = _compare_with_busy_process(partial(_measure_step_seconds, store, "--workers", "1"))
            result["default_workers"] = _compare_with_busy_process(partial(_measure_step_seconds, store))
    return result


def _measure_grounder(model: str) -> dict[str, float]:
    import torch  # before gevlm's model code, as in a host program

    from gevlm.inference.grounder import Grounder

    rng, grounder = random.Random(0), Grounder.load(model, cache_mb=0)
    scene = pad_with_scenes(generate_room(rng), partial(generate_room, rng), 100, gap=0)
    texts = cycle(example.text for example in generate_grounding_examples(scene, 16, rng))

    def measure_query_seconds() -> float:
        start_time, query_count = time.perf_counter(), 0
        while (elapsed_seconds := time.perf_counter() - start_time) < _GROUNDER_ROUND_SECONDS:
            grounder.ground(scene, next(texts))
            query_count += 1
        return elapsed_seconds / query_count

    measure_query_seconds()  # warm-up
    comparison = _compare_with_busy_process(measure_query_seconds, _GROUNDER_ROUND_COUNT)
    return {"threads": torch.get_num_threads(), **comparison}


def _measure_step_seconds(store: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory() as run_directory:
        arguments = ("--store", store, "--out", run_directory, "--steps", _WARMUP_STEPS + _TIMED_STEPS, *options)
        measure_command_seconds(*GEVLM_COMMAND, "train", *arguments)
        rows = list(csv.DictReader(Path(run_directory, "history.csv").read_text().splitlines()))
    return statistics.mean(float(row["seconds"]) for row in rows[_WARMUP_STEPS:])


def _compare_with_busy_process(measure_seconds: Callable[[], float], round_count: int = 1) -> dict[str, float]:
    idle_seconds = shared_seconds = 0.0
    for _ in range(round_count):
        idle_seconds += measure_seconds() / round_count
        with _run_busy_process():
            shared_seconds += measure_seconds() / round_count
    return {
        "idle_seconds": round(idle_seconds, 3),
        "shared_seconds": round(shared_seconds, 3),
        "slowdown": round(shared_seconds / idle_seconds, 2),
    }


@contextmanager
def _run_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
