"""A process for the ingress's CPU-bound parsing and rendering. A thread would contend for the event loop's GIL."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gevlm.errors import InputError
from serve_app.errors import HttpError
from serve_app.limiter import ConcurrencyLimiter
from serve_app.limits import MAX_QUEUED_LARGE_BODIES, MAX_QUEUED_REQUESTS
from serve_app.retries import call_with_retries

MAX_INLINE_BYTES = 32_000  # JSON up to this size, about 100 objects, is parsed on the event loop
LARGE_BODY_BYTES = 500_000


class _CodecActor:
    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return client errors instead of raising them, because Ray logs every raised exception."""
        try:
            return function(*arguments)
        except (InputError, HttpError) as error:
            return error


class CodecWorker:
    """Large bodies, small bodies and responses have one thread and one queue each."""

    def __init__(self) -> None:
        self._large_body_limiter = ConcurrencyLimiter(1, MAX_QUEUED_LARGE_BODIES)
        self._small_body_limiter = ConcurrencyLimiter(1, MAX_QUEUED_REQUESTS)
        self._response_limiter = ConcurrencyLimiter(1, MAX_QUEUED_REQUESTS)
        strategy = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "max_concurrency": 3, "max_restarts": -1, "max_task_retries": 1}
        self._actor: Any = ray.remote(_CodecActor).options(scheduling_strategy=strategy, **options).remote()

    async def parse_body[Parsed](self, parse: Callable[..., Parsed], body: bytes, *arguments: Any) -> Parsed:
        limiter = self._large_body_limiter if len(body) > LARGE_BODY_BYTES else self._small_body_limiter
        return await self._call_function(limiter, parse, body, *arguments)

    async def render_response(self, render: Callable[..., bytes], *arguments: Any) -> bytes:
        return await self._call_function(self._response_limiter, render, *arguments)

    async def _call_function(self, limiter: ConcurrencyLimiter, function: Callable[..., Any], *arguments: Any) -> Any:
        async def call_actor() -> Any:
            async with limiter.acquire_slot():
                reference = self._actor.call_function.remote(function, *arguments)
                try:
                    return await reference
                except asyncio.CancelledError:
                    # The actor's thread cannot be interrupted, so keep the slot until the call returns.
                    with contextlib.suppress(ray.exceptions.RayError):
                        await reference
                    raise

        return await call_with_retries(call_actor)
