"""The server's components, without Ray."""

import asyncio
import json
import shlex
from dataclasses import replace

import httpx2
import jsonschema
import numpy as np
import pytest
from starlette.responses import Response

from gevlm import InputError, Query, Store
from gevlm.data.queries import Viewpoint
from gevlm.errors import Option
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.readers.scannet.metadata import Scan
from serve_app import scene_registry
from serve_app.app import build
from serve_app.batching import CaptionTask, GroundingTask, run_inference_batch
from serve_app.config import API_KEY_VARIABLE, ServeConfig, validate_model_and_store
from serve_app.errors import HttpError
from serve_app.middleware import AuthenticationConfig, RequestGuardMiddleware
from serve_app.model_summary import summarize_metadata
from serve_app.router import EXPECTED_QUERIES_PER_SCENE, SPILLOVER_QUEUE_LENGTH, SceneAffinityPolicy
from serve_app.scene_registry import SceneRegistry
from serve_app.serialized_scene import SerializedScene
from tests.support.helpers import assert_same_answer, assert_same_scene


def test_failed_task_does_not_affect_its_batch(grounder, office_scene):
    scene, query = SerializedScene.from_scene(office_scene), Query(text="the couch")
    invalid_scene = SerializedScene.from_scene(replace(office_scene, sizes=np.zeros((15, 2))))
    tasks = [
        GroundingTask(scene=scene, query=query, top=2),
        CaptionTask(scene=scene, object_id=99, viewpoint=Viewpoint()),
        GroundingTask(scene=invalid_scene, query=query, top=1),
        CaptionTask(scene=scene, object_id=5, viewpoint=Viewpoint()),
        GroundingTask(scene=scene, query=query, top=4),
    ]
    top_2_answer, object_error, scene_error, caption, top_4_answer = run_inference_batch(grounder, tasks)
    for answer, top in ((top_2_answer, 2), (top_4_answer, 4)):
        assert_same_answer(answer.model_dump(), grounder.ground(office_scene, "the couch", top=top).model_dump())
    assert isinstance(scene_error, Exception) and isinstance(object_error, InputError)
    assert caption == grounder.caption(office_scene, 5)


def test_scene_is_routed_to_warm_replica_until_another_would_idle():
    select_replica = SceneAffinityPolicy().select_replica
    assert select_replica("office", {"a": 3, "b": 2}) == "b"
    assert select_replica("office", {"a": 0, "b": SPILLOVER_QUEUE_LENGTH - 1}) == "b"
    assert select_replica("office", {"a": 1, "b": 30}) == "b"
    assert select_replica("office", {"a": 0, "b": SPILLOVER_QUEUE_LENGTH}) == "a"
    assert select_replica("office", {"a": 4, "b": 5, "c": 1}) == "a"
    assert select_replica("office", {"a": 5, "b": 4, "c": 1}) == "b"
    assert select_replica("office", {"c": 9, "d": 10}) == "c"  # both warm replicas have died


def test_burst_of_new_scenes_is_balanced_before_queue_lengths_change():
    select_replica, queue_lengths = SceneAffinityPolicy().select_replica, {"a": 1, "b": 2 + EXPECTED_QUERIES_PER_SCENE}
    assert [select_replica(str(index), queue_lengths) for index in range(6)] == list("aababa")
    for _ in range(100):  # afterwards, only this scene is active
        select_replica("2", {"a": 1, "b": 1})
    assert select_replica("new", {"a": 2, "b": 1}) == "a"


def test_policies_of_several_ingress_replicas_agree_and_spread_scenes():
    scene_keys = [str(index) for index in range(300)]
    assignments = []
    for queue_lengths in ({"a": 1, "b": 5, "c": 2}, {"c": 7, "b": 1, "a": 3}):
        policy = SceneAffinityPolicy(use_hashing=True)
        assignments.append([policy.select_replica(key, queue_lengths) for key in scene_keys])
    assert assignments[0] == assignments[1]
    assert min(map(assignments[0].count, "abc")) > 75


