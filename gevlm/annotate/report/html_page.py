"""`report.html`: a self-contained page with the statistics and a sample of marked frames and their descriptions."""

import base64
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from gevlm.annotate.records import AnnotationResult, RejectionReason
from gevlm.annotate.report.rejection_explanations import EXPLANATIONS_BY_REASON
from gevlm.annotate.report.summary import format_summary_lines
from gevlm.text.object_tags import TAG_PATTERN, format_tag_name

MAX_KEPT_SAMPLES, MAX_SAMPLES_PER_REASON = 40, 10

type _ResultsByFrame = dict[tuple[str, int | None], list[AnnotationResult]]  # by scene id and frame number


def sample_results(results: Sequence[AnnotationResult]) -> list[AnnotationResult]:
    """Return the first kept results and the first for each rejection reason, preferring those that have a frame."""
    results_by_reason = defaultdict(list)
    for result in sorted(results, key=lambda result: result.frame_number is None):
        results_by_reason[result.rejection_reason].append(result)
    return [
        result
        for reason, reason_results in results_by_reason.items()
        for result in reason_results[: MAX_SAMPLES_PER_REASON if reason else MAX_KEPT_SAMPLES]
    ]


def render_page(
    report: Mapping[str, Any], sampled_results: Sequence[AnnotationResult], jpegs_by_key: Mapping[str, bytes]
) -> bytes:
    samples_by_reason: dict[RejectionReason | None, _ResultsByFrame] = defaultdict(dict)  # None for the kept results
    for result in sampled_results:
        results_by_frame = samples_by_reason[result.rejection_reason]
        results_by_frame.setdefault((result.example.scene_id, result.frame_number), []).append(result)
    counts = report["processing"]
    reasons = sorted((reason for reason in RejectionReason if counts.get(reason)), key=counts.get, reverse=True)
    environment = Environment(
        loader=PackageLoader("gevlm.annotate.report", "."), autoescape=True, trim_blocks=True, undefined=StrictUndefined
    )
    environment.filters |= {
        "split_tags": TAG_PATTERN.split,
        "format_tag_name": format_tag_name,
        "encode_base64": lambda content: base64.b64encode(content).decode(),
    }
    page = environment.get_template("page.html").render(
        report=report,
        summary_lines=format_summary_lines(report),
        reasons=reasons,
        explanations=EXPLANATIONS_BY_REASON,
        samples_by_reason=samples_by_reason,
        jpegs_by_key=jpegs_by_key,
    )
    return page.encode()
