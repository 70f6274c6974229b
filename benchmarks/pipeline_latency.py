"""Wall time of generate, import, annotate, evaluate and train through Python, the CLI and a Ray job."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from benchmarks.timing import GEVLM_COMMAND, measure_command_seconds, measure_seconds
from gevlm.cli.main import main
from gevlm.distributed.session import open_ray_session
from gevlm.errors import GevlmError
from gevlm.models.builtin_location import resolve_model_location
from gevlm.progress import log_message
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.store import Store
from tests.support.ray_head import RayHead, start_ray_head

_JOB_DIRECTORY = Path(__file__).parents[1] / "jobs"
_ROOM_COUNTS = {"small": 10, "large": 300}
_ANNOTATION_LIMITS = {"small": 24, "large": 500}
StepTimer = Callable[..., float | None]  # CLI arguments -> seconds, or None if the interface lacks that step


def benchmark_pipeline_latency(model: str) -> dict[str, Any]:
    """Measure seconds per step on 10 and 300 generated rooms. Training runs 2 steps, so it measures start-up.

    Args:
        model: The model to evaluate.
    """
    with tempfile.TemporaryDirectory() as work_directory:
        measure_steps = partial(_measure_steps, resolve_model_location(model), Path(work_directory))
        result = {"command": measure_steps("command", partial(measure_command_seconds, *GEVLM_COMMAND))}
        with open_ray_session():  # one Ray session for all the Python calls
            result["python"] = measure_steps("python", _time_python_call)
        with start_ray_head(Path(work_directory, "head.log")) as head:
            result["job"] = measure_steps("job", partial(_time_ray_job, head))
    return {"benchmark": "building", "rooms": _ROOM_COUNTS, **result}


def _measure_steps(
    model: str, work_directory: Path, name: str, time_step: StepTimer
) -> dict[str, dict[str, float | None]]:
    seconds = {
        size: {step[0]: time_step(*step) for step in _iterate_steps(model, work_directory / f"{name}-{size}", size)}
        for size in _ROOM_COUNTS
    }
    log_message(f"{name}: {seconds}")
    return seconds


def _iterate_steps(model: str, directory: Path, size: str) -> Iterator[list[str]]:
    store, table = str(directory / "store"), directory / "objects.csv"
    yield ["generate", "--store", store, "--rooms", str(_ROOM_COUNTS[size])]
    rows = [
        row | {"scene_id": name}
        for name, scene in Store(store).read_scenes().items()
        for row in convert_scene_to_rows(scene)
    ]
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), table)
    yield ["import", "objects", str(table), "--store", store, "--set", "copy"]
    yield ["annotate", "--store", store, "--limit", str(_ANNOTATION_LIMITS[size])]
    yield ["evaluate", model, "--store", store, "--dataset", "generated/val", "--out", str(directory / "scores")]
    if size == "large":  # `benchmarks train` measures throughput
        yield ["train", "--store", store, "--out", str(directory / "run"), "--steps", "2"]


def _time_python_call(*arguments: str) -> float:
    """Call the CLI in-process; it only parses `arguments` and calls the public Python function."""

    def call() -> None:
        with contextlib.redirect_stdout(sys.stderr):
            if main(arguments):
                raise GevlmError(f"gevlm {' '.join(arguments)} failed")

    return measure_seconds(call)


def _time_ray_job(head: RayHead, step: str, *arguments: str) -> float | None:
    if (script := _JOB_DIRECTORY / f"{step}.py").exists():
        return measure_command_seconds(
            *head.submit_command, "--", "python", script, *arguments, environment=head.environment
        )
    _time_python_call(step, *arguments)
    return None
