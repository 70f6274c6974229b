import pytest

from gevlm.distributed import devices
from gevlm.train.config import TrainConfig
from gevlm.train.device_defaults import choose_compile_backend, choose_minutes, resolve_batch_size
from gevlm.train.memory import plan_workers
from gevlm.train.trainer_config import Sharding


@pytest.fixture
def set_gpus(monkeypatch):
    def set_gpus(count, memory_gb=80):
        monkeypatch.setattr(devices, "inspect_local_gpus", lambda: [devices.DeviceInfo(True, memory_gb * 1e9)] * count)

    return set_gpus


@pytest.mark.parametrize(
    ("gpu_count", "options", "expected"),
    [
        (0, {"workers": 1}, (4, 1, 1e-3, 60, None)),
        (1, {}, (32, 1, 2e-3, 10, "inductor")),
        (8, {}, (128, 4, 2e-3, 10, "inductor")),
        (8, {"workers": 8, "learning_rate": 5e-4, "minutes": 3}, (256, 8, 5e-4, 3, "inductor")),
        (1, {"packs_per_step": 6, "compile": False, "steps": 5}, (6, 1, 1e-3, None, None)),
        (1, {"recipe": "large"}, (8, 1, 2e-4, 60, "inductor")),
    ],
)
def test_defaults_depend_on_the_gpus(set_gpus, backbone_directory, gpu_count, options, expected):
    set_gpus(gpu_count)
    config = TrainConfig(store="", out="", backbone=str(backbone_directory), **options)
    recipe = resolve_batch_size(config, config.resolve_recipe())
    workers, _ = plan_workers(config, recipe, None)
    minutes, backend = choose_minutes(config, recipe, workers.uses_gpus), choose_compile_backend(config, workers)
    assert (recipe.packs_per_step, workers.count, recipe.learning_rate, minutes, backend) == expected


@pytest.mark.parametrize(
    ("gpu_count", "requested_workers", "recorded_micro_batch_size", "expected_workers", "expected_pack_count"),
    [(1, None, 8, 1, 8), (4, None, 16, 2, 16), (4, None, 1, 4, 1), (4, 4, 16, 4, 8), (0, 1, 16, 1, 1)],
)
def test_resumed_run_keeps_its_packs_per_micro_batch_if_its_gpus_can(
    set_gpus,
    backbone_directory,
    gpu_count,
    requested_workers,
    recorded_micro_batch_size,
    expected_workers,
    expected_pack_count,
):
    set_gpus(gpu_count)
    config = TrainConfig(
        store="", out="", backbone=str(backbone_directory), packs_per_step=32, workers=requested_workers
    )
    workers, sharding = plan_workers(
        config, config.resolve_recipe(), None, recorded_micro_batch_size=recorded_micro_batch_size
    )
    assert (workers.count, sharding) == (expected_workers, Sharding(packs_per_micro_batch=expected_pack_count))
