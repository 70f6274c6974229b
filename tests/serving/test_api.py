"""End-to-end tests of `gevlm serve` over HTTP."""

import io
import json
import math
import os
import re
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx2
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gevlm import Scene, Store
from gevlm.readers.object_table import convert_scene_to_rows
from serve_app.codec_worker import MAX_INLINE_BYTES
from serve_app.limits import MAX_BODY_BYTES
from tests.support.helpers import (
    OFFICE_CSV,
    assert_same_answer,
    assert_same_scene,
    run_process,
    snapshot_directory,
    wait_until,
)

TEXT = "the desk on the left"
CHAIR_ROW = {"label": "chair", "x": 0, "y": 0, "z": 0.5, "size_x": 0.5, "size_y": 0.5, "size_z": 1}


@pytest.fixture(scope="module")
def client(server_url, office_scene):
    with httpx2.Client(base_url=server_url, timeout=120) as client:
        client.put("/v1/scenes/office", json={"objects": convert_scene_to_rows(office_scene)}).raise_for_status()
        yield client


def post_query(client, task, **fields):
    return client.post(f"/v1/{task}", json=fields).raise_for_status().json()


def test_answer_names_the_room_only_if_the_object_has_one(client):
    rows = [CHAIR_ROW | {"room": 101}, CHAIR_ROW | {"x": 2}]
    answer = post_query(client, "ground", objects=rows, text="the chair")
    assert {record["id"]: record["room"] for record in answer["objects"] if "room" in record} == {0: "101"}


def test_http_cli_and_python_give_same_answers(
    client, trained_grounder, trained_model_directory, office_scene, run_command
):
    expected = trained_grounder.ground(office_scene, TEXT, 90, top=3).model_dump(mode="json")
    assert expected["matches"] == [3]
    output = run_command("ground", trained_model_directory, OFFICE_CSV, TEXT, "--heading", 90, "--top", 3, "--json")
    assert_same_answer(json.loads(output), expected)
    for scene in ({"scene_id": "office"}, {"objects": convert_scene_to_rows(office_scene)}):
        assert_same_answer(post_query(client, "ground", **scene, text=TEXT, heading=90, top=3), expected)
        assert post_query(client, "ask", **scene, text="what is it?")["text"] == trained_grounder.ask(
            office_scene, "what is it?"
        )
        assert post_query(client, "caption", **scene, object_id=5)["text"] == trained_grounder.caption(office_scene, 5)
    assert_same_answer(post_query(client, "ground", sceneId="office", Text=TEXT, Heading=90, top=3, note="x"), expected)


def test_position_is_applied_and_validated(client, trained_grounder, office_scene):
    expected = trained_grounder.ground(office_scene, TEXT, 90, position=(1, 2)).model_dump(mode="json")
    assert_same_answer(
        post_query(client, "ground", scene_id="office", text=TEXT, heading=90, position=[1, 2]), expected
    )
    response = client.post("/v1/ground", json={"scene_id": "office", "text": TEXT, "position": [900, 0]})
    assert (response.status_code, response.json()["error"][:9]) == (422, "position:")


def test_probes_docs_and_viewer_respond(client):
    assert [client.get(path).status_code for path in ("/health", "/ready", "/docs", "/")] == [200] * 4


def test_model_route_returns_summary_without_local_path(client, backbone_directory):
    response = client.get("/v1/model")
    assert (response.json()["model"]["backbone"], response.json()["training"]["scene_count"]) == (
        backbone_directory.name,
        0,
    )
    assert str(backbone_directory.parent) not in response.text
    assert response.json()["capabilities"]["heading_tasks"] == ["ground", "ask"]


def test_queries_reflect_replaced_and_deleted_scene(client, office_scene, served_store_directory):
    for scene, couch_id in (
        (office_scene, 12),
        (replace(office_scene, ids=tuple("abcdefghijklmno")), "l"),
        (office_scene, 12),
    ):
        client.put("/v1/scenes/mutable", json={"objects": convert_scene_to_rows(scene)}).raise_for_status()
        assert post_query(client, "ground", scene_id="mutable", text="the couch")["matches"] == [couch_id]
        assert_same_scene(Store(served_store_directory).scene("mutable", "uploaded"), scene)
    assert {"scene_id": "mutable", "object_count": 15, "uploaded": True} in client.get("/v1/scenes").json()["scenes"]
    assert [client.delete("/v1/scenes/mutable").status_code for _ in range(2)] == [204, 404]
    assert client.post("/v1/ground", json={"scene_id": "mutable", "text": TEXT}).status_code == 404
    assert "mutable" not in Store(served_store_directory).read_scenes("uploaded")


