"""Consistent reads and atomic writes of a store, with any number of concurrent processes."""

import copy
from collections.abc import Callable
from typing import NamedTuple, Self

from gevlm.errors import GevlmError, InputError
from gevlm.io.filesystem import Directory, Location
from gevlm.store import format_1
from gevlm.store.catalog import Catalog
from gevlm.store.errors import UnreadableFileError
from gevlm.store.journal import (
    FORMAT_VERSION,
    TRANSACTION_DIRECTORY,
    Manifest,
    publish_commit,
    read_manifest,
    recover_interrupted_commits,
)
from gevlm.store.locking import hold_write_lock
from gevlm.store.snapshot import Snapshot
from gevlm.store.transaction import Transaction


class CommitResult(NamedTuple):
    changed: bool
    notes: list[str]


class _Version(NamedTuple):
    manifest: Manifest | None
    snapshot: Snapshot


class Database:
    """Snapshot reads and optimistic transactions on the store at `location`."""

    def __init__(self, location: Location, *, create: bool = False) -> None:
        self.location, self.directory = str(location), Directory.from_location(location)
        if read_manifest(self.directory) is None and not create:
            raise InputError(f"{location}: not a store", hint="create one with `gevlm import` or `gevlm generate`")
        self._cached: _Version | None = None
        self._pinned: _Version | None = None

    @property
    def format_version(self) -> int:
        manifest = read_manifest(self.directory)
        return manifest.format_version if manifest else FORMAT_VERSION

    def pin_version(self) -> Self:
        """Return a store that keeps reading the current version, so that successive reads are consistent."""
        if self._pinned:
            return self
        pinned = copy.copy(self)
        pinned._pinned, _ = self._read_with_retries(lambda snapshot: snapshot.catalog.load_all_pages())
        return pinned

    def read[Result](self, reader: Callable[[Snapshot], Result]) -> Result:
        """Call `reader` on one version of the store."""
        if self._pinned is None:
            return self._read_with_retries(reader)[1]
        try:
            return reader(self._pinned.snapshot)
        except UnreadableFileError:
            if read_manifest(self.directory) == self._pinned.manifest:
                raise
            raise GevlmError(f"{self.location} changed while it was being read; run the command again") from None

    def commit(
        self, stage: Callable[[Transaction], object], replace: bool = False, override_option: str = "replace"
    ) -> CommitResult:
        """Apply all of the changes that `stage` makes, or none. It is called again if another writer commits first.

        Args:
            stage: Stages the changes on the transaction that it receives.
            replace: Proceed despite conflicts.
            override_option: The caller's name for `replace`, which error hints refer to.
        """

        def prepare_transaction(snapshot: Snapshot) -> Transaction:
            transaction = Transaction(snapshot, replace)
            stage(transaction)
            transaction.check_references(override_option)
            return transaction

        base, transaction = self._read_with_retries(prepare_transaction)
        if transaction.snapshot.catalog.is_modified:
            with hold_write_lock(self.directory / TRANSACTION_DIRECTORY) as check_lock:
                recover_interrupted_commits(self.directory)
                if (manifest := read_manifest(self.directory)) and manifest.format_version == 1:
                    # Upgrade in a separate commit, since a format 1 reader treats any new file as published.
                    catalog = format_1.build_catalog(self.directory)
                    publish_commit(
                        self.directory, catalog, {}, format_1.list_abandoned_files(self.directory), check_lock
                    )
                if (current := self._load_version()).manifest != base.manifest:
                    transaction = prepare_transaction(current.snapshot)
                catalog = transaction.snapshot.catalog
                if catalog.is_modified:
                    publish_commit(
                        self.directory, catalog, transaction.new_files, transaction.obsolete_paths, check_lock
                    )
        return CommitResult(transaction.snapshot.catalog.is_modified, transaction.notes)

    def _read_with_retries[Result](self, reader: Callable[[Snapshot], Result]) -> tuple[_Version, Result]:
        """Call `reader`, and retry on the new version if a concurrent commit deleted a file that it needs."""
        while True:
            version = self._load_version()
            try:
                return version, reader(version.snapshot)
            except UnreadableFileError:
                if read_manifest(self.directory) == version.manifest:
                    raise

    def _load_version(self) -> _Version:
        manifest, cached = read_manifest(self.directory), self._cached
        if cached and cached.manifest == manifest:
            return cached
        if manifest and manifest.format_version == 1:
            try:
                catalog = format_1.build_catalog(self.directory)
            except UnreadableFileError:
                if read_manifest(self.directory) == manifest:
                    raise
            if read_manifest(self.directory) != manifest:  # a writer upgraded the store during the listing
                return self._load_version()
        else:
            catalog = Catalog(self.directory, manifest.page_index if manifest else ())
            if cached:
                catalog.reuse_pages(cached.snapshot.catalog)
        self._cached = version = _Version(manifest, Snapshot(self.directory, catalog))
        return version
