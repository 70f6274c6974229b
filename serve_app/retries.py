"""Retries for calls to actors that may be restarting or overloaded."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from serve_app.errors import OVERLOADED_MESSAGE, HttpError
from serve_app.limits import REQUEST_TIMEOUT_SECONDS

_MAX_ATTEMPTS = 3  # low, because the request itself may be what crashes the actor
_BACKOFF_STEP_SECONDS = 0.2


async def call_with_retries(
    call: Callable[[], Awaitable[Any]], timeout_seconds: float = REQUEST_TIMEOUT_SECONDS
) -> Any:
    """Await the idempotent `call`, retrying if its actor dies. If it returns an exception, raise that exception.

    Raises:
        HttpError: With status 503, on backpressure, on timeout, or if every attempt fails.
    """
    try:
        async with asyncio.timeout(timeout_seconds):
            for attempt in range(_MAX_ATTEMPTS):
                try:
                    result = await call()
                except RayActorError:
                    await asyncio.sleep(_BACKOFF_STEP_SECONDS * attempt)
                    continue
                if isinstance(result, Exception):
                    raise result
                return result
    except BackPressureError:
        raise HttpError(503, OVERLOADED_MESSAGE) from None
    except TimeoutError, DeploymentUnavailableError:
        pass
    raise HttpError(503, "no replica responded; retry later")
