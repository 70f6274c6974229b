"""Saving and loading a model directory, which holds only safetensors and JSON. docs/store.md gives the format."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gevlm.errors import InputError
from gevlm.io.filesystem import Directory, Location
from gevlm.models.backbone import load_backbone
from gevlm.models.base import GroundingModel
from gevlm.models.builtin_assembly import fetch_model_location
from gevlm.models.config import ModelConfig
from gevlm.models.interpreter_files import INTERPRETER_DIRECTORY, INTERPRETER_FILES, OPTIONAL_INTERPRETER_FILES
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.models.migrations import MODEL_FORMAT_VERSION, migrate_tensor_names
from gevlm.models.model_files import (
    BACKBONE_CONFIG_FILE,
    BACKBONE_WEIGHTS_FILE,
    METADATA_FILE,
    MODEL_FILES,
    READOUT_WEIGHTS_FILE,
)
from gevlm.models.registry import build_model
from gevlm.models.tokenizer import TOKENIZER_FILE, TextTokenizer

_UNTIED_HEAD_KEY = "vocabulary_head"  # in readout.safetensors, unless the LM head is tied to the input embeddings
type ModelBuilder = Callable[[ModelConfig, Any, Tensor | None], GroundingModel]  # (config, backbone, untied_head)


class ModelBundle(NamedTuple):
    """The contents of a model directory."""

    model: GroundingModel
    tokenizer: TextTokenizer
    metadata: ModelMetadata
    interpreter_directory: Path | None = None  # local; it has `INTERPRETER_FILES`


def save_model(bundle: ModelBundle, directory: Directory) -> None:
    """Write `bundle`, whose LoRA weights must be merged, in the current format.

    The metadata file is written last, so its presence marks a complete directory.
    """
    model = bundle.model
    if directory.contains(METADATA_FILE):
        directory.delete(METADATA_FILE)
    directory.write(BACKBONE_CONFIG_FILE, model.backbone.config.to_json_string().encode())
    directory.write(BACKBONE_WEIGHTS_FILE, save(model.backbone.state_dict(), {"format": "pt"}))
    readout_tensors = model.readout.state_dict()
    if model.untied_head is not None:
        readout_tensors[_UNTIED_HEAD_KEY] = model.untied_head
    directory.write(READOUT_WEIGHTS_FILE, save(readout_tensors, {"format_version": str(MODEL_FORMAT_VERSION)}))
    directory.write(TOKENIZER_FILE, bundle.tokenizer.tokenizer_json.encode())
    if bundle.interpreter_directory:
        optional_names = [name for name in OPTIONAL_INTERPRETER_FILES if (bundle.interpreter_directory / name).exists()]
        for name in (*INTERPRETER_FILES, *optional_names):
            (directory / INTERPRETER_DIRECTORY).write(name, (bundle.interpreter_directory / name).read_bytes())
    metadata_fields = bundle.metadata.model_dump()
    metadata_fields |= {"format_version": MODEL_FORMAT_VERSION, "interpreter": bool(bundle.interpreter_directory)}
    directory.write(METADATA_FILE, json.dumps(metadata_fields, indent=2).encode())


def load_model(location: Location) -> ModelBundle:
    """Load a model directory of any supported format version, or `builtin`, onto the CPU in evaluation mode."""
    location = fetch_model_location(location)
    metadata = read_metadata(location)
    directory = _fetch_files(location, MODEL_FILES)
    model = load_model_weights(directory, metadata.model, getattr(torch, metadata.dtype))
    interpreter_directory = _fetch_interpreter_files(location) if metadata.interpreter else None
    return ModelBundle(model.eval(), TextTokenizer.from_directory(directory), metadata, interpreter_directory)


def fetch_interpreter(model_location: Location) -> Path | None:
    """Return a local directory with the model's `INTERPRETER_FILES`, or None if it has no interpreter."""
    model_location = fetch_model_location(model_location)
    return _fetch_interpreter_files(model_location) if read_metadata(model_location).interpreter else None


def _fetch_interpreter_files(model_location: Location) -> Path:
    location = f"{str(model_location).rstrip('/')}/{INTERPRETER_DIRECTORY}"
    return _fetch_files(location, INTERPRETER_FILES, OPTIONAL_INTERPRETER_FILES)


def _fetch_files(location: Location, file_names: Sequence[str], optional_names: Sequence[str] = ()) -> Path:
    directory = Directory.from_location(location).ensure_local_copy([*file_names, *optional_names])
    for file_name in file_names:
        if not (directory / file_name).is_file():
            raise InputError(f"{location}: {file_name} is missing")
    return directory


def load_model_weights(
    directory: Path, config: ModelConfig, dtype: torch.dtype, build: ModelBuilder = build_model
) -> GroundingModel:
    """Load the backbone in `dtype`, call `build` on it, and load the readout's weights into the result."""
    readout_path = directory / READOUT_WEIGHTS_FILE
    try:
        readout_tensors = _read_readout_tensors(readout_path, config.architecture)
        backbone = load_backbone(directory, dtype)
        untied_head = readout_tensors.pop(_UNTIED_HEAD_KEY, None)
        if untied_head is None and not backbone.config.tie_word_embeddings:
            raise InputError(f"{readout_path}: tensor {_UNTIED_HEAD_KEY} is missing")
        model = build(config, backbone, None if untied_head is None else untied_head.to(dtype))
        model.readout.load_state_dict(readout_tensors)
    except (SafetensorError, RuntimeError) as error:
        raise InputError(f"{directory}: the weights are damaged or belong to another model ({error})") from None
    return model


def _read_readout_tensors(path: Path, architecture: str) -> dict[str, Tensor]:
    """Return the tensors by their current names, relative to `readout`. Version 1 files have no version field."""
    with safe_open(path, framework="pt") as file:
        format_version = (file.metadata() or {}).get("format_version", 1)
        tensors = {f"readout.{name}": file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    migrated = migrate_tensor_names(tensors, architecture, int(format_version))
    return {name.removeprefix("readout."): tensor for name, tensor in migrated.items()}
