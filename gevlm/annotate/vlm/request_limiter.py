"""The state that all workers share: rate limits, the budget, per-request locks and the stop signal.

A worker calls `acquire_lock` for a request's cache key, so that identical requests are sent once. Each attempt then
starts with `acquire_capacity` and ends with `record_response` or `release_capacity`. `release_lock` comes last.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field

from pydantic import SecretStr

from gevlm.annotate.records import TokenUsage
from gevlm.annotate.vlm.costs import ZERO_PRICE, TokenPrice, sum_usages
from gevlm.annotate.vlm.parameters import OutputRange, ParameterNegotiator, RequestParameters
from gevlm.annotate.vlm.rate_limit_headers import ServerRateLimits
from gevlm.errors import Option

LEASE_SECONDS = 15  # a worker's locks expire this long after its last heartbeat
MAX_CONSECUTIVE_FAILURES = 20  # failed requests and unusable responses, after which the job stops
_INPUT_MARGIN, _INITIAL_INPUT_MARGIN = 1.1, 4  # factors on reserved input tokens; the second until usage is reported
_FAST_RESPONSE_FRACTION = 0.25  # of the timeout; a faster response raises a reduced concurrency limit
_MAX_BURST_SECONDS = 0.25  # of unused capacity that is carried over, so that timer delays do not lower the rate
_RATE_WINDOW_SECONDS = 60 + 2 * _MAX_BURST_SECONDS  # padded, so that a burst cannot exceed a per-minute limit


class JobStoppedError(Exception):
    """The job is stopping, so this description is left for the next run."""


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    requests_per_minute: float
    tokens_per_minute: float | None = None
    concurrency: int = 256
    max_cost: float | None = None  # in dollars
    price: TokenPrice = ZERO_PRICE
    timeout: float = 600  # of one request, in seconds


@dataclass(frozen=True, kw_only=True)
class LimiterStatus:
    response_count: int
    usage: TokenUsage
    pending_count: int
    pause_seconds: float  # remaining
    stop_cause: tuple[str | Option, ...] | None  # the parts of an error message


@dataclass
class _RequestLock:
    worker_id: str
    released: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True, kw_only=True)
class RequestReservation:
    """The capacity reserved for one pending request."""

    estimated_usage: TokenUsage
    token_count: float  # charged to the token rate limit
    max_cost: float  # in dollars
    output_limit: int
    queue_length: int  # pending requests at `start_time`, including this one
    start_time: float


class RequestLimiter:
    """Every public method is a coroutine, so that an instance and a Ray actor of this class are interchangeable."""

    def __init__(self, limits: RequestLimits, api_key: SecretStr) -> None:
        self._limits, self._api_key = limits, api_key
        self._negotiator, self._server_limits = ParameterNegotiator(), ServerRateLimits()
        self._heartbeat_times: dict[str, float] = {}  # by worker id
        self._locks: dict[str, _RequestLock] = {}  # by cache key
        self._reservations: dict[str, RequestReservation] = {}  # by cache key
        self._admission_lock, self._state_changed = asyncio.Lock(), asyncio.Event()
        self._concurrency = limits.concurrency
        # The earliest start of the next request under the request rate, the token rate and a server-requested pause.
        self._next_request_time = self._next_token_time = self._pause_end_time = -math.inf

        self._response_count, self._usage, self._has_reported_usage = 0, TokenUsage(0, 0), False
        self._unreported_cost = 0.0  # the reserved cost of requests whose usage is unknown
        self._estimated_input_tokens = 0  # of the requests in `_usage`
        self._max_input_ratio = 1.0  # of reported to estimated input tokens
        self._consecutive_failures = 0
        self._stop_cause: tuple[str | Option, ...] | None = None

    async def get_api_key(self) -> SecretStr:
        """Return the key in memory, since Ray would display an environment variable or the argument of a stage."""
        return self._api_key

    async def record_heartbeat(self, worker_id: str) -> None:
        self._heartbeat_times[worker_id] = time.monotonic()

    async def acquire_lock(self, worker_id: str, cache_key: str) -> None:
        """Wait until no other task is processing `cache_key`, then lock it."""
        await self.record_heartbeat(worker_id)
        while lock := self._locks.get(cache_key):
            await lock.released.wait()
        self._locks[cache_key] = _RequestLock(worker_id)

    async def release_lock(self, worker_id: str, cache_key: str) -> None:
        if self._owns_lock(worker_id, cache_key):
            await self.release_capacity(worker_id, cache_key, may_be_billed=True)
            self._locks.pop(cache_key).released.set()

    async def acquire_capacity(
        self, worker_id: str, cache_key: str, estimated_usage: TokenUsage, output_range: OutputRange
    ) -> RequestParameters | None:
        """Wait until every limit admits the request. Return None if the job is stopping or the lock has expired."""
        async with self._admission_lock:
            while not self._stop_cause and self._owns_lock(worker_id, cache_key):
                reservation = self._create_reservation(estimated_usage, output_range)
                if (delay := self._compute_delay(reservation)) <= 0:
                    self._reserve_capacity(cache_key, reservation)
                    return RequestParameters(
                        output_limit=reservation.output_limit, rejected_fields=self._negotiator.rejected_fields
                    )
                self._state_changed.clear()
                try:
                    await asyncio.wait_for(self._state_changed.wait(), min(delay, 1))
                except TimeoutError:
                    continue
        return None

    async def release_capacity(self, worker_id: str, cache_key: str, may_be_billed: bool = False) -> None:
        """Record that an admitted request ended without a completion."""
        if (reservation := self._pop_reservation(worker_id, cache_key)) is None:
            return
        if may_be_billed:
            self._unreported_cost += reservation.max_cost
        else:  # a rejected request used no tokens
            self._next_token_time -= reservation.token_count * self._seconds_per_token

    async def record_response(
        self, worker_id: str, cache_key: str, reported_usage: TokenUsage | None, is_usable: bool
    ) -> None:
        """Record that an admitted request ended with a completion."""
        if (reservation := self._pop_reservation(worker_id, cache_key)) is None:
            return
        estimated_usage, output_limit = reservation.estimated_usage, reservation.output_limit
        usage, price = reported_usage or estimated_usage, self._limits.price
        self._response_count += 1
        self._usage = sum_usages([self._usage, usage])
        self._estimated_input_tokens += estimated_usage.input_tokens
        self._max_input_ratio = max(self._max_input_ratio, usage.input_tokens / estimated_usage.input_tokens)
        self._next_token_time += (usage.total_tokens - reservation.token_count) * self._seconds_per_token
        if reported_usage:
            self._has_reported_usage = True
        else:
            self._unreported_cost += max(reservation.max_cost - price.compute_cost(usage), 0)
        if is_usable:
            self._consecutive_failures = 0
            self._negotiator.record_output(output_limit, reported_usage.output_tokens if reported_usage else None)
        if time.monotonic() - reservation.start_time < _FAST_RESPONSE_FRACTION * self._limits.timeout:
            self._concurrency = min(self._concurrency + 1, self._limits.concurrency)
        if self._limits.max_cost is not None and price.output_price and usage.output_tokens > output_limit:
            await self.stop_job(
                f"the server exceeded the output limit ({usage.output_tokens:,} > {output_limit:,} tokens), so ",
                Option("max_cost"),
                " cannot be enforced",
            )

    async def record_timeout(self, cache_key: str) -> None:
        """Lower the concurrency limit, since a server that queues requests did not reach this one in time."""
        if reservation := self._reservations.get(cache_key):
            self._concurrency = min(self._concurrency, max(reservation.queue_length // 2, 1))

    async def record_failure(self, *cause: str | Option) -> None:
        """Count a request that failed permanently, or whose response is unusable."""
        self._consecutive_failures += 1
        if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
            await self.stop_job(f"{self._consecutive_failures} consecutive requests failed, the last with ", *cause)

    async def update_rate_limits(self, server_limits: ServerRateLimits) -> None:
        self._server_limits = server_limits
        await self.pause_requests(server_limits.reset_seconds)

    async def omit_field(self, name: str) -> bool:
        return self._negotiator.omit_field(name)

    async def cap_output_limit(self, limit: int) -> None:
        self._negotiator.cap_output_limit(limit)

    async def pause_requests(self, seconds: float) -> None:
        self._pause_end_time = max(self._pause_end_time, time.monotonic() + seconds)

    async def stop_job(self, *cause: str | Option) -> None:
        """Admit no further requests. Only the first `cause` is reported."""
        self._stop_cause = self._stop_cause or cause
        self._state_changed.set()

    async def poll_status(self) -> LimiterStatus:
        """Release expired locks and return the status. The driver must call this periodically."""
        now = time.monotonic()
        for cache_key, lock in list(self._locks.items()):
            if now - self._heartbeat_times[lock.worker_id] > LEASE_SECONDS:
                await self.release_lock(lock.worker_id, cache_key)
        return LimiterStatus(
            response_count=self._response_count,
            usage=self._usage,
            pending_count=len(self._reservations),
            pause_seconds=max(self._pause_end_time - now, 0),
            stop_cause=self._stop_cause,
        )

    def _owns_lock(self, worker_id: str, cache_key: str) -> bool:
        return cache_key in self._locks and self._locks[cache_key].worker_id == worker_id

    def _pop_reservation(self, worker_id: str, cache_key: str) -> RequestReservation | None:
        self._state_changed.set()
        return self._reservations.pop(cache_key, None) if self._owns_lock(worker_id, cache_key) else None

    @property
    def _seconds_per_request(self) -> float:
        return _compute_interval(self._limits.requests_per_minute, self._server_limits.requests_per_minute)

    @property
    def _seconds_per_token(self) -> float:
        return _compute_interval(self._limits.tokens_per_minute, self._server_limits.tokens_per_minute)

    @property
    def _remaining_budget(self) -> float:
        if self._limits.max_cost is None:
            return math.inf
        return self._limits.max_cost - self._limits.price.compute_cost(self._usage) - self._unreported_cost

    def _create_reservation(self, estimated_usage: TokenUsage, output_range: OutputRange) -> RequestReservation:
        """Scale `estimated_usage` by the usage reported so far, since servers count image tokens differently."""
        price, negotiator = self._limits.price, self._negotiator
        mean_input_ratio = self._usage.input_tokens / self._estimated_input_tokens if self._response_count else 1
        margin = _INPUT_MARGIN if self._has_reported_usage else _INITIAL_INPUT_MARGIN
        max_input_tokens = math.ceil(margin * self._max_input_ratio * estimated_usage.input_tokens)
        output_limit = negotiator.choose_output_limit(output_range)
        if price.output_price and not self._reservations:  # a lower limit lets a request use the rest of the budget
            output_budget = self._remaining_budget - price.compute_cost(TokenUsage(max_input_tokens, 0))
            affordable_output = output_budget / price.compute_cost(TokenUsage(0, 1))
            if max(output_range.minimum, negotiator.max_observed_output) <= affordable_output < output_limit:
                output_limit = math.floor(affordable_output)
        return RequestReservation(
            estimated_usage=estimated_usage,
            token_count=mean_input_ratio * estimated_usage.input_tokens + estimated_usage.output_tokens,
            max_cost=price.compute_cost(TokenUsage(max_input_tokens, output_limit)),
            output_limit=output_limit,
            queue_length=len(self._reservations) + 1,
            start_time=time.monotonic(),
        )

    def _compute_delay(self, reservation: RequestReservation) -> float:
        """Return the seconds until `reservation` can be admitted. Stop the job if the budget cannot cover it."""
        if len(self._reservations) >= self._concurrency:
            return math.inf
        if (max_cost := self._limits.max_cost) is not None:
            reserved_cost = sum(pending.max_cost for pending in self._reservations.values())
            is_affordable = reservation.max_cost + reserved_cost <= self._remaining_budget
            # The first request is sent alone, since its response calibrates the token estimates.
            if self._reservations and not (is_affordable and self._response_count):
                return math.inf
            if not is_affordable:
                self._stop_cause = (
                    f"another request could exceed the budget of ${max_cost:g} (",
                    Option("max_cost"),
                    ")",
                )
                return 1e-3
        return max(self._next_request_time, self._next_token_time, self._pause_end_time) - time.monotonic()

    def _reserve_capacity(self, cache_key: str, reservation: RequestReservation) -> None:
        earliest_time = time.monotonic() - _MAX_BURST_SECONDS
        token_seconds = reservation.token_count * self._seconds_per_token
        self._next_request_time = max(self._next_request_time, earliest_time) + self._seconds_per_request
        self._next_token_time = max(self._next_token_time, earliest_time) + token_seconds
        self._reservations[cache_key] = reservation


def _compute_interval(*rates_per_minute: float | None) -> float:
    """Return the seconds per unit at the lowest of the rates that are not None."""
    return _RATE_WINDOW_SECONDS / min(rate or math.inf for rate in rates_per_minute)
