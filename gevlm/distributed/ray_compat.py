"""Every use of a private Ray API outside the server. tests/distributed/test_ray_compat.py pins each symbol.

Ray is imported inside the functions, because importing it delays commands that do not need it.
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def get_jemalloc_path() -> str | None:
    """Return the path of the jemalloc library in Ray's wheel, or None on a platform that has none."""
    from ray._private.services import JEMALLOC_SO

    return JEMALLOC_SO


def init_loopback_ray(*, max_startup_concurrency: int, **init_options: Any) -> None:
    """Start a single-node Ray cluster on 127.0.0.1, configured by the current environment variables.

    Args:
        max_startup_concurrency: The number of worker processes that may start simultaneously.
        init_options: Public keyword arguments of `ray.init`.
    """
    import ray

    # Ray caches these settings at import or at the previous `ray.init`, which had another authentication token.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray._raylet.Config.initialize("")  # type: ignore[attr-defined]
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
    ray.init(
        "local",
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _system_config={"worker_maximum_startup_concurrency": max_startup_concurrency},
        **init_options,
    )
    # The log monitor polls every log file, only to forward lines to a driver that has `log_to_driver` set.
    ray._private.worker.global_worker.node.kill_log_monitor()


def get_cli_command() -> list[str]:
    """Return the command line of this interpreter's `ray` CLI, whose script may not be on PATH."""
    return [sys.executable, "-m", "ray.scripts.scripts"]


def run_multi_node_loopback_cli() -> None:
    """Run the `ray` CLI so that `ray start --address` can add a second node on loopback.

    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 both binds Ray to loopback and makes the CLI refuse to join a cluster. This
    overrides the setting for the CLI module only.
    """
    from ray.scripts import scripts

    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})  # type: ignore[assignment]
    scripts.main()


def get_session_directory() -> Path:
    """Return the directory that contains the logs and sockets of the connected node."""
    from ray._private.worker import global_worker

    return Path(global_worker.node.get_session_dir_path())


def count_actor_restarts() -> int:
    """Return how many times Ray has restarted the calling actor. The public API only says whether it has."""
    import ray
    from ray._private.state import actors

    return actors(actor_id=ray.get_runtime_context().get_actor_id())["NumRestarts"]


def get_actor_pids() -> dict[str, int]:
    """Return the process id of each live named actor, by name. The public state API requires the dashboard."""
    from ray._private.state import actors

    return {actor["Name"]: actor["Pid"] for actor in actors().values() if actor["State"] == "ALIVE" and actor["Name"]}
