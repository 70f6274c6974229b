"""Parsing of the `Retry-After` and `x-ratelimit-*` response headers."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_MAX_RESET_SECONDS = 60  # the header gives the time until the whole quota is restored, which can be a day


@dataclass(frozen=True, kw_only=True)
class ServerRateLimits:
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    reset_seconds: float = 0  # until an exhausted limit resets; 0 if none is exhausted


def parse_rate_limits(headers: Mapping[str, str]) -> ServerRateLimits:
    reset_seconds = (
        _parse_duration(headers.get(f"x-ratelimit-reset-{resource}", ""))
        for resource in ("requests", "tokens")
        if headers.get(f"x-ratelimit-remaining-{resource}") == "0"
    )
    return ServerRateLimits(
        requests_per_minute=_parse_limit(headers, "requests"),
        tokens_per_minute=_parse_limit(headers, "tokens"),
        reset_seconds=min(max(reset_seconds, default=0), _MAX_RESET_SECONDS),
    )


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds that the server requests, if any."""
    if milliseconds := _parse_positive(headers.get("retry-after-ms", "")):
        return milliseconds / 1000
    value = headers.get("retry-after", "")
    try:
        return _parse_positive(value) or _parse_positive(parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return None


def _parse_limit(headers: Mapping[str, str], resource: str) -> float | None:
    """Return the limit per minute. Azure states the period, and sends -1 for an unknown limit."""
    limit = _parse_positive(headers.get(f"x-ratelimit-limit-{resource}", ""))
    period_seconds = _parse_positive(headers.get(f"x-ratelimit-renewalperiod-{resource}", "")) or 60
    return limit * 60 / period_seconds if limit and period_seconds <= 60 else None


def _parse_duration(value: str) -> float:
    """Return the seconds in OpenAI's `6m0s` format, or in Azure's plain number."""
    terms = re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h)", value)
    return _parse_positive(value) or sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)


def _parse_positive(value: str | float) -> float | None:
    try:
        return number if 0 < (number := float(value)) < math.inf else None
    except ValueError:
        return None
