"""End-to-end tests of an installation outside the checkout, and of the Ray job scripts."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from urllib.request import urlopen

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from gevlm import Store, ingest
from tests.support.distributions import find_required_distributions
from tests.support.helpers import (
    OFFICE_CSV,
    REPOSITORY_ROOT,
    get_from_dashboard,
    read_losses,
    run_process,
    start_server,
    write_ply,
    write_table,
)
from tests.support.mock_chat_server import MockChatServer

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_generates_annotates_trains_grounds_and_serves(tmp_path, backbone_directory, source):
    run_process(sys.executable, "-m", "venv", tmp_path / "venv")
    python, gevlm = tmp_path / "venv/bin/python", tmp_path / "venv/bin/gevlm"
    # Reuse this environment's dependencies. Its .pth files, which point to the checkout, are not processed.
    (site_packages,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        run_process(sys.executable, "-m", "build", "--outdir", tmp_path, REPOSITORY_ROOT)
    package = next(tmp_path.glob("*.whl"), f"git+file://{REPOSITORY_ROOT}")
    run_process(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", package)
    assert run_process(python, "-c", "import gevlm; print(gevlm.__file__)", cwd=tmp_path).stdout.startswith(
        str(site_packages)
    )

    shutil.copy(OFFICE_CSV, tmp_path)
    run_process(gevlm, "generate", "--store", "store", "--rooms", 10, cwd=tmp_path)
    run_process(gevlm, "annotate", "--store", "store", cwd=tmp_path)
    train_options = ["--store", "store", "--out", "run", "--steps", 20, "--backbone", backbone_directory]
    run_process(gevlm, "train", *train_options, cwd=tmp_path)
    output = run_process(gevlm, "ground", "run/model", "office.csv", "the couch", "--json", cwd=tmp_path).stdout
    assert json.loads(output)["matches"] == [12]
    with start_server("serve", "run/model", "--port", 0, command=[gevlm], cwd=tmp_path) as url:
        assert [urlopen(f"{url}/{path}").status for path in ("ready", "", "viewer/main.js")] == [200] * 3


@pytest.fixture(scope="module")
def base_install(tmp_path_factory):
    """The `gevlm` command of an environment with the wheel, and links to its base dependencies and nothing else."""
    directory = tmp_path_factory.mktemp("base")
    run_process(sys.executable, "-m", "venv", "--without-pip", directory / "venv")
    (site_packages,) = directory.glob("venv/lib/python*/site-packages")
    for distribution in find_required_distributions().values():
        for name in {Path(file).parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():  # distributions share namespace packages
                (site_packages / name).symlink_to(distribution.locate_file(name))
    run_process(sys.executable, "-m", "build", "--wheel", "--outdir", directory, REPOSITORY_ROOT)
    pip = [sys.executable, "-m", "pip", "--python", directory / "venv/bin/python"]
    run_process(*pip, "install", "--no-index", *directory.glob("*.whl"))  # fails if a requirement is not linked
    return directory / "venv/bin/gevlm"


def test_base_install_imports_ply_grounds_answers_and_captions(
    tmp_path, base_install, office_scene, interpreting_model_directory
):
    def run_gevlm(*arguments):
        return run_process(base_install, *arguments, cwd=tmp_path).stdout

    write_ply(tmp_path / "room.ply", office_scene)
    write_table(tmp_path / "labels.csv", [["id", "label"], *zip(office_scene.ids, office_scene.labels, strict=True)])
    assert "15 objects" in run_gevlm("import", "ply", "room.ply", "--labels", "labels.csv", "--store", "store")
    inputs = [interpreting_model_directory, OFFICE_CSV]
    assert json.loads(run_gevlm("ground", *inputs, "the couch", "--json", "--picture", "a.png"))["matches"] == [12]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert run_gevlm("ask", *inputs, "how many couches are there?").split()[0] == "one"
    assert "couch" in run_gevlm("caption", *inputs, 12)
    assert "Apache-2.0" in run_gevlm("info", interpreting_model_directory)


def test_base_install_assembles_builtin_model_and_answers(tmp_path, base_install):
    shutil.copy(OFFICE_CSV, tmp_path)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HUB_CACHE": HF_HUB_CACHE}
    environment.pop("PYTHONPATH", None)
    arguments = ["ground", "builtin", "office.csv", "the chair nearest the window", "--json"]
    assert json.loads(run_process(base_install, *arguments, cwd=tmp_path, env=environment).stdout)["matches"] == [7]


@pytest.mark.parametrize("command", ["annotate", "train", "evaluate", "serve"])
def test_base_install_names_extra_that_command_needs(tmp_path, base_install, store_directory, model_directory, command):
    shutil.copytree(store_directory, tmp_path / "store")
    arguments = {
        "annotate": [],
        "train": ["--out", "run"],
        "evaluate": [model_directory, "--dataset", "generated/val-questions"],
        "serve": [model_directory, "--port", "0"],
    }[command]
    process = subprocess.run(
        [base_install, command, *arguments, "--store", "store"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert process.stderr.endswith("is not installed; run `pip install '.[full]'` in gevlm's checkout\n")


def test_annotation_job_needs_no_arguments(tmp_path, ray_cluster):
    submit_command, environment = ray_cluster
    assert "Stored" in run_process(*submit_command, "jobs/annotate.py", env=environment).stdout
    assert len(Store(tmp_path / "cache/gevlm/rooms").read_examples("generated-by-geometry/train")) > 350


def test_submitted_job_does_not_expose_its_api_key(tmp_path, ray_cluster):
    (submit_command, environment), key = ray_cluster, f"sk-{secrets.token_hex(12)}"
    (tmp_path / "key").write_text(f"{key}\n")
    ingest.generate_rooms(tmp_path / "store", rooms=2)
    with MockChatServer() as server:
        options = ["--store", tmp_path / "store", "--model", "gpt-4o", "--base-url", server.url]
        job = run_process(
            *submit_command, "--", "jobs/annotate.py", *options, "--key-file", tmp_path / "key", env=environment
        )
    assert {call.api_key for call in server.calls} == {key}
    assert key not in job.stdout + get_from_dashboard(ray_cluster, "/api/jobs/").text


def test_training_runs_as_a_submitted_job(tmp_path, ray_cluster, store_directory, backbone_directory):
    submit_command, environment = ray_cluster
    command = [*submit_command, "--working-dir", ".", "--", "python", "jobs/train.py", "--store", store_directory]
    options = ["--out", tmp_path / "run", "--steps", 5, "--backbone", backbone_directory]
    run_process(*command, *options, cwd=REPOSITORY_ROOT, env=environment)
    assert len(read_losses(tmp_path / "run")) == 5

    # A relative output directory is inside the job's temporary working directory.
    failed_job = subprocess.run(
        [*command, "--out", "run"], cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True, timeout=300
    )
    assert "which Ray deletes" in failed_job.stdout
