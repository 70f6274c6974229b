"""Default process counts. The GPUs and the Ray cluster are simulated."""

import pytest

from gevlm.distributed import devices
from gevlm.distributed.resources import NodePool
from serve_app import app, sizing
from serve_app.config import ServeConfig


@pytest.mark.parametrize(
    ("core_count", "gpu_gigabytes", "options", "expected"),
    [
        (2, [], {}, (0, 2, 1)),
        (32, [], {}, (0, 32, 4)),
        (16, [80], {}, (0.125, 8, 4)),
        (16, [80], {"gpus": 1}, (1, 1, 1)),
        (16, [80], {"cpus": 2, "ingress_replicas": 3}, (0.25, 4, 3)),
        (16, [8], {}, (0.333, 3, 1)),
        (16, [80] * 8, {}, (1, 8, 4)),
    ],
)
def test_plan_depends_on_hardware(monkeypatch, model_directory, core_count, gpu_gigabytes, options, expected):
    resources = {"CPU": 2 * core_count, "GPU": len(gpu_gigabytes)}
    gpus = [devices.DeviceInfo(True, 1e9 * gigabytes) for gigabytes in gpu_gigabytes]
    monkeypatch.setattr(sizing.sys, "platform", "linux")
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": True, "Resources": resources}])
    monkeypatch.setenv("GEVLM_PRIVATE_RAY", "test")
    monkeypatch.setattr(devices, "inspect_local_gpus", lambda: gpus)
    monkeypatch.setattr(app, "count_physical_cores", lambda: core_count)
    monkeypatch.setattr(app, "acquire_node_pool", lambda *_, **__: NodePool({}, bool(gpus)))
    plan = app.plan_replicas(ServeConfig(model=str(model_directory), **options))
    assert (plan.gpus_per_replica, plan.max_replicas, plan.ingress_replicas) == expected


def test_large_model_does_not_share_a_gpu():
    hardware = {"cpu_slot_count": 16, "free_gpu_bytes": [80e9], "cache_bytes": 0}
    assert sizing.count_replicas_per_gpu(model_bytes=14e9, **hardware) == 1