def test_uploads_persist_across_registries_and_are_limited(tmp_path, model_bundle, office_scene, monkeypatch):
    monkeypatch.setattr(scene_registry, "MAX_UPLOADS", 2)
    monkeypatch.setattr(scene_registry, "MAX_UPLOADED_OBJECTS", 35)

    def put_objects(scene_id, object_indices):
        scene = SerializedScene.from_scene(replace(office_scene.select_objects(object_indices), name=scene_id))
        error = asyncio.run(registry.put_scene(scene_id, scene))
        return error.status if error else 200

    registry = SceneRegistry(model_bundle.metadata, str(tmp_path), "annotated")
    assert [put_objects(scene_id, range(15)) for scene_id in "aab"] == [200] * 3
    registry = SceneRegistry(model_bundle.metadata, str(tmp_path), "annotated")
    assert_same_scene(registry.get_scene("b").deserialize(), office_scene)
    assert put_objects("c", [0]) == 409  # a third scene
    assert put_objects("b", [0] * 21) == 409  # 36 objects
    assert put_objects("b", range(5)) == 200
    assert asyncio.run(registry.delete_scene("a")) is None
    assert put_objects("c", [0]) == 200
    assert registry.list_scenes() == [
        {"scene_id": "b", "object_count": 5, "uploaded": True},
        {"scene_id": "c", "object_count": 1, "uploaded": True},
    ]


def test_failed_store_write_returns_503_without_path(tmp_path, model_bundle, office_scene):
    registry = SceneRegistry(model_bundle.metadata, str(tmp_path / "store"), "annotated")
    (tmp_path / "store").write_text("a file instead of the store's directory")
    error = asyncio.run(registry.put_scene(office_scene.name, SerializedScene.from_scene(office_scene)))
    assert (error.status, registry.list_scenes()) == (503, [])
    assert str(tmp_path) not in error.message


def test_startup_fails_while_upload_has_id_of_imported_scene(
    tmp_path, run_failing_command, run_command, model_directory, office_scene
):
    store = Store(tmp_path / "store", create=True)
    store.put_scenes("detected", "scans/office.csv", [office_scene])
    store.put_upload(office_scene.select_objects(range(5)))  # as a server of the object set "annotated" would
    message = run_failing_command("serve", model_directory, "--store", store.location, "--objects", "detected")
    assert "scans/office.csv" in message
    _, *suggested_arguments = shlex.split(message.split("`")[1])
    run_command(*suggested_arguments)
    assert validate_model_and_store(ServeConfig(model=str(model_directory), store=store.location, objects="detected"))


def test_scan_is_served_in_aligned_frame_unless_mesh_frame_is_requested(tmp_path, model_bundle, office_scene):
    store, aligned_from_mesh = Store(tmp_path, create=True), np.eye(4)
    aligned_from_mesh[0, 3] = 10
    store.put_scenes("annotated", "source", [office_scene])
    store.put_scans("source", [Scan(office_scene.name, "", None, aligned_from_mesh)])
    registry = SceneRegistry(model_bundle.metadata, str(tmp_path), "annotated")
    aligned, mesh = (registry.get_scene(office_scene.name, frame).deserialize() for frame in (None, "mesh"))
    assert (aligned.file_frame.name, mesh.file_frame.name) == ("aligned", "mesh")
    assert convert_scene_to_rows(aligned)[0]["x"] - convert_scene_to_rows(mesh)[0]["x"] == pytest.approx(10)


@pytest.mark.parametrize(
    ("backbone", "revision", "expected_backbone"),
    [("org/llm", "abc", "org/llm"), ("me/llm", None, "llm"), ("s3://b/llm", None, "llm")],
)
def test_model_summary_has_no_scene_ids_or_paths(model_bundle, backbone, revision, expected_backbone):
    parent = {"steps": 5, "checkpoint": "/home/me/run"}
    training = {"scenes": ["scene0000_00", "scene0001_00"], "sources": {"nr3d/train": 9}, "adapted_from": parent}
    config = model_bundle.metadata.model.model_copy(update={"backbone": backbone, "revision": revision})
    summary = summarize_metadata(model_bundle.metadata.model_copy(update={"model": config, "training": training}))
    assert summary.model.backbone == expected_backbone
    assert summary.training == {"scene_count": 2, "sources": {"nr3d/train": 9}, "adapted_from": {"steps": 5}}


