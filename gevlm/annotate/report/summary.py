"""The sections of `report.json`. Every dictionary key here is part of that file's format."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gevlm.annotate.frame_selection import SkippedFrames
from gevlm.annotate.records import AnnotationResult, RejectionReason, TokenUsage
from gevlm.annotate.vlm.costs import TokenPrice, sum_usages
from gevlm.annotate.vlm.request_limiter import LimiterStatus
from gevlm.data.example import Example
from gevlm.errors import Option, OptionFormatter, format_python_option

_PAPER_REASONS = (
    RejectionReason.WRONG_FIRST_ID,
    RejectionReason.NAN,
    RejectionReason.NO_ID,
    RejectionReason.UNKNOWN_ID,
)


def count_rejections(results: Sequence[AnnotationResult]) -> dict[str, int]:
    """Return the counts of the GeVLM paper's table 6, plus those of any other reason that occurred."""
    counts = Counter(result.rejection_reason for result in results)
    rejections = {
        str(reason): counts[reason] for reason in RejectionReason if counts[reason] or reason in _PAPER_REASONS
    }
    return {"Before processing": len(results), **rejections, "After processing": counts[None]}


def summarize_ratings(results: Sequence[AnnotationResult]) -> dict[str, Any]:
    """Return the rating histogram and mean, as in the GeVLM paper's table 7."""
    scores = [result.rating.score for result in results if result.rating]
    counts = {str(score): scores.count(score) for score in range(1, 6)}
    return {"counts": counts, "rated": len(scores), "mean": round(sum(scores) / len(scores), 2) if scores else None}


def summarize_costs(
    results: Sequence[AnnotationResult], price: TokenPrice | None, limiter_status: LimiterStatus | None
) -> dict[str, Any]:
    """Return the requests, tokens and cost, without and with cached responses.

    `limiter_status` is None for a dry run, whose cost is estimated from the uncached requests.
    """

    def summarize_usage(request_count: int, usage: TokenUsage) -> dict[str, Any]:
        return {
            "requests": request_count,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "dollars": None if price is None else round(price.compute_cost(usage), 6),
        }

    requests = {request.cache_key: request for result in results for request in result.requests}.values()
    if limiter_status:
        this_run = summarize_usage(limiter_status.response_count, limiter_status.usage)
    else:
        uncached_usages = [request.usage for request in requests if not request.was_cached]
        this_run = summarize_usage(len(uncached_usages), sum_usages(uncached_usages))
    total = summarize_usage(len(requests), sum_usages(request.usage for request in requests))
    return {"this_run": this_run, "with_stored_replies": total}


def summarize_frames(results: Sequence[AnnotationResult], skipped_frames: Iterable[SkippedFrames]) -> dict[str, Any]:
    """Count each skipped frame once, although `skipped_frames` has an entry for each chunk of a scene."""
    untracked_counts: dict[str, int] = {}
    empty_depth_frames: set[tuple[str, int]] = set()
    read_errors: set[str] = set()
    for skipped in skipped_frames:
        untracked_counts[skipped.scene_id] = skipped.untracked_count
        empty_depth_frames.update((skipped.scene_id, frame_number) for frame_number in skipped.empty_depth_frames)
        read_errors.update(skipped.read_errors.values())
    return {
        "descriptions_with_a_frame": sum(result.frame_number is not None for result in results),
        "without_a_pose": sum(untracked_counts.values()),
        "with_empty_depth": len(empty_depth_frames),
        "unreadable": sorted(read_errors),
    }


def score_landmarks(
    results: Sequence[AnnotationResult], examples_by_key: Mapping[str, Example]
) -> dict[str, float] | None:
    """Return the precision ("right") and recall ("recalled"), in percent, against the dataset's landmarks."""
    predicted_count = expected_count = correct_count = 0
    for result in results:
        if result.is_kept and (expected_ids := examples_by_key[result.example.key].landmarks) is not None:
            predicted_count += len(set(result.landmarks))
            expected_count += len(set(expected_ids))
            correct_count += len(set(result.landmarks) & set(expected_ids))
    if not (predicted_count and expected_count):
        return None
    return {
        "landmarks": predicted_count,
        "right": round(100 * correct_count / predicted_count, 2),
        "recalled": round(100 * correct_count / expected_count, 2),
    }


def format_summary_lines(report: Mapping[str, Any], format_option: OptionFormatter = format_python_option) -> list[str]:
    """Format all of `report` but its two tables as sentences, for the terminal and the HTML page."""
    frames, lines = report["frames"], []
    if scores := report["known_landmarks"]:
        lines.append(
            f"The {scores['landmarks']:,} landmarks have {scores['right']:.1f}% precision and "
            f"{scores['recalled']:.1f}% recall against the dataset's landmarks, which the annotator did not receive."
        )
    lines.append(
        f"{frames['descriptions_with_a_frame']:,} descriptions have a frame. Skipped frames: "
        f"{frames['without_a_pose']:,} without a pose, {frames['with_empty_depth']:,} with empty depth, "
        f"{len(frames['unreadable']):,} unreadable."
    )
    lines += frames["unreadable"]
    titles = ("Uncached requests (estimate)" if report["dry_run"] else "This run", "Including cached responses")
    for title, costs in zip(titles, (report["spending"] or {}).values(), strict=False):
        if costs["dollars"] is None:
            cost = f"cost unknown (see {format_option(Option('price'))})"
        else:
            cost = f"${costs['dollars']:,.4f}"
        lines.append(
            f"{title}: {costs['requests']:,} requests, {costs['input_tokens']:,} input tokens, "
            f"{costs['output_tokens']:,} output tokens, {cost}."
        )
    return [*lines, *report["notes"]]
