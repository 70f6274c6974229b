"""The error for a command that needs a package of the `full` extra."""

import contextlib
from collections.abc import Iterator

from gevlm.errors import GevlmError

# The top-level modules of the extra in pyproject.toml, and starlette, which comes with fastapi.
FULL_EXTRA_MODULES = frozenset(
    {
        "deepspeed",
        "fastapi",
        "fastapi_offline",
        "httpx2",
        "jinja2",
        "openai",
        "peft",
        "pycocoevalcap",
        "ray",
        "sentencepiece",
        "starlette",
        "tensorboardX",
        "uvicorn",
    }
)


@contextlib.contextmanager
def report_missing_extra() -> Iterator[None]:
    """Convert the failed import of one of `FULL_EXTRA_MODULES` to a `GevlmError` with the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in FULL_EXTRA_MODULES:
            raise
        raise GevlmError(
            f"this command needs {error.name}, which is not installed",
            hint="run `pip install '.[full]'` in gevlm's checkout",
        ) from None
