"""The interface of a lazily decoded sequence of posed RGB-D frames."""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from gevlm.data.scene import MAX_COORDINATE
from gevlm.errors import InputError
from gevlm.geometry.projection import Camera

CameraAxes = Literal["opencv", "opengl"]

_MAX_ORTHONORMALITY_ERROR = 0.05


class FrameSequence(ABC):
    """Posed RGB-D frames, addressed by index into `frame_numbers`. Reading a corrupt frame raises `InputError`."""

    source: str
    frame_numbers: Sequence[int]  # as numbered in the recording
    poses: Float[np.ndarray, "frames 4 4"]  # camera to unaligned world; not finite where tracking was lost
    color_camera: Camera  # at the calibration resolution, which may differ from that of the images
    depth_camera: Camera
    camera_axes: CameraAxes = "opencv"  # of `poses`
    color_from_depth_translation = (0.0, 0.0, 0.0)  # in meters, between the two cameras; `poses` are the depth camera's
    depth_scale = 1000.0  # stored depth units per meter
    corruption_message: str | None = None  # set if only part of the recording is readable
    notes: Sequence[str] = ()  # for the user: the calibration that the reader assumed

    def get_color_camera(self, index: int) -> Camera:
        """Return the intrinsics of one frame. A subclass with per-frame intrinsics overrides this."""
        return self.color_camera

    def get_depth_camera(self, index: int) -> Camera:
        return self.depth_camera

    def read_color(self, index: int) -> Image.Image:
        with self._translate_read_errors(index, "colour"):
            image = self._load_color(index)
            image.load()
            return image if image.mode == "RGB" else image.convert("RGB")  # `convert` would copy an RGB image

    def compute_color_digest(self, index: int) -> str:
        """Return the SHA-256 of a color frame's stored bytes, which does not depend on the image decoder."""
        with self._translate_read_errors(index, "colour"):
            return hashlib.sha256(self._read_color_bytes(index)).hexdigest()

    def read_depth(self, index: int) -> Float[np.ndarray, "height width"] | None:
        """Return the depth map in meters, with 0 for invalid pixels, or None if the frame has no depth map."""
        with self._translate_read_errors(index, "depth"):
            return self._load_depth(index)

    def get_tracked_indices(self) -> Int[np.ndarray, " tracked_frames"]:
        """Return the indices of the frames whose poses are rigid transforms."""
        indices = np.flatnonzero((np.abs(self.poses) <= MAX_COORDINATE).all((1, 2)))
        rotations = self.poses[indices, :3, :3]
        return indices[np.abs(rotations @ rotations.mT - np.eye(3)).max((1, 2), initial=0) < _MAX_ORTHONORMALITY_ERROR]

    def _read_color_bytes(self, index: int) -> bytes:
        """Return the raw pixels. A subclass that stores encoded images returns the encoded bytes."""
        return self._load_color(index).tobytes()

    @abstractmethod
    def _load_color(self, index: int) -> Image.Image: ...

    @abstractmethod
    def _load_depth(self, index: int) -> Float[np.ndarray, "height width"] | None: ...

    @contextmanager
    def _translate_read_errors(self, index: int, modality: str) -> Iterator[None]:
        try:
            yield
        # Pillow raises SyntaxError for a corrupt PNG chunk.
        except (OSError, ValueError, SyntaxError, zlib.error, Image.DecompressionBombError) as error:
            cause = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            frame_number = self.frame_numbers[index]
            raise InputError(f"{self.source}, frame {frame_number}: unreadable {modality} ({cause})") from None
