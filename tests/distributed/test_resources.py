"""Resource acquisition with a mock autoscaler and a simulated clock. tests/cluster uses Ray's autoscaler."""

from dataclasses import replace
from itertools import chain, count, repeat
from types import SimpleNamespace

import pytest
from ray.autoscaler.v2.schema import ClusterStatus, LaunchRequest, NodeInfo
from ray.autoscaler.v2.utils import ClusterStatusFormatter

from gevlm.distributed import resources
from gevlm.distributed.autoscaler import AutoscalerStatus, parse_autoscaler_status
from gevlm.distributed.devices import DeviceInfo
from gevlm.errors import GevlmError
from gevlm.train import hardware

IDLE = AutoscalerStatus(is_enabled=True, is_launching=False, launch_failures=frozenset())
LAUNCHING = replace(IDLE, is_launching=True)


def parse_report(node_type, **fields):
    node = NodeInfo(instance_type_name="", ray_node_type_name=node_type, instance_id="i-1", ip_address="10.0.0.1")
    status = ClusterStatus(idle_nodes=[node], failed_nodes=[node], **fields)
    return parse_autoscaler_status(ClusterStatusFormatter.format(status))


def test_status_is_parsed_from_ray_status_output():
    request = LaunchRequest("p4d.24xlarge", "training", 1, LaunchRequest.Status.FAILED, 0, 60, "no capacity")
    assert parse_report("head") == IDLE
    assert parse_report("head", pending_launches=[request]) == LAUNCHING
    (failure,) = parse_report("head", failed_launches=[request]).launch_failures
    assert failure.startswith("training: LaunchFailed")
    assert not parse_report(f"node_{'0f' * 28}").is_enabled
    assert parse_autoscaler_status("No cluster status. It may take a few seconds") is None


@pytest.fixture
def measure_autoscaler_wait(monkeypatch):
    """Return a function that waits for one GPU, given the status at each poll, and returns the simulated seconds."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(resources, "time", clock)
    monkeypatch.delenv("AUTOSCALER_UPDATE_INTERVAL_S", raising=False)

    def measure_wait(statuses, node_ready_time=float("inf")):
        monkeypatch.setattr(resources, "get_autoscaler_status", statuses.__next__)
        monkeypatch.setattr(resources, "count_slots", lambda _: [1] * (clock.now >= node_ready_time))
        resources._wait_for_autoscaler({"GPU": 1}, 1)
        return clock.now

    return measure_wait


def test_wait_ends_after_idle_timeout_if_no_node_launches(measure_autoscaler_wait):
    assert 20 <= measure_autoscaler_wait(repeat(replace(IDLE, launch_failures=frozenset(["an earlier failure"])))) <= 30


def test_wait_continues_while_node_launches(measure_autoscaler_wait):
    assert measure_autoscaler_wait(chain([IDLE] * 3, repeat(LAUNCHING)), node_ready_time=900) == 900


def test_repeated_launch_failures_time_out_with_last_failure(measure_autoscaler_wait):
    statuses = (replace(IDLE, launch_failures=frozenset([f"training: LaunchFailed {index}"])) for index in count())
    with pytest.raises(GevlmError, match=r"timed out after 30 minutes .* training: LaunchFailed"):
        measure_autoscaler_wait(statuses)


@pytest.mark.parametrize(("node_cores", "expected"), [([4, 4, 4], (4, 2)), ([16], (4, 4)), ([1, 1, 1], (2, 1))])
def test_each_planned_worker_fits_on_one_node(monkeypatch, node_cores, expected):
    cluster = hardware._Hardware(node_cores, sum(node_cores), False, DeviceInfo(False, 16e9), {})
    monkeypatch.setattr(hardware, "is_on_cluster", lambda: True)
    monkeypatch.setattr(hardware, "_acquire_cluster_hardware", lambda _: cluster)
    workers = hardware.choose_workers(None, 4)
    assert (workers.count, workers.thread_count) == expected
