"""Restarts, API keys, the object-token architecture, and deployment with Serve's CLI."""

import os
import socket

import httpx2
import pytest
import yaml

from gevlm import Grounder, Scene
from gevlm.io.filesystem import Directory
from gevlm.models.lora import merge_lora_weights
from gevlm.models.serialization import save_model
from gevlm.readers.object_table import convert_scene_to_rows
from tests.support.helpers import (
    REPOSITORY_ROOT,
    assert_same_answer,
    get_from_dashboard,
    run_process,
    start_server,
    wait_until,
)
from tests.support.ray_head import BIN_DIRECTORY, find_free_port

pytestmark = pytest.mark.cluster
API_KEY = "test-api-key"
AUTH_HEADERS = {"Authorization": f"Bearer {API_KEY}"}


def test_object_token_model_serves_uploads_after_restart_with_api_key(
    tmp_path, model_bundle, create_model, office_scene
):
    model = merge_lora_weights(create_model(architecture="object_token", object_tokens=20))
    metadata = model_bundle.metadata.model_copy(update={"recipe": "paper", "model": model.config})
    save_model(model_bundle._replace(model=model, metadata=metadata), Directory.from_location(tmp_path / "model"))
    rows = [row | {"room": "study"} for row in convert_scene_to_rows(office_scene)]
    expected = Grounder.load(tmp_path / "model").ground(Scene.from_rows(rows), "the couch", 30).model_dump(mode="json")
    arguments = ["serve", tmp_path / "model", "--store", tmp_path / "store", "--port", 0]
    with start_server(*arguments, "--create-store") as url:
        httpx2.put(f"{url}/v1/scenes/office", json={"objects": rows}).raise_for_status()
    with (
        start_server(*arguments, env=os.environ | {"GEVLM_API_KEY": API_KEY}) as url,
        httpx2.Client(base_url=url, headers=AUTH_HEADERS, timeout=60) as client,
    ):
        body = {"scene_id": "office", "text": "the couch", "heading": 30}
        assert httpx2.post(f"{url}/v1/ground", json=body).status_code == 401
        assert_same_answer(client.post("/v1/ground", json=body).json(), expected)
        assert client.get("/v1/model").json()["capabilities"]["heading_tasks"] == ["ground", "caption"]
        too_many_rows = [row | {"object_id": None} for row in rows] * 2
        response = client.post("/v1/ground", json={"objects": too_many_rows, "text": "it"})
        assert response.status_code == 422
        assert "accepts at most 20" in response.text


def test_port_in_use_is_rejected(run_failing_command, model_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        message = run_failing_command("serve", model_directory, "--port", listener.getsockname()[1])
    assert "choose another --host or --port" in message


def test_serve_config_file_deploys_on_cluster(
    tmp_path, ray_cluster, trained_model_directory, office_scene, assert_no_starvation
):
    port, config_path, key_path = find_free_port(), tmp_path / "serve.yaml", tmp_path / "key"
    key_path.write_text(f"{API_KEY}\n")
    config = yaml.safe_load((REPOSITORY_ROOT / "cluster/serve.yaml").read_text())
    config["http_options"] |= {"host": "127.0.0.1", "port": port}
    config["applications"][0]["args"] |= {"model": str(trained_model_directory), "key_file": str(key_path)}
    config_path.write_text(yaml.safe_dump(config))
    command = [BIN_DIRECTORY / "serve", "deploy", config_path, "--address", ray_cluster.dashboard_url]
    run_process(*command, env=ray_cluster.environment)

    def get_applications():
        return get_from_dashboard(ray_cluster, "/api/serve/applications/")

    def get_status():
        return get_applications().json()["applications"].get("gevlm", {}).get("status")

    wait_until(lambda: get_status() in ("RUNNING", "DEPLOY_FAILED"), poll_interval=1)
    assert get_status() == "RUNNING", get_applications().text
    assert API_KEY not in get_applications().text
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=AUTH_HEADERS, timeout=120) as client:
        body = {"objects": convert_scene_to_rows(office_scene), "text": "the couch"}
        assert client.post("/v1/ground", json=body).json()["matches"] == [12]
        assert_no_starvation(client)
