"""Checkpoints. Each is one safetensors file of unsharded tensors, so a run can resume with any worker count."""

import re
from dataclasses import dataclass, replace
from typing import Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from gevlm.errors import InputError
from gevlm.io.filesystem import Directory
from gevlm.io.versioning import validate_format_version
from gevlm.models.base import GroundingModel
from gevlm.models.migrations import MODEL_FORMAT_VERSION, migrate_tensor_names
from gevlm.progress import log_message
from gevlm.train.history import deserialize_step_record, serialize_step_record
from gevlm.train.optimizer import OptimizerState
from gevlm.train.state import TrainState

# Subdirectories of a run.
CHECKPOINT_DIRECTORY = "checkpoints"
BEST_CHECKPOINT_DIRECTORY = "best-checkpoint"

_TENSOR_GROUPS = ("weights", "exp_avg", "exp_avg_sq", "muon")  # stored as "<group>/<parameter name>"


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    state: TrainState
    weights: dict[str, Tensor]  # see `get_checkpoint_weights`
    optimizer_state: OptimizerState
    format_version: int = MODEL_FORMAT_VERSION  # of the parameter names

    def migrate_names(self, architecture: str) -> Self:
        """Return a checkpoint with the current parameter names of `architecture`."""
        return replace(
            self,
            weights=migrate_tensor_names(self.weights, architecture, self.format_version),
            optimizer_state={
                key: migrate_tensor_names(tensors, architecture, self.format_version)
                for key, tensors in self.optimizer_state.items()
            },
            format_version=MODEL_FORMAT_VERSION,
        )

    def load_weights_into(self, model: GroundingModel) -> None:
        weights = migrate_tensor_names(self.weights, model.config.architecture, self.format_version)
        if mismatched_names := weights.keys() ^ get_checkpoint_weights(model).keys():
            raise InputError(f"the checkpoint belongs to another model: only one of them has {min(mismatched_names)}")
        model.load_state_dict(weights, strict=False)  # the missing keys are the frozen backbone's


def get_checkpoint_weights(model: GroundingModel) -> dict[str, Tensor]:
    """Return the trainable parameters and the readout's buffers, by name."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return trainable | dict(model.readout.named_buffers("readout"))


def write_run_checkpoints(run_directory: Directory, checkpoint: Checkpoint) -> None:
    """Write `checkpoint`, and its weights as the best checkpoint if it has the best validation accuracy.

    The previous best checkpoint is deleted last: if a write fails, the run resumes from an earlier `TrainState`, whose
    `best_step` refers to that file.
    """
    best_directory, best_step = run_directory / BEST_CHECKPOINT_DIRECTORY, checkpoint.state.best_step
    if best_step == checkpoint.state.step:
        _write_checkpoint_file(best_directory, replace(checkpoint, optimizer_state={}))
    write_checkpoint(run_directory / CHECKPOINT_DIRECTORY, checkpoint)
    if best_step is not None:
        _prune_checkpoints(best_directory, best_step, keep_count=1)


def write_checkpoint(directory: Directory, checkpoint: Checkpoint, keep_count: int = 2) -> None:
    """Write `checkpoint`, and keep only it and the `keep_count - 1` checkpoints before it."""
    _write_checkpoint_file(directory, checkpoint)
    _prune_checkpoints(directory, checkpoint.state.step, keep_count)


def load_latest_checkpoint(directory: Directory) -> Checkpoint | None:
    """Load the latest checkpoint that is not corrupt, or return None if there is none."""
    for file_name in reversed(_list_checkpoint_files(directory)):
        try:
            tensors = safetensors.torch.load(directory.read(file_name))
        except SafetensorError as error:
            log_message(f"Skipping the corrupt checkpoint {directory.path}/{file_name}: {error}")
            continue
        return _deserialize_checkpoint(tensors, source=f"{directory.path}/{file_name}")
    return None


def _write_checkpoint_file(directory: Directory, checkpoint: Checkpoint) -> None:
    content = safetensors.torch.save(_serialize_checkpoint(checkpoint))
    directory.write(_format_file_name(checkpoint.state.step), content, sync=True)


def _prune_checkpoints(directory: Directory, last_step: int, keep_count: int) -> None:
    """Keep the last `keep_count` files up to `last_step`.

    Files with a later step are corrupt, or are best checkpoints written after the step from which the run resumed.
    """
    file_names = _list_checkpoint_files(directory)
    kept_file_names = [file_name for file_name in file_names if file_name <= _format_file_name(last_step)][-keep_count:]
    for file_name in file_names:
        if file_name not in kept_file_names:
            directory.delete(file_name)


def _format_file_name(step: int) -> str:
    return f"step-{step:08d}.safetensors"


def _list_checkpoint_files(directory: Directory) -> list[str]:
    return [name for name in directory.list_names() if re.fullmatch(r"step-\d{8}\.safetensors", name)]


def _serialize_checkpoint(checkpoint: Checkpoint) -> dict[str, Tensor]:
    state, groups = checkpoint.state, {"weights": checkpoint.weights, **checkpoint.optimizer_state}
    return {
        "format_version": torch.tensor(checkpoint.format_version),
        "planned_steps": torch.tensor(state.planned_steps or 0),
        "history": torch.tensor(list(map(serialize_step_record, state.history)), dtype=torch.float64),
        "validations": torch.tensor(list(state.validation_accuracies.items()), dtype=torch.float64),
        **{f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()},
    }


def _deserialize_checkpoint(tensors: dict[str, Tensor], source: str) -> Checkpoint:
    format_version = int(tensors.pop("format_version", 1))
    validate_format_version(format_version, range(1, MODEL_FORMAT_VERSION + 1), source=source, kind="checkpoint")
    validation_rows = tensors.pop("validations", torch.empty(0)).tolist()
    state = TrainState(
        planned_steps=int(tensors.pop("planned_steps")) or None,
        history=list(map(deserialize_step_record, tensors.pop("history").tolist())),
        validation_accuracies={int(step): accuracy for step, accuracy in validation_rows},
    )
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        if group not in _TENSOR_GROUPS:
            raise InputError(f"{source}: unknown tensor {key}")
        groups.setdefault(group, {})[name] = tensor
    weights = groups.pop("weights")
    return Checkpoint(state=state, weights=weights, optimizer_state=groups, format_version=format_version)
