"""The intermediate results of an import, which let it resume and let a later one process only new frames.

Entries are keyed by the content of their inputs, so a changed image or model is never served an old result.
"""

import io
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, ValidationError

from gevlm.errors import InputError
from gevlm.io.filesystem import Directory
from gevlm.perception.rgbd.detectors import Detection
from gevlm.store.partitions import compute_short_digest

_CACHE_VERSION = 1  # increment it when a model's output for the same input changes
_HISTORY_FILE = "history.json"


class ImportHistory(BaseModel):
    """Field names are the keys of `_HISTORY_FILE`."""

    frame_groups: list[list[int]] = []  # the frame numbers that were new at each import
    next_object_id: int = 0

    @classmethod
    def read(cls, directory: Directory) -> ImportHistory:
        try:
            return (
                cls.model_validate_json(directory.read(_HISTORY_FILE)) if directory.contains(_HISTORY_FILE) else cls()
            )
        except ValidationError:
            raise InputError(f"{directory.path}/{_HISTORY_FILE}: damaged", hint="delete it") from None

    def write(self, directory: Directory) -> None:
        directory.write(_HISTORY_FILE, self.model_dump_json().encode())


class DetectionCache:
    """One file per frame."""

    def __init__(self, directory: Directory, model_keys: Sequence[str]) -> None:
        self._directory = directory / "detections" / "-".join(model_keys)

    def read(self, frame_key: str) -> list[Detection] | None:
        arrays = _read_arrays(self._directory, f"{frame_key}.npz")
        return None if arrays is None else _build_detections(arrays)

    def write(self, frame_key: str, content: bytes) -> list[Detection]:
        """Store a result of `serialize_detections`, and return its detections."""
        self._directory.write(f"{frame_key}.npz", content)
        return _build_detections(dict(np.load(io.BytesIO(content))))


class EmbeddingCache:
    """The embeddings of labels, in one file per batch. All are read at construction."""

    def __init__(self, directory: Directory, model_key: str) -> None:
        self._directory = directory / "labels" / model_key
        self.embeddings: dict[str, Float[np.ndarray, " hidden"]] = {}
        for name in self._directory.list_names():
            if arrays := _read_arrays(self._directory, name):
                self.embeddings.update(zip(arrays["labels"].tolist(), arrays["embeddings"], strict=True))

    def write(self, labels: Sequence[str], embeddings: Float[np.ndarray, "labels hidden"]) -> None:
        content = _serialize_arrays({"labels": np.array(labels), "embeddings": embeddings})
        self._directory.write(f"{compute_short_digest(content)}.npz", content)
        self.embeddings.update(zip(labels, embeddings, strict=True))


def serialize_detections(detections: Sequence[Detection]) -> bytes:
    return _serialize_arrays(
        {
            "labels": np.array([detection.label for detection in detections], str),
            "scores": np.array([detection.score for detection in detections]),
            "is_box": np.array([detection.is_box for detection in detections]),
            "masks": np.array([detection.mask for detection in detections]),
            "embeddings": np.array([item.embedding for item in detections if item.embedding is not None]),
        }
    )


def compute_model_key(model_name: str) -> str:
    """Identify a Hub model by its commit, and a directory by its files' sizes and modification times."""
    from transformers.utils import cached_file

    if (directory := Path(model_name)).is_dir():
        version = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in directory.iterdir())
        return compute_short_digest(ascii((_CACHE_VERSION, version)).encode())
    commit_hash = Path(str(cached_file(model_name, "config.json", local_files_only=True))).parent.name
    return compute_short_digest(ascii((_CACHE_VERSION, commit_hash)).encode())


def _build_detections(arrays: Mapping[str, np.ndarray]) -> list[Detection]:
    columns = (arrays[name].tolist() for name in ("labels", "scores", "is_box"))
    return [
        Detection(label=label, score=score, is_box=is_box, mask=mask, embedding=embedding)
        for mask, embedding, label, score, is_box in zip_longest(arrays["masks"], arrays["embeddings"], *columns)
    ]


def _serialize_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return buffer.getvalue()


def _read_arrays(directory: Directory, name: str) -> dict[str, np.ndarray] | None:
    """Return None for a missing or damaged file, so that its content is computed again."""
    try:
        return dict(np.load(io.BytesIO(directory.read(name))))
    except FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, zlib.error:
        return None
