"""GPU selection with mock GPUs. tests/test_on_gpu.py uses real ones."""

import os
from types import SimpleNamespace

import pytest
import torch

from gevlm.distributed import devices
from gevlm.distributed.devices import DeviceInfo
from gevlm.distributed.rendezvous import get_distributed_environment
from gevlm.train.hardware import choose_workers


def test_gpu_that_cannot_allocate_is_not_used(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 535.183.06\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "inspect_local_gpus", devices.inspect_local_gpus.__wrapped__)  # uncached
    assert not choose_workers(None, 4).uses_gpus
    assert "cannot use the GPU with NVIDIA driver 535.183.06" in capsys.readouterr().err


def test_plan_uses_minimum_free_memory_of_all_gpus(monkeypatch):
    monkeypatch.setattr(devices, "inspect_local_gpus", lambda: [DeviceInfo(True, 80e9), DeviceInfo(True, 30e9)])
    workers = choose_workers(None, 8)
    assert (workers.count, workers.uses_gpus, workers.memory_bytes, workers.precision) == (2, True, 30e9, "bf16")


@pytest.mark.parametrize(("ray_local_rank", "gpu_index"), [(2, 4), (1, 0)])  # "10" sorts before "2"; a second node
def test_deepspeed_local_rank_is_the_gpu_that_ray_assigned(ray_local_rank, gpu_index):
    context = SimpleNamespace(
        get_local_rank=lambda: ray_local_rank, get_world_rank=lambda: 5, get_world_size=lambda: 12
    )
    environment = get_distributed_environment(context, torch.device("cuda", gpu_index), "10.0.0.7")
    assert environment == {"RANK": "5", "WORLD_SIZE": "12", "LOCAL_RANK": str(gpu_index)}
    assert get_distributed_environment(context, torch.device("cpu"), "127.0.0.1")["NCCL_SOCKET_IFNAME"].startswith("lo")
