"""Connect to a Ray cluster, or start a local session: a temporary single-node cluster on loopback."""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from gevlm.distributed.ray_compat import get_jemalloc_path, init_loopback_ray
from gevlm.errors import GevlmError, InputError, Option
from gevlm.io.filesystem import Directory

OBJECT_STORE_BYTES = 500_000_000
_LOCAL_SESSION_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes 127.0.0.1 the node's address, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy process starves the workers
    # These reduce the background load. A local session has no dashboard for process statistics, and is not preempted.
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_SESSION_ID_VARIABLE = "GEVLM_PRIVATE_RAY"  # inherited by every process of a local session
# Reuse freed pages for allocations of any size for 60 seconds. Retaining them indefinitely would leak memory.
_JEMALLOC_OPTIONS = "oversize_threshold:0,lg_extent_max_active_fit:63,dirty_decay_ms:60000,thp:always"


def count_physical_cores() -> int:
    """Return the number of physical cores, limited by this process's CPU affinity."""
    logical_count = psutil.cpu_count() or 1
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical_count
    return min(affinity_count, psutil.cpu_count(logical=False) or logical_count)


def get_jemalloc_environment() -> dict[str, str]:
    """Return the environment variables that preload jemalloc, for a worker that allocates tensors repeatedly.

    With glibc's allocator, each large allocation causes page faults, and aligned allocations fragment the heap.
    """
    library_path = get_jemalloc_path()
    if library_path is None or "LD_PRELOAD" in os.environ:
        return {}
    return {"LD_PRELOAD": library_path, "MALLOC_CONF": _JEMALLOC_OPTIONS}


def is_local_session() -> bool:
    """Return whether this process belongs to a cluster that `open_ray_session` started."""
    return _SESSION_ID_VARIABLE in os.environ


def is_on_cluster() -> bool:
    """Return whether `open_ray_session` would use an external cluster."""
    return (bool(os.environ.get("RAY_ADDRESS")) or _is_ray_initialized()) and not is_local_session()


def validate_persistent_path(directory: Directory, description: str | Option) -> None:
    """Raise `InputError`, naming `description`, if Ray deletes `directory` when the job ends."""
    if "/runtime_resources/working_dir_files/" in directory.path:
        raise InputError(
            [description, " is inside the job's uploaded working directory, which Ray deletes"],
            hint="use an absolute path",
        )


@contextlib.contextmanager
def open_ray_session(environment: Mapping[str, str] | None = None) -> Iterator[None]:
    """Reuse the current Ray connection, else connect to RAY_ADDRESS, else start a local session.

    `ray job submit` sets RAY_ADDRESS. `environment` applies only to the processes of a local session.
    """
    if _is_ray_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    session = _connect_to_cluster(address) if address else _start_local_session(environment or {})
    with contextlib.redirect_stdout(sys.stderr), session:  # Ray prints warnings to stdout, which is for results
        yield


@contextlib.contextmanager
def propagate_keyboard_interrupt() -> Iterator[None]:
    """Convert Ray Train's `sys.exit(0)` on Ctrl-C to `KeyboardInterrupt`, and restore the SIGINT handler."""
    with _restore_signal_handler(signal.SIGINT):
        try:
            yield
        except SystemExit:
            raise KeyboardInterrupt from None


def _is_ray_initialized() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextlib.contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError as error:
        raise GevlmError(f"cannot connect to a Ray cluster at RAY_ADDRESS={address} ({error})") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _start_local_session(environment: Mapping[str, str]) -> Iterator[None]:
    session_id = secrets.token_hex(8)
    session_variables = {_SESSION_ID_VARIABLE: session_id, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        tempfile.TemporaryDirectory(prefix="gevlm-") as temporary_home,
        _override_environment({**_LOCAL_SESSION_ENVIRONMENT, **environment, **session_variables}),
        _restore_signal_handler(signal.SIGTERM),
    ):
        import ray

        # Ray queries cloud metadata endpoints unless this file exists in its home directory.
        Path(temporary_home, "ray_bootstrap_config.yaml").write_text("{}")
        user_home = str(Path.home())
        try:
            with _override_environment({"HOME": temporary_home, "PYTHONUSERBASE": site.getuserbase()}):
                init_loopback_ray(
                    # With a lower limit, Ray Train's auxiliary actors trigger a "too many workers" warning.
                    max_startup_concurrency=max(8, count_physical_cores()),
                    num_cpus=2 * count_physical_cores(),  # Ray Data stalls if training workers reserve every CPU
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    runtime_env={"env_vars": {"HOME": user_home}},
                )
            with _override_signal_handler(signal.SIGTERM, signal.default_int_handler):  # replaces Ray's handler
                yield
        finally:
            with _override_signal_handler(signal.SIGINT, signal.SIG_IGN):  # a second Ctrl-C must not abort cleanup
                ray.shutdown()
                _kill_session_processes(session_id)


def _kill_session_processes(session_id: str) -> None:
    """Kill the workers and agents that outlive `ray.shutdown`. They are not children of this process.

    A resource tracker that `multiprocessing` started during the session is kept. It exits with its parent.
    """
    processes = [
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get(_SESSION_ID_VARIABLE) == session_id
        and process.pid != os.getpid()
        and "multiprocessing.resource_tracker" not in " ".join(process.info["cmdline"] or ())
    ]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=2)


@contextlib.contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _override_signal_handler(signal_number: signal.Signals, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only the main thread can set handlers
        yield
        return
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)


def _restore_signal_handler(signal_number: signal.Signals) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that reinstalls the current handler of `signal_number` on exit."""
    return _override_signal_handler(signal_number, signal.getsignal(signal_number))
