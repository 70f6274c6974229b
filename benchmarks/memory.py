"""The memory of this process, and of its descendants."""

from pathlib import Path

import psutil


def get_peak_rss_bytes() -> int:
    """Return this process's peak RSS. `ru_maxrss` is inherited across exec on Linux, so read `VmHWM`."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure_descendant_pss_bytes() -> int:
    """Return the summed PSS of this process's descendants, in which shared pages count once."""
    return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
