"""Jobs that name the built-in model, on nodes that share no cache directory."""

import json
import shutil

import httpx2
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from gevlm.models.metadata import read_metadata
from tests.support.local_cluster import start_local_cluster
from tests.support.ray_head import find_free_port

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A head and one worker node. They share the Hub cache, to avoid a download per node."""
    directory = tmp_path_factory.mktemp("nodes")
    with start_local_cluster(directory, 1, isolate_nodes=True, HF_HUB_CACHE=HF_HUB_CACHE) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def delete_model_caches(cluster):
    for directory in cluster.directory.glob("node-*/cache/gevlm/models"):
        shutil.rmtree(directory)


def list_nodes_with_model(cluster):
    paths = cluster.directory.glob("node-*/cache/gevlm/models/builtin-*/gevlm.json")
    return sorted(path.relative_to(cluster.directory).parts[0] for path in paths)


def test_serving_replica_assembles_model_on_its_node(cluster, store_directory):
    with cluster.run_serve_job("builtin --store", store_directory, port=find_free_port()) as url:
        response = httpx2.post(f"{url}/v1/ground", json={"scene_id": "generated-00000", "text": "a chair"}, timeout=60)
        assert response.raise_for_status().json()["objects"]
    assert list_nodes_with_model(cluster) == ["node-1"]


def test_evaluation_worker_assembles_model_on_its_node(cluster, store_directory, tmp_path):
    cluster.run_job("evaluate", "builtin --dataset generated/val --limit 4 --store", store_directory, "--out", tmp_path)
    assert list_nodes_with_model(cluster) == ["node-1"]


def test_fine_tuning_inherits_terms_and_reopens_its_run_without_the_cache(cluster, store_directory, tmp_path):
    arguments = ["--from builtin --steps 2 --packs-per-step 1 --store", store_directory, "--out", tmp_path]
    cluster.run_job("train", *arguments)
    assert list_nodes_with_model(cluster) == ["node-0", "node-1"]
    assert json.loads((tmp_path / "run.json").read_text())["recipe"]["model"]["backbone"] == "builtin"
    metadata, parent_metadata = read_metadata(tmp_path / "model"), read_metadata("builtin")
    assert (metadata.model, metadata.interpreter) == (parent_metadata.model, True)
    assert set(metadata.licenses) >= set(parent_metadata.licenses)

    shutil.rmtree(cluster.directory / "node-0/cache/gevlm/models")
    assert "has finished its 2 steps" in cluster.run_job("train", *arguments)
