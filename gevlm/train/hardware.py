"""Selection of a run's worker count, threads and precision from the available hardware."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gevlm.distributed import devices
from gevlm.distributed.devices import DeviceInfo
from gevlm.distributed.resources import (
    TRAINING_RESOURCE,
    Bundle,
    NodePool,
    acquire_node_pool,
    count_slots,
    get_results_with_timeout,
    request_slots,
)
from gevlm.distributed.session import count_physical_cores, is_on_cluster, open_ray_session
from gevlm.errors import GevlmError, InputError, Option
from gevlm.train.config import Precision

DATA_TASK_CPUS = 0.25  # left out of each worker's bundle, for the task that builds its packs


@dataclass(frozen=True, kw_only=True)
class WorkerGroup:
    count: int
    thread_count: int  # per worker
    uses_gpus: bool
    precision: Precision  # the fastest that the devices support
    memory_bytes: float  # per worker
    custom_resources: Bundle  # selects the workers' nodes

    @property
    def node_pool(self) -> NodePool:
        return NodePool(self.custom_resources, self.uses_gpus)

    def get_bundle(self) -> Bundle:
        """Return the Ray resources of one worker."""
        return self.node_pool.get_bundle(self.thread_count - DATA_TASK_CPUS)

    def __str__(self) -> str:
        return f"{self.count} on {'GPUs' if self.uses_gpus else 'CPUs'}"


class _Hardware(NamedTuple):
    slot_counts: list[int]  # per node: its GPUs, or else its cores
    max_worker_count: int
    has_gpus: bool
    device: DeviceInfo
    custom_resources: Bundle


def choose_workers(
    requested_count: int | None, packs_per_step: int, allow_fewer: bool = False, max_default_count: int | None = None
) -> WorkerGroup:
    """Choose the largest worker count that divides `packs_per_step`. Outside a cluster this does not start Ray.

    Args:
        requested_count: By default, one worker per GPU, or else per core.
        allow_fewer: Reduce a `requested_count` that exceeds the hardware, instead of raising an error.
        max_default_count: Limits the count, and so a cluster's autoscaling, if there is no `requested_count`.
    """
    if requested_count and packs_per_step % requested_count:
        raise InputError(
            [
                Option("packs_per_step"),
                f" ({packs_per_step}) must be divisible by ",
                Option("workers"),
                f" ({requested_count})",
            ]
        )
    count_limit = requested_count or max_default_count or packs_per_step
    hardware = _acquire_cluster_hardware(count_limit) if is_on_cluster() else _inspect_machine()
    slot_counts, device = hardware.slot_counts, hardware.device
    if requested_count and requested_count > hardware.max_worker_count and not allow_fewer:
        unit = "GPUs" if hardware.has_gpus else "CPUs"
        raise InputError(
            [Option("workers", requested_count), f": Ray can have only {hardware.max_worker_count} {unit}"]
        )

    max_count = min(requested_count or sum(slot_counts), hardware.max_worker_count, count_limit)
    worker_count = find_largest_divisor(packs_per_step, max_count)
    if hardware.has_gpus:
        thread_count, workers_per_device = 1, 1
    else:
        thread_count = _choose_thread_count(slot_counts, worker_count)
        # Without GPUs, a device is a node, whose workers share its memory.
        workers_per_device = math.ceil(worker_count / len(slot_counts))
    return WorkerGroup(
        count=worker_count,
        thread_count=thread_count,
        uses_gpus=hardware.has_gpus,
        precision="bf16" if device.supports_bf16 else "fp32",
        memory_bytes=device.memory_bytes / workers_per_device,
        custom_resources=hardware.custom_resources,
    )


def find_largest_divisor(value: int, max_divisor: int) -> int:
    return max(divisor for divisor in range(1, max_divisor + 1) if value % divisor == 0)


def _choose_thread_count(core_counts: list[int], worker_count: int) -> int:
    """Return the most threads per worker with which `worker_count` workers fit. A worker cannot span nodes."""
    for thread_count in range(max(core_counts), 1, -1):
        if sum(core_count // thread_count for core_count in core_counts) >= worker_count:
            return thread_count
    return 1


def _inspect_machine() -> _Hardware:
    if gpus := devices.inspect_local_gpus():
        # Ray assigns the GPUs, so the plan must suit the least capable one.
        device = DeviceInfo(all(gpu.supports_bf16 for gpu in gpus), min(gpu.memory_bytes for gpu in gpus))
        return _Hardware(
            slot_counts=[len(gpus)], max_worker_count=len(gpus), has_gpus=True, device=device, custom_resources={}
        )
    return _Hardware(
        slot_counts=[count_physical_cores()],
        max_worker_count=2 * count_physical_cores(),  # a local Ray session has two logical CPUs per core
        has_gpus=False,
        device=devices.inspect_cpu(),
        custom_resources={},
    )


def _acquire_cluster_hardware(worker_count: int) -> _Hardware:
    """Scale the cluster up towards `worker_count` workers, and inspect one of their devices."""
    with open_ray_session():
        import ray

        pool = acquire_node_pool(TRAINING_RESOURCE)
        bundle = pool.get_bundle(cpu_count=1)
        request_slots(bundle, worker_count)
        slot_counts = count_slots(bundle)
        inspect_device = ray.remote(
            num_cpus=0.01, num_gpus=int(pool.has_gpus), resources=pool.custom_resources, max_calls=1
        )(devices.inspect_gpu if pool.has_gpus else devices.inspect_cpu)
        try:
            (device,) = get_results_with_timeout([inspect_device.remote()], "the cluster to free a node to train on")
        except ray.exceptions.RayTaskError as error:
            context = "a training node is unusable"
            if isinstance(error.cause, GevlmError):
                raise error.cause.add_context(context) from None
            raise GevlmError(f"{context}: {error.cause}") from None
        return _Hardware(
            slot_counts=slot_counts,
            max_worker_count=sum(slot_counts),
            has_gpus=pool.has_gpus,
            device=device,
            custom_resources=pool.custom_resources,
        )
