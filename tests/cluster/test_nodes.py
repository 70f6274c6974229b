"""Jobs on two nodes that share no disk, with the store on S3.

The tests share one cluster, and none may remove a node. A job whose results several tests need is a fixture.
"""

import json
import os
import re
import shutil
import subprocess
import time

import httpx2
import pytest
import yaml

from gevlm import Store, ingest
from gevlm.evaluate.config import EvaluateConfig
from gevlm.evaluate.run import evaluate
from gevlm.io.filesystem import Directory
from tests.support.helpers import OFFICE_CSV, REPOSITORY_ROOT, wait_until
from tests.support.http_load import send_ground_requests
from tests.support.local_cluster import (
    CHECKPOINT_INTERVAL,
    TRAINING_STEPS,
    list_names,
    read_run_losses,
    start_local_cluster,
)
from tests.support.mock_chat_server import MockChatServer
from tests.support.ray_head import find_free_port, kill_process_tree

pytestmark = pytest.mark.cluster
SCRAPE_INTERVAL_SECONDS = 4


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, bucket_uri):
    with start_local_cluster(tmp_path_factory.mktemp("nodes"), 2, isolate_nodes=True) as cluster:
        yield cluster


@pytest.fixture(scope="module", autouse=True)
def prometheus_url(cluster):
    """Scrape the cluster with cluster/prometheus.yaml during every job. Yield None if Prometheus is not installed."""
    if not shutil.which("prometheus"):
        yield None
        return
    (cluster.directory / "token").write_text(cluster.token)
    config = yaml.safe_load((REPOSITORY_ROOT / "cluster/prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = f"{SCRAPE_INTERVAL_SECONDS}s"
    (discovery_config,) = config["scrape_configs"][0]["file_sd_configs"]
    ray_tmpdir = os.environ.get("RAY_TMPDIR", "/tmp")
    discovery_config["files"] = [path.replace("/tmp", ray_tmpdir, 1) for path in discovery_config["files"]]
    config["scrape_configs"][0]["authorization"]["credentials_file"] = str(cluster.directory / "token")
    (cluster.directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{find_free_port()}"
    command = ["prometheus", "--config.file=prometheus.yaml", f"--web.listen-address={address}", "--log.level=error"]
    server = subprocess.Popen(command, cwd=cluster.directory)
    yield f"http://{address}"
    kill_process_tree(server)


@pytest.fixture(scope="module")
def annotation_call_counts(cluster, bucket_uri):
    """Run the same annotation job twice, on a separate store. Return the cumulative API call count after each."""
    store_uri, key_path, call_counts = f"{bucket_uri}/annotated-rooms", cluster.directory / "key", []
    ingest.generate_rooms(store_uri, rooms=20, descriptions=8)
    key_path.write_text("sk-test")
    with MockChatServer() as server:
        options = ["--model gpt-4o --concurrency 2 --base-url", server.url, "--key-file", key_path]
        for _ in range(2):
            cluster.run_job("annotate", "--store", store_uri, *options)
            call_counts.append(len(server.calls))
    return call_counts


@pytest.fixture(scope="module")
def reference_run_uri(cluster, training_arguments, bucket_uri):
    """An uninterrupted training run."""
    run_uri = f"{bucket_uri}/reference"
    assert "workers: 2 on CPUs" in cluster.run_job("train", *training_arguments, "--out", run_uri)
    return run_uri


@pytest.fixture(scope="module")
def serving_statuses(cluster, store_uri, reference_run_uri, prometheus_url):
    """Serve with two replicas, and upload the office. Return the statuses of the queries about each scene id."""
    bodies = [{"scene_id": scene_id, "text": "the chair"} for scene_id in [*Store(store_uri).read_scenes(), "missing"]]
    statuses = {body["scene_id"]: set() for body in bodies}
    arguments = [f"{reference_run_uri}/model", "--store", store_uri, "--min-replicas 2"]
    with cluster.run_serve_job(*arguments, port=find_free_port()) as url:
        httpx2.put(f"{url}/v1/scenes/office/file", content=OFFICE_CSV.read_bytes(), timeout=60).raise_for_status()
        for _ in range(4):
            for response in send_ground_requests(url, bodies, 2):
                statuses[response.request_body["scene_id"]].add(response.status)
            if prometheus_url:  # a rate requires several scrapes
                time.sleep(SCRAPE_INTERVAL_SECONDS)
    return statuses


def test_annotation_caches_responses_in_bucket(annotation_call_counts):
    first_count, second_count = annotation_call_counts
    assert second_count == first_count > 100


def test_training_writes_run_to_bucket(cluster, reference_run_uri):
    assert len(read_run_losses(reference_run_uri)) == TRAINING_STEPS
    assert {"model", "checkpoints", "best-checkpoint", "tensorboard"} <= set(list_names(reference_run_uri))
    assert len(list_names(f"{reference_run_uri}/tensorboard")) == TRAINING_STEPS // CHECKPOINT_INTERVAL
    assert '"reference-' in cluster.call_api("GET", "/api/train/v2/runs/v1").text


def test_evaluation_on_two_nodes_equals_single_process(cluster, store_uri, reference_run_uri, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for model_cache in cluster.directory.glob("node-*/cache/gevlm/models"):  # filled by any earlier job
        shutil.rmtree(model_cache)
    model_uri = f"{reference_run_uri}/model"
    cluster.run_job("evaluate", model_uri, "--store", store_uri, "--dataset generated/train --workers 2")
    report = Directory.from_location(reference_run_uri).read("evaluations/model-generated-train-annotated.json")
    expected = evaluate(EvaluateConfig(model=model_uri, store=store_uri, dataset="generated/train", out=str(tmp_path)))
    assert json.loads(report)["results"] == expected["results"]
    copy_counts = [len(list(cluster.directory.glob(f"node-{index}/**/model.safetensors"))) for index in range(3)]
    assert copy_counts == [0, 1, 1]  # node 0 is the head


def test_server_with_replicas_on_both_nodes_answers_and_stores_uploads(serving_statuses, store_uri, office_scene):
    assert serving_statuses == {scene_id: {200} for scene_id in Store(store_uri).read_scenes()} | {"missing": {404}}
    assert Store(store_uri).scene("office", "uploaded").labels == office_scene.labels


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
@pytest.mark.usefixtures("annotation_call_counts", "reference_run_uri", "serving_statuses")
def test_every_grafana_query_has_data_in_prometheus(prometheus_url):
    panels = json.loads((REPOSITORY_ROOT / "cluster/grafana.json").read_text())["panels"]
    time_range = {"start": time.time() - 3600, "end": time.time(), "step": SCRAPE_INTERVAL_SECONDS}
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        response = httpx2.get(f"{prometheus_url}/api/v1/query_range", params={"query": query} | time_range)
        values = [value for series in response.json()["data"]["result"] for _, value in series["values"]]
        assert any(value != "NaN" for value in values), query


def test_node_local_output_and_excess_workers_are_rejected(cluster, training_arguments, bucket_uri):
    local_output_job = cluster.submit_job("train", *training_arguments, "--out", cluster.directory / "private/run")
    excess_workers_job = cluster.submit_job(
        "train", *training_arguments, "--out", f"{bucket_uri}/excess", "--workers 4 --packs-per-step 4"
    )
    log = cluster.wait_for_job(local_output_job, "FAILED")
    assert re.search(r"--out .*private/run: node .* cannot find this path", log)
    assert "only 2 CPUs" in cluster.wait_for_job(excess_workers_job, "FAILED")


def test_killed_driver_and_killed_worker_do_not_change_losses(
    cluster, training_arguments, reference_run_uri, bucket_uri
):
    run_uri = f"{bucket_uri}/killed"
    job_id = cluster.submit_job("train", *training_arguments, "--out", run_uri)
    cluster.wait_during_job(job_id, lambda: cluster.find_processes("RayTrainWorker"))
    # The second event file appears while the second checkpoint is being written.
    wait_until(lambda: len(list_names(f"{run_uri}/tensorboard")) > 1, 600, poll_interval=0.01)
    for driver in cluster.find_processes("jobs/train.py"):
        driver.kill()
    cluster.wait_for_job(job_id, "FAILED")
    wait_until(lambda: not cluster.find_processes("RayTrainWorker"))

    initial_checkpoints = list_names(f"{run_uri}/checkpoints")
    job_id = cluster.submit_job("train", *training_arguments, "--out", run_uri)
    cluster.wait_during_job(job_id, lambda: cluster.find_processes("RayTrainWorker"))
    wait_until(lambda: list_names(f"{run_uri}/checkpoints") != initial_checkpoints, 600, poll_interval=0.05)
    cluster.find_processes("RayTrainWorker")[0].kill()
    log = cluster.wait_for_job(job_id)
    assert "Resuming at step" in log and "Resuming from the last checkpoint with 2 workers" in log
    assert read_run_losses(run_uri) == pytest.approx(read_run_losses(reference_run_uri), abs=1e-6)
