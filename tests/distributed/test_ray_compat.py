"""Pin the private Ray symbols that gevlm uses, so that a Ray upgrade that changes one fails here."""

import inspect
import os
import pydoc
import sys
from pathlib import Path

import psutil
import pytest
import ray
import yaml
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader
from ray.scripts import scripts

from gevlm.distributed import ray_compat
from gevlm.distributed.session import open_ray_session
from tests.support.helpers import REPOSITORY_ROOT, run_process


@pytest.mark.skipif(sys.platform != "linux", reason="only Ray's Linux wheel includes jemalloc")
def test_jemalloc_path_is_a_file():
    assert Path(ray_compat.get_jemalloc_path()).is_file()


def test_cli_command_runs_ray_status():
    assert "--address" in run_process(*ray_compat.get_cli_command(), "status", "--help").stdout


def test_multi_node_cli_overrides_cluster_setting_for_cli_module_only(monkeypatch):
    for module in (scripts, services):
        assert "if not ray_constants.ENABLE_RAY_CLUSTER:" in inspect.getsource(module)
    settings = []
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr(scripts, "ray_constants", scripts.ray_constants)  # restored after the test
    monkeypatch.setattr(scripts, "main", lambda: settings.append(scripts.ray_constants.ENABLE_RAY_CLUSTER))
    ray_compat.run_multi_node_loopback_cli()
    assert (settings, ray_constants.ENABLE_RAY_CLUSTER) == ([True], False)


def test_node_provider_of_local_autoscaling_config_exists():
    config = yaml.safe_load((REPOSITORY_ROOT / "cluster/local-autoscaling.yaml").read_text())
    assert inspect.isclass(pydoc.locate(config["provider"]["module"]))


def test_local_session_applies_private_settings_although_ray_was_already_imported(monkeypatch):
    """Ray fails to start with an unknown `_system_config` key. The session also tests the two state accessors."""

    @ray.remote(num_cpus=0)
    class PidReporter:
        def get_pid(self):
            return os.getpid()

    token_loader = AuthenticationTokenLoader.instance()
    monkeypatch.setenv("RAY_AUTH_TOKEN", "token-of-an-earlier-session")
    token_loader.reset_cache()
    token_loader.get_token_for_http_header()  # caches that token
    with open_ray_session():
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert list(token_loader.get_token_for_http_header().values()) == [f"Bearer {os.environ['RAY_AUTH_TOKEN']}"]
        assert (ray_compat.get_session_directory() / "logs/raylet.out").is_file()
        commands = " ".join(" ".join(process.cmdline()) for process in psutil.Process().children())
        assert "raylet" in commands
        assert "log_monitor" not in commands
        actor = PidReporter.options(name="reporter").remote()
        expected_pid = ray.get(actor.get_pid.remote())
        assert ray_compat.get_actor_pids()["reporter"] == expected_pid
