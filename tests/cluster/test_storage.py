"""Stores and models at s3:// URIs."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gevlm import Grounder, Store, ingest
from gevlm.io.filesystem import Directory
from gevlm.models.lora import merge_lora_weights
from gevlm.models.serialization import save_model
from gevlm.store.audit import list_stray_files
from tests.support.helpers import OFFICE_CSV, assert_same_scene
from tests.support.ray_head import find_free_port


def test_s3_store_equals_local_store(run_command, bucket_uri, store_directory):
    run_command("generate", "--store", f"{bucket_uri}/store", "--rooms", 20)
    s3_store, local_store = Store(f"{bucket_uri}/store"), Store(store_directory)
    assert [s3_store.get_dataset_digest(name) for name in s3_store.list_datasets()] == list(
        map(local_store.get_dataset_digest, local_store.list_datasets())
    )
    for name, scene in local_store.read_scenes().items():
        assert_same_scene(s3_store.scene(name), scene)


def test_s3_model_is_cached_until_it_changes(
    run_command, bucket_uri, model_bundle, create_model, grounder, office_scene, store_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model_uri = f"{bucket_uri}/run/model"
    save_model(model_bundle, Directory.from_location(model_uri))
    expected = grounder.ground(office_scene, "the couch").model_dump_json()
    assert run_command("ground", model_uri, OFFICE_CSV, "the couch", "--json").strip() == expected
    run_command("evaluate", model_uri, "--store", store_directory, "--dataset", "generated/val")
    assert len(Directory.from_location(f"{bucket_uri}/run/evaluations").list_names()) == 2
    assert len(list(tmp_path.rglob("model.safetensors"))) == 1

    model = merge_lora_weights(create_model(vcpe=False))
    save_model(
        model_bundle._replace(model=model, metadata=model_bundle.metadata.model_copy(update={"model": model.config})),
        Directory.from_location(model_uri),
    )
    assert Grounder.load(model_uri).ground(office_scene, "the couch").model_dump_json() != expected


@pytest.mark.parametrize(("failure", "expected"), [("key", "ACCESS_DENIED"), ("server", "NETWORK")])
def test_s3_error_names_bucket_and_cause(run_failing_command, bucket_uri, monkeypatch, failure, expected):
    if failure == "key":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    if failure == "server":
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{find_free_port()}")
    message = run_failing_command("generate", "--store", f"{bucket_uri}/other", "--rooms", 2)
    assert expected in message and "'runs'" in message


def test_concurrent_s3_writers_lose_no_scene(bucket_uri, office_scene):
    def upload_scenes(writer_index):
        store = Store(f"{bucket_uri}/concurrent", create=True)
        for index in range(3):
            store.put_upload(replace(office_scene, name=f"{writer_index}-{index}"))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(upload_scenes, range(3)))
    assert len(Store(f"{bucket_uri}/concurrent").read_scenes("uploaded")) == 9


def test_interrupted_s3_transaction_has_no_effect_and_is_cleaned_up(bucket_uri, monkeypatch):
    def interrupt_before_manifest(self, name, content, write=Directory.write, **options):
        if name == "store.json":
            raise KeyboardInterrupt
        write(self, name, content, **options)

    location = f"{bucket_uri}/interrupted"
    ingest.generate_rooms(location, rooms=2)
    store = Store(location)
    initial_digests = store.scene("generated-00000").digest(), store.get_dataset_digest("generated/train")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Directory, "write", interrupt_before_manifest)
        ingest.generate_rooms(location, rooms=2, seed=1)
    assert (store.scene("generated-00000").digest(), store.get_dataset_digest("generated/train")) == initial_digests
    assert len(store.read(list_stray_files)) == 7
    ingest.import_objects(OFFICE_CSV, location)
    assert store.read(list_stray_files) == (store.directory / ".transaction").list_files() == []


def test_small_write_is_not_a_multipart_upload(bucket_uri):
    directory = Directory.from_location(f"{bucket_uri}/small")
    directory.write("file", b"content")
    with directory.open("file") as file:  # only the ETag of a single PUT is the content's MD5
        assert file.metadata()["ETag"].decode().strip('"') == hashlib.md5(b"content").hexdigest()
