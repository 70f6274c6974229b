"""Start the Ray head node of `make head`, with random ports and a random token, as a target for job submission."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from gevlm.errors import GevlmError

BIN_DIRECTORY = Path(sys.executable).parent
_HEAD_SCRIPT = Path(__file__).parents[2] / "cluster/head.sh"


class RayHead(NamedTuple):
    submit_command: list[str]  # `ray job submit --address URL`
    environment: dict[str, str]

    @property
    def dashboard_url(self) -> str:
        return self.submit_command[-1]


@contextlib.contextmanager
def start_ray_head(log_path: Path, *ray_start_options: str, **variables: str) -> Iterator[RayHead]:
    """Yield a running head node, with `variables` added to its environment. Kill its processes on exit."""
    dashboard_port, environment = find_free_port(), os.environ | variables
    environment |= {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    command = [str(_HEAD_SCRIPT), f"--port={find_free_port()}", f"--dashboard-port={dashboard_port}"]
    with log_path.open("w") as log_file:
        process = subprocess.Popen([*command, *ray_start_options], env=environment, stdout=log_file, stderr=log_file)
    try:
        while "Ray runtime started" not in log_path.read_text():
            if process.poll() is not None:
                raise GevlmError(f"the Ray head did not start: {log_path.read_text()}")
            time.sleep(0.5)
        submit_command = [
            str(BIN_DIRECTORY / "ray"),
            "job",
            "submit",
            "--address",
            f"http://127.0.0.1:{dashboard_port}",
        ]
        yield RayHead(submit_command=submit_command, environment=environment)
    finally:
        kill_process_tree(process)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def kill_process_tree(child: subprocess.Popen) -> None:
    """Kill `child` and its descendants, and reap `child`."""
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(child.pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    child.wait()
