"""The intrinsics file of the 7-Scenes and TUM layouts."""

from collections.abc import Iterable
from pathlib import Path

from gevlm.errors import InputError
from gevlm.geometry.projection import Camera
from gevlm.io.text_files import read_text
from gevlm.readers.frame_files import parse_intrinsic_matrix, read_first_image_size

INTRINSICS_FILE = "camera-intrinsics.txt"
INTRINSICS_HINT = f"write the 3 x 3 matrix 'fx 0 cx  0 fy cy  0 0 1' to {INTRINSICS_FILE} in that directory"
_MAX_PRINCIPAL_POINT_OFFSET = 0.2  # from the image center, as a fraction of half the image size
_MIN_FOCAL_LENGTH, _MAX_FOCAL_LENGTH = 0.1, 20  # relative to the image width


def read_camera(path: Path, image_sizes: Iterable[tuple[int, int]]) -> Camera:
    """Read an intrinsic matrix. Its resolution is the first of `image_sizes` that centers the principal point."""
    sizes = list(dict.fromkeys(image_sizes))
    try:
        matrix = parse_intrinsic_matrix(read_text(path))
        cameras = [Camera.from_matrix(matrix, *size) for size in sizes]
    except ValueError as error:
        raise InputError(f"{path}: invalid intrinsics ({error})") from None
    if camera := next(filter(is_plausible_camera, cameras), None):
        return camera
    raise InputError(
        f"{path}: fx ({matrix[0, 0]:g}), fy ({matrix[1, 1]:g}), cx ({matrix[0, 2]:g}) and cy ({matrix[1, 2]:g}) "
        f"do not fit images of {' or '.join(f'{width} x {height}' for width, height in sizes)} pixels",
        hint="scale the intrinsics if the images were resized",
    )


def is_plausible_camera(camera: Camera) -> bool:
    """Return whether the focal lengths are in pixels, and the principal point is near the image center."""
    offset = max(abs((2 * camera.cx + 1) / camera.width - 1), abs((2 * camera.cy + 1) / camera.height - 1))
    return offset < _MAX_PRINCIPAL_POINT_OFFSET and all(
        _MIN_FOCAL_LENGTH < focal_length / camera.width < _MAX_FOCAL_LENGTH for focal_length in (camera.fx, camera.fy)
    )


def read_image_size(image_paths: Iterable[Path], modality: str, source: str) -> tuple[int, int]:
    """Return the size of the first of `image_paths` that can be opened."""
    try:
        return read_first_image_size(image_paths)
    except ValueError:
        raise InputError(f"{source}: no {modality} image exists and can be opened") from None
