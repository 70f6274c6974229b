"""Random-access reading, and writing, of ScanNet's `.sens` RGB-D streams."""

import io
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.geometry.projection import Camera

_FORMAT_VERSION = 4
_RAW_CODEC, _PNG_CODEC, _JPEG_CODEC = 0, 1, 2  # for color
_ZLIB_CODEC = 1  # for depth, which can also be raw
_MAX_IMAGE_SIZE = 8192  # pixels per side
_MAX_SENSOR_NAME_BYTES = 1 << 16
_SENSOR_NAME = b"gevlm"
_WRITTEN_DEPTH_SCALE = 1000

# A file is a preamble, the sensor name, a header, and then a frame header and two payloads per frame.
_PREAMBLE_DTYPE = np.dtype([("version", "<u4"), ("name_length", "<u8")])
_HEADER_DTYPE = np.dtype(
    [
        ("cameras", "<f4", (2, 2, 4, 4)),  # [color or depth, intrinsic or extrinsic]
        ("color_codec", "<i4"),
        ("depth_codec", "<i4"),
        ("image_sizes", "<u4", (2, 2)),  # [color or depth, width or height]
        ("depth_scale", "<f4"),
        ("frame_count", "<u8"),
    ]
)
_FRAME_HEADER_DTYPE = np.dtype(
    [("pose", "<f4", (4, 4)), ("timestamps", "<u8", 2), ("color_length", "<u8"), ("depth_length", "<u8")]
)


class EncodedFrame(NamedTuple):
    color: bytes  # JPEG
    depth: bytes  # zlib-compressed uint16 millimeters; empty if the frame has no depth map


