import time
from dataclasses import dataclass
from unittest.mock import MagicMock, Mock

from gevlm.train import launcher, ray_train
from gevlm.train.trainer_config import Sharding


@dataclass
class StubTrainerConfig:
    start_time: float
    sharding: object = None
    recipe: object = None
    precision: str = "fp32"


def test_restart_does_not_count_earlier_attempts_as_startup_time(monkeypatch):
    run_workers = Mock(side_effect=[ray_train.WorkerFailedError("a worker died"), None])
    monkeypatch.setattr(ray_train, "run_workers", run_workers)
    monkeypatch.setattr(launcher, "plan_workers", Mock(return_value=(Mock(), Sharding())))
    for name in ("ProgressLogger", "run_on_all_nodes", "wait_for_free_slots"):
        monkeypatch.setattr(launcher, name, MagicMock())
    restart_time = time.time()
    launcher._train_with_restarts(Mock(), Mock(trainer_config=StubTrainerConfig(start_time=restart_time - 600)))
    assert run_workers.call_args.args[0].start_time >= restart_time