def test_scene_is_returned_in_its_file_frame(client):
    rows = [
        CHAIR_ROW | {"object_id": "0042", "x": 1500, "y": 450, "z": -2000, "size_x": 500, "size_y": 900, "size_z": 400}
    ]
    table = {"objects": [rows[0] | {"yaw": 30}], "units": "mm", "up": "y"}
    client.put("/v1/scenes/mm", json=table).raise_for_status()
    assert client.get("/v1/scenes/mm").json() == table | {"scene_id": "mm", "handedness": "right", "angles": "degrees"}
    assert post_query(client, "ground", scene_id="mm", text="it")["objects"][0]["center"] == [1500, 450, -2000]


def test_handedness_and_angles_apply_to_tables_files_and_round_trips(client):
    rows, options = [CHAIR_ROW | {"object_id": 1, "y": 2, "yaw": 0.5}], {"handedness": "left", "angles": "radians"}
    client.put("/v1/scenes/left-0", json={"objects": rows, **options}).raise_for_status()
    client.put("/v1/scenes/left-1/file", params={"name": "a.json", **options}, json=rows).raise_for_status()
    client.put("/v1/scenes/left-2", json=client.get("/v1/scenes/left-0").json()).raise_for_status()
    for scene in ({"objects": rows, **options}, *({"scene_id": f"left-{index}"} for index in range(3))):
        answer = post_query(client, "ground", **scene, text="the chair")
        assert (answer["objects"][0]["yaw"], answer["frame"]) == (pytest.approx(math.degrees(0.5)), "file")
    for index in range(3):
        assert client.get(f"/v1/scenes/left-{index}/view").json()["boxes"][0]["yaw"] == pytest.approx(-0.5)


def test_upload_reports_scene_id_that_differs_from_url(client):
    rows = [CHAIR_ROW | {"scene_id": "kitchen"}]
    for path, body in (
        ("", {"objects": rows}),
        ("", {"objects": [CHAIR_ROW], "scene_id": "kitchen"}),
        ("/file?name=a.json", rows),
    ):
        (note,) = client.put(f"/v1/scenes/hall{path}", json=body).json()["notes"]
        assert "'kitchen'" in note
    assert "notes" not in client.put("/v1/scenes/kitchen", json={"objects": rows}).json()
    two_scenes = {"objects": [*rows, CHAIR_ROW | {"scene_id": "cellar"}]}
    assert [client.put(f"/v1/scenes/{name}", json=two_scenes).status_code for name in ("hall", "cellar")] == [422, 200]


def test_imported_scenes_are_read_only_and_have_points(client, served_store_directory):
    name, scene = next(iter(Store(served_store_directory).read_scenes().items()))
    initial_files, path = snapshot_directory(served_store_directory / "objects/annotated"), f"/v1/scenes/{name}"
    assert [client.put(path, json={"objects": [CHAIR_ROW]}).status_code, client.delete(path).status_code] == [409, 409]
    assert snapshot_directory(served_store_directory / "objects/annotated") == initial_files
    view = client.get(f"{path}/view").json()
    assert len(view["boxes"]) == len(scene)
    assert len(view["points"]) == len(view["point_colors"]) > 3000


def test_upload_and_import_with_same_id_conflict(
    client, served_store_directory, tmp_path, run_command, run_failing_command
):
    run_command(
        "import", "objects", shutil.copy(OFFICE_CSV, tmp_path / "imported.csv"), "--store", served_store_directory
    )
    response = client.put("/v1/scenes/imported", json={"objects": [CHAIR_ROW]})
    assert (response.status_code, "was imported" in response.text) == (409, True)
    client.put("/v1/scenes/uploaded", json={"objects": [CHAIR_ROW]}).raise_for_status()
    table = shutil.copy(OFFICE_CSV, tmp_path / "uploaded.csv")
    assert "--replace" in run_failing_command("import", "objects", table, "--store", served_store_directory)


def test_scene_id_is_not_interpreted_as_path(client, served_store_directory):
    initial_paths = set(snapshot_directory(served_store_directory.parent))
    for name in ("..%5C..%5Cout", "store.json", "a%00b", "%2E%2E%2E"):
        client.put(f"/v1/scenes/{name}", json={"objects": [CHAIR_ROW]}).raise_for_status()
    assert client.put("/v1/scenes/..%2F..%2Fout", json={"objects": [CHAIR_ROW]}).status_code == 404
    assert client.post("/v1/ground", json={"scene_id": str(OFFICE_CSV), "text": TEXT}).status_code == 404
    new_paths = set(snapshot_directory(served_store_directory.parent)) - initial_paths
    assert all(path.is_relative_to(served_store_directory) for path in new_paths)
    assert [path.parent for path in new_paths if path.suffix == ".parquet"] == [
        served_store_directory / "objects/uploaded"
    ] * 4


def encode_parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file, compression="zstd")
    return file.getvalue()


