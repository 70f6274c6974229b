"""The Chat Completions client, with caching, rate limiting, retries and parameter negotiation."""

import asyncio
import json
import random
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import httpx2
import openai
from pydantic import ValidationError

from gevlm.annotate.records import RejectionError, RejectionReason
from gevlm.annotate.vlm.api_errors import ErrorKind, classify_error, find_named_field, get_error_message
from gevlm.annotate.vlm.completions import Completion, CompletionRequest, CompletionResponse
from gevlm.annotate.vlm.parameters import OutputLimitSearch, RequestOptions, RequestParameters
from gevlm.annotate.vlm.rate_limit_headers import ServerRateLimits, parse_rate_limits, parse_retry_after
from gevlm.annotate.vlm.request_limiter import LEASE_SECONDS, JobStoppedError, RequestLimiter
from gevlm.annotate.vlm.response_cache import ResponseCache
from gevlm.errors import Option

MAX_ATTEMPTS, MAX_RATE_LIMITED_ATTEMPTS = 6, 30
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30
_MIN_REDACTED_KEY_LENGTH = 8  # local servers accept keys such as "x", and redacting those would corrupt responses
_TRUNCATION_HINT = ("raise ", Option("max_output_tokens"), ", or lower reasoning_effort with ", Option("extra_body"))


@dataclass
class _RetryState:
    request: CompletionRequest
    output_limits: OutputLimitSearch
    error_count: int = 0
    rate_limit_count: int = 0
    delay_seconds: float = 0  # before the next attempt


