"""The documented behavior of OpenAI-compatible servers, as wrappers around a `MockChatServer` handler.

Use one as `MockChatServer(OpenAiProfile(respond))`. Error texts are abridged; each class names its sources.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from typing import Any

from tests.support.mock_chat_server import INPUT_TOKENS, ChatCall, MockResponse


def make_invalid_request_error(
    status: int, message: str, code: str | int | None = None, param: str | None = None
) -> MockResponse:
    details = {"message": message, "type": "invalid_request_error", "param": param, "code": code}
    return MockResponse({"error": details}, status)


@dataclass
class ServerProfile(ABC):
    respond: Callable[[ChatCall], MockResponse]
    reasoning_tokens: int = 3000
    responses: list[MockResponse] = field(default_factory=list)

    def __call__(self, call: ChatCall) -> MockResponse:
        output_limit = self.get_output_limit(call.body)
        response = self.validate_request(call, output_limit) or self._generate_response(call, output_limit)
        response = replace(response, headers=self.get_headers() | response.headers)
        self.responses.append(response)
        return response

    @abstractmethod
    def validate_request(self, call: ChatCall, output_limit: int | None) -> MockResponse | None:
        """Return the error response, if the server rejects `call`."""

    def get_output_limit(self, body: dict[str, Any]) -> int | None:
        return body.get("max_completion_tokens") or body.get("max_tokens")

    def get_headers(self) -> dict[str, str]:
        return {}

    def _generate_response(self, call: ChatCall, output_limit: int | None) -> MockResponse:
        """Add the reasoning tokens, which are billed and come before any content."""
        response = copy.deepcopy(self.respond(call))
        if response.status == 200:
            usage, (choice,) = response.body["usage"], response.body["choices"]
            usage["completion_tokens"] += self.reasoning_tokens
            if output_limit and usage["completion_tokens"] > output_limit:
                usage["completion_tokens"] = output_limit
                choice["message"]["content"], choice["finish_reason"] = "", "length"
        return response


@dataclass
class OpenAiProfile(ServerProfile):
    """A reasoning model. Sources: the SDK's `completion_create_params.py`, and OpenAI's guide to rate limits."""

    tokens_per_minute: int = 200_000_000

    def validate_request(self, call: ChatCall, output_limit: int | None) -> MockResponse | None:
        if "max_tokens" in call.body:
            message = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
            return make_invalid_request_error(400, message, "unsupported_parameter", "max_tokens")
        if (temperature := call.body.get("temperature", 1)) != 1:
            message = f"Unsupported value: 'temperature' does not support {temperature} with this model."
            return make_invalid_request_error(400, message, "unsupported_value", "temperature")
        return self.validate_size(output_limit or 0)

    def validate_size(self, output_limit: int) -> MockResponse | None:
        if (requested_tokens := max(INPUT_TOKENS, output_limit)) <= self.tokens_per_minute:
            return None
        message = (
            f"Request too large on tokens per min (TPM): Limit {self.tokens_per_minute}, Requested {requested_tokens}."
        )
        return make_invalid_request_error(429, message, "rate_limit_exceeded")

    def get_headers(self) -> dict[str, str]:
        return {
            "x-ratelimit-limit-requests": "30000",
            "x-ratelimit-limit-tokens": str(self.tokens_per_minute),
            "x-ratelimit-remaining-requests": "29999",
            "x-ratelimit-reset-requests": "2ms",
        }


@dataclass
class AzureProfile(OpenAiProfile):
    """The `/openai/v1` endpoint. Sources: the SDK's README, Azure's quota guide, and openai-dotnet issue 838."""

    filtered_texts: Container[str] = ()

    def validate_request(self, call: ChatCall, output_limit: int | None) -> MockResponse | None:
        if call.description in self.filtered_texts:
            return make_invalid_request_error(
                400, "The response was filtered due to the prompt.", "content_filter", "prompt"
            )
        return super().validate_request(call, output_limit)

    def validate_size(self, output_limit: int) -> MockResponse | None:
        if INPUT_TOKENS + output_limit <= self.tokens_per_minute:
            return None
        message = "Requests have exceeded token rate limit of your pricing tier. Please retry after 86400 seconds."
        return replace(make_invalid_request_error(429, message, "429"), headers={"retry-after": "86400"})

    def get_headers(self) -> dict[str, str]:
        return {"x-ratelimit-limit-tokens": "-1", "x-ratelimit-remaining-tokens": "-1", "x-ratelimit-reset-tokens": "0"}


@dataclass
class VllmProfile(ServerProfile):
    """The input and the output limit must fit the context together. Sources: vLLM issues 20409 and 57082."""

    context_length: int = 8192
    abort_count: int = 1  # the first requests that the engine aborts, with HTTP 200

    def validate_request(self, call: ChatCall, output_limit: int | None) -> MockResponse | None:
        if (requested_tokens := INPUT_TOKENS + (output_limit or 0)) > self.context_length:
            message = f"This model's maximum context length is {self.context_length} tokens. "
            return make_invalid_request_error(400, f"{message}However, you requested {requested_tokens} tokens.", 400)
        if self.abort_count > 0:
            self.abort_count -= 1
            return MockResponse({"choices": [{"message": {"content": '{"augm'}, "finish_reason": "abort"}]})
        return None


@dataclass
class OllamaProfile(ServerProfile):
    """Unknown fields are ignored, `max_completion_tokens` among them. Source: Ollama's `openai/openai.go`."""

    def validate_request(self, call: ChatCall, output_limit: int | None) -> MockResponse | None:
        return None

    def get_output_limit(self, body: dict[str, Any]) -> int | None:
        return body.get("max_tokens")
