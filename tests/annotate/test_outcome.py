"""The exit status of a run, and whether it replaces an earlier output."""

import asyncio
from types import SimpleNamespace

import pytest

from gevlm.annotate.config import RECIPES
from gevlm.annotate.outcome import can_replace_output, describe_error
from gevlm.annotate.pipeline.steps import run_task
from gevlm.annotate.records import AnnotationResult, AnnotationTask, RejectionError, RejectionReason
from gevlm.data.example import Example

SOURCE = [Example(str(index), "room", f"text {index}", "0", "it") for index in range(4)]
REMOVED = [Example(f"removed {index}", "room", "text", "0", "it") for index in range(9)]
KEPT, NAN, FAILED = None, RejectionReason.NAN, RejectionReason.REQUEST_FAILED


def create_results(reasons):
    return [
        AnnotationResult(example, rejection_reason=reason, tagged_text="tagged" if reason in (KEPT, NAN) else None)
        for example, reason in zip(SOURCE, reasons, strict=False)
    ]


@pytest.mark.parametrize(
    ("previous_output", "reasons", "force", "expected"),
    [
        ([], [KEPT, FAILED], False, True),
        (SOURCE, [KEPT] * 4, False, True),
        (SOURCE, [KEPT, NAN, NAN, NAN], False, False),
        (SOURCE, [KEPT, NAN, NAN, NAN], True, True),
        (SOURCE, [NAN] * 4, True, False),
        (SOURCE, [KEPT], True, False),
        (SOURCE, [KEPT, KEPT, KEPT, FAILED], True, False),
        (SOURCE[:1], [FAILED, KEPT, KEPT, KEPT], False, False),
        (SOURCE[:1], [KEPT, KEPT, KEPT, FAILED], False, True),
        (SOURCE[3:], [KEPT, KEPT], False, False),
        (REMOVED, [KEPT] * 4, False, True),
        (REMOVED, [KEPT], False, False),
    ],
)
def test_replacement_loses_rows_only_if_forced(previous_output, reasons, force, expected):
    results, is_complete = create_results(reasons), len(reasons) == len(SOURCE) and FAILED not in reasons
    assert can_replace_output(previous_output, SOURCE, results, is_complete=is_complete, force=force) == expected


@pytest.mark.parametrize(
    ("reasons", "is_error"),
    [
        ([NAN, NAN], False),
        ([RejectionReason.REFUSED], False),
        ([KEPT, RejectionReason.TRUNCATED, RejectionReason.INVALID_JSON], False),
        ([RejectionReason.TRUNCATED, RejectionReason.TARGET_OCCLUDED], True),
        ([RejectionReason.INVALID_JSON], True),
    ],
)
def test_run_without_any_usable_response_is_an_error(reasons, is_error):
    assert (describe_error(create_results(reasons), len(reasons), None) is not None) == is_error


def test_failed_rating_request_keeps_the_row_and_is_an_error():
    class StubAnnotator:
        async def annotate_description(self, task):
            return "text <OBJ000> 0"

        async def rate_annotation(self, task, tagged_text):
            raise RejectionError(RejectionReason.REQUEST_FAILED, "HTTP 500")

    result = AnnotationResult(SOURCE[0], target_tag=0)
    task = AnnotationTask(result=result, candidates=SimpleNamespace(tag_numbers=[0]), marked_frame=None)
    asyncio.run(run_task(task, StubAnnotator(), RECIPES["default"], rating_fraction=1))
    assert result.is_kept
    assert "HTTP 500" in describe_error([result], 1, None)
