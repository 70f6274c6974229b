"""Growth of query latency and memory from 500 objects to 5,000."""

import random
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from typing import Any

import numpy as np
import psutil

from benchmarks.memory import get_peak_rss_bytes
from gevlm.synthetic.rooms import generate_room
from tests.support.scene_joining import pad_with_scenes

OBJECT_COUNTS, REPEAT_COUNT = (500, 5000), 3
QUERIES = {
    "rare category": ("the toilet next to the bathtub", False),
    "common category": ("the chair nearest the window", False),
    "no category": ("something to sit on", False),
    "with a position": ("the chair nearest me", True),
}


def benchmark_large_scenes(model: str) -> dict[str, Any]:
    """Time one query on a new scene of generated rooms, with the model loaded. Each size runs in a new process.

    Args:
        model: The model directory.
    """
    result: dict[str, Any] = {"benchmark": "floors"}
    for name in QUERIES:
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            small, large = (
                pool.submit(_measure_query, model, name, object_count).result() for object_count in OBJECT_COUNTS
            )
        result[name] = {key: [small[key], large[key], round(large[key] / max(small[key], 1), 1)] for key in small}
    return result


def _measure_query(model: str, query_name: str, object_count: int) -> dict[str, int]:
    from gevlm.inference.grounder import Grounder

    (text, has_position), rng, grounder = QUERIES[query_name], random.Random(0), Grounder.load(model)
    large_scene = pad_with_scenes(generate_room(rng), lambda: generate_room(rng), object_count, gap=0)
    grounder.ground(large_scene.select_objects(range(170)), "the door")  # warm-up
    baseline_rss, seconds, peaks = psutil.Process().memory_info().rss, [], []
    for shift in range(REPEAT_COUNT):
        scene = replace(large_scene, centers=large_scene.centers + np.array([shift, 0, 0]))
        start_time = time.perf_counter()
        grounder.ground(scene, text, position=(2 + shift, 2) if has_position else None)
        seconds.append(time.perf_counter() - start_time)
        peaks.append(get_peak_rss_bytes())
    return {"ms": round(1000 * float(np.median(seconds))), "additional_mb": round((peaks[0] - baseline_rss) / 1e6)}
