"""One attempt at training: Ray Train starts the workers, and each runs a `Trainer`.

Ray Train receives metrics but no checkpoints. It would copy each checkpoint into a directory layout of its own, index
it in a controller snapshot and restore only from that, whereas a run must resume from `checkpoints/step-N.safetensors`
alone, also if an earlier release wrote it or the latest file is corrupt. `launcher.py` explains the restarts.
"""

import contextlib
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.torch import TorchTrainer
from ray.util.metrics import Gauge

from gevlm.distributed.progress_queue import open_progress_queue
from gevlm.distributed.rendezvous import RendezvousConfig
from gevlm.distributed.session import (
    count_physical_cores,
    get_jemalloc_environment,
    is_local_session,
    propagate_keyboard_interrupt,
)
from gevlm.errors import GevlmError
from gevlm.models.packs import PackDataset, TrainingPack
from gevlm.train.hardware import WorkerGroup
from gevlm.train.history import HISTORY_COLUMNS, serialize_step_record
from gevlm.train.micro_batches import MicroBatchDataset
from gevlm.train.pack_stream import stream_micro_batches
from gevlm.train.state import StepReport
from gevlm.train.trainer_config import TrainerConfig

# Ray Train retries a worker group that does not start within a minute, by default indefinitely.
_MAX_START_RETRIES = 9


class WorkerFailedError(GevlmError):
    """A worker or its node failed for a reason that a restart may resolve."""


class WorkerOutOfMemoryError(GevlmError):
    """An allocation failed, and would fail again with the same `Sharding`."""


def run_workers(
    config: TrainerConfig,
    workers: WorkerGroup,
    dataset: PackDataset,
    validation_packs: Sequence[TrainingPack],
    on_step: Callable[[StepReport], None],
) -> None:
    """Train from the latest checkpoint to the last step. `on_step` is called on a thread of the driver."""
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    if not is_local_session():  # lists the run in the dashboard
        os.environ.setdefault("RAY_TRAIN_ENABLE_STATE_TRACKING", "1")
    environment = {
        **get_jemalloc_environment(),
        "OMP_NUM_THREADS": str(workers.thread_count),
        "DS_ACCELERATOR": "cuda" if workers.uses_gpus else "cpu",
        **workers.node_pool.get_environment(),
    }
    run_name = config.run_directory.name
    state_directory = config.run_directory / ".ray-train"  # Ray Train's own state must be on shared storage
    with (
        tempfile.TemporaryDirectory(prefix="gevlm-train-") as temporary_directory,
        open_progress_queue(_add_metrics_export(on_step, run_name)) as progress_writer,
    ):
        rendezvous_file_path = str(Path(temporary_directory, "rendezvous")) if is_local_session() else None
        trainer = TorchTrainer(
            _run_worker,
            train_loop_config={
                "trainer_config": config,
                "dataset_ref": ray.put(MicroBatchDataset(dataset, config)),
                "validation_packs_ref": ray.put(validation_packs),
                "progress_writer": progress_writer,
                "uses_gpus": workers.uses_gpus,
            },
            torch_config=RendezvousConfig(
                "nccl" if workers.uses_gpus else "gloo", rendezvous_file_path=rendezvous_file_path
            ),
            scaling_config=ray.train.ScalingConfig(
                num_workers=workers.count, use_gpu=workers.uses_gpus, resources_per_worker=workers.get_bundle()
            ),
            run_config=ray.train.RunConfig(  # type: ignore[call-arg]  # mypy resolves to Ray Train v1's class
                name=f"{run_name}-{uuid.uuid4().hex[:6]}",  # with a reused name, Ray Train would restore its state
                storage_path=state_directory.path,
                storage_filesystem=state_directory.filesystem,
                failure_config=ray.train.FailureConfig(controller_failure_limit=_MAX_START_RETRIES),  # type: ignore[call-arg]
                worker_runtime_env={"env_vars": environment},
            ),
        )
        try:
            with propagate_keyboard_interrupt():
                trainer.fit()
        except ray.train.TrainingFailedError as error:
            raise _classify_failure(error) from error
        finally:
            with contextlib.suppress(OSError):
                state_directory.filesystem.delete_dir(state_directory.path)


def _run_worker(loop_config: dict[str, Any]) -> None:
    import torch

    from gevlm.train.trainer import Trainer  # the driver must not import DeepSpeed

    torch.set_flush_denormal(True)  # softmaxes underflow to subnormal numbers, which are slow on a CPU
    is_rank_0 = ray.train.get_context().get_world_rank() == 0

    def report_progress(report: StepReport) -> None:
        if is_rank_0:  # the last report always has a checkpoint, and must be enqueued before the worker exits
            loop_config["progress_writer"].put(report, wait=report.saved_checkpoint)
        if report.saved_checkpoint:  # `ray.train.report` is a barrier, so it is not called at every step
            ray.train.report(dict(zip(HISTORY_COLUMNS, serialize_step_record(report.record), strict=True)))

    validation_packs = ray.get(loop_config["validation_packs_ref"])
    config = loop_config["trainer_config"]
    data_core_count = 1
    if loop_config["uses_gpus"]:  # CPU workers leave no core spare
        data_core_count = max(count_physical_cores() // ray.train.get_context().get_local_world_size() - 1, 1)
    stream = partial(
        stream_micro_batches, loop_config["dataset_ref"], config.sharding.packs_per_micro_batch, data_core_count
    )
    Trainer(config).train(stream, validation_packs, report_progress)


def _add_metrics_export(on_step: Callable[[StepReport], None], run_name: str) -> Callable[[StepReport], None]:
    """Return a callback that sets the Prometheus gauges, then calls `on_step`."""
    metric_names = ("step", "loss", "examples_per_second", "validation_accuracy")
    gauges = [Gauge(f"gevlm_train_{name}", tag_keys=("run",)) for name in metric_names]

    def export_metrics(report: StepReport) -> None:
        record = report.record
        values = (record.step, record.loss, record.examples_per_second, report.validation_accuracy)
        for gauge, value in zip(gauges, values, strict=True):
            gauge.set(value, {"run": run_name})  # None leaves the gauge unset
        on_step(report)

    return export_metrics


def _classify_failure(error: ray.train.TrainingFailedError) -> GevlmError:
    """Return the error to raise. Its type determines whether `launch_training` restarts the workers."""
    failures = list(getattr(error, "worker_failures", {}).values()) or [error]
    for failure in failures:
        if isinstance(failure, GevlmError):
            return GevlmError(failure.message, field=failure.field, hint=failure.hint)
        if isinstance(failure, OSError):
            return GevlmError(str(failure))
    for failure in failures:  # torch's allocator, CUDA, cuBLAS and NCCL each raise a different RuntimeError
        if isinstance(failure, RuntimeError) and re.search("out of memory|ALLOC_FAILED", str(failure)):
            return WorkerOutOfMemoryError(_summarize_error(failure, max_length=200))
    summary = _summarize_error(failures[0], max_length=300)
    return WorkerFailedError(f"a worker failed: {type(failures[0]).__name__}: {summary}")


def _summarize_error(error: BaseException, max_length: int) -> str:
    return " ".join(str(error).split())[:max_length]
