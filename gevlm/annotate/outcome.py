"""Determines whether a run failed, and whether its output may replace an earlier run's."""

from collections.abc import Sequence

from gevlm.annotate.records import AnnotationResult, RejectionReason
from gevlm.data.example import Example
from gevlm.errors import Message, Option

_UNUSABLE_REASONS = (RejectionReason.TRUNCATED, RejectionReason.INVALID_JSON)
_RESUME_HINT = "Responses are cached, so a rerun sends only the missing requests"


def describe_error(
    results: Sequence[AnnotationResult], expected_count: int, stop_cause: Sequence[str | Option] | None
) -> Message | None:
    """Return the message of a run that must exit with status 1, or None."""
    if stop_cause and not any(result.requests for result in results):
        return ["stopped because ", *stop_cause]
    if stop_cause:
        counts = f"{len(results):,} of {expected_count:,} descriptions"
        return [f"stopped after {counts} because ", *stop_cause, f". {_RESUME_HINT}"]
    if errors := [result.request_error for result in results if result.request_error is not None]:
        counts = f"{len(errors):,} of {len(results):,} descriptions"
        return f"a request failed for {counts}, the last with {errors[-1]}. {_RESUME_HINT}"
    unusable_results = [result for result in results if result.rejection_reason in _UNUSABLE_REASONS]
    if unusable_results and all(result.tagged_text is None for result in results):
        reason, detail = unusable_results[-1].rejection_reason, unusable_results[-1].detail
        message = f"no response was usable; the last was rejected as {str(reason)!r}"
        if reason == RejectionReason.TRUNCATED:
            return [f"{message} (see ", Option("max_output_tokens"), ")"]
        return f"{message} ({detail[:200]})"
    return None


def can_replace_output(
    previous_output: Sequence[Example],
    source_examples: Sequence[Example],
    results: Sequence[AnnotationResult],
    *,
    is_complete: bool,
    force: bool,
) -> bool:
    """Return whether the kept `results` may replace `previous_output`. Both annotate `source_examples`.

    `is_complete` means that all of `source_examples` were processed without an error. `force` applies only then.
    """
    kept_count = sum(result.is_kept for result in results)
    if is_complete and kept_count:
        source_rows = {(example.key, example.text) for example in source_examples}
        return force or kept_count >= sum((example.key, example.text) in source_rows for example in previous_output)
    answered_keys = {
        result.example.key for result in results if result.rejection_reason != RejectionReason.REQUEST_FAILED
    }
    required_keys = {example.key for example in source_examples} & {example.key for example in previous_output}
    return kept_count >= len(previous_output) and required_keys <= answered_keys
