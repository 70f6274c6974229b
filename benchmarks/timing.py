"""Wall time of a call or a subprocess."""

import subprocess
import sys
import time
from collections.abc import Callable

from gevlm.errors import GevlmError

GEVLM_COMMAND = (sys.executable, "-m", "gevlm")


def measure_seconds(call: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    call()
    return round(time.perf_counter() - start_time, 2)


def measure_command_seconds(*command: object, environment: dict[str, str] | None = None) -> float:
    def run_command() -> None:
        process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
        if process.returncode:
            raise GevlmError(f"{' '.join(process.args)} failed: {process.stdout[-500:]}{process.stderr[-500:]}")

    return measure_seconds(run_command)
