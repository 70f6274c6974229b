"""A mock Chat Completions server on loopback, for tests and benchmarks.

`server_profiles` makes it behave like OpenAI, Azure, vLLM or Ollama.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

INPUT_TOKENS, OUTPUT_TOKENS = 700, 30


@dataclass(frozen=True, kw_only=True)
class ChatCall:
    """A request that the server received."""

    index: int  # in order of arrival
    arrival_time: float  # from `time.monotonic`
    body_digest: str  # SHA-256 of the raw body
    messages_digest: str  # equal for all attempts at one request
    api_key: str
    description: str
    is_rating: bool
    body: dict[str, Any]  # without the user message's content


@dataclass(frozen=True)
class MockResponse:
    body: Any
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


def make_completion(content: str | None, finish_reason: str = "stop", refusal: str | None = None) -> MockResponse:
    message = {"role": "assistant", "content": content, "refusal": refusal}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    return MockResponse({"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage})


def make_error(status: int, code: str = "", message: str = "", headers: dict[str, str] | None = None) -> MockResponse:
    return MockResponse({"error": {"message": message, "type": code, "code": code}}, status, headers or {})


def make_annotation(tagged_text: str) -> MockResponse:
    return make_completion(json.dumps({"augmented_description": tagged_text}))


def echo_description(call: ChatCall) -> MockResponse:
    return make_annotation(call.description)


class MockChatServer(ThreadingHTTPServer):
    """Records each request in `calls` and returns `respond(call)`. HTTP 200 is delayed by `latency` seconds."""

    request_queue_size = 1024

    def __init__(
        self, respond: Callable[[ChatCall], MockResponse] = lambda _: make_annotation("NAN"), latency: float = 0
    ) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.respond, self.latency, self.lock = respond, latency, threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls: list[ChatCall] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """Ignore connection errors, since some tests kill their clients."""


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: MockChatServer

    def do_POST(self) -> None:
        raw_body = self.rfile.read(int(self.headers["Content-Length"]))
        body, body_digest = json.loads(raw_body), hashlib.sha256(raw_body).hexdigest()
        messages_digest = hashlib.sha256(json.dumps(body["messages"]).encode()).hexdigest()
        _, text_part = body["messages"][1].pop("content")
        with self.server.lock:
            call = ChatCall(
                index=len(self.server.calls),
                arrival_time=time.monotonic(),
                body_digest=body_digest,
                messages_digest=messages_digest,
                api_key=self.headers["Authorization"].removeprefix("Bearer "),
                description=json.loads(text_part["text"])["description"],
                is_rating="rating" in body["response_format"]["json_schema"]["schema"]["properties"],
                body=body,
            )
            self.server.calls.append(call)
        response = self.server.respond(call)
        time.sleep(self.server.latency if response.status == 200 else 0)
        response_body = json.dumps(response.body).encode()
        headers = {"Content-Type": "application/json", "Content-Length": str(len(response_body)), **response.headers}
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response_body)

    def log_message(self, *_: Any) -> None:
        pass