def test_csv_and_parquet_uploads_are_parsed_with_decompression_limit(client, office_scene):
    files = {
        "a.CSV": OFFICE_CSV.read_bytes().replace(b",", b";"),
        "a.parquet": encode_parquet(convert_scene_to_rows(office_scene)),
    }
    for name, content in files.items():
        client.put("/v1/scenes/a/file", params={"name": name}, content=content).raise_for_status()
        assert_same_scene(Scene.from_rows(client.get("/v1/scenes/a").json()["objects"]), office_scene)
    response = client.put(
        "/v1/scenes/a/file?name=a.parquet", content=encode_parquet([CHAIR_ROW | {"note": "a" * 500_000}] * 400)
    )
    assert (response.status_code, "unpacks to more" in response.text) == (422, True)


INVALID_REQUESTS = [
    ({"text": " "}, 422, "text"),
    ({"text": None}, 422, "text"),
    ({"text": "a " * 600}, 422, "text: .*limit is 1000"),
    ({"text": "\ud800"}, 422, "text"),
    ({"text": "the chair \ud83d"}, 422, "text"),
    ({"scene_id": "\ud83d", "objects": None}, 422, "scene_id"),
    ({"objects": [CHAIR_ROW | {"label": "chair \ud83d"}]}, 422, "label"),
    ({"heading": "north"}, 422, "heading"),
    ({"heading": True}, 422, "heading"),
    ({"heading": float("nan")}, 422, "heading"),
    ({"top": 0}, 422, "top"),
    ({"scene_id": "nowhere", "objects": None}, 404, "scene_id"),
    ({"scene_id": "office"}, 422, "scene_id or objects"),
    ({"scene_id": "office", "objects": None, "handedness": "left"}, 422, "handedness requires objects"),
    ({"scene_id": "office", "objects": None, "frame": "mesh"}, 422, "frame"),
    ({"frame": "mesh"}, 422, "frame"),
    ({"objects": None}, 422, "scene_id or objects"),
    ({"objects": []}, 422, "objects"),
    ({"objects": [CHAIR_ROW] * 5001}, 422, "objects: .*5000"),
    ({"objects": [CHAIR_ROW | {"object_id": 1}] * 2}, 422, "id 1 is repeated"),
    ({"objects": [CHAIR_ROW | {"size_y": -1}]}, 422, "size_y"),
    ({"objects": [CHAIR_ROW | {"x": float("inf")}]}, 422, "column x"),
    ({"objects": [CHAIR_ROW | {"size_x": 900}]}, 422, "`units`"),
]


