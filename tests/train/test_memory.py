import pytest

from gevlm import InputError
from gevlm.train.config import TrainConfig
from gevlm.train.hardware import WorkerGroup
from gevlm.train.memory import choose_sharding
from gevlm.train.recipes import RECIPES
from gevlm.train.trainer_config import Sharding


def choose_7b_sharding(gpu_gb, **options):
    workers = WorkerGroup(
        count=4, thread_count=1, uses_gpus=True, precision="bf16", memory_bytes=gpu_gb * 1e9, custom_resources={}
    )
    return choose_sharding(TrainConfig(store="", out="", recipe="paper", **options), RECIPES["paper"], "bf16", workers)


@pytest.mark.parametrize(
    ("gpu_gb", "options", "expected"),
    [
        (80, {}, Sharding(zero_stage=1)),
        (40, {}, Sharding(zero_stage=1, activation_checkpointing=True, packs_per_micro_batch=2)),
        (20, {}, Sharding(zero_stage=3, activation_checkpointing=True, packs_per_micro_batch=2)),
        (80, {"zero": 2}, Sharding(zero_stage=2)),
    ],
)
def test_fastest_sharding_that_fits_is_chosen(gpu_gb, options, expected):
    assert choose_7b_sharding(gpu_gb, **options) == expected


@pytest.mark.parametrize(
    ("uses_gpus", "memory_gb", "worker_count", "expected"),
    [(True, 80, 1, 64), (True, 80, 4, 16), (True, 16, 1, 16), (True, 2, 1, 1), (False, 80, 1, 1)],
)
def test_micro_batch_has_as_many_packs_as_fit_on_a_gpu(
    backbone_directory, uses_gpus, memory_gb, worker_count, expected
):
    config = TrainConfig(store="", out="", backbone=str(backbone_directory), packs_per_step=64)
    workers = WorkerGroup(
        count=worker_count,
        thread_count=1,
        uses_gpus=uses_gpus,
        precision="bf16",
        memory_bytes=memory_gb * 1e9,
        custom_resources={},
    )
    sharding = choose_sharding(config, config.resolve_recipe(), "bf16", workers)
    assert sharding == Sharding(packs_per_micro_batch=expected)


def test_recipe_that_cannot_fit_is_rejected():
    with pytest.raises(InputError, match=r"needs about 15 GB.* backbone=\S+SmolLM2\S+ curriculum=True$"):
        choose_7b_sharding(gpu_gb=8)
