"""`gevlm train` end to end, with Ray and DeepSpeed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from dataclasses import replace

import psutil
import pytest
from safetensors.numpy import load_file

from gevlm import Grounder
from gevlm.io.filesystem import Directory
from gevlm.train.checkpoint import (
    BEST_CHECKPOINT_DIRECTORY,
    CHECKPOINT_DIRECTORY,
    load_latest_checkpoint,
    write_checkpoint,
)
from tests.support.helpers import GEVLM_COMMAND, read_losses, run_process

STEPS, CHECKPOINT_INTERVAL = 60, 4
MARKER_VARIABLE = "TEST_PROCESS_MARKER"  # inherited by every process that a run starts


def find_marked_processes(marker):
    processes = psutil.process_iter(["environ"])
    return [process for process in processes if (process.info["environ"] or {}).get(MARKER_VARIABLE) == marker]


def interrupt_after_first_checkpoint(command, run_directory, send_signal):
    """Interrupt a run, and assert that it listened only on loopback and exits without leaving a process."""
    marker = uuid.uuid4().hex
    environment = os.environ | {MARKER_VARIABLE: marker}
    with subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as driver:
        while driver.poll() is None and not list(run_directory.glob("checkpoints/step-*")):
            time.sleep(0.05)
        listening_addresses = {
            connection.laddr.ip.removeprefix("::ffff:")
            for process in find_marked_processes(marker)
            if process.name().startswith(("raylet", "gcs", "ray::RayTrain"))
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        send_signal(driver)
        _, stderr = driver.communicate(timeout=120)
    assert (driver.returncode, "Traceback" in stderr) == (130, False), stderr
    assert find_marked_processes(marker) == []
    assert listening_addresses == {"127.0.0.1"}


@pytest.fixture(scope="module")
def base_arguments(store_directory, backbone_directory):
    locations = ["--store", str(store_directory), "--backbone", str(backbone_directory)]
    return ["train", *locations, "--packs-per-step", "2", "--precision", "fp32"]


@pytest.fixture(scope="module")
def arguments(base_arguments):
    return [*base_arguments, "--steps", str(STEPS), "--checkpoint-every", str(CHECKPOINT_INTERVAL)]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory, arguments):
    """The directory of an uninterrupted run on two workers."""
    directory, marker = tmp_path_factory.mktemp("finished-run"), uuid.uuid4().hex
    environment = os.environ | {MARKER_VARIABLE: marker}
    result = run_process(*GEVLM_COMMAND, *arguments, "--out", directory, "--workers", 2, env=environment)
    assert find_marked_processes(marker) == []
    assert result.stdout == f"{directory}/model\n"
    assert f"step {STEPS} of {STEPS}  loss" in result.stderr
    return directory


def test_run_reduces_the_loss_and_exports_a_model_and_curves(finished_run, office_scene):
    losses = read_losses(finished_run)
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    assert (finished_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert {path.suffix for path in (finished_run / "model").iterdir()} == {".json", ".safetensors"}
    grounder = Grounder.load(finished_run / "model")
    training = grounder.metadata.training
    assert (training["steps"], list(training["sources"])) == (STEPS, ["generated/train"])
    assert grounder.ground(office_scene, "the couch").matches == [12]


def test_finished_run_is_not_retrained_and_rejects_other_options(
    run_command, run_failing_command, arguments, finished_run
):
    weights_before = (finished_run / "model/readout.safetensors").read_bytes()
    run_command(*arguments, "--out", finished_run)
    assert (finished_run / "model/readout.safetensors").read_bytes() == weights_before
    assert "was started with seed 0, not 1" in run_failing_command(*arguments, "--out", finished_run, "--seed", 1)


@pytest.mark.parametrize("best_step", [STEPS - CHECKPOINT_INTERVAL, STEPS])
def test_best_model_is_exported_only_from_an_earlier_step(tmp_path, run_command, arguments, finished_run, best_step):
    run_directory = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("best-*"))
    checkpoint_file = run_directory / CHECKPOINT_DIRECTORY / f"step-{best_step:08d}.safetensors"
    (tmp_path / checkpoint_file.name).write_bytes(checkpoint_file.read_bytes())
    checkpoint = replace(load_latest_checkpoint(Directory.from_location(tmp_path)), optimizer_state={})
    write_checkpoint(Directory.from_location(run_directory / BEST_CHECKPOINT_DIRECTORY), checkpoint)

    run_command(*arguments, "--out", run_directory)
    assert (run_directory / "best-model").exists() == (best_step < STEPS)
    if best_step < STEPS:
        training = Grounder.load(run_directory / "best-model").metadata.training
        assert training["steps"] == best_step
        assert training["validation_accuracy"] == checkpoint.state.validation_accuracies[best_step]
        for name, weight in load_file(run_directory / "best-model/readout.safetensors").items():
            if name != "vocabulary_head":
                assert (weight == checkpoint.weights[f"readout.{name}"].numpy()).all()


@pytest.mark.cluster
def test_timed_run_plans_its_steps_and_exports_a_model(tmp_path, base_arguments):
    """Start-up exhausts the budget of 3 s, so the run ends with its calibration period: 0.3 s, or at most 6 steps."""
    result = run_process(*GEVLM_COMMAND, *base_arguments, "--out", tmp_path, "--workers", 1, "--minutes", 0.05)
    state = load_latest_checkpoint(Directory.from_location(tmp_path / CHECKPOINT_DIRECTORY)).state
    assert state.planned_steps == state.step <= 6
    assert state.elapsed_seconds >= 0.3 or state.step == 6
    assert f"step {state.step} of {state.step}" in result.stderr
    assert Grounder.load(tmp_path / "model").metadata.training["steps"] == state.step


@pytest.mark.cluster
def test_non_finite_loss_stops_the_run_and_keeps_the_checkpoint(tmp_path, arguments):
    options = ["--out", tmp_path, "--learning-rate", "1e12", "--checkpoint-every", "1", "--workers", "1"]
    result = subprocess.run([*GEVLM_COMMAND, *arguments, *options], capture_output=True, text=True, timeout=600)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    error_line = result.stderr.splitlines()[-1]
    assert error_line.startswith("gevlm: training stopped after step 1 because the loss is")
    assert "try a lower --learning-rate" in error_line
    (checkpoint_file,) = (tmp_path / "checkpoints").iterdir()
    assert all(abs(tensor).max() < float("inf") for tensor in load_file(checkpoint_file).values())
    assert not (tmp_path / "model").exists()


@pytest.mark.cluster
def test_run_resumes_after_sigint_with_the_same_losses(tmp_path, arguments, finished_run):
    command = [*GEVLM_COMMAND, *arguments, "--out", str(tmp_path), "--workers", "2"]
    # A terminal sends SIGINT to the whole process group.
    interrupt_after_first_checkpoint(command, tmp_path, lambda driver: os.killpg(driver.pid, signal.SIGINT))
    assert "Resuming at step" in run_process(*command).stderr
    assert read_losses(tmp_path) == pytest.approx(read_losses(finished_run), abs=1e-6)


@pytest.mark.cluster
def test_sigterm_leaves_no_process(tmp_path, arguments):
    command = [*GEVLM_COMMAND, *arguments, "--out", str(tmp_path)]
    interrupt_after_first_checkpoint(command, tmp_path, subprocess.Popen.terminate)


@pytest.mark.cluster
def test_python_api_with_one_worker_matches_two_workers(tmp_path, store_directory, backbone_directory, finished_run):
    options = {"store": str(store_directory), "out": str(tmp_path), "backbone": str(backbone_directory)}
    options |= {"steps": STEPS, "packs_per_step": 2, "precision": "fp32", "workers": 1}
    program = (
        "import json, sys, ray; from gevlm.train.config import TrainConfig; from gevlm.train.run import train;"
        "train(TrainConfig(**json.loads(sys.argv[1])))"
    )
    run_process(sys.executable, "-c", program, json.dumps(options))
    assert read_losses(tmp_path)[:6] == pytest.approx(read_losses(finished_run)[:6], abs=1e-3)


@pytest.mark.cluster
def test_paper_recipe_resumes_on_fewer_workers_with_the_same_losses(tmp_path, arguments, office_scene):
    options = ["--recipe", "paper", "--datasets", "generated/train", "--steps", 8, "--out", tmp_path]
    command = [*GEVLM_COMMAND, *arguments, *options]
    run_process(*command, "--workers", 2)
    expected_losses = read_losses(tmp_path)
    (tmp_path / "checkpoints/step-00000008.safetensors").unlink()
    assert "Resuming at step 4" in run_process(*command, "--workers", 1).stderr
    assert read_losses(tmp_path) == pytest.approx(expected_losses, abs=1e-3)
    assert expected_losses[-1] < expected_losses[0]
    assert len(Grounder.load(tmp_path / "model").ground(office_scene, "the couch").objects) == 5
