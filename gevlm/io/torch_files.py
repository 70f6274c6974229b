"""Loading of `torch.save` files without executing pickled code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

from gevlm.errors import InputError


def load_weights_only(path: Path) -> Any:
    """Load `path` onto the CPU with `weights_only=True`, memory-mapped if its format allows."""
    import torch

    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError:
        raise InputError(
            f"{path}: cannot load the file; it is corrupt, or holds more than tensors and primitive types"
        ) from None
