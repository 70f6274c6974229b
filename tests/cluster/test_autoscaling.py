"""Jobs on `cluster/local.sh auto`, which starts as a head node with no CPUs."""

import json
import os
import re
import threading

import httpx2
import pytest
import yaml

from gevlm import Store, ingest
from gevlm.io.filesystem import Directory
from tests.support.helpers import REPOSITORY_ROOT, wait_until
from tests.support.local_cluster import start_local_cluster
from tests.support.ray_head import find_free_port

pytestmark = pytest.mark.cluster


def wait_until_scaled_to_zero(cluster):
    wait_until(lambda: len(cluster.list_live_nodes()) == 1, 400, poll_interval=1)


def write_autoscaling_config(path, **resources_by_node_type):
    config = yaml.safe_load((REPOSITORY_ROOT / "cluster/local-autoscaling.yaml").read_text())
    template = config["available_node_types"].pop("cpu") | {"max_workers": 1}
    for node_type, resources in resources_by_node_type.items():
        config["available_node_types"][node_type] = template | {"resources": template["resources"] | resources}
    path.write_text(yaml.safe_dump(config))
    return str(path)


@pytest.fixture
def autoscaling_cluster(tmp_path, bucket_uri):
    """Yield a cluster, and assert that its processes listened only on loopback throughout the test."""
    listeners, stopped = set(), threading.Event()
    with start_local_cluster(tmp_path, "auto") as cluster:

        def record_listeners():
            while not stopped.wait(2):
                listeners.update(cluster.list_listening_addresses())

        recorder = threading.Thread(target=record_listeners, daemon=True)
        recorder.start()
        yield cluster
        stopped.set()
        recorder.join()
    assert {address for address, _ in listeners} == {"127.0.0.1"}, listeners


def test_each_job_scales_up_from_zero_and_nodes_are_released(autoscaling_cluster, bucket_uri, backbone_directory):
    cluster, store_uri, run_uri = autoscaling_cluster, f"{bucket_uri}/store", f"{bucket_uri}/run"
    ingest.generate_rooms(store_uri, rooms=12, descriptions=8, frames=False)
    store, run_directory = Store(store_uri), Directory.from_location(run_uri)
    assert len(cluster.list_live_nodes()) == 1
    cluster.run_job("annotate", "--store", store_uri)
    assert len(store.read_examples("generated-by-geometry/train")) > 50

    wait_until_scaled_to_zero(cluster)
    train_arguments = ["--store", store_uri, "--out", run_uri, "--backbone", backbone_directory, "--steps 8"]
    job_id = cluster.submit_job("train", *train_arguments)
    cluster.wait_during_job(job_id, lambda: run_directory.contains("run.json"))
    assert "another job is training in" in cluster.run_job("train", *train_arguments, expected_status="FAILED")
    assert "workers: 2 on CPUs" in cluster.wait_for_job(job_id)

    wait_until_scaled_to_zero(cluster)
    cluster.run_job("evaluate", f"{run_uri}/model", "--store", store_uri, "--dataset generated/val")
    report = json.loads(run_directory.read("evaluations/model-generated-val-annotated.json"))
    assert report["dataset"] == "generated/val" and report["results"]

    example = store.read_examples("generated/val")[0]
    body = {"scene_id": example.scene_id, "text": example.text}
    wait_until_scaled_to_zero(cluster)
    serve_arguments = [f"{run_uri}/model", "--store", store_uri]
    for is_first_job in (True, False):  # the second job must listen on its port, and not on the first job's
        port = find_free_port()
        with cluster.run_serve_job(*serve_arguments, port=port) as url:
            if is_first_job:
                log = cluster.run_job("serve", *serve_arguments, "--port", port, expected_status="FAILED")
                assert "already has a Serve application named gevlm" in log
            answer = httpx2.post(f"{url}/v1/ground", json=body, timeout=60).raise_for_status().json()
            assert answer["objects"][0]["id"] in store.scene(example.scene_id).ids
    wait_until_scaled_to_zero(cluster)


@pytest.mark.parametrize("autoscaler_v2", ["0", "1"])
def test_requests_beyond_autoscaler_limits_are_rejected(
    tmp_path, store_directory, backbone_directory, model_directory, autoscaler_v2
):
    with start_local_cluster(tmp_path, "auto", RAY_enable_autoscaler_v2=autoscaler_v2) as cluster:
        arguments = ["--store", store_directory, "--out", tmp_path / "run", "--backbone", backbone_directory]
        assert "only 2 CPUs" in cluster.run_job("train", *arguments, "--workers 4", expected_status="FAILED")
        log = cluster.run_job("serve", model_directory, "--gpus 1 --port", find_free_port(), expected_status="FAILED")
        assert "Ray has no usable GPU" in log


def test_jobs_request_their_node_type_and_fail_on_unusable_gpu(
    tmp_path, store_directory, backbone_directory, model_directory
):
    """The node types are those of ray_cluster.yaml, with GPUs that Ray declares and torch cannot use."""
    config_path = write_autoscaling_config(
        tmp_path / "config.yaml", training={"training": 1, "GPU": 1}, serving={"serving": 1, "GPU": 1}
    )
    with start_local_cluster(tmp_path, "auto", AUTOSCALING_CONFIG=config_path) as cluster:
        arguments = ["--store", store_directory, "--out", tmp_path / "run", "--backbone", backbone_directory]
        log = cluster.run_job("train", *arguments, expected_status="FAILED")
        assert re.search("a training node is unusable: .* cannot use the GPU", log)
        log = cluster.run_job("serve", model_directory, "--port", find_free_port(), expected_status="FAILED")
        assert "cannot use the GPU" in log
        assert {"training", "serving"} <= {name for node in cluster.list_nodes() for name in node["resources_total"]}


def test_shared_storage_is_validated_when_only_head_is_alive(tmp_path):
    """The job runs in a separate mount namespace, so its store exists only for the driver."""
    store_directory = tmp_path / "driver-only"
    store_directory.mkdir()
    script = f"mount -t tmpfs none {store_directory} && gevlm generate --store {store_directory} --rooms 2"
    script += f" && gevlm annotate --store {store_directory} --model any --base-url http://127.0.0.1:1 --dry-run"
    with start_local_cluster(tmp_path, "auto") as cluster:
        job_id = cluster.submit_entrypoint(f"unshare -rm sh -c '{script}'")
        assert "cannot find this path" in cluster.wait_for_job(job_id, "FAILED")
        assert len(cluster.list_nodes()) > 1


def test_head_with_no_cpu_and_no_autoscaler_rejects_jobs(tmp_path, store_directory, model_directory):
    with start_local_cluster(tmp_path, 0) as cluster:
        arguments = [model_directory, "--store", store_directory, "--dataset generated/val --out", tmp_path]
        log = cluster.run_job("evaluate", *arguments, expected_status="FAILED")
        assert "no node with a CPU, and no autoscaler" in log


def test_local_nodes_are_assigned_distinct_gpus(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0\necho 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with start_local_cluster(tmp_path, 2) as cluster:
        assert sorted(node["resources_total"].get("GPU", 0) for node in cluster.list_live_nodes()) == [0, 1, 1]
        raylets = cluster.find_processes("--raylet_socket_name")
        assert sorted(raylet.environ().get("CUDA_VISIBLE_DEVICES", "") for raylet in raylets) == ["", "0", "1"]
