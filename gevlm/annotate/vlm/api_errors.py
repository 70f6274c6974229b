"""Classification of the HTTP errors of OpenAI-compatible servers."""

import re
from enum import Enum, auto

from openai import APIStatusError

from gevlm.annotate.vlm.parameters import OPTIONAL_FIELDS, OUTPUT_LIMIT_FIELDS
from gevlm.annotate.vlm.rate_limit_headers import parse_rate_limits, parse_retry_after

_QUOTA_CODES = {"insufficient_quota", "billing_not_active"}
_CONTENT_FILTER_CODES = {"content_filter", "content_policy_violation"}
_UNSUPPORTED_PATTERN = re.compile(r"unsupported|not supported|unrecognized|unknown|not permitted|\bboth\b", re.I)
_OPTIONAL_FIELD_PATTERN = re.compile(rf"\b(?:{'|'.join(OPTIONAL_FIELDS)})\b")
_AZURE_OVERSIZED_RETRY_SECONDS = 86_400  # Retry-After for a request that exceeds the whole token rate limit


class ErrorKind(Enum):
    QUOTA_EXHAUSTED = auto()
    INVALID_KEY = auto()
    ACCESS_DENIED = auto()
    NOT_FOUND = auto()
    CONTENT_FILTERED = auto()
    OUTPUT_TRUNCATED = auto()
    REQUEST_TOO_LARGE = auto()  # a lower output limit may be accepted
    UNSUPPORTED_FIELD = auto()
    RATE_LIMITED = auto()
    TRANSIENT = auto()
    INVALID_REQUEST = auto()


def classify_error(error: APIStatusError, request_tokens: int) -> ErrorKind:
    """Classify `error`. `request_tokens` is the estimated input tokens plus the output limit."""
    status, codes = error.status_code, {str(error.type), str(error.code)}
    if status == 402 or codes & _QUOTA_CODES:
        return ErrorKind.QUOTA_EXHAUSTED
    if codes & _CONTENT_FILTER_CODES or (status == 403 and "flagged_input" in str(error.body)):  # OpenRouter's form
        return ErrorKind.CONTENT_FILTERED
    if status == 429:
        return ErrorKind.REQUEST_TOO_LARGE if _exceeds_token_limit(error, request_tokens) else ErrorKind.RATE_LIMITED
    if status in (408, 409) or status >= 500:
        return ErrorKind.TRANSIENT
    if status in (400, 413, 422):
        return _classify_invalid_request(error)
    kinds = {401: ErrorKind.INVALID_KEY, 403: ErrorKind.ACCESS_DENIED, 404: ErrorKind.NOT_FOUND}
    return kinds.get(status, ErrorKind.INVALID_REQUEST)


def get_error_message(error: APIStatusError) -> str:
    return str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)


def find_named_field(error: APIStatusError) -> str | None:
    """Return the first of `OPTIONAL_FIELDS` that `error` names. A later one may be the suggested replacement."""
    match = _OPTIONAL_FIELD_PATTERN.search(f"{error.param} {get_error_message(error)}")
    return match[0] if match else None


def _classify_invalid_request(error: APIStatusError) -> ErrorKind:
    message, field_name = get_error_message(error), find_named_field(error)
    if "model output limit was reached" in message:
        return ErrorKind.OUTPUT_TRUNCATED
    if field_name == "temperature" or (field_name and _UNSUPPORTED_PATTERN.search(message)):
        return ErrorKind.UNSUPPORTED_FIELD
    if field_name in OUTPUT_LIMIT_FIELDS or "maximum context length" in message or "Request too large" in message:
        return ErrorKind.REQUEST_TOO_LARGE
    return ErrorKind.INVALID_REQUEST


def _exceeds_token_limit(error: APIStatusError, request_tokens: int) -> bool:
    """Return whether the request alone exceeds the token rate limit, so that no delay can help."""
    headers, message = error.response.headers, get_error_message(error)
    return (
        "Request too large" in message
        or request_tokens > (parse_rate_limits(headers).tokens_per_minute or request_tokens)
        or ("token rate limit" in message and parse_retry_after(headers) == _AZURE_OVERSIZED_RETRY_SECONDS)
    )
