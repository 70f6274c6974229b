"""Parameter negotiation, output limits and rate limits, against mocks of real servers, without Ray."""

import asyncio
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

import openai.types.shared.chat_model
import pytest
from pydantic import SecretStr

from gevlm.annotate.records import RejectionReason, TokenUsage
from gevlm.annotate.vlm.costs import TokenPrice
from gevlm.annotate.vlm.parameters import DEFAULT_MAX_OUTPUT_TOKENS, WARMUP_RESPONSE_COUNT, OutputRange, RequestOptions
from gevlm.annotate.vlm.rate_limit_headers import ServerRateLimits, parse_rate_limits
from gevlm.annotate.vlm.request_limiter import MAX_CONSECUTIVE_FAILURES, RequestLimiter, RequestLimits
from gevlm.errors import GevlmError, Option
from tests.support.mock_chat_server import (
    INPUT_TOKENS,
    MockChatServer,
    MockResponse,
    echo_description,
    make_completion,
    make_error,
)
from tests.support.server_profiles import AzureProfile, OllamaProfile, OpenAiProfile, VllmProfile

ONE_TOKEN_REQUEST = (TokenUsage(1, 1), OutputRange(1, 1))
TEXTS = [f"text {index}" for index in range(12)]


def get_finish_reasons(profile):
    return [response.body["choices"][0]["finish_reason"] for response in profile.responses if response.status == 200]


def compute_bill(profile, price):
    usages = (response.body.get("usage") for response in profile.responses)
    return sum(
        price.compute_cost(TokenUsage(usage["prompt_tokens"], usage["completion_tokens"])) for usage in usages if usage
    )


@pytest.mark.parametrize(
    ("profile", "expected_fields"),
    [
        (OpenAiProfile(echo_description), {"max_completion_tokens"}),
        (AzureProfile(echo_description, tokens_per_minute=10_000), {"max_completion_tokens"}),
        (VllmProfile(echo_description), {"max_tokens", "max_completion_tokens", "temperature"}),
        (OllamaProfile(echo_description), {"max_tokens", "max_completion_tokens", "temperature"}),
    ],
    ids=["openai", "azure", "vllm", "ollama"],
)
def test_server_works_with_default_options(send_texts, profile, expected_fields):
    with MockChatServer(profile) as server:
        outputs, status = send_texts(server, TEXTS, concurrency=2)
        call_count = len(server.calls)
        assert send_texts(server, TEXTS)[0] == outputs == TEXTS
    assert (status.stop_cause, len(server.calls)) == (None, call_count)
    assert call_count <= len(TEXTS) + 3 * 2  # at most 3 kinds of rejection, each seen by the 2 requests in flight
    assert get_finish_reasons(profile).count("stop") == len(TEXTS) and "length" not in get_finish_reasons(profile)
    assert server.calls[-1].body.keys() - {"model", "messages", "response_format"} == expected_fields


def test_server_that_rejects_max_completion_tokens_gets_max_tokens(send_texts):
    rejection = make_error(400, message="Unrecognized request argument supplied: max_completion_tokens")
    with MockChatServer(
        lambda call: rejection if "max_completion_tokens" in call.body else echo_description(call)
    ) as server:
        assert send_texts(server, ["a"])[0] == ["a"]
    assert server.calls[-1].body["max_tokens"] == DEFAULT_MAX_OUTPUT_TOKENS


def test_no_request_is_sent_without_an_output_limit(send_texts):
    def reject_output_limits(call):
        return make_error(400, message=f"{min(name for name in call.body if 'tokens' in name)} is not supported")

    with MockChatServer(reject_output_limits) as server:
        (output,), _ = send_texts(server, ["a"])
    assert (output.reason, len(server.calls)) == (RejectionReason.REQUEST_FAILED, 2)


def test_options_set_the_output_limit_and_extra_fields(send_texts):
    options = RequestOptions(max_output_tokens=5000, extra_body={"reasoning_effort": "low", "temperature": None})
    with MockChatServer(echo_description) as server:
        send_texts(server, TEXTS, options=options, concurrency=1)
    assert {(call.body["max_completion_tokens"], call.body["reasoning_effort"]) for call in server.calls} == {
        (5000, "low")
    }
    assert not any("temperature" in call.body for call in server.calls)


def test_explicit_temperature_is_not_dropped_when_rejected(send_texts):
    with MockChatServer(OpenAiProfile(echo_description)) as server:
        (output,), _ = send_texts(server, ["a"], options=RequestOptions(extra_body={"temperature": 0.5}))
    assert output.reason == RejectionReason.REQUEST_FAILED and "temperature" in output.detail


