"""Validate that every node of a cluster can access a directory. Requires a Ray session."""

import contextlib
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gevlm.captures.capture import Capture
from gevlm.distributed.resources import acquire_node_pool, get_results_with_timeout
from gevlm.distributed.session import is_local_session
from gevlm.errors import InputError, Option
from gevlm.io.filesystem import Directory
from gevlm.models.builtin_location import is_builtin_model
from gevlm.models.model_files import METADATA_FILE
from gevlm.readers.scannet.mesh import MESH_SUFFIX


def run_on_all_nodes[Result](function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
    """Call `function` on every live node, and return the results by node name. Omit nodes whose task fails."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task = ray.remote(num_cpus=0, max_retries=0)(function)
    references = {}
    for node in ray.nodes():
        if node["Alive"]:
            node_name = f"{node['NodeManagerHostname']} ({node['NodeID'][:8]})"
            strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            references[node_name] = task.options(scheduling_strategy=strategy).remote(*arguments)
    results = {}
    for node_name, reference in references.items():
        with contextlib.suppress(ray.exceptions.RayError):
            (results[node_name],) = get_results_with_timeout([reference], f"node {node_name}")
    return results


def validate_shared_directory(directory: Directory, description: str | Option, file_name: str | None = None) -> None:
    """Raise `InputError` unless every live node finds a file in `directory`.

    If no worker node is alive, wait for one. A job that requires a specific node type must acquire it first.

    Args:
        directory: The directory to validate.
        description: How the error message refers to `directory`.
        file_name: The file to look for. By default, a temporary probe file is written.
    """
    if is_local_session():
        return
    acquire_node_pool(allow_gpus=False)
    probe_name = file_name or f".{uuid.uuid4().hex}.probe"
    if not file_name:
        directory.write(probe_name, b"")
    try:
        errors_by_node = run_on_all_nodes(_describe_access_error, directory, probe_name)
    finally:
        if not file_name:
            directory.delete(probe_name)
    for node_name, error in errors_by_node.items():
        if error:
            raise InputError([description, f": node {node_name} {error}"])


def validate_shared_model(location: str, description: str, file_name: str = METADATA_FILE) -> None:
    """Validate that every node finds the model or backbone at `location`. Each node assembles the built-in model."""
    if not is_builtin_model(location):
        validate_shared_directory(Directory.from_location(location), description, file_name)


def validate_shared_sources(captures: Sequence[Capture], *other_paths: Path | None) -> None:
    """Validate that every node finds `other_paths`, and the first mesh and first recording of `captures`."""
    acquire_node_pool(allow_gpus=False)  # even with no paths, or Ray Data could wait indefinitely for a CPU
    mesh_paths = (capture.scan.get_file_path(MESH_SUFFIX) for capture in captures if capture.scan)
    mesh_path = next((path for path in mesh_paths if path.is_file()), None)
    recording_path = next((capture.recording for capture in captures if capture.recording), None)
    for path in filter(None, (mesh_path, recording_path, *other_paths)):
        validate_shared_directory(Directory.from_location(path.parent), str(path), file_name=path.name)


def _describe_access_error(directory: Directory, file_name: str) -> str | None:
    try:
        if directory.contains(file_name):
            return None
    except OSError as error:
        return f"cannot access this path ({error})"
    return "cannot find this path; use an s3:// URI, or a filesystem that all nodes mount"
