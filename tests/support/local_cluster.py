"""Start a multi-node Ray cluster on loopback with cluster/local.sh, and control it through its dashboard's API."""

import contextlib
import csv
import io
import os
import secrets
import shutil
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil
import pytest

from gevlm.io.filesystem import Directory
from tests.support.helpers import REPOSITORY_ROOT, wait_until
from tests.support.ray_head import BIN_DIRECTORY, find_free_port, kill_process_tree

TRAINING_STEPS, CHECKPOINT_INTERVAL = 24, 4
_CLUSTER_ID_VARIABLE = "TEST_CLUSTER_ID"  # inherited by every process of a cluster


@dataclass(frozen=True, kw_only=True)
class LocalCluster:
    directory: Path
    token: str
    dashboard_url: str
    process: subprocess.Popen

    def call_api(self, method, path, **options):
        url, headers = self.dashboard_url + path, {"Authorization": f"Bearer {self.token}"}
        return httpx2.request(method, url, headers=headers, timeout=60, **options).raise_for_status()

    def submit_entrypoint(self, entrypoint):
        return self.call_api("POST", "/api/jobs/", json={"entrypoint": entrypoint}).json()["submission_id"]

    def submit_job(self, script_name, *arguments):
        """Submit jobs/`script_name`.py, and return the job's id. A shell splits `arguments` at spaces."""
        script = REPOSITORY_ROOT / f"jobs/{script_name}.py"
        return self.submit_entrypoint(" ".join(map(str, ["python", script, *arguments])))

    def run_job(self, script_name, *arguments, expected_status="SUCCEEDED"):
        return self.wait_for_job(self.submit_job(script_name, *arguments), expected_status)

    def get_job_log(self, job_id):
        return self.call_api("GET", f"/api/jobs/{job_id}/logs").json()["logs"]

    def get_job_status(self, job_id):
        return self.call_api("GET", f"/api/jobs/{job_id}").json()["status"]

    def is_job_active(self, job_id):
        return self.get_job_status(job_id) in ("PENDING", "RUNNING")

    def wait_for_job(self, job_id, expected_status="SUCCEEDED"):
        """Assert that the job ends with `expected_status`, and return its log."""
        wait_until(lambda: not self.is_job_active(job_id), 900, poll_interval=1)
        assert self.get_job_status(job_id) == expected_status, self.get_job_log(job_id)
        return self.get_job_log(job_id)

    def wait_during_job(self, job_id, condition):
        """Wait for `condition`, and fail immediately if the job ends first."""
        wait_until(lambda: condition() or not self.is_job_active(job_id), 600, poll_interval=0.5)
        assert self.is_job_active(job_id), self.get_job_log(job_id)

    @contextlib.contextmanager
    def run_serve_job(self, *arguments, port):
        """Yield the URL of a running server. On exit, stop its job and wait for its replicas to exit."""
        job_id, url = self.submit_job("serve", *arguments, "--port", port), f"http://127.0.0.1:{port}"
        try:
            self.wait_during_job(job_id, lambda: url in self.get_job_log(job_id))
            yield url
        finally:
            self.call_api("POST", f"/api/jobs/{job_id}/stop")
        self.wait_for_job(job_id, "STOPPED")
        wait_until(lambda: not self.find_processes("ServeReplica"))

    def list_nodes(self):
        return self.call_api("GET", "/api/v0/nodes").json()["data"]["result"]["result"]

    def list_live_nodes(self):
        return [node for node in self.list_nodes() if node["state"] == "ALIVE"]

    def list_listening_addresses(self):
        """Return (IP address, process name) for each TCP listener of this cluster."""
        processes, listeners = {process.pid: process for process in self.find_processes("")}, set()
        for connection in psutil.net_connections("tcp"):
            if connection.status == "LISTEN" and connection.pid in processes:
                with contextlib.suppress(psutil.Error):
                    listeners.add((connection.laddr.ip.removeprefix("::ffff:"), processes[connection.pid].name()))
        return listeners

    def find_processes(self, substring):
        """Return this cluster's processes whose command line contains `substring`."""
        matches = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if substring in " ".join(process.cmdline()):
                    matches.append(process)
        return matches


@contextlib.contextmanager
def start_local_cluster(directory, node_count, isolate_nodes=False, **variables):
    """Yield a `LocalCluster`, and assert on exit that SIGTERM stops all of its processes.

    Args:
        directory: For the cluster's log and files.
        node_count: The number of worker nodes, or "auto".
        isolate_nodes: Mount a different directory at `directory`/private on each node. It contains the node's working,
            temporary, home and cache directories.
        variables: Additional environment variables.
    """
    dashboard_port, cluster_id, token = find_free_port(), uuid.uuid4().hex, secrets.token_hex(32)
    environment = os.environ | {
        "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        "PORT": str(find_free_port()),
        "RAY_AUTH_TOKEN": token,
        "RAY_metrics_report_interval_ms": "3000",
        "XDG_CACHE_HOME": str(directory / "private/cache"),
        _CLUSTER_ID_VARIABLE: cluster_id,
        **variables,
    }
    if isolate_nodes:
        if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
            pytest.skip("mount namespaces are not available")
        environment["WRAP"] = str(REPOSITORY_ROOT / "tests/cluster/isolate_node.sh")
        environment["CLUSTER_DIRECTORY"] = str(directory)
    (directory / "private").mkdir()
    log_path = directory / "log"
    with log_path.open("w") as log_file:
        command = [REPOSITORY_ROOT / "cluster/local.sh", str(node_count), f"--dashboard-port={dashboard_port}"]
        process = subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file)

    def has_started():
        assert process.poll() is None, log_path.read_text()
        return "The cluster is up" in log_path.read_text()

    def find_remaining_processes():
        candidates = psutil.process_iter(["environ"])
        return [item for item in candidates if (item.info["environ"] or {}).get(_CLUSTER_ID_VARIABLE) == cluster_id]

    try:
        wait_until(has_started, 300)
        dashboard_url = f"http://127.0.0.1:{dashboard_port}"
        yield LocalCluster(directory=directory, token=token, dashboard_url=dashboard_url, process=process)
        process.terminate()
        wait_until(lambda: not find_remaining_processes(), 60)
    finally:
        kill_process_tree(process)
        for remaining_process in find_remaining_processes():
            remaining_process.kill()


def list_names(location):
    return Directory.from_location(location).list_names()


def read_run_losses(run_uri):
    history = Directory.from_location(run_uri).read("history.csv").decode()
    return [float(row["loss"]) for row in csv.DictReader(io.StringIO(history))]
