"""Launches a planned run on Ray, and restarts it from the last checkpoint after a failure.

Ray Train's `FailureConfig.max_failures` is not used. It restarts with the same settings after any error, and counts
failures over the whole run. Here a restart selects the worker count again, as a divisor of `packs_per_step` that the
remaining nodes can hold, and a more memory-efficient `Sharding` after an out-of-memory error. A `GevlmError`, such
as a non-finite loss, or an `OSError` is not retried. Only consecutive failures without a new checkpoint are counted.
"""

import time
from dataclasses import replace

from gevlm.distributed.resources import wait_for_free_slots
from gevlm.distributed.session import open_ray_session
from gevlm.distributed.shared_storage import run_on_all_nodes, validate_shared_directory, validate_shared_model
from gevlm.errors import GevlmError, Option
from gevlm.models.model_files import BACKBONE_CONFIG_FILE
from gevlm.progress import ProgressLine, log_message
from gevlm.train.hardware import WorkerGroup
from gevlm.train.memory import list_shardings, plan_workers
from gevlm.train.progress_logger import ProgressLogger
from gevlm.train.run_plan import RunPlan, TrainingPlan
from gevlm.train.run_record import write_run_record
from gevlm.train.trainer_config import Sharding, TrainerConfig

MAX_CONSECUTIVE_RESTARTS = 3


def launch_training(plan: RunPlan) -> None:
    """Run the remaining steps of `plan`, if any. On return, the run's directory has the final checkpoint."""
    config, training, model_config = plan.config, plan.training, plan.record.recipe.model
    if training is None:
        log_message(f"{config.out} has finished its {plan.completed_steps:,} steps")
        return
    write_run_record(plan.run_directory, plan.record)
    precision: str = plan.record.precision
    if model_config.cpu_quantization and precision == "fp32" and not training.workers.uses_gpus:
        precision += f" ({model_config.cpu_quantization} layers on x86)"
    log_message(
        f"{f'Resuming at step {plan.completed_steps:,}' if plan.completed_steps else 'Training'}: "
        f"{sum(map(len, plan.corpus.datasets.values())):,} texts on {len(plan.corpus.scenes):,} scenes, "
        f"{precision}, {training.trainer_config.sharding}, workers: {training.workers}"
    )
    recorded_micro_batch_size = plan.record.packs_per_micro_batch
    if training.trainer_config.sharding.packs_per_micro_batch != recorded_micro_batch_size:
        log_message(
            f"These workers cannot keep the run's {recorded_micro_batch_size} packs per micro-batch, so dropout differs"
        )
    if training.trainer_config.compile_backend:
        log_message("One of the first steps compiles the model, which can take minutes")
    with open_ray_session():
        trainer_config = _wait_for_workers(training.trainer_config, training.workers)
        validate_shared_directory(plan.run_directory, Option("out", config.out))
        if not model_config.revision:  # a backbone directory, not a Hub model: all nodes must be able to read it
            validate_shared_model(model_config.backbone, f"the backbone {model_config.backbone}", BACKBONE_CONFIG_FILE)
        _train_with_restarts(plan, replace(training, trainer_config=trainer_config))


def _train_with_restarts(plan: RunPlan, training: TrainingPlan) -> None:
    # Ray reads its `RAY_*` environment variables at import, so import it after `open_ray_session` has set them.
    from gevlm.train.ray_train import WorkerFailedError, WorkerOutOfMemoryError, run_workers

    config, trainer_config, workers = plan.config, training.trainer_config, training.workers
    # Until the first checkpoint, a restart may choose any micro-batch size, and records it.
    recorded_micro_batch_size = plan.record.packs_per_micro_batch if plan.completed_steps else None
    restart_count, excluded_shardings = 0, set[Sharding]()
    while True:
        with ProgressLine() as progress_line:
            logger = ProgressLogger(progress_line, trainer_config.recipe)
            try:
                run_workers(trainer_config, workers, training.dataset, training.validation_packs, logger.log_step)
                return
            except WorkerFailedError as error:
                cause = str(error)
                restart_count = 1 if logger.has_saved_checkpoint else restart_count + 1
            except WorkerOutOfMemoryError as error:
                restart_count = 0 if logger.has_saved_checkpoint else restart_count
                cause = f"a worker ran out of memory with {trainer_config.sharding} ({error})"
                shardings = list_shardings(config, trainer_config.recipe, workers, recorded_micro_batch_size)
                if trainer_config.sharding == shardings[-1]:
                    raise _build_out_of_memory_error(cause) from None
                excluded_shardings.update(shardings[: shardings.index(trainer_config.sharding) + 1])
        if restart_count > MAX_CONSECUTIVE_RESTARTS:
            raise GevlmError(f"stopped after {MAX_CONSECUTIVE_RESTARTS} restarts: {cause}", hint="run again to resume")

        if logger.has_saved_checkpoint:
            recorded_micro_batch_size = recorded_micro_batch_size or trainer_config.sharding.packs_per_micro_batch
        run_on_all_nodes(lambda: None)  # returns once Ray has detected any dead node
        workers, sharding = plan_workers(
            config,
            trainer_config.recipe,
            trainer_config.precision,
            allow_fewer=True,
            excluded=excluded_shardings,
            recorded_micro_batch_size=recorded_micro_batch_size,
        )
        if recorded_micro_batch_size is None:
            write_run_record(
                plan.run_directory, replace(plan.record, packs_per_micro_batch=sharding.packs_per_micro_batch)
            )
        log_message(f"Resuming from the last checkpoint with {workers.count} workers and {sharding}, since {cause}")
        # Reset `start_time`, because `TrainState.elapsed_seconds` already includes the steps of earlier attempts.
        trainer_config = _wait_for_workers(replace(trainer_config, sharding=sharding, start_time=time.time()), workers)


def _wait_for_workers(config: TrainerConfig, workers: WorkerGroup) -> TrainerConfig:
    """Wait until the resources of `workers` are free, and return `config` with the wait excluded from its budget."""
    wait_start_time = time.time()
    wait_for_free_slots(workers.get_bundle(), workers.count)
    return replace(config, start_time=config.start_time + time.time() - wait_start_time)


def _build_out_of_memory_error(cause: str) -> GevlmError:
    return GevlmError(
        cause,
        hint=[
            "free the GPU and run again to resume, with ",
            Option("zero", 3),
            ", ",
            Option("activation_checkpointing", True),
            ", ",
            Option("offload", True),
            " and more ",
            Option("workers"),
            "; or start a new run with fewer ",
            Option("layers"),
        ],
    )
