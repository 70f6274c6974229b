"""HTTP load generators for a server that a test or benchmark has started."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import aiohttp

from gevlm.errors import GevlmError


@dataclass(frozen=True, kw_only=True)
class TimedResponse:
    request_body: dict[str, Any]
    status: int
    content: Any  # parsed JSON on success, otherwise text
    seconds: float
    retry_after: str | None


def send_json(url: str, body: dict[str, Any], method: str = "POST") -> None:
    urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"}, method=method)).close()


def send_ground_requests(
    url: str, bodies: Iterable[dict[str, Any]], client_count: int, should_stop: Callable[[], object] = lambda: False
) -> list[TimedResponse]:
    """Post `bodies` to /v1/ground from `client_count` closed-loop clients, and return responses in completion order."""
    responses, remaining_bodies = list[TimedResponse](), iter(bodies)

    async def run_client(session: aiohttp.ClientSession) -> None:
        while not should_stop() and (body := next(remaining_bodies, None)):
            start_time = time.perf_counter()
            async with session.post(f"{url}/v1/ground", json=body) as response:
                text = await response.text()
            responses.append(
                TimedResponse(
                    request_body=body,
                    status=response.status,
                    content=json.loads(text) if response.ok else text,
                    seconds=time.perf_counter() - start_time,
                    retry_after=response.headers.get("Retry-After"),
                )
            )

    async def run_all_clients() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(run_client(session) for _ in range(client_count)))

    asyncio.run(run_all_clients())
    return responses


def require_success(responses: list[TimedResponse]) -> list[TimedResponse]:
    """Return `responses`, or raise if any status is not 200."""
    if failures := [response for response in responses if response.status != 200]:
        raise GevlmError(f"{len(failures)} requests failed, the first with {failures[0].content}")
    return responses


@contextlib.contextmanager
def open_stalled_connections(
    url: str, path: str, connection_count: int, authorization: str | None = None
) -> Iterator[list[socket.socket]]:
    """Yield connections that have each posted the first byte of a 100-byte body to `path`."""
    address = urlsplit(url)
    headers = f"Host: localhost\r\nAuthorization: {authorization or ''}\r\nContent-Length: 100"
    request = f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{{".encode()
    with contextlib.ExitStack() as stack:
        connections = []
        for _ in range(connection_count):
            connections.append(stack.enter_context(socket.create_connection((address.hostname, address.port), 60)))
            connections[-1].sendall(request)
        yield connections


def count_running_replicas() -> int:
    """Return the number of running model replicas of the server that this process started."""
    from ray import serve

    (application,) = serve.status().applications.values()
    return int(application.deployments["model"].replica_states.get("RUNNING", 0))  # type: ignore[call-overload]
