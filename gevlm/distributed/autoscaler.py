"""The state of Ray's autoscaler, parsed from `ray status`, the only public interface to both of its versions."""

import re
import subprocess
from dataclasses import dataclass

from gevlm.distributed.ray_compat import get_cli_command

_STATUS_TIMEOUT_SECONDS = 120


@dataclass(frozen=True, kw_only=True)
class AutoscalerStatus:
    is_enabled: bool  # False if nodes can only be added manually
    is_launching: bool
    launch_failures: frozenset[str]  # report lines with the node type, the cause and the time of the last attempt


def get_autoscaler_status() -> AutoscalerStatus | None:
    """Return the connected cluster's status, or None if its monitor has not reported one."""
    import ray

    command = [*get_cli_command(), "status", "--address", ray.get_runtime_context().gcs_address]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_STATUS_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return None
    return parse_autoscaler_status(result.stdout)


def parse_autoscaler_status(report: str) -> AutoscalerStatus | None:
    sections = dict(re.findall(r"(?m)^(Active|Idle|Pending|Recent failures):\n((?: .*\n)*)", report))
    if "Pending" not in sections:
        return None
    entries = {name: re.findall(r"(?m)^ ([^(\n].*)", text) for name, text in sections.items()}  # skips "(no ...)"
    node_types = entries.get("Active", []) + entries.get("Idle", [])
    # Without an autoscaling config, Ray names each node's type after the node's id.
    is_static = bool(node_types) and all(re.fullmatch(r"\d+ node_[0-9a-f]+", line) for line in node_types)
    # The report also lists idle nodes that were terminated as failures.
    launch_failures = frozenset(line for line in entries.get("Recent failures", []) if "NodeTerminated" not in line)
    return AutoscalerStatus(
        is_enabled=not is_static, is_launching=bool(entries["Pending"]), launch_failures=launch_failures
    )
