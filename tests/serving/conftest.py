import json
import math
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gevlm import Grounder, Scene
from gevlm.data.deduplication import merge_duplicate_boxes
from gevlm.io.filesystem import Directory
from gevlm.models.lora import build_trainable_model, merge_lora_weights
from gevlm.models.pointer.dataset import build_training_pack
from gevlm.models.pointer.grounding_sampler import GroundingSample
from gevlm.models.registry import get_model_spec
from gevlm.models.serialization import save_model
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.synthetic.rooms import generate_room
from tests.support.helpers import assert_same_answer, start_server
from tests.support.http_load import open_stalled_connections
from tests.support.ray_head import find_free_port
from tests.support.scene_joining import pad_with_scenes

TRAINING_STEPS = 100


def build_sample(text, target_index, heading, landmark_groups=()):
    return GroundingSample(
        text=text,
        target_indices=(target_index,),
        landmark_groups=list(landmark_groups),
        has_all_landmarks=True,
        input_heading=heading,
    )


def sample_office_queries(rng):
    samples = []
    for heading in (None, math.pi / 2):  # the viewer's initial heading is 90 degrees
        samples.append(build_sample("the laptop on the desk", 8, heading, landmark_groups=[{3}]))
        samples.append(build_sample("the couch", 11, heading))
    for degrees, desk_indices in ((90, (2, 3)), (270, (3, 2))):
        for side, desk_index in zip(("left", "right"), desk_indices, strict=True):
            heading = math.radians(degrees + rng.uniform(-20, 20))
            samples.append(build_sample(f"the desk on the {side}", desk_index, heading))
    return samples


@pytest.fixture(scope="session")
def trained_model_directory(tmp_path_factory, model_bundle, office_scene):
    """A model overfitted to `sample_office_queries`, so that its answers depend on the text and the heading."""
    model = build_trainable_model(model_bundle.metadata.model, torch.float32, 0)
    candidates, rng = merge_duplicate_boxes(office_scene), random.Random(0)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 2e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, total_iters=TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        samples = sample_office_queries(rng)
        pack = build_training_pack(candidates, samples, candidates.merged_indices, model_bundle.tokenizer)
        optimizer.zero_grad()
        get_model_spec(model.config).compute_loss(model, pack.to("cpu"), 0.03).total.backward()
        optimizer.step()
        scheduler.step()
    directory = tmp_path_factory.mktemp("trained")
    save_model(model_bundle._replace(model=merge_lora_weights(model)), Directory.from_location(directory))
    return directory


@pytest.fixture(scope="session")
def trained_grounder(trained_model_directory):
    return Grounder.load(trained_model_directory, cache_mb=0)


@pytest.fixture(scope="module")
def served_store_directory(tmp_path_factory, store_directory):
    return shutil.copytree(store_directory, tmp_path_factory.mktemp("served") / "store")


@pytest.fixture(scope="module")
def server_url(trained_model_directory, served_store_directory):
    """Run `gevlm serve` with http_proxy set to a closed port, because its internal requests must bypass the proxy."""
    environment = os.environ | {"http_proxy": f"http://127.0.0.1:{find_free_port()}", "no_proxy": ""}
    options = ["--store", served_store_directory, "--port", 0, "--max-replicas", 1]
    with start_server("serve", trained_model_directory, *options, env=environment) as url:
        yield url


@pytest.fixture(scope="session")
def assert_no_starvation(office_scene, trained_grounder):
    """Return an assertion that small queries complete during stalled bodies, a large scene and a large body."""
    rng = random.Random(0)
    large_scene = pad_with_scenes(office_scene, lambda: generate_room(rng), 2000, gap=0)
    large_query = {"objects": convert_scene_to_rows(large_scene), "text": "something to sit on"}
    small_query = {"objects": convert_scene_to_rows(office_scene), "text": "the couch"}
    expected = trained_grounder.ground(Scene.from_rows(large_query["objects"]), large_query["text"])

    def run_small_query(client):
        assert client.post("/v1/ground", json=small_query).json()["matches"] == [12]

    def count_small_queries_during(client, **request_options):
        with ThreadPoolExecutor(1) as pool:
            future, query_count = pool.submit(client.post, "/v1/ground", **request_options), 0
            while not future.done():
                run_small_query(client)
                query_count += 1
        return future.result().json(), query_count

    def assert_for_client(client):
        url = str(client.base_url)
        with open_stalled_connections(url, "/v1/ground", 400, client.headers.get("authorization")) as connections:
            run_small_query(client)
            connections[0].setblocking(False)
            with pytest.raises(BlockingIOError):  # so the query did not wait for a stalled body to time out
                pytest.fail(f"the first stalled connection already received {connections[0].recv(12)}")
            connections[0].settimeout(60)
            with open_stalled_connections(url, "/health", 1) as (unauthenticated_connection,):
                assert unauthenticated_connection.recv(12) == b"HTTP/1.1 405"

            client.put("/v1/scenes/large", json=large_query).raise_for_status()
            body = large_query | {"objects": None, "scene_id": "large"}
            answer, query_count = count_small_queries_during(client, json=body)
            assert_same_answer(answer, expected.model_dump(mode="json"))
            assert query_count > 3  # at most 2 if the large query is not preempted

            content = json.dumps(small_query | dict.fromkeys(map(str, range(300_000))))
            headers = {"Content-Type": "application/json"}
            answer, query_count = count_small_queries_during(client, content=content, headers=headers)
            assert answer["matches"] == [12]
            assert query_count > 3

            # `read` returns only after the server has closed the connection.
            assert {connection.makefile("rb").read()[:12] for connection in connections} == {b"HTTP/1.1 408"}

    return assert_for_client
