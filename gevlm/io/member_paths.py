"""Lookup of a directory's files by relative path, ignoring letter case."""

import glob
import os
from pathlib import Path, PureWindowsPath

from gevlm.errors import InputError

_MAX_PATH_LENGTH = 255


def find_member(directory: Path, relative_path: str) -> Path:
    """Return `directory / relative_path`, or its match in another letter case if only that exists."""
    if os.path.lexists(path := directory / relative_path):
        return path
    matches = sorted(directory.glob(glob.escape(relative_path), case_sensitive=False))
    if len(matches) > 1:
        raise InputError(f"{path}: both {matches[0]} and {matches[1]} match", hint="rename one of them")
    return matches[0] if matches else path


def normalize_listed_path(listed_path: str, source: str) -> str:
    """Return a path from the index file `source` with forward slashes. It must be relative, with no `..` component."""
    path = PureWindowsPath(listed_path)  # accepts both separators
    if not path.parts or not listed_path.isprintable() or len(listed_path) > _MAX_PATH_LENGTH:
        raise InputError(f"{source}: {listed_path!r:.80} is not a valid file path")
    if path.anchor or ".." in path.parts:
        raise InputError(f"{source}: {listed_path!r} must be a relative path inside the directory, with no '..'")
    return path.as_posix()


def resolve_listed_path(directory: Path, relative_path: str) -> Path:
    """Find a result of `normalize_listed_path`, and reject a symbolic link that leads out of `directory`."""
    path = find_member(directory, relative_path)
    if not path.resolve().is_relative_to(directory.resolve()):
        raise InputError(f"{path}: a symbolic link leads out of the directory", hint="copy the file into it")
    return path