class SensFrames(FrameSequence):
    def __init__(self, path: Path) -> None:
        self.source, self._path = str(path), path
        with path.open("rb", buffering=0) as file:
            try:
                self._header = _read_header(file)
                self.color_camera, self.depth_camera = (
                    Camera.from_matrix(intrinsics, *size.tolist())
                    for (intrinsics, _), size in zip(self._header["cameras"], self._header["image_sizes"], strict=True)
                )
            except ValueError as error:
                raise InputError(f"{path}: not a readable .sens file ({error})") from None
            self._build_index(file)
        self.depth_scale = float(self._header["depth_scale"])

    def _build_index(self, file: BinaryIO) -> None:
        """Record each frame's header and payload offset by seeking through `file`, since the format has no index."""
        offset, file_size, frame_count = file.tell(), self._path.stat().st_size, int(self._header["frame_count"])
        headers = bytearray()
        self._payload_offsets: list[int] = []
        for index in range(frame_count):
            file.seek(offset)
            header = file.read(_FRAME_HEADER_DTYPE.itemsize)
            payload_offset = offset + _FRAME_HEADER_DTYPE.itemsize
            color_length, depth_length = int.from_bytes(header[-16:-8], "little"), int.from_bytes(header[-8:], "little")
            offset = payload_offset + color_length + depth_length
            if offset > file_size:
                self.corruption_message = (
                    f"{self._path}, frame {index}: the file is cut off here, and should hold {frame_count} frames"
                )
                break
            headers += header
            self._payload_offsets.append(payload_offset)
        self._frame_headers = np.frombuffer(headers, _FRAME_HEADER_DTYPE)
        self.frame_numbers = range(len(self._payload_offsets))
        self.poses = self._frame_headers["pose"].astype(float)

    def _read_color_bytes(self, index: int) -> bytes:
        return self._read_range(self._payload_offsets[index], int(self._frame_headers["color_length"][index]))

    def _load_color(self, index: int) -> Image.Image:
        content, camera = self._read_color_bytes(index), self.color_camera
        if self._header["color_codec"] == _RAW_CODEC:
            return Image.frombytes("RGB", (camera.width, camera.height), content)
        return Image.open(io.BytesIO(content), formats=["JPEG", "PNG"])

    def _load_depth(self, index: int) -> Float[np.ndarray, "height width"] | None:
        header, camera = self._frame_headers[index], self.depth_camera
        if not (depth_length := int(header["depth_length"])):
            return None
        content = self._read_range(self._payload_offsets[index] + int(header["color_length"]), depth_length)
        if self._header["depth_codec"] == _ZLIB_CODEC:
            decompressor = zlib.decompressobj()
            content = decompressor.decompress(content, 2 * camera.width * camera.height + 1)
            if not decompressor.eof:  # zlib verifies its checksum only at the end of the stream
                raise ValueError("the compressed block does not match the image size")
        return np.frombuffer(content, "<u2").reshape(camera.height, camera.width) / self.depth_scale

    def _read_range(self, offset: int, length: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(length)


def encode_frame(frames: FrameSequence, index: int) -> EncodedFrame:
    """Encode one frame for `write_sens`."""
    color_buffer, depth = io.BytesIO(), frames.read_depth(index)
    frames.read_color(index).save(color_buffer, "JPEG", quality=90)
    if depth is None:
        return EncodedFrame(color_buffer.getvalue(), b"")
    millimeters = (_WRITTEN_DEPTH_SCALE * depth).round().clip(0, 65535).astype("<u2")
    return EncodedFrame(color_buffer.getvalue(), zlib.compress(millimeters.tobytes()))


def write_sens(
    path: Path,
    cameras: tuple[Camera, Camera],
    poses: Float[np.ndarray, "frames 4 4"],
    encoded_frames: Iterable[tuple[bytes, bytes]],
) -> None:
    """Write a `.sens` file. `cameras` and each item of `encoded_frames` are (color, depth) pairs."""
    matrices = np.tile(np.eye(4), (2, 2, 1, 1))
    matrices[:, 0, :3, :3] = [camera.matrix for camera in cameras]
    image_sizes = [(camera.width, camera.height) for camera in cameras]
    header = (matrices, _JPEG_CODEC, _ZLIB_CODEC, image_sizes, _WRITTEN_DEPTH_SCALE, len(poses))
    with path.open("wb") as file:
        file.write(np.array((_FORMAT_VERSION, len(_SENSOR_NAME)), _PREAMBLE_DTYPE).tobytes() + _SENSOR_NAME)
        file.write(np.array(header, _HEADER_DTYPE).tobytes())
        for pose, (color, depth) in zip(poses, encoded_frames, strict=True):
            file.write(np.array((pose, (0, 0), len(color), len(depth)), _FRAME_HEADER_DTYPE).tobytes() + color + depth)
        file.write(bytes(8))  # the number of IMU records


def _read_header(file: BinaryIO) -> Any:
    preamble = _read_struct(file, _PREAMBLE_DTYPE)
    if preamble["version"] != _FORMAT_VERSION or preamble["name_length"] > _MAX_SENSOR_NAME_BYTES:
        raise ValueError(f"it has no version {_FORMAT_VERSION} header")
    file.seek(int(preamble["name_length"]), io.SEEK_CUR)
    header = _read_struct(file, _HEADER_DTYPE)
    color_codec, depth_codec = header["color_codec"], header["depth_codec"]
    if color_codec not in (_RAW_CODEC, _PNG_CODEC, _JPEG_CODEC) or depth_codec not in (_RAW_CODEC, _ZLIB_CODEC):
        raise ValueError(f"its codecs are {color_codec} and {depth_codec}; only raw, PNG, JPEG and zlib are supported")
    if header["image_sizes"].max() > _MAX_IMAGE_SIZE or not header["depth_scale"] > 0:
        raise ValueError(f"an image is over {_MAX_IMAGE_SIZE} pixels wide or high, or the depth scale is not positive")
    return header


def _read_struct(file: BinaryIO, dtype: np.dtype) -> Any:
    if len(content := file.read(dtype.itemsize)) < dtype.itemsize:
        raise ValueError("the header is truncated")
    return np.frombuffer(content, dtype)[0]
