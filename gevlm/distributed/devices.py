"""Inspect the CPU and GPUs. A GPU counts as usable only if an allocation on it succeeds.

`torch.cuda.device_count()` queries NVML, so it also counts GPUs whose driver is too old for torch's CUDA runtime.
"""

import json
import subprocess
import sys
import warnings
from functools import cache
from typing import NamedTuple

import psutil
import torch

from gevlm.errors import GevlmError
from gevlm.progress import log_message


class DeviceInfo(NamedTuple):
    supports_bf16: bool
    memory_bytes: float  # free memory for a GPU; total system memory for the CPU


def inspect_cpu() -> DeviceInfo:
    capabilities = torch.cpu.get_capabilities()
    supports_bf16 = capabilities.get("avx512_bf16", False) or capabilities.get("amx_tile", False)
    return DeviceInfo(supports_bf16=supports_bf16, memory_bytes=psutil.virtual_memory().total)


def inspect_gpu(index: int = 0) -> DeviceInfo:
    """Run one kernel on the visible GPU `index`, or raise an error that names the driver version."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.cuda.device(index):  # the warning duplicates the error
            torch.ones(1, device="cuda").item()
            free_bytes, _ = torch.cuda.mem_get_info()
            supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return DeviceInfo(supports_bf16=supports_bf16, memory_bytes=free_bytes)
    except (RuntimeError, AssertionError) as error:  # a CPU-only build of torch raises AssertionError
        raise GevlmError(
            f"PyTorch {torch.__version__} cannot use the GPU with {_describe_driver()}: "
            f"{str(error).strip().splitlines()[0].rstrip('.')}. CUDA 13 requires driver 580 or later, "
            "and a container requires NVIDIA_VISIBLE_DEVICES=all"
        ) from None


def require_assigned_gpu() -> None:
    """In a Ray worker that was assigned a GPU, raise if that GPU is unusable, instead of falling back to the CPU."""
    import ray

    if ray.get_gpu_ids():
        inspect_gpu()


@cache
def inspect_local_gpus() -> list[DeviceInfo]:
    """Return this machine's GPUs, or log the cause and return an empty list if any is unusable.

    The inspection runs in a subprocess, because a CUDA context occupies GPU memory until its process exits.
    """
    if not torch.cuda.device_count():
        return []
    result = subprocess.run([sys.executable, "-m", __name__], capture_output=True, text=True, check=False)
    if result.returncode:
        log_message(f"Running on CPUs. {result.stderr.strip().rpartition('\n')[2]}")
        return []
    return [DeviceInfo(*fields) for fields in json.loads(result.stdout)]


def _describe_driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return f"NVIDIA driver {subprocess.check_output(command, text=True).split()[0]}"
    except OSError, subprocess.CalledProcessError:
        return "no working NVIDIA driver"


if __name__ == "__main__":
    try:
        print(json.dumps([inspect_gpu(index) for index in range(max(torch.cuda.device_count(), 1))]))
    except GevlmError as error:
        sys.exit(str(error))
