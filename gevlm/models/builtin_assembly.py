"""Assembly of the built-in model's directory from the packaged files and the pretrained models.

torch is imported only on a cache miss.
"""

import hashlib
import json
import shutil
from functools import partial
from pathlib import Path

from safetensors import safe_open

from gevlm.errors import InputError
from gevlm.io.filesystem import Location, ensure_cached_model
from gevlm.models.builtin_location import (
    ADAPTERS_FILE,
    BUILTIN_MODEL,
    LORA_A_SUFFIX,
    LORA_B_SUFFIX,
    PACKAGED_DIRECTORY,
    PACKAGED_FILES,
    is_builtin_model,
)
from gevlm.models.interpreter_files import (
    ENCODER_FILES,
    ENCODER_NAME,
    ENCODER_REVISION,
    INTERPRETER_DIRECTORY,
    INTERPRETER_WEIGHTS_DIRECTORY,
    MATCHER_FILE,
    TAGGER_FILE,
    VOCABULARY_FILE,
)
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.models.model_files import BACKBONE_CONFIG_FILE, BACKBONE_WEIGHTS_FILE, METADATA_FILE, READOUT_WEIGHTS_FILE
from gevlm.models.tokenizer import TOKENIZER_FILE
from gevlm.progress import log_message

_INTERPRETER_WEIGHT_PATHS = tuple(INTERPRETER_WEIGHTS_DIRECTORY / name for name in (TAGGER_FILE, MATCHER_FILE))


def fetch_model_location(location: Location) -> Location:
    """Return this node's assembled directory if `location` names the built-in model, and otherwise `location`."""
    return assemble_builtin_model() if is_builtin_model(location) else location


def assemble_builtin_model(packaged_directory: Path = PACKAGED_DIRECTORY) -> Path:
    """Return the cached model directory for the `PACKAGED_FILES` in `packaged_directory`, writing it on first use."""
    digest = hashlib.sha256(ENCODER_REVISION.encode())
    for path in (*(packaged_directory / name for name in PACKAGED_FILES), *_INTERPRETER_WEIGHT_PATHS):
        digest.update(path.read_bytes())
    cache_key = f"{BUILTIN_MODEL}-{digest.hexdigest()[:20]}"
    return ensure_cached_model(cache_key, partial(_write_model_directory, packaged_directory))


def _write_model_directory(packaged_directory: Path, output_directory: Path) -> None:
    metadata = read_metadata(packaged_directory)
    fetch_backbone_file = partial(_fetch_pretrained_file, metadata.model.backbone, metadata.model.revision)
    encoder_paths = [_fetch_pretrained_file(ENCODER_NAME, ENCODER_REVISION, name) for name in ENCODER_FILES]
    pretrained_path, tokenizer_path = map(fetch_backbone_file, (BACKBONE_WEIGHTS_FILE, TOKENIZER_FILE))

    model_paths = [packaged_directory / name for name in (METADATA_FILE, BACKBONE_CONFIG_FILE, READOUT_WEIGHTS_FILE)]
    for path in (*model_paths, tokenizer_path):
        shutil.copyfile(path, output_directory / path.name)
    (interpreter_directory := output_directory / INTERPRETER_DIRECTORY).mkdir()
    for path in (*encoder_paths, *_INTERPRETER_WEIGHT_PATHS, packaged_directory / VOCABULARY_FILE):
        shutil.copyfile(path, interpreter_directory / path.name)
    _write_merged_backbone(pretrained_path, packaged_directory, metadata, output_directory / BACKBONE_WEIGHTS_FILE)


def _fetch_pretrained_file(repository: str, revision: str | None, file_name: str) -> Path:
    """Return the file's path in the Hub cache. A cached file causes no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached_path := try_to_load_from_cache(repository, file_name, revision=revision), str):
        return Path(cached_path)
    if file_name == BACKBONE_WEIGHTS_FILE:
        log_message(f"Downloading {repository} for the first use of {BUILTIN_MODEL}")
    try:
        return Path(hf_hub_download(repository, file_name, revision=revision))
    except Exception as error:  # includes the exceptions of the Hub client's HTTP and Xet libraries
        raise InputError(
            f"{BUILTIN_MODEL} needs {file_name} of {repository}, which is not in the Hugging Face cache, "
            f"and the download failed ({type(error).__name__})",
            hint="run it once with network access, or copy ~/.cache/gevlm/models from a machine that has run it",
        ) from None


def _write_merged_backbone(
    pretrained_path: Path, packaged_directory: Path, metadata: ModelMetadata, output_path: Path
) -> None:
    """Write the retained layers of the causal LM in `pretrained_path`, with the adapters merged without peft."""
    import torch
    from safetensors.torch import load_file, save_file

    layer_count = json.loads((packaged_directory / BACKBONE_CONFIG_FILE).read_bytes())["num_hidden_layers"]
    weights = {}
    with safe_open(pretrained_path, "pt") as pretrained_file:
        for stored_name in pretrained_file.keys():  # noqa: SIM118 (not a dict)
            name = stored_name.removeprefix("model.")
            if not name.startswith("layers.") or int(name.split(".")[1]) < layer_count:
                weights[name] = pretrained_file.get_tensor(stored_name).to(getattr(torch, metadata.dtype))
    adapters = load_file(packaged_directory / ADAPTERS_FILE)
    lora_scale = metadata.model.lora_alpha / metadata.model.lora_rank
    for module_name in {name.rpartition(".")[0] for name in adapters}:
        update = adapters[module_name + LORA_B_SUFFIX].float() @ adapters[module_name + LORA_A_SUFFIX].float()
        weights[f"{module_name}.weight"] += lora_scale * update
    save_file(weights, output_path, {"format": "pt"})
    shutil.copymode(output_path.with_name(METADATA_FILE), output_path)  # `save_file` ignores the umask