def test_output_limit_tracks_output_length_and_grows_after_truncation(send_texts):
    profile = OllamaProfile(echo_description, reasoning_tokens=70)

    def respond(call):
        profile.reasoning_tokens = 1000 if call.index >= WARMUP_RESPONSE_COUNT else 70
        return profile(call)

    texts = TEXTS[: WARMUP_RESPONSE_COUNT + 1]
    with MockChatServer(respond) as server:
        assert send_texts(server, texts, concurrency=1)[0] == texts
    assert [call.body["max_tokens"] for call in server.calls[-3:]] == [DEFAULT_MAX_OUTPUT_TOKENS, 400, 1600]


def test_output_that_cannot_fit_the_context_is_rejected_as_truncated(send_texts):
    profile = VllmProfile(echo_description, reasoning_tokens=9000, abort_count=0)
    with MockChatServer(profile) as server:
        (output,), _ = send_texts(server, ["a"])
    assert (output.reason, get_finish_reasons(profile)) == (RejectionReason.TRUNCATED, ["length"])


@pytest.mark.parametrize("profile_type", [OpenAiProfile, AzureProfile])
def test_request_too_large_is_never_repeated(send_texts, profile_type):
    profile = profile_type(echo_description, tokens_per_minute=INPUT_TOKENS - 1)
    with MockChatServer(profile) as server:
        (output,), _ = send_texts(server, ["a"])
    calls = [call for call, response in zip(server.calls, profile.responses, strict=True) if response.status == 429]
    assert output.reason == RejectionReason.REQUEST_FAILED and "too large" in output.detail
    assert [call.body["max_completion_tokens"] for call in calls] == [16384, 8192, 4096, 2048, 1024, 512, 257]


def test_rate_limit_header_identifies_a_request_that_is_too_large(send_texts):
    rejection = make_error(429, "429", "Rate limit exceeded.", {"x-ratelimit-limit-tokens": "10000"})
    with MockChatServer(lambda call: rejection if call.body["max_tokens"] > 9000 else echo_description(call)) as server:
        assert send_texts(server, ["a"])[0] == ["a"]
    assert [call.body["max_tokens"] for call in server.calls] == [16384, 8192]


def test_azure_content_filter_is_a_refusal_and_does_not_stop_the_job(send_texts):
    filtered_texts = [f"filtered {index}" for index in range(MAX_CONSECUTIVE_FAILURES + 5)]
    with MockChatServer(AzureProfile(echo_description, filtered_texts=filtered_texts)) as server:
        outputs, status = send_texts(server, filtered_texts, concurrency=2)
    assert ({output.reason for output in outputs}, status.stop_cause) == ({RejectionReason.REFUSED}, None)


@pytest.mark.parametrize(
    ("response", "expected_cause"),
    [
        (make_completion("", "length"), "max_output_tokens"),
        (make_completion(None), "empty response"),
        (make_completion("A chair."), "JSON schema"),
    ],
)
def test_consecutive_unusable_responses_stop_the_job(send_texts, response, expected_cause):
    with MockChatServer(lambda _: response) as server:
        _, status = send_texts(server, range(60), concurrency=2)
    assert expected_cause in str(GevlmError(status.stop_cause))
    assert MAX_CONSECUTIVE_FAILURES <= len(server.calls) < 2 * MAX_CONSECUTIVE_FAILURES


def test_rerun_of_scattered_unusable_responses_does_not_stop_the_job(send_texts):
    with MockChatServer(lambda _: make_completion("", "length")) as server:
        for start in (0, 15):
            send_texts(server, range(start, start + 15))
        outputs, status = send_texts(server, range(30))
    assert ({output.reason for output in outputs}, status.stop_cause, len(server.calls)) == (
        {RejectionReason.TRUNCATED},
        None,
        60,
    )


@pytest.mark.parametrize("max_cost", [0.02, 0.1, 0.5])
@pytest.mark.parametrize(
    ("profile_type", "reasoning_tokens"), [(OpenAiProfile, 3000), (OllamaProfile, 3000), (OllamaProfile, 10**6)]
)
def test_max_cost_bounds_the_bill_including_reasoning(send_texts, profile_type, reasoning_tokens, max_cost):
    profile, price = profile_type(echo_description, reasoning_tokens), TokenPrice(1, 10)
    with MockChatServer(profile) as server:
        _, status = send_texts(server, range(30), max_cost=max_cost, price=price)
    assert Option("max_cost") in status.stop_cause
    assert 0.6 * max_cost < compute_bill(profile, price) == pytest.approx(price.compute_cost(status.usage))
    assert compute_bill(profile, price) <= max_cost


