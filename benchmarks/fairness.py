"""The latency of a small query while another client stalls, sends large bodies or queries a large scene."""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np

from gevlm.data.scene import MAX_OBJECTS
from gevlm.progress import log_message
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.synthetic.rooms import generate_room
from serve_app.config import ServeConfig
from serve_app.limits import MAX_BODY_BYTES
from serve_app.run import serving
from tests.support.http_load import open_stalled_connections, send_json
from tests.support.scene_joining import pad_with_scenes

STALLED_CONNECTION_COUNT = 400
_SMALL_QUERY = json.dumps({"scene_id": "small", "text": "the chair nearest the door"}).encode()


def benchmark_fairness(model: str) -> dict[str, Any]:
    """Time a small query and /health on one replica, alone and concurrently with each type of expensive client.

    Args:
        model: The model to serve. With RAY_ADDRESS set, it is served behind Serve's proxy.
    """
    rng = random.Random(0)
    large_scene = pad_with_scenes(generate_room(rng), lambda: generate_room(rng), MAX_OBJECTS, gap=0)
    large_query = json.dumps({"scene_id": "large", "text": "something to sit on"}).encode()
    unknown_keys = _SMALL_QUERY[:-1] + b"".join(b',"k%d":0' % index for index in range(MAX_BODY_BYTES // 12)) + b"}"
    blank_lines = b"label,x,y,z,size_x,size_y,size_z".ljust(MAX_BODY_BYTES, b"\n")
    with serving(ServeConfig(model=model, max_replicas=1), port=0) as url:
        send_json(f"{url}/v1/scenes/small", {"objects": convert_scene_to_rows(generate_room(rng))}, "PUT")
        send_json(f"{url}/v1/scenes/large", {"objects": convert_scene_to_rows(large_scene)}, "PUT")
        _time_request(f"{url}/v1/ground", _SMALL_QUERY)
        other_clients: dict[str, Callable[[], object]] = {
            "alone": partial(time.sleep, 5),
            "large_scene": partial(_time_request, f"{url}/v1/ground", large_query),
            "unknown_keys": partial(_time_request, f"{url}/v1/ground", unknown_keys),
            "blank_lines": partial(_time_request, f"{url}/v1/scenes/blank/file", blank_lines, "PUT", 422),
            "stalled_bodies": partial(_stall_bodies, url),
        }
        results = {}
        for name, run_other_client in other_clients.items():
            results[name] = _measure_latencies(url, run_other_client)
            log_message(f"{name}: {results[name]}")
    return {"benchmark": "fairness", **results}


def _stall_bodies(url: str) -> None:
    with open_stalled_connections(url, "/v1/ground", STALLED_CONNECTION_COUNT):
        time.sleep(5)


def _measure_latencies(url: str, run_other_client: Callable[[], object]) -> dict[str, Any]:
    """Time requests during `run_other_client`. The maximum for /health bounds the event loop's longest stall."""

    def time_until_done(*request: Any) -> dict[str, int]:
        seconds = [_time_request(*request)]
        while not other_client.done():
            time.sleep(0.1)
            seconds.append(_time_request(*request))
        return {"p50": round(1000 * np.median(seconds)), "max": round(1000 * max(seconds))}

    start_time = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        other_client = pool.submit(run_other_client)
        health_ms = pool.submit(time_until_done, f"{url}/health")
        query_ms = time_until_done(f"{url}/v1/ground", _SMALL_QUERY)
    other_client.result()
    return {
        "query_ms": query_ms,
        "health_ms": health_ms.result(),
        "seconds": round(time.perf_counter() - start_time, 1),
    }


def _time_request(url: str, body: bytes | None = None, method: str | None = None, expected_status: int = 200) -> float:
    start_time = time.perf_counter()
    try:
        with urlopen(Request(url, body, {"Content-Type": "application/json"}, method=method)) as response:
            response.read()
    except HTTPError as error:
        if error.status != expected_status:
            raise
    return time.perf_counter() - start_time
