"""Autoscaling, routing and recovery of replicas, with two ingress replicas."""

import contextlib
import json
import os
import re
import signal
import threading
import time
from collections import Counter
from dataclasses import dataclass
from itertools import cycle

import httpx2
import psutil
import pytest

from gevlm import Store
from gevlm.distributed.ray_compat import get_actor_pids
from gevlm.readers.object_table import convert_scene_to_rows
from serve_app.config import ServeConfig
from serve_app.run import serving
from tests.support.helpers import assert_same_answer, wait_until
from tests.support.http_load import count_running_replicas, send_ground_requests

pytestmark = pytest.mark.cluster
METRICS_INTERVAL_SECONDS = 1  # Ray's default is 10


@dataclass(frozen=True, kw_only=True)
class ServerUnderTest:
    url: str
    bodies: list[dict]  # queries about uploaded scenes
    expected_answers: dict[str, dict]  # by the JSON of the query

    def assert_correct_responses(self, responses):
        for response in responses:
            assert response.status == 200, response.content
            assert_same_answer(response.content, self.expected_answers[json.dumps(response.request_body)])

    def assert_all_queries_succeed(self):
        self.assert_correct_responses(send_ground_requests(self.url, self.bodies, 2))

    @contextlib.contextmanager
    def generate_load(self, client_count):
        """Send `bodies` repeatedly during the block and for 2 seconds more, and then assert that all were correct."""
        stopped, responses = threading.Event(), []

        def send_requests():
            responses.extend(send_ground_requests(self.url, cycle(self.bodies), client_count, stopped.is_set))

        thread = threading.Thread(target=send_requests)
        thread.start()
        try:
            yield
            time.sleep(2)
        finally:
            stopped.set()
            thread.join()
        assert len(responses) > client_count
        self.assert_correct_responses(responses)


@pytest.fixture(scope="module")
def server(trained_model_directory, trained_grounder, store_directory):
    scenes = list(Store(store_directory).read_scenes().values())[:8]
    bodies = [{"scene_id": scene.name, "text": f"the chair number {index}"} for index in range(3) for scene in scenes]
    expected_answers = {
        json.dumps(body): trained_grounder.ground(scene, body["text"]).model_dump(mode="json")
        for body, scene in zip(bodies, cycle(scenes))
    }
    config = ServeConfig(model=str(trained_model_directory), max_replicas=2, ingress_replicas=2, idle_seconds=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_metrics_report_interval_ms", str(1000 * METRICS_INTERVAL_SECONDS))
        with serving(config, port=0) as url:
            for scene in scenes:
                table = {"objects": convert_scene_to_rows(scene)}
                httpx2.put(f"{url}/v1/scenes/{scene.name}", json=table).raise_for_status()
            yield ServerUnderTest(url=url, bodies=bodies, expected_answers=expected_answers)


def get_replica_pids(deployment):
    return {pid for name, pid in get_actor_pids().items() if f"#{deployment}#" in name}


def kill_replicas_and_wait_for_replacement(url, deployment):
    def is_ready():
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"{url}/ready", timeout=90).status_code == 200

    killed_pids = get_replica_pids(deployment)
    for pid in killed_pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: get_replica_pids(deployment) - killed_pids)
    wait_until(is_ready)


def test_replaced_or_deleted_scene_is_not_served_by_any_ingress_replica(server, office_scene):
    def count_connections(pid):
        connections = psutil.Process(pid).net_connections()
        return sum(item.laddr.port == httpx2.URL(server.url).port and bool(item.raddr) for item in connections)

    def query_on_each_connection():
        body = {"scene_id": "changing", "text": "the door", "top": 10}
        return [client.post("/v1/ground", json=body) for client in clients]

    with contextlib.ExitStack() as stack:
        clients = []
        while not all(map(count_connections, get_replica_pids("api"))):
            assert len(clients) < 40
            clients.append(stack.enter_context(httpx2.Client(base_url=server.url, timeout=60)))
            clients[-1].get("/health").raise_for_status()
        assert len(get_replica_pids("api")) == 2
        for object_count, client in zip(range(4, 9), cycle(clients)):
            table = {"objects": convert_scene_to_rows(office_scene.select_objects(range(object_count)))}
            client.put("/v1/scenes/changing", json=table).raise_for_status()
            assert {len(response.json()["objects"]) for response in query_on_each_connection()} == {object_count}
        clients[0].delete("/v1/scenes/changing").raise_for_status()
        assert {response.status_code for response in query_on_each_connection()} == {404}


def test_replicas_scale_up_and_down_without_failed_requests(server):
    wait_until(lambda: count_running_replicas() == 1)
    with server.generate_load(24):
        wait_until(lambda: count_running_replicas() == 2)
    with server.generate_load(1):
        wait_until(lambda: len(get_replica_pids("model")) == 1)


def test_scene_is_routed_to_replica_that_cached_it(server, office_scene):
    def read_cache_misses():
        """Return the miss counter of each series. The series of a stopped replica expires, so their sum can fall."""
        time.sleep(6 * METRICS_INTERVAL_SECONDS)  # Serve and Ray each buffer metrics for one interval
        metrics = httpx2.get(f"{server.url}/v1/metrics", timeout=30).text
        series = re.findall(r'ray_gevlm_cache_lookups_total\{(.*"miss".*)\} (\S+)', metrics)
        return Counter({labels: float(value) for labels, value in series})

    # Omit object 0, so that no table equals one that an earlier test left in a replica's cache.
    tables = [convert_scene_to_rows(office_scene.select_objects(range(1, count))) for count in range(4, 14)]
    with server.generate_load(16):
        wait_until(lambda: count_running_replicas() == 2)
        initial_misses = read_cache_misses()
        for _ in range(8):  # each call opens a connection, to either ingress replica
            send_ground_requests(server.url, [{"objects": rows, "text": "the door"} for rows in tables], 1)
        wait_until(lambda: (read_cache_misses() - initial_misses).total() >= len(tables))  # the export may lag
        miss_count = (read_cache_misses() - initial_misses).total()
    assert len(tables) <= miss_count < 1.5 * len(tables)  # a few queries may spill over to an idle replica


def test_killed_model_replica_is_replaced_without_failed_requests(server):
    with server.generate_load(3):
        time.sleep(1)  # so that requests are in flight
        kill_replicas_and_wait_for_replacement(server.url, "model")
    server.assert_all_queries_succeed()


def test_killed_ingress_restarts_on_same_port_with_its_uploads(server):
    with httpx2.Client() as client:  # its open connection keeps the port in use
        client.get(f"{server.url}/health").raise_for_status()
        kill_replicas_and_wait_for_replacement(server.url, "api")
    server.assert_all_queries_succeed()


def test_overload_returns_503_with_retry_after(server):
    slow_bodies = [body | {"objects": None, "text": "chair, " * 140} for body in server.bodies]
    responses = send_ground_requests(server.url, slow_bodies * 30, 720)
    assert {(response.status, response.retry_after) for response in responses} == {(200, None), (503, "1")}
    server.assert_all_queries_succeed()
