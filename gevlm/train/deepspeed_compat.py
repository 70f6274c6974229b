"""Every use of DeepSpeed's internals. tests/train/test_deepspeed_compat.py fails if they change."""

import deepspeed
import torch.distributed as dist
from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state
from torch import Tensor, nn


def disable_shared_memory_op() -> None:
    """Prevent `deepspeed.initialize` from compiling its shared-memory all-reduce, which needs a C++ compiler."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def set_full_optimizer_state(parameter: Tensor, value: Tensor, key: str, zero_stage: int) -> None:
    """Set this rank's partition of the optimizer state `key` of `parameter` from the unsharded `value`."""
    if zero_stage < 3:
        safe_set_full_optimizer_state(parameter, value, key)
        return
    # ZeRO 3 pads a parameter to a multiple of the world size, which `safe_set_full_optimizer_state` ignores.
    world_size = dist.get_world_size()
    partitions = nn.functional.pad(value.flatten(), (0, -value.numel() % world_size)).view(world_size, -1)
    safe_set_local_optimizer_state(parameter, partitions[dist.get_rank()], key)
