"""`gevlm serve`."""

import contextlib
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import tyro

from gevlm.cli.common import parse_arguments
from gevlm.progress import log_message
from serve_app.config import ServeConfig


@dataclass(frozen=True, kw_only=True)
class ServeArguments(ServeConfig):
    """Serve a model over HTTP, with a viewer, until Ctrl-C."""

    model: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A model directory such as RUN/model, or `builtin`."""
    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address requires an API key or --no-key."""
    port: int = 8000
    """The port to listen on. 0 selects a free port."""


def main(arguments: Sequence[str], program: str) -> None:
    config = parse_arguments(ServeArguments, arguments, program)
    standard_output = sys.stdout  # the Ray session redirects sys.stdout
    from serve_app.run import serving

    with serving(config, config.host, config.port) as url, contextlib.suppress(KeyboardInterrupt):
        log_message(f"The viewer is at {url}/ and the API's docs at {url}/docs. Ctrl-C stops the server")
        print(url, file=standard_output, flush=True)
        threading.Event().wait()
