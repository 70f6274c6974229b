"""The name of the built-in model, and its files in the package. Does not import torch."""

import os
from pathlib import Path

from gevlm.io.filesystem import Directory, Location, resolve_location
from gevlm.models.interpreter_files import VOCABULARY_FILE
from gevlm.models.model_files import BACKBONE_CONFIG_FILE, METADATA_FILE, READOUT_WEIGHTS_FILE

BUILTIN_MODEL = "builtin"
PACKAGED_DIRECTORY = Path(__file__).with_name("builtin_weights")
ADAPTERS_FILE = "adapters.safetensors"
# The adapter of the backbone's "<module>.weight" is stored as "<module><suffix>".
LORA_A_SUFFIX, LORA_B_SUFFIX = ".lora_A", ".lora_B"
PACKAGED_FILES = (METADATA_FILE, BACKBONE_CONFIG_FILE, ADAPTERS_FILE, READOUT_WEIGHTS_FILE, VOCABULARY_FILE)


def is_builtin_model(location: Location) -> bool:
    """Return whether `location` names the built-in model. A model or backbone at that relative path has precedence."""
    if os.fspath(location) != BUILTIN_MODEL:
        return False
    return not any(Path(location, name).exists() for name in (METADATA_FILE, BACKBONE_CONFIG_FILE))


def resolve_model_location(location: Location) -> str:
    """Return `location` for use in another process or node: an absolute path, a URI, or `BUILTIN_MODEL`."""
    return BUILTIN_MODEL if is_builtin_model(location) else resolve_location(location)


def get_metadata_directory(location: Location) -> Directory:
    """Return the directory that has the `METADATA_FILE` of the model at `location`, without downloading anything."""
    return Directory.from_location(PACKAGED_DIRECTORY if is_builtin_model(location) else location)
