"""`python -m gevlm.train.builtin_export RUN`, which converts a finished run to the files of the built-in model."""

import json
import sys
from pathlib import Path

import safetensors.torch
import tyro
from torch import Tensor

from gevlm.errors import GevlmError, InputError
from gevlm.io.filesystem import Directory
from gevlm.models.builtin_location import ADAPTERS_FILE, LORA_A_SUFFIX, LORA_B_SUFFIX, PACKAGED_DIRECTORY
from gevlm.models.interpreter_files import INTERPRETER_DIRECTORY, INTERPRETER_WEIGHTS_DIRECTORY, VOCABULARY_FILE
from gevlm.models.license_terms import GEVLM_TERMS
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.models.migrations import MODEL_FORMAT_VERSION
from gevlm.models.model_files import BACKBONE_CONFIG_FILE, METADATA_FILE, READOUT_WEIGHTS_FILE
from gevlm.train.checkpoint import BEST_CHECKPOINT_DIRECTORY, CHECKPOINT_DIRECTORY, load_latest_checkpoint
from gevlm.train.recipes import SMOLLM2_BACKBONE

MAX_PACKAGED_BYTES = 15_000_000  # includes the interpreter's weights
_PEFT_PREFIX = "backbone.base_model.model."
_STORED_SUFFIX_BY_PEFT_SUFFIX = {".lora_A.default.weight": LORA_A_SUFFIX, ".lora_B.default.weight": LORA_B_SUFFIX}


def export_builtin_model(run: str, /, best: bool = False, out: Path = PACKAGED_DIRECTORY) -> int:
    """Write the trained parts of a run on generated data, and return the bytes of all packaged weights.

    Args:
        run: The directory of a finished run.
        best: Export RUN/best-model instead of RUN/model.
        out: The output directory.
    """
    model_location = f"{run.rstrip('/')}/{'best-model' if best else 'model'}"
    metadata, model_directory = read_metadata(model_location), Directory.from_location(model_location)
    _validate_training_data(metadata, model_location)
    _validate_model(metadata, model_location)
    checkpoint_directory = Directory.from_location(run) / (BEST_CHECKPOINT_DIRECTORY if best else CHECKPOINT_DIRECTORY)
    checkpoint, step = load_latest_checkpoint(checkpoint_directory), metadata.training["steps"]
    if checkpoint is None or checkpoint.state.step != step:
        raise InputError(f"{checkpoint_directory.path}: the latest checkpoint must be that of step {step}")

    contents = {
        ADAPTERS_FILE: _serialize_float16(_select_adapters(checkpoint.weights)),
        READOUT_WEIGHTS_FILE: _serialize_float16(safetensors.torch.load(model_directory.read(READOUT_WEIGHTS_FILE))),
        BACKBONE_CONFIG_FILE: model_directory.read(BACKBONE_CONFIG_FILE),
        VOCABULARY_FILE: (model_directory / INTERPRETER_DIRECTORY).read(VOCABULARY_FILE),
        METADATA_FILE: _serialize_metadata(metadata),
    }
    byte_count = sum(map(len, contents.values()))
    byte_count += sum(path.stat().st_size for path in INTERPRETER_WEIGHTS_DIRECTORY.iterdir())
    if byte_count > MAX_PACKAGED_BYTES:
        raise InputError(f"the packaged weights ({byte_count:,} bytes) would exceed {MAX_PACKAGED_BYTES:,} bytes")
    for name, content in contents.items():
        Directory.from_location(out).write(name, content)
    return byte_count


def _validate_training_data(metadata: ModelMetadata, location: str) -> None:
    """Require gevlm's terms for all data. `collect_licenses` gives them to a scene only if its content is generated."""
    for record in metadata.list_licenses():
        if record.component not in ("backbone", "interpreter") and record.license != GEVLM_TERMS.license:
            raise InputError(
                f"{location} was trained on data that gevlm did not generate ({record.component}: {record.name})",
                hint="train on a store that has only the output of `gevlm generate`",
            )


def _validate_model(metadata: ModelMetadata, location: str) -> None:
    """Require a model that `assemble_builtin_model` can rebuild from the Hub and one set of adapters."""
    if "adapted_from" in metadata.training:
        raise InputError(f"{location} is fine-tuned, so its adapters do not apply to the pretrained backbone")
    if metadata.model.backbone != SMOLLM2_BACKBONE or not metadata.model.revision:
        raise InputError(f"{location}: backbone must be a revision of {SMOLLM2_BACKBONE}")
    if not metadata.interpreter:
        raise InputError(f"{location} has no interpreter")
    if metadata.format_version != MODEL_FORMAT_VERSION:
        raise InputError(f"{location}: format_version must be {MODEL_FORMAT_VERSION}, not {metadata.format_version}")


def _select_adapters(checkpoint_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the LoRA matrices by their names in `ADAPTERS_FILE`."""
    return {
        name.removeprefix(_PEFT_PREFIX).removesuffix(peft_suffix) + stored_suffix: weight
        for name, weight in checkpoint_weights.items()
        for peft_suffix, stored_suffix in _STORED_SUFFIX_BY_PEFT_SUFFIX.items()
        if name.endswith(peft_suffix)
    }


def _serialize_float16(tensors: dict[str, Tensor]) -> bytes:
    converted = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    for name, tensor in converted.items():
        if not tensor.isfinite().all():
            raise InputError(f"tensor {name} is not finite in float16")
    return safetensors.torch.save(converted, {"format_version": str(MODEL_FORMAT_VERSION)})


def _serialize_metadata(metadata: ModelMetadata) -> bytes:
    """Return gevlm.json with the scene count instead of the scene ids, which are the same for every seed."""
    fields = metadata.model_dump()
    fields["training"]["scene_count"] = len(fields["training"].pop("scenes"))
    return f"{json.dumps(fields, indent=2)}\n".encode()


if __name__ == "__main__":
    try:
        print(f"The packaged weights total {tyro.cli(export_builtin_model) / 1e6:.1f} MB")
    except GevlmError as error:
        sys.exit(str(error))