class ApiClient:
    """One worker's client. `send_request` raises `JobStoppedError` for an uncached request of a stopped job."""

    def __init__(
        self, base_url: str, timeout: float, options: RequestOptions, cache: ResponseCache, limiter: RequestLimiter
    ) -> None:
        self._base_url, self._timeout, self._options = base_url, timeout, options
        self._cache, self._limiter = cache, limiter
        self._worker_id = uuid.uuid4().hex
        self._startup_task: asyncio.Task[openai.AsyncOpenAI] | None = None
        self._api_key = ""

    async def send_request(self, request: CompletionRequest) -> CompletionResponse:
        if completion := await self._access_cache(self._cache.get, request):
            return CompletionResponse(completion=completion, was_cached=True)
        self._startup_task = self._startup_task or asyncio.create_task(self._start_sdk_client())
        sdk_client = await self._startup_task
        state = _RetryState(request, OutputLimitSearch.from_text(request.text, self._options))
        while True:
            await self._limiter.acquire_lock(self._worker_id, request.cache_key)
            try:
                # The previous owner of the lock may have cached a response to an identical request.
                if completion := await self._access_cache(self._cache.get, request):
                    return CompletionResponse(completion=completion, was_cached=True)
                if completion := await self._send_with_retries(sdk_client, state):
                    return CompletionResponse(completion=completion, was_cached=False)
            finally:
                await self._limiter.release_lock(self._worker_id, request.cache_key)

    async def _start_sdk_client(self) -> openai.AsyncOpenAI:
        self._api_key = (await self._limiter.get_api_key()).get_secret_value()
        self._heartbeat_task = asyncio.create_task(self._send_heartbeats())
        return openai.AsyncOpenAI(api_key=self._api_key, base_url=self._base_url, timeout=self._timeout, max_retries=0)

    async def _send_heartbeats(self) -> None:
        while True:
            await self._limiter.record_heartbeat(self._worker_id)
            await asyncio.sleep(LEASE_SECONDS / 10)

    async def _send_with_retries(self, sdk_client: openai.AsyncOpenAI, state: _RetryState) -> Completion | None:
        """Return None if this worker's lock has expired. Each handler releases its attempt's capacity or raises."""
        request = state.request
        while parameters := await self._limiter.acquire_capacity(
            self._worker_id, request.cache_key, request.estimated_usage, state.output_limits.range
        ):
            state.delay_seconds = 0
            body = request.build_body() | parameters.build_fields(self._options.extra_body)
            try:
                # `post` sends the body unchanged; `chat.completions.create` would traverse it to check its types.
                response = await sdk_client.post("/chat/completions", cast_to=httpx2.Response, body=body)
            except openai.APIStatusError as error:
                await self._report_rate_limits(error.response.headers)
                await self._handle_status_error(error, state, parameters)
            except openai.APIConnectionError as error:
                await self._handle_connection_error(error, state)
            else:
                await self._report_rate_limits(response.headers)
                if completion := await self._handle_response(self._redact_api_key(response.text), state, parameters):
                    return completion
            await asyncio.sleep(state.delay_seconds)
        if (await self._limiter.poll_status()).stop_cause:
            raise JobStoppedError
        return None

    async def _handle_response(
        self, response_body: str, state: _RetryState, parameters: RequestParameters
    ) -> Completion | None:
        """Return None to retry."""
        request = state.request
        try:
            completion = Completion.model_validate_json(response_body)
        except ValidationError:  # such as a proxy's login page
            await self._fail_request(f"a response that is not a chat completion: {response_body[:200]}")
        rejection, usage = completion.find_rejection(request), completion.reported_usage
        if is_cacheable := completion.is_cacheable(request):
            await self._access_cache(self._cache.put, request, response_body.encode())
        await self._limiter.record_response(self._worker_id, request.cache_key, usage, is_usable=rejection is None)
        if rejection is None or rejection.reason == RejectionReason.REFUSED:
            return completion
        if rejection.reason == RejectionReason.REQUEST_FAILED:
            await self._schedule_retry(state, rejection.detail)
            return None
        if rejection.reason == RejectionReason.TRUNCATED:
            if await self._handle_truncation(response_body, state, parameters):
                return None
        elif is_cacheable:
            await self._limiter.record_failure(f"output that violates the JSON schema ({rejection.detail[:200]})")
        else:
            await self._report_unusable(request, response_body, "an empty response")
        return completion

    async def _handle_status_error(
        self, error: openai.APIStatusError, state: _RetryState, parameters: RequestParameters
    ) -> None:
        """Return to retry."""
        limiter, request = self._limiter, state.request
        kind = classify_error(error, request.estimated_usage.input_tokens + parameters.output_limit)
        cause = self._redact_api_key(f"HTTP {error.status_code}: {get_error_message(error)}")[:300]
        retry_after = parse_retry_after(error.response.headers)
        try:
            match kind:
                case ErrorKind.QUOTA_EXHAUSTED:
                    await self._abort_job(f"the account's quota is exhausted ({cause})")
                case ErrorKind.INVALID_KEY:  # the message is omitted, since it quotes part of the key
                    await self._abort_job(f"the server rejected the API key (HTTP {error.status_code})")
                case ErrorKind.ACCESS_DENIED:
                    await self._abort_job(f"{self._base_url} denied access ({cause})")
                case ErrorKind.NOT_FOUND:
                    hint = ("check ", Option("model"), " and ", Option("base_url"))
                    await self._abort_job(f"{self._base_url} has no such model or path; ", *hint, f" ({cause})")
                case ErrorKind.CONTENT_FILTERED:
                    raise RejectionError(RejectionReason.REFUSED, cause)
                case ErrorKind.OUTPUT_TRUNCATED:
                    if not await self._handle_truncation(self._redact_api_key(error.response.text), state, parameters):
                        raise RejectionError(RejectionReason.TRUNCATED, cause)
                case ErrorKind.REQUEST_TOO_LARGE:
                    await self._handle_oversized_request(cause, state, parameters)
                case ErrorKind.UNSUPPORTED_FIELD:
                    name = find_named_field(error) or ""
                    was_default = name not in parameters.rejected_fields and name not in self._options.extra_body
                    if not (was_default and await limiter.omit_field(name)):
                        await self._fail_request(cause)
                case ErrorKind.RATE_LIMITED:
                    state.rate_limit_count += 1
                    await limiter.pause_requests(retry_after or _sample_backoff_seconds(state.rate_limit_count))
                    if state.rate_limit_count >= MAX_RATE_LIMITED_ATTEMPTS:
                        await self._fail_request(cause)
                case ErrorKind.TRANSIENT:
                    await self._schedule_retry(state, cause, retry_after)
                case ErrorKind.INVALID_REQUEST:
                    await self._fail_request(cause)
        finally:  # capacity is released last, so that no other request is admitted before the limiter is updated
            was_processed = kind in (ErrorKind.CONTENT_FILTERED, ErrorKind.OUTPUT_TRUNCATED)
            await limiter.release_capacity(self._worker_id, request.cache_key, may_be_billed=was_processed)

    async def _handle_connection_error(self, error: openai.APIConnectionError, state: _RetryState) -> None:
        """Return to retry."""
        cache_key, is_unreachable = state.request.cache_key, "Connect" in type(error.__cause__).__name__
        if isinstance(error, openai.APITimeoutError) and not is_unreachable:
            await self._limiter.record_timeout(cache_key)
        await self._limiter.release_capacity(self._worker_id, cache_key, may_be_billed=not is_unreachable)
        if is_unreachable and state.error_count + 1 >= MAX_ATTEMPTS:
            await self._abort_job(f"{self._base_url} is unreachable")
        await self._schedule_retry(state, f"{error.message.rstrip('.')} at {self._base_url}")

    async def _handle_truncation(self, response_body: str, state: _RetryState, parameters: RequestParameters) -> bool:
        """Return whether to retry with a higher output limit."""
        if state.output_limits.increase_limit(parameters.output_limit):
            return True
        cause = f"output truncated at {parameters.output_limit:,} tokens; "
        await self._report_unusable(state.request, response_body, cause, *_TRUNCATION_HINT)
        return False

    async def _handle_oversized_request(self, cause: str, state: _RetryState, parameters: RequestParameters) -> None:
        """Return to retry with a lower output limit."""
        search = state.output_limits
        if search.decrease_limit(parameters.output_limit):
            await self._limiter.cap_output_limit(search.range.maximum)
        elif search.truncated_limit:
            cause = f"output truncated at {search.truncated_limit:,} tokens, and a higher limit rejected ({cause})"
            await self._report_unusable(state.request, json.dumps({"error": cause}), cause)
            raise RejectionError(RejectionReason.TRUNCATED, cause)
        else:
            await self._fail_request(f"a request too large at an output limit of {parameters.output_limit:,} ({cause})")

    async def _report_unusable(self, request: CompletionRequest, response_body: str, *cause: str | Option) -> None:
        # A rerun sends only the requests that failed before, so those would always look like consecutive failures.
        if not await self._access_cache(self._cache.was_unusable, request):
            await self._limiter.record_failure(*cause)
        await self._access_cache(self._cache.record_unusable, request, response_body.encode())

    async def _report_rate_limits(self, headers: httpx2.Headers) -> None:
        if (rate_limits := parse_rate_limits(headers)) != ServerRateLimits():
            await self._limiter.update_rate_limits(rate_limits)

    async def _schedule_retry(self, state: _RetryState, cause: str, retry_after: float | None = None) -> None:
        state.error_count += 1
        if state.error_count >= MAX_ATTEMPTS:
            await self._fail_request(cause)
        state.delay_seconds = retry_after or _sample_backoff_seconds(state.error_count)

    async def _access_cache[*Arguments, Value](
        self, method: Callable[[*Arguments], Value], *arguments: *Arguments
    ) -> Value:
        """Call the blocking `method` in a thread. Abort the job on an I/O error, since responses would be lost."""
        try:
            return await asyncio.to_thread(method, *arguments)
        except OSError as error:
            await self._abort_job(f"the response cache could not be read or written: {error}")

    async def _abort_job(self, *cause: str | Option) -> NoReturn:
        await self._limiter.stop_job(*cause)
        raise JobStoppedError from None

    async def _fail_request(self, cause: str) -> NoReturn:
        await self._limiter.record_failure(cause)
        raise RejectionError(RejectionReason.REQUEST_FAILED, cause) from None

    def _redact_api_key(self, text: str) -> str:
        return text.replace(self._api_key, "[key]") if len(self._api_key) >= _MIN_REDACTED_KEY_LENGTH else text


def _sample_backoff_seconds(attempt_count: int) -> float:
    """Return an exponential backoff delay with jitter."""
    return min(INITIAL_BACKOFF_SECONDS * 2 ** (attempt_count - 1), MAX_BACKOFF_SECONDS) * random.uniform(0.75, 1)
