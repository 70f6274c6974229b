"""Acquire nodes for a job, on a cluster that may be scaled down to its head node. Requires a Ray session.

Ray does not expose the node types that an autoscaler can add. So a job requests resources, and treats them as
unavailable if the autoscaler launches no node in response. A slot is the capacity for one resource bundle on one node.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from gevlm.distributed.autoscaler import get_autoscaler_status
from gevlm.distributed.session import is_local_session
from gevlm.errors import GevlmError, InputError
from gevlm.progress import log_message

# Custom resources. If any node type declares one, that workload runs only on nodes of such types.
TRAINING_RESOURCE, SERVING_RESOURCE = "training", "serving"
RESOURCE_TIMEOUT_SECONDS = 1800
_LOG_AFTER_SECONDS = 20
_NO_STATUS_TIMEOUT_SECONDS = 60  # a cluster started with --no-monitor never reports one
_SELECTOR_AMOUNT = 0.01  # of a custom resource, which is requested only to select nodes

Bundle = dict[str, float]  # amounts by resource name


class NodePool(NamedTuple):
    """The nodes that one workload runs on."""

    custom_resources: Bundle
    has_gpus: bool

    def get_bundle(self, cpu_count: float, gpu_count: float = 1) -> Bundle:
        return {"CPU": cpu_count} | ({"GPU": gpu_count} if self.has_gpus else {}) | self.custom_resources

    def get_environment(self) -> dict[str, str]:
        """Return the workers' environment variables. Ray leaves GPUs visible to a worker that was assigned none."""
        return {} if self.has_gpus else {"CUDA_VISIBLE_DEVICES": ""}


def acquire_node_pool(custom_resource: str | None = None, allow_gpus: bool = True) -> NodePool:
    """Wait for one live node, preferring nodes with `custom_resource`, and then nodes with a GPU."""
    selector = {custom_resource: _SELECTOR_AMOUNT} if custom_resource else {}
    if selector and not request_slots(selector, 1):
        selector = {}
    has_gpus = allow_gpus and bool(request_slots(selector | {"GPU": 1}, 1))
    if has_gpus and is_local_session():
        from gevlm.distributed.devices import inspect_local_gpus

        has_gpus = bool(inspect_local_gpus())
    if not request_slots(selector | {"CPU": 1}, 1):
        raise InputError("the cluster has no node with a CPU, and no autoscaler that adds one", hint="see `ray status`")
    return NodePool(custom_resources=selector, has_gpus=has_gpus)


def count_slots(bundle: Bundle) -> list[int]:
    """Return the number of slots for `bundle` on each live node, free or not. Omit nodes with no slot."""
    import ray

    totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    counts = [int(min(total.get(name, 0) / amount for name, amount in bundle.items()) + 1e-6) for total in totals]
    return [count for count in counts if count]


def request_slots(bundle: Bundle, slot_count: int) -> int:
    """Scale up towards `slot_count` slots for `bundle`, and return how many of those exist."""
    if sum(count_slots(bundle)) < slot_count and can_autoscale():
        with _create_demand(bundle, slot_count):
            _wait_for_autoscaler(bundle, slot_count)
    return min(sum(count_slots(bundle)), slot_count)


def can_autoscale() -> bool:
    import ray

    return not is_local_session() and _has_autoscaler(ray.get_runtime_context().get_node_id())


@cache
def _has_autoscaler(node_id: str) -> bool:
    """`node_id` is only the cache key, for a process that connects to several clusters in sequence."""
    deadline = time.monotonic() + _NO_STATUS_TIMEOUT_SECONDS
    while (status := get_autoscaler_status()) is None and time.monotonic() < deadline:
        time.sleep(1)
    return status is not None and status.is_enabled


def wait_for_free_slots(bundle: Bundle, slot_count: int) -> None:
    """Wait until other jobs leave `slot_count` slots for `bundle` free. The slots are not kept reserved."""
    with _create_demand(bundle, slot_count) as groups:
        get_results_with_timeout(
            [group.ready() for group in groups], f"the cluster to free {_format_slots(bundle, slot_count)}"
        )


def get_results_with_timeout(references: list[Any], description: str) -> list[Any]:
    """Like `ray.get`, but log `description` during a long wait, and time out."""
    import ray

    if ray.wait(references, num_returns=len(references), timeout=_LOG_AFTER_SECONDS)[1]:
        log_message(f"Waiting for {description}")
        if ray.wait(references, num_returns=len(references), timeout=RESOURCE_TIMEOUT_SECONDS)[1]:
            raise GevlmError(_describe_timeout(description))
    return ray.get(references)


@contextlib.contextmanager
def _create_demand(bundle: Bundle, slot_count: int) -> Iterator[list[Any]]:
    """Create one placement group per slot. The autoscaler adds no node for a group that it cannot fully schedule."""
    import ray

    groups = [ray.util.placement_group([bundle]) for _ in range(slot_count)]
    try:
        yield groups
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def _wait_for_autoscaler(bundle: Bundle, slot_count: int) -> None:
    """Wait until the slots exist, or the autoscaler has launched nothing for four of its update intervals."""
    idle_timeout = 4 * max(float(os.environ.get("AUTOSCALER_UPDATE_INTERVAL_S", 5)), 2)
    description = f"the autoscaler to add {_format_slots(bundle, slot_count)}"
    start_time = last_activity_time = time.monotonic()
    known_failures: frozenset[str] | None = None
    has_logged, last_failure = False, ""
    while True:
        poll_time, status = time.monotonic(), get_autoscaler_status()
        if sum(count_slots(bundle)) >= slot_count:
            return
        # A launch that keeps failing, such as for lack of quota, is pending only briefly but adds failures.
        new_failures = status.launch_failures - known_failures if status and known_failures is not None else None
        if status:
            known_failures = status.launch_failures
        if new_failures:
            last_failure = f". The last launch failure was {max(new_failures)}"
        if status is None or status.is_launching or new_failures:
            last_activity_time = time.monotonic()
            if not has_logged:
                log_message(f"Waiting for {description}")
                has_logged = True
        if poll_time - last_activity_time > idle_timeout:
            log_message(f"The autoscaler can provide {sum(count_slots(bundle))} of {_format_slots(bundle, slot_count)}")
            return
        if poll_time - start_time > RESOURCE_TIMEOUT_SECONDS:
            raise GevlmError(_describe_timeout(description) + last_failure)
        time.sleep(idle_timeout / 4)


def _format_slots(bundle: Bundle, slot_count: int) -> str:
    return f"{slot_count} x {bundle}"


def _describe_timeout(description: str) -> str:
    return f"timed out after {RESOURCE_TIMEOUT_SECONDS / 60:g} minutes waiting for {description}; see `ray status -v`"
