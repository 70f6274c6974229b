"""Mutual exclusion between the writers of a store. Readers take no lock."""

import contextlib
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from gevlm.errors import GevlmError
from gevlm.io.filesystem import Directory

LOCK_TIMEOUT_SECONDS = 600
LEASE_SECONDS = 30.0
_LEASE_SUFFIX = ".lease"


@contextlib.contextmanager
def hold_write_lock(directory: Directory) -> Iterator[Callable[[], None]]:
    """Hold the lock in `directory`. Yield a function that raises if the lock may have been lost."""
    try:
        if directory.is_local:  # the kernel releases it if the process is killed
            Path(directory.path).mkdir(parents=True, exist_ok=True)
            with FileLock(f"{directory.path}/lock").acquire(LOCK_TIMEOUT_SECONDS, poll_interval=0.01):
                yield lambda: None
        else:
            with _Lease(directory).hold() as lease:
                yield lease.check_validity
    except Timeout:
        raise GevlmError(f"{directory.path}: another writer has held the lock for {LOCK_TIMEOUT_SECONDS} s") from None


class _Lease:
    """A lock for object stores, which needs only that a listing shows every completed write.

    A writer creates a file and lists the directory. Of two that do so at once, at least one sees the other and retries.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory, self._name = directory, f"{uuid.uuid4().hex}{_LEASE_SUFFIX}"
        self._renewed_at = 0.0  # wall-clock time, which also advances while the machine is suspended

    @contextlib.contextmanager
    def hold(self) -> Iterator[_Lease]:
        released = threading.Event()
        renewal_thread = threading.Thread(target=self._renew_until, args=(released,), daemon=True)
        has_failed_request = False
        try:
            self._acquire()
            renewal_thread.start()
            yield self
        except OSError:
            has_failed_request = True  # it may still take effect, so other writers must wait for the expiry
            raise
        finally:
            released.set()
            if renewal_thread.is_alive():
                renewal_thread.join()
            if not has_failed_request:
                with contextlib.suppress(OSError):  # it then expires
                    self._directory.delete(self._name)

    def check_validity(self) -> None:
        if not self._is_valid():
            raise GevlmError(f"{self._directory.path}: the write lock expired, so nothing was stored; try again")

    def _is_valid(self) -> bool:
        return time.time() - self._renewed_at < LEASE_SECONDS / 2

    def _acquire(self) -> None:
        deadline, max_backoff = time.monotonic() + LOCK_TIMEOUT_SECONDS, 0.05
        while time.monotonic() < deadline:
            self._renewed_at = time.time()
            self._directory.write(self._name, b"lease")
            files = self._directory.list_files()
            mtimes = {info.base_name: info.mtime_ns / 1e9 for info in files if info.base_name.endswith(_LEASE_SUFFIX)}
            server_time = mtimes.pop(self._name, None)  # the server's clock, so the writers' clocks may differ
            if server_time is not None and all(server_time - mtime > LEASE_SECONDS for mtime in mtimes.values()):
                for expired_name in mtimes:
                    self._directory.delete(expired_name, missing_ok=True)
                return
            self._directory.delete(self._name, missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, max_backoff))
            max_backoff = min(2 * max_backoff, 2.0)
        raise Timeout(self._directory.path)

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / 10) and self._is_valid():
            started_at = time.time()
            with contextlib.suppress(OSError):
                self._directory.write(self._name, b"lease")
                if self._is_valid():  # after a gap another writer may have held the lock
                    self._renewed_at = started_at
