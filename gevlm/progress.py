"""Log messages and progress on stderr."""

import math
import sys
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_INTERVAL_SECONDS = 20


def format_duration(seconds: float) -> str:
    """Format `seconds` as H:MM:SS. A negative duration is formatted as zero."""
    minutes, seconds = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


def log_message(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class ProgressLine:
    """A context manager that shows a status text.

    On a terminal the text is redrawn in place, below any log messages. Otherwise it is logged as a plain line at the
    first update, then at most every `LOG_INTERVAL_SECONDS`, and on exit.
    """

    def __init__(self) -> None:
        self._display: Progress | None = None
        self._last_log_time = -math.inf
        self._pending_text = ""

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._display = _start_display()
        return self

    def update(self, text: str) -> None:
        if self._display is not None:
            self._display.update(self._display.task_ids[0], description=text, visible=True)
        elif time.monotonic() - self._last_log_time >= LOG_INTERVAL_SECONDS:
            log_message(text)
            self._last_log_time, self._pending_text = time.monotonic(), ""
        else:
            self._pending_text = text

    def __exit__(self, *exception_info: object) -> None:
        if self._display is not None:
            self._display.stop()
        elif self._pending_text:
            log_message(self._pending_text)


def _start_display() -> Progress | None:
    """Start a live display with one hidden task, or return None if the terminal cannot redraw a line."""
    from rich.console import Console  # imported lazily, since every command imports this module
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    if not console.is_interactive:
        return None
    display = Progress(
        TextColumn("{task.description}", markup=False), console=console, refresh_per_second=4, redirect_stdout=False
    )
    display.add_task("", visible=False)
    display.start()
    return display
