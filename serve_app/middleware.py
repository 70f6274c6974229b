"""ASGI middleware for authentication, body limits, send timeouts and response metrics."""

import asyncio
import contextlib
import hmac
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve_app.body_reader import BodyReader
from serve_app.config import API_KEY_VARIABLE, hash_api_key
from serve_app.errors import HttpError
from serve_app.limits import SOCKET_TIMEOUT_SECONDS
from serve_app.network import is_loopback

type ResponseCallback = Callable[[str, int, float], None]  # route, status code, latency in seconds


@dataclass(frozen=True, kw_only=True)
class AuthenticationConfig:
    """With no key, only loopback requests are accepted, unless `is_disabled`."""

    api_key_hash: bytes | None
    is_disabled: bool


class RequestGuardMiddleware:
    """Authenticates each request under /v1 and buffers its body before calling the route."""

    def __init__(self, app: ASGIApp, authentication: AuthenticationConfig, on_response: ResponseCallback) -> None:
        self._app, self._authentication, self._on_response = app, authentication, on_response
        self._body_reader = BodyReader()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        with contextlib.suppress(ClientDisconnect):
            await self._handle_request(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, request = time.perf_counter(), Request(scope, receive)

        async def send_with_timeout(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self._on_response(route, message["status"], time.perf_counter() - start_time)
            try:
                async with asyncio.timeout(SOCKET_TIMEOUT_SECONDS):
                    await send(message)
            except TimeoutError:  # a response that is never read must not count toward `max_ongoing_requests`
                raise ClientDisconnect from None

        # Routes outside /v1 read no body, so an unauthenticated client cannot exhaust `max_ongoing_requests`.
        if not scope["path"].removeprefix(scope.get("root_path", "")).startswith("/v1"):
            return await self._app(scope, receive, send_with_timeout)
        try:
            self._authenticate_request(request)
            _validate_path_encoding(scope)
            buffered_messages = [{"type": "http.request", "body": await self._body_reader.read_body(request)}]
        except HttpError as error:
            return await error.to_response()(scope, receive, send_with_timeout)

        async def receive_buffered() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        await self._app(scope, receive_buffered, send_with_timeout)

    def _authenticate_request(self, request: Request) -> None:
        if expected_hash := self._authentication.api_key_hash:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            received_hash = hash_api_key(key.strip().encode("latin-1"))
            if scheme.lower() != "bearer" or not hmac.compare_digest(received_hash, expected_hash):
                raise HttpError(401, "send the API key as `Authorization: Bearer KEY`")
        elif not self._authentication.is_disabled:
            # A Serve config file may listen on every interface. Checking the Host header prevents DNS rebinding.
            server_ip = request.scope["server"][0]
            host_name = re.sub(r":\d+$", "", request.headers.get("host", "localhost"))
            if not (is_loopback(server_ip) and is_loopback(host_name)):
                raise HttpError(
                    403, f"a server with no API key accepts only loopback requests; start it with {API_KEY_VARIABLE}"
                )


def _validate_path_encoding(scope: Scope) -> None:
    """Reject invalid UTF-8. uvicorn decodes every invalid byte to U+FFFD, so distinct scene ids would collide."""
    try:
        unquote_to_bytes(scope.get("raw_path", b"")).decode()
    except UnicodeDecodeError:
        raise HttpError(422, "scene_id: the URL's path is not percent-encoded UTF-8") from None