def post_modified_query(client, overrides):
    body = json.dumps({"objects": [CHAIR_ROW], "text": TEXT} | overrides)
    return client.post("/v1/ground", content=body, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(("overrides", "status", "expected_message"), INVALID_REQUESTS)
def test_error_response_names_invalid_field(client, overrides, status, expected_message):
    response = post_modified_query(client, overrides)
    assert response.status_code == status
    assert re.search(expected_message, response.json()["error"])


def test_malformed_and_oversized_bodies_are_rejected(client):
    json_headers, oversized_body = {"Content-Type": "application/json"}, b" " * (MAX_BODY_BYTES + 1)
    cases = [(b'{"text": ', json_headers, 422, "not valid JSON"), (b"{}", {}, 422, "Content-Type")]
    cases += [
        (b'{"scene_id": "office", "text": "caf\xe9 table"}', json_headers, 422, "not UTF-8"),
        (oversized_body, json_headers, 413, "limit"),
        (iter([oversized_body]), json_headers, 413, "limit"),
        (b"[" * 99_999, json_headers, 422, "body"),
    ]
    for content, headers, status, expected_message in cases:
        response = client.post("/v1/ground", content=content, headers=headers)
        assert (response.status_code, expected_message in response.json()["error"]) == (status, True)
    assert "object_id" in client.post("/v1/caption", json={"scene_id": "office", "object_id": 99}).json()["error"]


def test_scene_id_in_url_must_be_utf8(client):
    assert client.put("/v1/scenes/caf%E9", json={"objects": [CHAIR_ROW]}).status_code == 422
    assert client.put("/v1/scenes/caf%C3%A9", json={"objects": [CHAIR_ROW]}).json()["scene_id"] == "café"


def test_control_characters_stay_escaped_in_responses(client):
    name = "a\x1b[31mb"
    responses = [
        client.put("/v1/scenes/a%1B%5B31mb", json={"objects": [CHAIR_ROW | {"label": name}], name: 1}),
        client.post("/v1/ground", json={"scene_id": name, "text": name}),
        client.post("/v1/caption", json={"scene_id": name, "object_id": name}),
    ]
    assert [response.status_code for response in responses] == [200, 200, 422]
    assert responses[1].json()["objects"][0]["label"] == name
    assert not any(b"\x1b" in response.content for response in responses)


def test_ignored_keys_are_listed_in_notes(client):
    assert "notes" not in post_query(client, "ground", sceneId="office", text=TEXT)
    for task, fields in {"ground": {"text": TEXT}, "ask": {"text": "what?"}, "caption": {"object_id": 5}}.items():
        (note,) = post_query(client, task, scene_id="office", positon=[1, 2], **fields)["notes"]
        assert "'positon'" in note
    for path, body in (("?unit=mm", {"objects": [CHAIR_ROW]}), ("/file?name=a.json&unit=mm", [CHAIR_ROW])):
        (note,) = client.put(f"/v1/scenes/typo{path}", json=body).json()["notes"]
        assert "'unit'" in note


def test_ignored_columns_are_listed_in_notes(client):
    rows = [CHAIR_ROW | {"material\ud83d": "oak"}]
    responses = [
        client.request(method, path, content=json.dumps(body), headers={"Content-Type": "application/json"})
        for method, path, body in (
            ("POST", "/v1/ground", {"objects": rows, "text": TEXT}),
            ("PUT", "/v1/scenes/oak", {"objects": rows}),
            ("PUT", "/v1/scenes/oak/file?name=a.json", rows),
        )
    ]
    assert [["material" in note for note in response.json()["notes"]] for response in responses] == [[True]] * 3


def test_large_body_is_parsed_like_small_one(client, office_scene):
    body = {"objects": convert_scene_to_rows(office_scene), "text": TEXT}
    expected, padding = post_query(client, "ground", **body), dict.fromkeys(map(str, range(MAX_INLINE_BYTES)))
    answer = post_query(client, "ground", **body, **padding)
    assert_same_answer(answer, expected)
    assert answer["notes"][0].endswith("'9', and others")


def test_conditional_put_never_replaces_other_content(client):
    def put_if_absent(label):
        table = {"objects": [CHAIR_ROW | {"label": label}]}
        return client.put("/v1/scenes/once", json=table, headers={"If-None-Match": "*"}).status_code

    assert list(map(put_if_absent, ("chair", "chair", "stool"))) == [200, 200, 412]
    assert client.get("/v1/scenes/once").json()["objects"][0]["label"] == "chair"


def test_no_client_starves_another(client, assert_no_starvation):
    with socket.create_connection((client.base_url.host, client.base_url.port), 60) as partial_headers:
        partial_headers.sendall(b"GET /health HTTP/1.1\r\n")
        assert_no_starvation(client)
        assert partial_headers.recv(1) == b""


def test_concurrent_requests_get_correct_answers_and_update_metrics(client, trained_grounder, store_directory):
    scenes = list(Store(store_directory).read_scenes().values())[:6]
    queries = [
        (scenes[index % 6], f"the chair number {index}", 40 * index if index % 2 else None, 1 + index % 4)
        for index in range(36)
    ]

    def send_query(query):
        scene, text, heading, top = query
        assert post_modified_query(client, {"top": 0}).status_code == 422
        return post_query(client, "ground", scene_id=scene.name, text=text, heading=heading, top=top)

    with ThreadPoolExecutor(18) as pool:
        answers = list(pool.map(send_query, queries))
    for query, answer in zip(queries, answers, strict=True):
        assert_same_answer(answer, trained_grounder.ground(*query).model_dump(mode="json"))

    for metric in ("request_seconds_count", "batch_size_sum", 'cache_lookups_total{.*"hit"', 'refusals_total{.*"422"'):
        pattern = re.compile(f"ray_gevlm_{metric}")
        wait_until(lambda pattern=pattern: pattern.search(client.get("/v1/metrics").text), 90, poll_interval=1)


@pytest.mark.skipif(sys.platform != "linux" or "LD_PRELOAD" in os.environ, reason="jemalloc is not preloaded")
def test_replica_loads_jemalloc(server_url):
    replicas = {
        process for process in psutil.process_iter(["cmdline"]) if "gevlm:model" in str(process.info["cmdline"])
    }
    (replica,) = replicas.intersection(psutil.Process().children(recursive=True))
    assert any("jemalloc" in mapping.path for mapping in replica.memory_maps())


def test_non_loopback_host_header_is_rejected(client):
    assert client.get("/v1/scenes", headers={"Host": "example.test:8000"}).status_code == 403
    assert client.get("/v1/scenes", headers={"Host": "localhost:8000"}).status_code == 200


def test_schemathesis_finds_no_server_error(server_url, tmp_path):
    checks = "not_a_server_error,response_schema_conformance,status_code_conformance"
    options = ["--checks", checks, "--phases", "examples,fuzzing", "--max-examples", 15, "--seed", 0]
    process = run_process(
        sys.executable, "-m", "schemathesis.cli", "run", f"{server_url}/openapi.json", *options, cwd=tmp_path
    )
    assert re.search(r"Tested: 1\d", process.stdout), process.stdout
