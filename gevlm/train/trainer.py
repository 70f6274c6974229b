"""The training loop of one rank.

DeepSpeed ZeRO shards LoRA's optimizer state (stage 1), its gradients (2) and the backbone layers' weights (3). Every
micro-batch runs through those layers once and in the same order, as stages 2 and 3 require of all ranks. The readout
modules that a pack uses depend on the pack, so the readout is replicated and has a separate optimizer.
"""

import math
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice, starmap
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from jaxtyping import Float
from torch import Tensor, nn

from gevlm.errors import GevlmError, Option
from gevlm.models.lora import build_trainable_model
from gevlm.models.packs import TrainingPack
from gevlm.models.registry import get_model_spec
from gevlm.models.training_tasks import TRAINING_TASKS, TaskScore, TrainingTask
from gevlm.thread_spinning import limit_thread_spinning
from gevlm.train import deepspeed_compat
from gevlm.train.checkpoint import (
    CHECKPOINT_DIRECTORY,
    Checkpoint,
    get_checkpoint_weights,
    load_latest_checkpoint,
    write_run_checkpoints,
)
from gevlm.train.compilation import build_loss_function
from gevlm.train.curriculum import prepare_curriculum_model
from gevlm.train.lr_scheduler import compute_learning_rate, estimate_total_steps
from gevlm.train.micro_batches import IndexedMicroBatch
from gevlm.train.optimizer import ADAM_STATE_KEYS, OptimizerState, ReadoutOptimizer
from gevlm.train.state import StepRecord, StepReport, TrainState
from gevlm.train.tensorboard import write_event_file
from gevlm.train.trainer_config import TrainerConfig

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_MAX_BUCKET_SIZE = 200_000_000  # elements


@dataclass(frozen=True, kw_only=True)
class StepMetrics:
    loss: float
    dace_loss: float
    query_count: int
    task_scores: dict[TrainingTask, TaskScore]

    def to_record(self, step: int, seconds: float) -> StepRecord:
        total_score = sum(self.task_scores.values(), TaskScore())
        return StepRecord(
            step=step,
            loss=self.loss,
            dace_loss=self.dace_loss,
            accuracy=total_score.correct_count / max(total_score.query_count, 1),
            query_count=self.query_count,
            seconds=seconds,
        )


