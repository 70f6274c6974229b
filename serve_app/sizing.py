"""Default process counts for a server on one machine."""

import sys
from collections.abc import Sequence

from serve_app.limits import MAX_INGRESS_REPLICAS

_CPU_REPLICAS_PER_INGRESS = 8
_GPU_REPLICAS_PER_INGRESS = 2
_MIN_CORES_PER_INGRESS = 4
_MAX_REPLICAS_PER_GPU = 8
_MAX_SHARED_MODEL_BYTES = 2e9  # a larger model's kernels are long enough for one process to keep a GPU busy
_REPLICA_OVERHEAD_BYTES = 2e9  # the CUDA context and activations


def count_ingress_replicas(core_count: int, model_replica_count: int, has_gpus: bool) -> int:
    """Return the number of ingress replicas that keeps up with `model_replica_count` model replicas."""
    if sys.platform != "linux":  # other kernels do not balance connections across SO_REUSEPORT sockets
        return 1
    required_count = model_replica_count // (_GPU_REPLICAS_PER_INGRESS if has_gpus else _CPU_REPLICAS_PER_INGRESS)
    return max(1, min(required_count, core_count // _MIN_CORES_PER_INGRESS, MAX_INGRESS_REPLICAS))


def count_replicas_per_gpu(
    *, cpu_slot_count: int, free_gpu_bytes: Sequence[float], model_bytes: float, cache_bytes: float
) -> int:
    """Return the number of model replicas that share each GPU.

    A small model is bound by Python and kernel launches, so it needs several processes. They get half of
    `cpu_slot_count`, which is the number of replicas that the cores alone could run.
    """
    if model_bytes > _MAX_SHARED_MODEL_BYTES:
        return 1
    count_by_cores = cpu_slot_count // (2 * len(free_gpu_bytes))
    count_by_memory = int(min(free_gpu_bytes) // (model_bytes + cache_bytes + _REPLICA_OVERHEAD_BYTES))
    return max(1, min(count_by_cores, count_by_memory, _MAX_REPLICAS_PER_GPU))
