"""The commit protocol: new files are written under new names, and replacing `store.json` publishes them at once."""

import contextlib
import json
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gevlm.errors import InputError
from gevlm.io.filesystem import Directory
from gevlm.io.versioning import validate_format_version
from gevlm.store.catalog import Catalog, PageIndex

FORMAT_VERSION = 2
SUPPORTED_FORMAT_VERSIONS = (1, 2)
MANIFEST_FILE = "store.json"
TRANSACTION_DIRECTORY = ".transaction"  # the lock, the journal and temporary files
_JOURNAL_SUFFIX = ".journal"


class Manifest(NamedTuple):
    format_version: int
    commit_id: str | None  # None in format 1, and for a store that does not exist yet
    page_index: PageIndex


def read_manifest(root: Directory) -> Manifest | None:
    """Read `store.json`. Return None if `root` is not a store."""
    if not root.contains(MANIFEST_FILE):
        return None
    try:
        fields = json.loads(root.read(MANIFEST_FILE))
        if (version := fields["format_version"]) == FORMAT_VERSION:
            return Manifest(version, fields["commit"], [(key, path) for key, path in fields["pages"]])
    except ValueError, KeyError, TypeError:
        raise InputError(f"{root.path}/{MANIFEST_FILE}: damaged; restore it from a backup") from None
    validate_format_version(version, SUPPORTED_FORMAT_VERSIONS, source=root.path, kind="store")
    return Manifest(version, None, [])


def publish_commit(
    root: Directory,
    catalog: Catalog,
    new_files: Mapping[str, bytes],
    obsolete_paths: Iterable[str],
    check_lock: Callable[[], None],
) -> None:
    """Write `new_files` and `catalog`, then delete `obsolete_paths`. The caller holds the write lock."""
    staging, commit_id = root / TRANSACTION_DIRECTORY, uuid.uuid4().hex
    page_index, page_files = catalog.serialize()
    files, obsolete = {**new_files, **page_files}, [*obsolete_paths, *catalog.obsolete_paths]
    journal_name = f"{commit_id}{_JOURNAL_SUFFIX}"
    try:
        journal = json.dumps({"new": list(files), "obsolete": obsolete}).encode()
        staging.write(journal_name, journal, staging_directory=staging, sync=True)
        for path, content in files.items():
            root.write(path, content, staging_directory=staging, sync=True)
        check_lock()
    except BaseException:
        with contextlib.suppress(OSError):
            _finish_journal(root, journal_name, files)
        raise
    # If this write fails it may still have taken effect, so the journal is left for the next writer.
    manifest = {"format_version": FORMAT_VERSION, "commit": commit_id, "pages": page_index}
    root.write(MANIFEST_FILE, json.dumps(manifest).encode(), staging_directory=staging, sync=True)
    with contextlib.suppress(OSError):
        _finish_journal(root, journal_name, obsolete)


def recover_interrupted_commits(root: Directory) -> None:
    """Delete the files that interrupted writers left. The caller holds the write lock, and has not yet committed."""
    staging = root / TRANSACTION_DIRECTORY
    for name in (info.base_name for info in staging.list_files()):
        if name.endswith(_JOURNAL_SUFFIX):
            journal, manifest = json.loads(staging.read(name)), read_manifest(root)
            is_committed = manifest is not None and name == f"{manifest.commit_id}{_JOURNAL_SUFFIX}"
            _finish_journal(root, name, journal["obsolete" if is_committed else "new"])
        elif name.endswith(".tmp"):
            staging.delete(name, missing_ok=True)


def _finish_journal(root: Directory, journal_name: str, unused_paths: Iterable[str]) -> None:
    for path in unused_paths:
        if ".." not in path.split("/"):  # an untrusted store must not delete files outside itself
            root.delete(path, missing_ok=True)
    (root / TRANSACTION_DIRECTORY).delete(journal_name, missing_ok=True)