class _ShardedLayers(nn.Module):
    """The module that DeepSpeed wraps: its only parameters are those of `layers`, but it runs the whole model."""

    def __init__(self, layers: nn.Module, compute_loss: Callable[[TrainingPack], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.layers, self._compute_loss = layers, compute_loss

    def forward(self, pack: TrainingPack) -> tuple[Tensor, Tensor]:
        return self._compute_loss(pack)


class Trainer:
    """Trains from the run's latest checkpoint, if any. All ranks must call the same methods in the same order."""

    def __init__(self, config: TrainerConfig) -> None:
        recipe, dtype = config.recipe, _DTYPES[config.precision]
        self._config, self._spec = config, get_model_spec(recipe.model)
        self._micro_batches_per_step = recipe.packs_per_step // config.sharding.packs_per_micro_batch
        self._accumulation_steps = self._micro_batches_per_step // dist.get_world_size()
        self._device = torch.device(deepspeed.get_accelerator().current_device_name())
        self._model = build_trainable_model(recipe.model, dtype, config.seed, self._device, recipe.is_fine_tuning)
        if recipe.curriculum:
            prepare_curriculum_model(self._model, recipe)
        if config.sharding.activation_checkpointing:
            self._model.backbone.activation_checkpointing_enable()  # transformers' `PreTrainedModel` method
            # Only reentrant checkpointing needs embeddings that require gradients, and `vmap` rejects that hook.
            self._model.backbone.disable_input_require_grads()

        self._state = TrainState(planned_steps=config.steps)
        self._pending_optimizer_state: OptimizerState | None = None
        if checkpoint := load_latest_checkpoint(config.run_directory / CHECKPOINT_DIRECTORY):
            checkpoint = checkpoint.migrate_names(recipe.model.architecture)
            checkpoint.load_weights_into(self._model)
            self._state, self._pending_optimizer_state = checkpoint.state, checkpoint.optimizer_state
        self._last_saved_step = self._state.step
        self._model.quantize_for_cpu()

        backbone_parameters = self._model.backbone.named_parameters("backbone")
        self._lora_parameters = {name: parameter for name, parameter in backbone_parameters if parameter.requires_grad}
        self._readout_optimizer = ReadoutOptimizer(self._model.readout, recipe, dtype)
        self._lora_optimizer = torch.optim.AdamW(
            self._lora_parameters.values(), betas=recipe.adam_betas, weight_decay=recipe.weight_decay, fused=True
        )
        self._lora_optimizer.register_step_pre_hook(self._clip_gradients)
        self._loss_function = build_loss_function(self._model, config)
        deepspeed_compat.disable_shared_memory_op()
        self._engine, *_ = deepspeed.initialize(
            model=_ShardedLayers(self._model.backbone.layers, self._compute_loss),
            optimizer=self._lora_optimizer,
            config=self._build_deepspeed_config(),
        )

    def train(
        self,
        stream_micro_batches: Callable[[range], Iterator[IndexedMicroBatch]],
        validation_packs: Sequence[TrainingPack],
        report_progress: Callable[[StepReport], None],
    ) -> None:
        """Run the remaining steps. `stream_micro_batches(indices)` must yield the items at `indices` in order."""
        config, state = self._config, self._state
        first_index, end_index = (step * self._micro_batches_per_step for step in (state.step, config.max_steps))
        stream = stream_micro_batches(range(first_index + dist.get_rank(), end_index, dist.get_world_size()))
        validation_batches = [
            self._spec.collate_packs(config.recipe.model, packs)
            for packs in batched(validation_packs, config.sharding.packs_per_micro_batch, strict=False)
        ]
        startup_seconds, step_start_time = time.time() - config.start_time, time.monotonic()

        while not state.is_finished:
            micro_batches = list(islice(stream, self._accumulation_steps))
            if self._pending_optimizer_state is not None:
                self._restore_optimizer_state(self._pending_optimizer_state, micro_batches)
                self._pending_optimizer_state, step_start_time = None, time.monotonic()

            metrics = self.train_step(micro_batches, compute_learning_rate(config, state))
            seconds, step_start_time = time.monotonic() - step_start_time, time.monotonic()
            state.history.append(metrics.to_record(state.step + 1, seconds))
            if state.planned_steps is None:  # the ranks' clocks differ, so rank 0 decides
                state.planned_steps = _broadcast_from_rank_0(estimate_total_steps(config, state, startup_seconds))

            if state.is_finished or state.step % config.checkpoint_interval == 0:
                if validation_batches:
                    state.validation_accuracies[state.step] = self.validate(validation_batches)
                self.save_checkpoint()
            report_progress(self._build_report(metrics, startup_seconds))

    def train_step(self, micro_batches: Sequence[IndexedMicroBatch], learning_rate: float) -> StepMetrics:
        """Take one optimizer step on this rank's `micro_batches`. The metrics cover all ranks."""
        targets = [micro_batch.targets for _, micro_batch in micro_batches]
        counts = torch.tensor([(target.query_count, target.loss_normalizer) for target in targets]).sum(0)
        counts = counts.to(self._device, non_blocking=True)
        dist.all_reduce(counts)  # read after the backward pass, so that the host does not wait for the device here
        global_loss_normalizer = counts[1]  # the step's queries (pointer) or answer tokens (object token)
        for group in self._lora_optimizer.param_groups:
            group["lr"] = learning_rate

        metric_sums = torch.zeros(2 + 3 * len(TRAINING_TASKS), device=self._device)
        for micro_step, (index, micro_batch) in enumerate(micro_batches, 1):
            limit_thread_spinning()
            torch.manual_seed(hash((self._config.seed, index)))  # dropout is independent of the rank
            loss, micro_batch_metric_sums = self._engine(micro_batch)
            # `loss` is a sum. Gradients are averaged over the micro-batches of all ranks, and the factor cancels that.
            self._engine.backward(loss * self._micro_batches_per_step / global_loss_normalizer)
            metric_sums += micro_batch_metric_sums
            if micro_step < len(micro_batches):
                self._engine.step()  # before the accumulation boundary, this only counts the micro-batch

        self._readout_optimizer.average_gradients()
        self._engine.step()  # calls `_clip_gradients`, then updates LoRA
        self._readout_optimizer.step(learning_rate)

        # The host first waits for the device here, so it launches the update while the backward pass runs.
        loss_sum, dace_loss_sum, *task_sums = self._sum_over_ranks(metric_sums)
        query_count, loss_normalizer = counts.tolist()
        if not math.isfinite(loss_sum):  # the invalid weights are never saved
            raise self._build_divergence_error(f"the loss is {loss_sum}")
        task_scores = zip(TRAINING_TASKS, starmap(TaskScore, batched(task_sums, 3, strict=True)), strict=True)
        return StepMetrics(
            loss=loss_sum / loss_normalizer,
            dace_loss=dace_loss_sum / query_count,
            query_count=query_count,
            task_scores={task: score for task, score in task_scores if score.query_count},
        )

    @torch.no_grad()
    def validate(self, packs: Sequence[TrainingPack]) -> float:
        """Return the accuracy on the micro-batches `packs`, which must be the same on all ranks."""
        correct_count = torch.zeros(1, device=self._device)
        self._model.eval()
        with torch.compiler.set_stance("force_eager"):
            for start in range(0, len(packs), dist.get_world_size()):
                # ZeRO 3 needs equally many forward passes on all ranks, so an index past the end wraps and is ignored.
                index = start + dist.get_rank()
                _, metric_sums = self._engine(packs[index % len(packs)])
                if index < len(packs):
                    correct_count += metric_sums[2:].view(-1, 3)[:, 1].sum()
        self._model.train()
        return self._sum_over_ranks(correct_count)[0] / sum(pack.targets.query_count for pack in packs)

    def save_checkpoint(self) -> None:
        """Gather a checkpoint and write it on rank 0. If the write fails, every rank raises the error."""
        checkpoint, state, directory = self._gather_checkpoint(), self._state, self._config.run_directory
        error_message = None
        if dist.get_rank() == 0:
            try:
                write_event_file(directory / "tensorboard", state, after_step=self._last_saved_step)
                write_run_checkpoints(directory, checkpoint)
            except OSError as error:
                error_message = (
                    f"the checkpoint of step {state.step} could not be written, and earlier ones are kept: {error}"
                )
        if error_message := _broadcast_from_rank_0(error_message):
            raise GevlmError(error_message)
        self._last_saved_step = state.step

    def _compute_loss(self, pack: TrainingPack) -> tuple[Float[Tensor, ""], Float[Tensor, " metrics"]]:
        """Return the summed loss of `pack`, and the detached fields of its `LossOutput` as one vector."""
        loss = self._loss_function(pack.to(self._device))
        return loss.total, torch.cat([loss.total[None], loss.dace[None], loss.task_sums.flatten()]).detach()

    def _clip_gradients(self, lora_optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Clip LoRA's gradients and the readout's AdamW gradients to a joint norm of `max_grad_norm`.

        DeepSpeed's own clipping would omit the readout. Muon's gradients are not clipped.
        """
        max_norm = self._config.recipe.max_grad_norm
        if not max_norm:
            return
        lora_shards = [shard for group in lora_optimizer.param_groups for shard in group["params"]]
        lora_gradients = [shard.grad for shard in lora_shards if shard.grad is not None]
        readout_parameters = self._readout_optimizer.get_adam_parameters()
        readout_gradients = [parameter.grad for parameter in readout_parameters if parameter.grad is not None]
        lora_squared_norm = nn.utils.get_total_norm(lora_gradients).to(self._device) ** 2
        dist.all_reduce(lora_squared_norm)
        total_norm = (lora_squared_norm + nn.utils.get_total_norm(readout_gradients) ** 2).sqrt()
        nn.utils.clip_grads_with_norm_([*lora_shards, *readout_parameters], max_norm, total_norm)

    def _gather_checkpoint(self) -> Checkpoint:
        lora_parameters = self._lora_parameters.items()
        lora_weights = {name: safe_get_full_fp32_param(parameter) for name, parameter in lora_parameters}
        weights = _copy_to_cpu(get_checkpoint_weights(self._model) | lora_weights)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise self._build_divergence_error("the weights are not finite")
        optimizer_state = self._readout_optimizer.get_state()
        for key in ADAM_STATE_KEYS:
            for name, parameter in lora_parameters:
                optimizer_state[key][name] = safe_get_full_optimizer_state(parameter, key)
        optimizer_state = {key: _copy_to_cpu(tensors) for key, tensors in optimizer_state.items()}
        return Checkpoint(state=self._state, weights=weights, optimizer_state=optimizer_state)

    def _restore_optimizer_state(
        self, optimizer_state: OptimizerState, micro_batches: Sequence[IndexedMicroBatch]
    ) -> None:
        # Adam allocates its state in its first step. With a learning rate of 0, that step changes no weight.
        self.train_step(micro_batches, learning_rate=0.0)
        self._readout_optimizer.load_state(optimizer_state, self._state.step)
        for key in ADAM_STATE_KEYS:
            for name, parameter in self._lora_parameters.items():
                value = optimizer_state[key][name].to(self._device)
                deepspeed_compat.set_full_optimizer_state(parameter, value, key, self._config.sharding.zero_stage)
        for shard_state in self._lora_optimizer.state.values():
            shard_state["step"].fill_(self._state.step)

    def _build_deepspeed_config(self) -> dict[str, Any]:
        sharding = self._config.sharding
        # Twice the LoRA parameter count, so that one bucket holds all gradients, including any alignment padding.
        bucket_size = min(2 * sum(parameter.numel() for parameter in self._lora_parameters.values()), _MAX_BUCKET_SIZE)
        zero_config: dict[str, Any] = {
            "stage": sharding.zero_stage,
            # Reading the norm synchronizes with the device, but ZeRO 3 and offloading require it.
            "compute_grad_norm": sharding.zero_stage == 3 or sharding.offload,
            "reduce_bucket_size": bucket_size,
            "allgather_bucket_size": bucket_size,
        }
        if sharding.offload:
            zero_config["offload_optimizer"] = {"device": "cpu"}
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self._accumulation_steps,
            "gradient_clipping": 0,  # see `_clip_gradients`
            "zero_optimization": zero_config,
            "timers": {"throughput": {"enabled": False}},  # it synchronizes with the device
            "zero_force_ds_cpu_optimizer": False,  # DeepSpeedCPUAdam needs a C++ compiler
        }

    def _build_report(self, metrics: StepMetrics, startup_seconds: float) -> StepReport:
        state, max_rss = self._state, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        remaining_budget_seconds = None
        if state.planned_steps is None and self._config.time_budget_seconds:
            remaining_budget_seconds = self._config.time_budget_seconds - startup_seconds - state.elapsed_seconds
        return StepReport(
            record=state.history[-1],
            task_scores=metrics.task_scores,
            planned_steps=state.planned_steps,
            remaining_budget_seconds=remaining_budget_seconds,
            validation_accuracy=next(reversed(state.validation_accuracies.values()), None),
            peak_memory_bytes=max_rss if sys.platform == "darwin" else 1024 * max_rss,
            saved_checkpoint=self._last_saved_step == state.step,
        )

    def _build_divergence_error(self, cause: str) -> GevlmError:
        saved_step = self._last_saved_step
        status = f"the checkpoint of step {saved_step} is kept" if saved_step else "no checkpoint has been saved"
        return GevlmError(
            f"training stopped after step {self._state.step} because {cause}; {status}",
            hint=["try a lower ", Option("learning_rate"), ", with another ", Option("out")],
        )

    def _sum_over_ranks(self, values: Tensor) -> list[float]:
        values = values.to(self._device)
        dist.all_reduce(values)
        return values.tolist()


def _broadcast_from_rank_0[T](value: T) -> T:
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def _copy_to_cpu(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
