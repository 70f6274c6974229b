"""Mutual exclusion on a run's directory, in which two jobs would delete each other's checkpoints."""

import contextlib
import os
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from gevlm.errors import InputError, Option
from gevlm.io.filesystem import Directory
from gevlm.progress import log_message

LEASE_RENEWAL_SECONDS = 3.0
LEASE_TIMEOUT_SECONDS = 20.0


@contextlib.contextmanager
def lock_run(run_directory: Directory, location: str) -> Iterator[None]:
    """Lock `run_directory`, which error messages call `location`. A killed job's lock is released automatically."""
    is_local = run_directory.is_local
    lock = FileLock(Path(run_directory.path, ".lock"), timeout=0) if is_local else acquire_lease(run_directory)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except Timeout:
            hint = ("stop it, or choose another ", Option("out"))
            raise InputError(f"another job is training in {location}", hint=hint) from None
        yield


@contextlib.contextmanager
def acquire_lease(run_directory: Directory) -> Iterator[None]:
    """Lock `run_directory` on an object store, or raise `Timeout`. Unlike a store's write lock, it survives an outage.

    Each job periodically rewrites its lease file and polls the other jobs' files: a file that changes has a live
    owner. If two jobs start simultaneously, at least one detects the other, and both may be rejected.
    """
    lease_directory, lease_id, stop_event = run_directory / ".leases", uuid.uuid4().hex, threading.Event()
    lease_directory.write(lease_id, b"")
    renewal_thread = threading.Thread(target=_renew_lease, args=(lease_directory, lease_id, stop_event), daemon=True)
    renewal_thread.start()
    try:
        _expire_other_leases(lease_directory, lease_id)
        yield
    finally:
        stop_event.set()
        renewal_thread.join()
        with contextlib.suppress(OSError):
            lease_directory.delete(lease_id)


def _expire_other_leases(lease_directory: Directory, lease_id: str) -> None:
    """Delete the other leases if none changes for `LEASE_TIMEOUT_SECONDS`. Raise `Timeout` if one does."""

    def read_other_leases() -> dict[str, bytes]:
        contents = {}
        for other_id in set(lease_directory.list_names()) - {lease_id}:
            with contextlib.suppress(FileNotFoundError):
                contents[other_id] = lease_directory.read(other_id)
        return contents

    initial_leases = current_leases = read_other_leases()
    deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
    while current_leases and time.monotonic() < deadline:
        time.sleep(LEASE_RENEWAL_SECONDS / 3)
        current_leases = {key: content for key, content in read_other_leases().items() if key in initial_leases}
        if not current_leases.items() <= initial_leases.items():
            raise Timeout(lease_directory.path)
    for other_id in current_leases:
        with contextlib.suppress(FileNotFoundError):
            lease_directory.delete(other_id)


def _renew_lease(lease_directory: Directory, lease_id: str, stop_event: threading.Event) -> None:
    while not stop_event.wait(LEASE_RENEWAL_SECONDS):
        with contextlib.suppress(OSError):  # a persistent outage stops the run at its next checkpoint
            if not lease_directory.contains(lease_id):
                log_message("Stopping: another job acquired this run's lease while this job was suspended")
                os.kill(os.getpid(), signal.SIGINT)
                return
            lease_directory.write(lease_id, uuid.uuid4().bytes)
