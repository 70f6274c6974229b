"""The built-in model: its packaged files, its name, its cache directory, and its answers."""

import json
import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants as hub_constants

from gevlm import Grounder
from gevlm.io.filesystem import ensure_cached_model
from gevlm.models.backbone import fetch_backbone
from gevlm.models.builtin_assembly import assemble_builtin_model
from gevlm.models.builtin_location import PACKAGED_DIRECTORY, PACKAGED_FILES, resolve_model_location
from gevlm.models.interpreter_files import INTERPRETER_WEIGHTS_DIRECTORY
from gevlm.models.metadata import read_metadata
from gevlm.train.config import TrainConfig
from gevlm.train.run import load_run_corpus
from gevlm.train.run_record import serialize_config
from serve_app.model_summary import summarize_metadata
from tests.support.helpers import OFFICE_CSV


@pytest.fixture(scope="module")
def builtin_grounder():
    return Grounder.load("builtin")


@pytest.fixture
def empty_cache_directory(tmp_path, monkeypatch):
    """An empty gevlm cache. The Hub cache is unchanged, since its location is read at import."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield tmp_path / "cache/gevlm/models"
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def test_packaged_weights_total_at_most_15_mb():
    assert {path.name for path in PACKAGED_DIRECTORY.iterdir()} == set(PACKAGED_FILES)
    paths = [*PACKAGED_DIRECTORY.iterdir(), *INTERPRETER_WEIGHTS_DIRECTORY.iterdir()]
    assert sum(path.stat().st_size for path in paths) <= 15_000_000


def test_info_shows_only_permissive_terms_without_assembling(run_command, empty_cache_directory):
    records = json.loads(run_command("info", "builtin", "--json"))["licenses"]
    assert {record["category"] for record in records} == {"permissive"}
    assert [record["name"] for record in records if record["component"] == "scenes"] == ["generated"]
    assert not empty_cache_directory.exists()


def test_metadata_has_pinned_revision_and_scene_count():
    metadata = read_metadata("builtin")
    assert re.fullmatch("[0-9a-f]{40}", metadata.model.revision)
    assert "scenes" not in metadata.training
    assert summarize_metadata(metadata).training["scene_count"] > 0


@pytest.mark.parametrize(
    ("text", "expected_ids"),
    [("the chair nearest the window", [7]), ("the lamp on the desk", [10]), ("the sofa", [12])],
)
def test_simple_descriptions_are_grounded(builtin_grounder, office_scene, text, expected_ids):
    assert list(builtin_grounder.ground(office_scene, text).matches) == expected_ids


def test_questions_and_captions_are_answered(builtin_grounder, office_scene):
    assert builtin_grounder.ask(office_scene, "how many chairs are there?") == "three"
    assert "couch" in builtin_grounder.caption(office_scene, 12)


@pytest.mark.usefixtures("builtin_grounder")  # fills the Hub cache
def test_assembly_from_hub_cache_opens_no_socket(empty_cache_directory, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("unexpected connection"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("unexpected DNS query"))
    directory = assemble_builtin_model()
    assert directory.parent == empty_cache_directory
    assert len({path.stat().st_mode for path in directory.rglob("*.*")}) == 1


def test_offline_first_use_names_the_remedy(tmp_path, empty_cache_directory, monkeypatch, run_failing_command):
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    assert "run it once with network access" in run_failing_command("ground", "builtin", OFFICE_CSV, "the couch")
    assert not [path for path in empty_cache_directory.iterdir() if path.is_dir()]


def test_concurrent_first_uses_write_once_and_delete_abandoned_directory(empty_cache_directory):
    (abandoned_directory := empty_cache_directory / ".key-abandoned").mkdir(parents=True)
    staging_directories = []

    def write_files(directory):
        staging_directories.append(directory)
        (directory / "file").write_bytes(os.urandom(5_000_000))

    def read_size(_):
        return (ensure_cached_model("key", write_files) / "file").stat().st_size

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(read_size, range(4))) == [5_000_000] * 4
    assert len(staging_directories) == 1
    assert not abandoned_directory.exists()


def test_local_model_named_builtin_has_precedence(tmp_path, monkeypatch, model_directory):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_directory, "builtin")
    assert resolve_model_location("builtin") == str(tmp_path / "builtin")
    assert Grounder.load("builtin").metadata == read_metadata(model_directory)


def test_local_backbone_named_builtin_has_precedence(tmp_path, monkeypatch, backbone_directory):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(backbone_directory, "builtin")
    assert fetch_backbone("builtin")[0].resolve() == tmp_path / "builtin"


def test_run_directory_named_builtin_does_not_shadow_the_name(tmp_path, monkeypatch, model_directory):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_directory, "builtin/model")
    assert read_metadata("builtin") == read_metadata(PACKAGED_DIRECTORY)
    assert read_metadata("builtin/model") == read_metadata(model_directory)


def test_fine_tuning_records_the_name_instead_of_a_cache_path(store_directory):
    config = TrainConfig(store=str(store_directory), out="run", from_model="builtin")
    assert config.resolve_recipe().model.backbone == "builtin"
    assert serialize_config(config, load_run_corpus(config))["from_model"]


def test_evaluation_writes_to_the_working_directory(tmp_path, monkeypatch, store_directory, run_command):
    monkeypatch.chdir(tmp_path)
    run_command("evaluate", "builtin", "--store", store_directory, "--dataset", "generated/val", "--limit", 2)
    assert (tmp_path / "evaluations/builtin-generated-val-annotated-limit.json").is_file()