def test_model_summary_matches_its_schema_and_has_all_config_fields(model_bundle):
    summary = summarize_metadata(model_bundle.metadata)
    content = summary.model_dump(mode="json")
    jsonschema.validate(content, summary.model_json_schema(mode="serialization"))
    assert content["model"].keys() == model_bundle.metadata.model.model_dump().keys()


def test_input_error_is_formatted_with_json_fields():
    error = InputError(["too large for ", Option("units")], field="objects", hint=["pass ", Option("up", "-y")])
    response = HttpError.from_input_error(error).to_response()
    assert response.status_code == 422
    assert json.loads(response.body) == {
        "error": 'objects: too large for `units`; pass "up": "-y"',
        "parts": [
            *({"name": "objects", "value": None}, ": ", "too large for ", {"name": "units", "value": None}),
            *("; ", "pass ", {"name": "up", "value": "-y"}),
        ],
    }


@pytest.mark.parametrize(
    ("api_key", "is_disabled", "server_ip", "path", "authorization", "expected_status"),
    [
        (None, False, "127.0.0.1", "/v1/scenes", None, 200),
        (None, False, "[::1]", "/v1/scenes", None, 200),
        (None, False, "192.0.2.1", "/v1/scenes", None, 403),
        (None, True, "192.0.2.1", "/v1/scenes", None, 200),
        ("secret", False, "192.0.2.1", "/v1/scenes", "Bearer secret", 200),
        ("secret", False, "192.0.2.1", "/v1/scenes", "Bearer secre", 401),
        ("secret", False, "127.0.0.1", "/v1/scenes", None, 401),
        ("secret", False, "192.0.2.1", "/health", None, 200),
    ],
)
def test_authentication(monkeypatch, api_key, is_disabled, server_ip, path, authorization, expected_status):
    """`ASGITransport` calls the middleware in memory, so nothing is sent to these addresses."""
    monkeypatch.setenv(API_KEY_VARIABLE, api_key or "")
    config = AuthenticationConfig(api_key_hash=ServeConfig(model="").read_api_key_hash(), is_disabled=is_disabled)
    app = RequestGuardMiddleware(Response(), config, lambda *_: None)
    headers = {"Host": "localhost"} | ({"Authorization": authorization} if authorization else {})
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), headers=headers)
    assert asyncio.run(client.get(f"http://{server_ip}{path}")).status_code == expected_status


def test_invalid_options_are_rejected_before_ray_starts(
    run_failing_command, model_directory, store_directory, tmp_path, monkeypatch
):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    monkeypatch.setattr("serve_app.run.open_ray_session", lambda _: pytest.fail("the options were accepted"))
    (tmp_path / "key").write_text("\n")
    assert "not a model directory" in run_failing_command("serve", tmp_path)
    for options, expected in (
        (["--host", "0.0.0.0"], API_KEY_VARIABLE),
        (["--key-file", tmp_path / "key"], "is empty"),
        (["--store", store_directory, "--objects", "mask3d"], "mask3d"),
        (["--store", tmp_path / "typo"], "--create-store"),
        (["--min-replicas", 3, "--max-replicas", 2], "--max-replicas 2 is less than --min-replicas 3"),
        (["--gpus", 2], "--gpus"),
        (["--ingress-replicas", 33], "--ingress-replicas"),
        (["--idle-seconds", "inf"], "--idle-seconds"),
    ):
        assert expected in run_failing_command("serve", model_directory, *options)
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize(("name", "value"), [("port", 8000), ("min_replicas", 0), ("cpus", "many")])
def test_serve_config_file_with_invalid_argument_is_rejected(name, value):
    with pytest.raises(InputError, match=name):
        build({"model": "model", name: value})
