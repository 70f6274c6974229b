"""The request parameters that differ between servers. They are adapted during a job and are not in the cache key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic import JsonValue, TypeAdapter

from gevlm.errors import InputError, Option

DEFAULT_MAX_OUTPUT_TOKENS = 16_384
# Ollama reads only the first and ignores the second. OpenAI rejects the first. Both are sent until one is rejected.
OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
OPTIONAL_FIELDS = ("temperature", *OUTPUT_LIMIT_FIELDS)
# These would bypass the cache key, the budget or the response parser.
_RESERVED_FIELDS = ("model", "messages", "stream", "n", "best_of", *OUTPUT_LIMIT_FIELDS)
WARMUP_RESPONSE_COUNT = 8  # usable responses, before their lengths determine the output limit
_OUTPUT_HEADROOM_FACTOR = 4
_BASE_OUTPUT_TOKENS = 256


class OutputRange(NamedTuple):
    """The inclusive range of output limits that remain to be tried for one request."""

    minimum: int
    maximum: int


@dataclass(frozen=True, kw_only=True)
class RequestOptions:
    max_output_tokens: int | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)


def parse_extra_body(text: str | None) -> dict[str, Any]:
    try:
        fields = TypeAdapter(dict[str, JsonValue]).validate_json("{}" if text is None else text)
        json.dumps(fields, allow_nan=False)
    except ValueError:
        raise InputError('must be a JSON object, such as {"reasoning_effort": "low"}', field="extra_body") from None
    if reserved_name := next((name for name in fields if name in _RESERVED_FIELDS), None):
        hint = ("use ", Option("max_output_tokens")) if reserved_name in OUTPUT_LIMIT_FIELDS else None
        raise InputError(f"cannot set {reserved_name!r}", field="extra_body", hint=hint)
    return fields


@dataclass(frozen=True, kw_only=True)
class RequestParameters:
    output_limit: int
    rejected_fields: frozenset[str]

    def build_fields(self, extra_body: Mapping[str, Any]) -> dict[str, Any]:
        """Return the body fields. `extra_body` overrides the defaults, and a value of None omits a field."""
        defaults = {"temperature": 0, **dict.fromkeys(OUTPUT_LIMIT_FIELDS, self.output_limit)}
        fields = {name: value for name, value in defaults.items() if name not in self.rejected_fields} | {**extra_body}
        return {name: value for name, value in fields.items() if value is not None}


@dataclass
class OutputLimitSearch:
    """One request's search for an output limit that the server accepts and that does not truncate the output."""

    range: OutputRange
    truncated_limit: int = 0  # the highest limit that truncated the output

    @classmethod
    def from_text(cls, text: str, options: RequestOptions) -> Self:
        minimum = options.max_output_tokens or _BASE_OUTPUT_TOKENS + len(text.encode())
        return cls(OutputRange(minimum, options.max_output_tokens or max(minimum, DEFAULT_MAX_OUTPUT_TOKENS)))

    def increase_limit(self, truncated_limit: int) -> bool:
        """Return whether a limit above `truncated_limit` remains to be tried."""
        self.truncated_limit, maximum = truncated_limit, self.range.maximum
        self.range = OutputRange(min(_OUTPUT_HEADROOM_FACTOR * truncated_limit, maximum), maximum)
        return maximum > truncated_limit

    def decrease_limit(self, rejected_limit: int) -> bool:
        """Return whether a limit below `rejected_limit` remains to be tried."""
        maximum = rejected_limit // 2 if self.truncated_limit else max(rejected_limit // 2, self.range.minimum)
        self.range = OutputRange(min(self.range.minimum, maximum), maximum)
        return self.truncated_limit < maximum < rejected_limit


class ParameterNegotiator:
    """Tracks what the server accepts, for all workers.

    The output limit starts high, since reasoning tokens count against it. It then follows the longest output,
    since servers charge the limit to their token rate limits, and the budget reserves it.
    """

    def __init__(self) -> None:
        self.rejected_fields = frozenset[str]()
        self.max_observed_output = 0
        self._output_limit_cap = DEFAULT_MAX_OUTPUT_TOKENS
        self._response_count = 0

    def choose_output_limit(self, output_range: OutputRange) -> int:
        limit = self._output_limit_cap
        if self._response_count >= WARMUP_RESPONSE_COUNT:
            limit = min(limit, _OUTPUT_HEADROOM_FACTOR * self.max_observed_output)
        return min(max(limit, output_range.minimum), output_range.maximum)

    def omit_field(self, name: str) -> bool:
        """Omit `name` from later requests. Return False, and keep it, if requests would have no output limit."""
        if (rejected_fields := self.rejected_fields | {name}).issuperset(OUTPUT_LIMIT_FIELDS):
            return False
        self.rejected_fields = rejected_fields
        return True

    def cap_output_limit(self, limit: int) -> None:
        self._output_limit_cap = min(self._output_limit_cap, limit)

    def record_output(self, output_limit: int, output_tokens: int | None) -> None:
        """Record a usable response to a request with `output_limit`. `output_tokens` is None if not reported."""
        self._output_limit_cap = max(self._output_limit_cap, output_limit)
        if output_tokens is not None:
            self.max_observed_output = max(self.max_observed_output, output_tokens)
            self._response_count += 1
