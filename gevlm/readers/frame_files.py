"""Parsers for the per-frame files that several RGB-D layouts share: depth maps, poses and intrinsics."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Float
from PIL import Image

from gevlm.errors import InputError
from gevlm.io.text_files import read_text

_SATURATED_DEPTH = 65535  # marks a pixel with no measurement in 7-Scenes, and is out of range in any 16-bit map


def read_depth_image(path: Path, depth_scale: float) -> Float[np.ndarray, "height width"]:
    """Return a 16-bit image in meters, with 0 for invalid pixels. `depth_scale` is in units per meter."""
    with Image.open(path) as image:
        if not image.mode.startswith("I"):
            raise ValueError(f"{path.name} is not a 16-bit image")
        values = np.asarray(image)
    return np.where(values == _SATURATED_DEPTH, 0, values) / depth_scale


def read_first_image_size(image_paths: Iterable[Path]) -> tuple[int, int]:
    for path in image_paths:
        try:
            with Image.open(path) as image:
                return image.size
        except OSError, Image.DecompressionBombError:
            continue  # reported when that frame is read
    raise ValueError("no image can be opened")


def find_numbered_files(directory: Path, name_pattern: str) -> dict[int, Path]:
    """Return the files whose names match `name_pattern` in any letter case, by the integer in its first group."""
    pattern = re.compile(name_pattern, re.IGNORECASE)
    return {int(match[1]): path for path in sorted(directory.glob("*")) if (match := pattern.fullmatch(path.name))}


def parse_intrinsic_matrix(text: str) -> Float[np.ndarray, "size size"]:
    """Parse a 3 x 3 or 4 x 4 matrix, or raise `ValueError`."""
    values = np.asarray_chkfinite(_split_numbers(text), dtype=float)
    if len(values) not in (9, 16):
        raise ValueError(f"expected a 3 x 3 or 4 x 4 matrix, not {len(values)} numbers")
    return values.reshape((3, 3) if len(values) == 9 else (4, 4))


def read_pose_matrix(path: Path | None) -> Float[np.ndarray, "4 4"]:
    """Return NaN (tracking lost) if the file is missing or is not 12 or 16 numbers, as with Windows' `-1.#INF`."""
    try:
        values = np.array(_split_numbers(read_text(path)) if path else [], dtype=float)
        return np.append(values, [0, 0, 0, 1] * (len(values) == 12)).reshape(4, 4)
    except ValueError, InputError:
        return np.full((4, 4), np.nan)


def _split_numbers(text: str) -> list[str]:
    return re.findall(r"[^\s,\[\]]+", text)
