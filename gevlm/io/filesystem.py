"""Directories on any pyarrow file system, with atomic writes."""

import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from posixpath import basename, dirname
from typing import Self

import pyarrow as pa
from filelock import FileLock
from pyarrow import fs

from gevlm.errors import InputError

Location = str | os.PathLike[str]  # a local path or a URI
_STALE_TEMPORARY_FILE_SECONDS = 3600


@dataclass(frozen=True)
class Directory:
    """A local or remote directory, which need not exist. Every `name` is a path relative to it."""

    filesystem: fs.FileSystem
    path: str

    @classmethod
    def from_location(cls, location: Location) -> Self:
        """Resolve a local path, or a URI such as `s3://bucket/name`."""
        path_or_uri = os.fspath(location)
        if "://" not in path_or_uri:
            return cls(fs.LocalFileSystem(), Path(path_or_uri).expanduser().resolve().as_posix())
        uri = path_or_uri
        if uri.startswith("s3://") and "allow_delayed_open=" not in uri:
            # A small object then takes one PUT request instead of the three of a multipart upload.
            uri += f"{'&' if '?' in uri else '?'}allow_delayed_open=true"
        try:
            filesystem, path = fs.FileSystem.from_uri(uri)
        except pa.ArrowInvalid as error:
            raise InputError(f"{path_or_uri}: {error}") from None
        return cls(filesystem, path.rstrip("/"))

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.filesystem, f"{self.path}/{name}")

    @property
    def name(self) -> str:
        return basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    def contains(self, name: str) -> bool:
        """Return whether the file or subdirectory `name` exists."""
        return bool(self.filesystem.get_file_info(f"{self.path}/{name}").type != fs.FileType.NotFound)

    def list_names(self) -> list[str]:
        """Return the sorted names of the direct children. Hidden files, including temporary files, are excluded."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(entry.base_name for entry in entries if not entry.base_name.startswith("."))

    def list_files(self, recursive: bool = False) -> list[fs.FileInfo]:
        """Return every file, including hidden files."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return [entry for entry in self.filesystem.get_file_info(selector) if entry.is_file]

    def open(self, name: str) -> pa.NativeFile:
        """Open the file `name` for random-access reading."""
        return self.filesystem.open_input_file(f"{self.path}/{name}")

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    def write(
        self, name: str, content: bytes, *, staging_directory: Directory | None = None, sync: bool = False
    ) -> None:
        """Write a file atomically, creating its parent directories.

        Args:
            name: The file's path in this directory.
            content: The bytes to write.
            staging_directory: The directory for the temporary file, which the caller cleans up. Defaults to the
                file's parent.
            sync: Whether to `fsync` a local file before it is renamed.
        """
        target_path = f"{self.path}/{name}"
        try:
            if self.filesystem.type_name == "s3":
                # An upload is already atomic, and a rename would copy the object. KeyboardInterrupt is raised
                # only in the main thread, where it would close the stream and commit a truncated object.
                with ThreadPoolExecutor(1) as executor:
                    return executor.submit(self._write_stream, target_path, content).result()
            self.filesystem.create_dir(dirname(target_path))
            if self.is_local and staging_directory is None:
                _delete_abandoned_files(dirname(target_path))
            staging_path = staging_directory.path if staging_directory else dirname(target_path)
            self._write_and_rename(f"{staging_path}/.gevlm-{uuid.uuid4().hex}.tmp", target_path, content, sync)
        except OSError as error:
            message = f"cannot write {target_path}: {error.strerror or error}"
            raise (OSError(error.errno, message) if error.errno else OSError(message)) from error

    def delete(self, name: str, missing_ok: bool = False) -> None:
        try:
            self.filesystem.delete_file(f"{self.path}/{name}")
        except OSError:
            if not missing_ok or self.contains(name):
                raise

    def delete_tree(self) -> None:
        """Delete this directory with its content, if it exists."""
        if self.list_files(recursive=True):
            self.filesystem.delete_dir(self.path)

    def ensure_local_copy(self, names: Sequence[str]) -> Path:
        """Return a local directory that contains the files `names`, skipping those that do not exist.

        A remote directory is downloaded to the cache, keyed by the files' paths, sizes and modification times.
        """
        if self.is_local:
            return Path(self.path)
        entries = self.filesystem.get_file_info([f"{self.path}/{name}" for name in names])
        files = [entry for entry in entries if entry.is_file]
        cache_key = repr([self.filesystem.type_name, *((file.path, file.size, file.mtime_ns) for file in files)])

        def download_files(output_directory: Path) -> None:
            for file in files:
                fs.copy_files(file.path, str(output_directory / file.base_name), source_filesystem=self.filesystem)

        return ensure_cached_model(hashlib.sha256(cache_key.encode()).hexdigest()[:20], download_files)

    def _write_and_rename(self, temporary_path: str, target_path: str, content: bytes, sync: bool) -> None:
        try:
            self._write_stream(temporary_path, content)
            if sync and self.is_local:
                with Path(temporary_path).open("rb+") as file:
                    os.fsync(file)
            self.filesystem.move(temporary_path, target_path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.filesystem.delete_file(temporary_path)
            raise

    def _write_stream(self, path: str, content: bytes) -> None:
        with self.filesystem.open_output_stream(path, compression=None) as file:
            file.write(content)


@functools.lru_cache(maxsize=1024)
def _delete_abandoned_files(directory: str) -> None:
    """Delete the temporary files of killed writers. The cache limits this to one listing per process."""
    for path in Path(directory).glob(".gevlm-*.tmp"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_TEMPORARY_FILE_SECONDS:
                path.unlink()


def resolve_location(location: Location) -> str:
    """Return `location` as an absolute path or a URI, which is independent of the working directory."""
    path_or_uri = os.fspath(location)
    return path_or_uri.rstrip("/") if "://" in path_or_uri else Directory.from_location(location).path


def get_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/gevlm`, or `~/.cache/gevlm` if the variable is unset."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gevlm")


def ensure_cached_model(cache_key: str, write_files: Callable[[Path], None]) -> Path:
    """Return the cache's model directory `cache_key`. If it is absent, `write_files` fills it, atomically."""
    cache_path = get_cache_directory() / "models" / cache_key
    if cache_path.is_dir():  # without the lock, so that a filled cache can be read-only
        return cache_path
    cache_path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{cache_path}.lock"):  # the processes of a node share one download
        if not cache_path.is_dir():
            for abandoned_path in cache_path.parent.glob(f".{cache_key}-*"):  # of a killed process
                shutil.rmtree(abandoned_path, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=f".{cache_key}-", dir=cache_path.parent) as temporary_directory:
                (staging_path := Path(temporary_directory, "model")).mkdir()
                write_files(staging_path)
                staging_path.rename(cache_path)
    return cache_path


def write_file(location: Location, content: bytes) -> None:
    """Write `content` to the local file `location` atomically."""
    path = Path(location).expanduser().resolve()
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a rename would replace the device or pipe
    else:
        Directory.from_location(path.parent).write(path.name, content)
