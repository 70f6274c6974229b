"""A chat completion request, its cache key, and the parsing of its response."""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, Self

from pydantic import BaseModel, Field, ValidationError

from gevlm.annotate.records import MarkedFrame, RejectionError, RejectionReason, TokenUsage
from gevlm.annotate.vlm.costs import estimate_usage
from gevlm.annotate.vlm.prompts import StructuredOutput
from gevlm.errors import format_validation_error

_SERVER_ERROR_FINISH_REASONS = ("error", "abort")  # sent with HTTP 200 by OpenRouter and vLLM


@dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    base_url: str
    model: str
    prompt: str
    text: str
    marked_frame: MarkedFrame
    typical_output: StructuredOutput  # provides the schema and the token estimate, and is the output of a dry run

    @cached_property
    def cache_key(self) -> str:
        """A storage format: a change to it invalidates every cached response."""
        schema_name = self.typical_output.schema_name
        fields = [self.base_url, self.model, self.prompt, self.text, schema_name, self.marked_frame.digest]
        return hashlib.sha256(json.dumps(fields).encode()).hexdigest()

    @cached_property
    def estimated_usage(self) -> TokenUsage:
        output_text = self.typical_output.model_dump_json()
        return estimate_usage(self.model, self.prompt + self.text, self.marked_frame.size, output_text)

    def build_body(self) -> dict[str, Any]:
        """Return the Chat Completions request body, without the fields that `RequestParameters` adds."""
        image_url = f"data:image/jpeg;base64,{base64.b64encode(self.marked_frame.jpeg).decode()}"
        user_content = [
            {"type": "image_url", "image_url": {"url": image_url, "detail": "high"}},
            {"type": "text", "text": json.dumps({"description": self.text}, ensure_ascii=False)},
        ]
        output = self.typical_output
        json_schema = {"name": output.schema_name, "strict": True, "schema": output.output_schema}
        return {
            "model": self.model,
            "messages": [{"role": "system", "content": self.prompt}, {"role": "user", "content": user_content}],
            "response_format": {"type": "json_schema", "json_schema": json_schema},
        }


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = Field(ge=0)
    completion_tokens: int = Field(ge=0)  # includes reasoning tokens


class Completion(BaseModel):
    """The fields that are read from a chat completion. The cache stores the whole response."""

    choices: list[_Choice]
    usage: _Usage | None = None

    @classmethod
    def from_content(cls, content: str) -> Self:
        return cls(choices=[_Choice(message=_Message(content=content))])

    @property
    def reported_usage(self) -> TokenUsage | None:
        """None if the server reported no usage, or zero tokens."""
        usage = self.usage and TokenUsage(self.usage.prompt_tokens, self.usage.completion_tokens)
        return usage if usage and usage.total_tokens else None

    @property
    def _first_choice(self) -> _Choice:
        return self.choices[0] if self.choices else _Choice()

    def parse_output[Output: StructuredOutput](self, output_type: type[Output]) -> Output:
        """Return the structured output, or raise a `RejectionError` with the reason why there is none."""
        message, finish_reason = self._first_choice.message, self._first_choice.finish_reason
        content = (message.content or "").strip()
        if finish_reason in _SERVER_ERROR_FINISH_REASONS:
            raise RejectionError(RejectionReason.REQUEST_FAILED, f"finish_reason {finish_reason!r}")
        if message.refusal or finish_reason == "content_filter":
            raise RejectionError(RejectionReason.REFUSED, message.refusal or "by the content filter")
        try:
            # A server that ignores the schema often returns valid JSON in a Markdown code block.
            return output_type.model_validate_json(content.strip("`").removeprefix("json"))
        except ValidationError as error:
            if finish_reason == "length":
                raise RejectionError(RejectionReason.TRUNCATED, content) from None
            detail = f"{format_validation_error(error)}: {content}" if content else "no content"
            raise RejectionError(RejectionReason.INVALID_JSON, detail) from None

    def find_rejection(self, request: CompletionRequest) -> RejectionError | None:
        try:
            self.parse_output(type(request.typical_output))
        except RejectionError as rejection:
            return rejection
        return None

    def is_cacheable(self, request: CompletionRequest) -> bool:
        """Return whether the model finished an output, even a refusal or one that violates the schema."""
        if (rejection := self.find_rejection(request)) is None or rejection.reason == RejectionReason.REFUSED:
            return True
        has_content = bool((self._first_choice.message.content or "").strip())
        return rejection.reason == RejectionReason.INVALID_JSON and has_content


@dataclass(frozen=True, kw_only=True)
class CompletionResponse:
    completion: Completion
    was_cached: bool


class CompletionClient(Protocol):
    async def send_request(self, request: CompletionRequest) -> CompletionResponse:
        """Return the response to `request`, or raise a `RejectionError` if there is none."""