def test_max_cost_charges_the_output_limit_when_usage_is_not_reported(send_texts):
    with MockChatServer(lambda call: MockResponse(echo_description(call).body | {"usage": None})) as server:
        send_texts(
            server, range(30), max_cost=1, price=TokenPrice(0, 100), options=RequestOptions(max_output_tokens=3000)
        )
    assert len(server.calls) == 3


def test_max_cost_stops_when_the_server_ignores_the_output_limit(send_texts):
    profile = OllamaProfile(echo_description)
    profile.get_output_limit = lambda _: None
    with MockChatServer(profile) as server:
        _, status = send_texts(
            server, range(30), max_cost=100, price=TokenPrice(1, 1), options=RequestOptions(max_output_tokens=1000)
        )
    assert "cannot be enforced" in str(GevlmError(status.stop_cause)) and len(server.calls) == 1


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({}, (None, None, 0)),
        (
            {"limit-requests": "60", "limit-tokens": "9000", "remaining-tokens": "5", "reset-tokens": "1s"},
            (60, 9000, 0),
        ),
        ({"remaining-requests": "0", "reset-requests": "1.5s", "reset-tokens": "9s"}, (None, None, 1.5)),
        ({"remaining-tokens": "0", "reset-tokens": "250ms"}, (None, None, 0.25)),
        ({"remaining-tokens": "0", "reset-tokens": "6m0s"}, (None, None, 60)),
        ({"remaining-tokens": "0", "reset-tokens": "12"}, (None, None, 12)),
        ({"limit-tokens": "-1", "remaining-tokens": "-1", "reset-tokens": "0"}, (None, None, 0)),
        ({"limit-requests": "50", "renewalperiod-requests": "10"}, (300, None, 0)),
        ({"limit-requests": "150", "renewalperiod-requests": "86400", "limit-tokens": "nan"}, (None, None, 0)),
    ],
)
def test_rate_limit_headers_are_parsed(headers, expected):
    rate_limits = parse_rate_limits({f"x-ratelimit-{name}": value for name, value in headers.items()})
    assert (rate_limits.requests_per_minute, rate_limits.tokens_per_minute, rate_limits.reset_seconds) == expected


def test_exhausted_rate_limit_pauses_all_workers_before_any_429(send_texts):
    headers = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1m0s"}
    with MockChatServer(lambda call: replace(echo_description(call), headers=headers)) as server:
        assert send_texts(server, ["a"])[1].pause_seconds > 0


async def count_admitted_requests(limiter, request_count, prefix="request"):
    """Return how many of `request_count` requests the limiter admits without blocking."""

    async def admit_request(cache_key):
        await limiter.acquire_lock("worker", cache_key)
        await limiter.acquire_capacity("worker", cache_key, *ONE_TOKEN_REQUEST)

    tasks = [asyncio.create_task(admit_request(f"{prefix} {index}")) for index in range(request_count)]
    for _ in range(10 * request_count):
        await asyncio.sleep(0)
    return sum(not task.cancel() for task in tasks)


@pytest.mark.parametrize(
    ("server_limits", "expected_count"),
    [
        ({}, 5),
        ({"requests_per_minute": 0.01}, 1),
        ({"tokens_per_minute": 0.01}, 1),
        ({"requests_per_minute": 1e9, "tokens_per_minute": 1e9}, 5),
    ],
)
def test_server_rate_limits_apply_when_lower_than_the_options(server_limits, expected_count):
    async def run_scenario():
        limiter = RequestLimiter(RequestLimits(requests_per_minute=1e6), SecretStr(""))
        await limiter.update_rate_limits(ServerRateLimits(**server_limits))
        return await count_admitted_requests(limiter, 5)

    assert asyncio.run(run_scenario()) == expected_count


def test_timeout_lowers_concurrency_and_fast_responses_raise_it():
    async def run_scenario():
        limiter = RequestLimiter(RequestLimits(requests_per_minute=1e6), SecretStr(""))
        assert await count_admitted_requests(limiter, 20) == 20
        await limiter.record_timeout("request 9")
        await limiter.record_response("worker", "request 0", TokenUsage(1, 1), is_usable=True)
        for index in range(20):
            await limiter.release_lock("worker", f"request {index}")
        return await count_admitted_requests(limiter, 20, "later")

    assert asyncio.run(run_scenario()) == 10 // 2 + 1


def test_documented_models_are_current_in_the_sdk():
    module = openai.types.shared.chat_model
    _, _, deprecations = Path(module.__file__).read_text().partition("Deprecated values")
    names = set(re.findall(r"--model (gpt[\w.-]+)", (Path(__file__).parents[2] / "docs/annotation.md").read_text()))
    assert names and names <= set(get_args(module.ChatModel))
    assert not [name for name in names if f'"{name}"' in deprecations]
