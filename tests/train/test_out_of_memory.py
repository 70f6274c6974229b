"""An out-of-memory error in a Ray Train worker restarts the run with the next sharding."""

import subprocess
import sys

import pytest

from tests.support.helpers import read_losses

pytestmark = pytest.mark.cluster
PROGRAM = """
import sys
from gevlm.cli.main import main
from gevlm.train import ray_train

def run_worker_with_limited_memory(loop_config):
    import torch
    from gevlm.train.ray_train import _run_worker

    if not loop_config["trainer_config"].sharding.activation_checkpointing:
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    _run_worker(loop_config)

ray_train._run_worker = run_worker_with_limited_memory
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def run_training(tmp_path, store_directory, backbone_directory):
    locations = ["--store", store_directory, "--out", tmp_path, "--backbone", backbone_directory]
    command = [sys.executable, "-c", PROGRAM, "train", *locations, "--steps", "2", "--workers", "1"]
    return lambda *flags: subprocess.run([*command, *flags], capture_output=True, text=True, timeout=600)


def test_run_restarts_with_the_next_sharding(tmp_path, run_training):
    result = run_training()
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("ran out of memory") == 1
    assert "ZeRO 1, activation checkpointing, since a worker ran out of memory with ZeRO 1" in result.stderr
    assert len(read_losses(tmp_path)) == 2


def test_run_fails_with_a_hint_if_the_flags_allow_no_other_sharding(run_training):
    result = run_training("--zero", "1", "--no-activation-checkpointing", "--no-offload")
    assert (result.returncode, result.stderr.count("ran out of memory")) == (1, 1), result.stderr
    assert "--activation-checkpointing" in result.stderr.splitlines()[-1]
