"""How the cost of an import and a lookup grows with a store, and the memory that the largest table needs."""

import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.memory import get_peak_rss_bytes
from gevlm import ingest
from gevlm.errors import GevlmError, InputError
from gevlm.io.text_files import MAX_FILE_BYTES
from gevlm.store import Store

_OFFICE_CSV = Path(__file__).parents[1] / "examples/office.csv"
_SAMPLE_COUNT = 9  # each timing is the median of this many operations


def benchmark_store(import_count: int = 1000, size_limit: bool = True) -> dict[str, Any]:
    """Measure CPU milliseconds for the 10th and the last of many small imports, and a table at the size limit.

    Args:
        import_count: How many rooms to import, each from its own file.
        size_limit: Also import a CSV just under the size limit, and one just over.
    """
    if import_count < 10 + _SAMPLE_COUNT:
        raise GevlmError(f"--import-count must be at least {10 + _SAMPLE_COUNT}, not {import_count}")
    with tempfile.TemporaryDirectory() as work_directory:
        result = _measure_growth(Path(work_directory), import_count)
        if size_limit:
            result["size_limit"] = _measure_size_limit(Path(work_directory))
    return {"benchmark": "store", **result}


def _measure_growth(work_directory: Path, import_count: int) -> dict[str, Any]:
    location, import_ms, timings = work_directory / "store", [], {}
    for count in range(1, import_count + 1):
        (path := work_directory / f"room-{count}.csv").write_bytes(_OFFICE_CSV.read_bytes())
        import_ms.append(_measure_cpu_ms(partial(ingest.import_objects, path, location)))
        if count in (10, import_count):
            scene_ids = [f"room-{1 + index * count // _SAMPLE_COUNT}" for index in range(_SAMPLE_COUNT)]
            timings[count] = {
                "import": statistics.median(import_ms[-_SAMPLE_COUNT:]),
                "lookup": statistics.median(_measure_lookup_ms(location, scene_id) for scene_id in scene_ids),
                "lookup_in_new_process": statistics.median(
                    _call_in_new_process(_measure_lookup_ms, location, scene_id) for scene_id in scene_ids[::4]
                ),
            }
    ratios = {name: round(timings[import_count][name] / first_ms, 2) for name, first_ms in timings[10].items()}
    return {"cpu_ms_by_import_count": timings, "ratios": ratios}


def _measure_size_limit(work_directory: Path) -> dict[str, Any]:
    path, (header, *rows) = work_directory / "large.csv", _OFFICE_CSV.read_bytes().splitlines()
    with path.open("wb") as file:
        file.write(b"scene_id," + header + b"\n")
        for scene_index in itertools.count():
            block = b"".join(b"%d,%s\n" % (scene_index, row) for row in rows)
            if file.tell() + len(block) > MAX_FILE_BYTES:
                break
            file.write(block)
    under_limit = _call_in_new_process(_measure_import, path, work_directory / "under")
    with path.open("ab") as file:
        file.write(block)
    over_limit = _call_in_new_process(_measure_import, path, work_directory / "over")
    return {"limit_mib": MAX_FILE_BYTES / 2**20, "under": under_limit, "over": over_limit}


def _measure_import(path: Path, location: Path) -> dict[str, Any]:
    start = time.process_time()
    try:
        outcome = {"stored": ingest.import_objects(path, location).summary}
    except InputError as error:
        outcome = {"refused": str(error).removeprefix(f"{path}: ")}
    return outcome | {
        "cpu_seconds": round(time.process_time() - start, 3),
        "peak_gb": round(get_peak_rss_bytes() / 1e9, 2),
    }


def _measure_lookup_ms(location: Path, scene_id: str) -> float:
    """Includes opening the store, so nothing is cached."""
    return _measure_cpu_ms(lambda: Store(location).scene(scene_id))


def _measure_cpu_ms(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return round(1000 * (time.process_time() - start), 2)


def _call_in_new_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
