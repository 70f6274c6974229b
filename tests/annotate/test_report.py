"""The formats of the output files, which users' tools read."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from gevlm.annotate.frame_selection import SkippedFrames
from gevlm.annotate.records import AnnotationResult, Rating, RejectionReason, RequestRecord, TokenUsage
from gevlm.annotate.report import export, html_page, summary
from gevlm.annotate.report.rejection_explanations import EXPLANATIONS_BY_REASON
from gevlm.annotate.vlm.costs import TokenPrice
from gevlm.captures.capture import Capture
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.geometry.cameras import make_level_rotation
from tests.serving.chromium import (
    PAGE_OPTIONS_BY_DEVICE,
    assert_no_horizontal_overflow,
    launch_chromium,
    requires_chromium,
)

CAMERA_POSE = Pose(rotation=make_level_rotation(0), position=np.array([1.0, 2.0, 3.0]))
KEPT_RESULT = AnnotationResult(
    Example("a", "room", "a lamp on a desk", "3", "lamp", camera_pose=CAMERA_POSE),
    target_tag=3,
    frame_number=7,
    tagged_text="a lamp <OBJ003> on a desk <OBJ001>",
    landmarks=("1",),
    rating=Rating(score=4, reasons="fine"),
    requests=[
        RequestRecord(cache_key="x", usage=TokenUsage(1000, 10), was_cached=False),
        RequestRecord(cache_key="y", usage=TokenUsage(2000, 20), was_cached=True),
    ],
)
RESULTS = [KEPT_RESULT, AnnotationResult(Example("b", "room", "it", "0"), rejection_reason=RejectionReason.NO_FRAME)]


def test_rejection_reasons_are_pinned():
    assert list(RejectionReason) == [
        "Inconsistent first ObjId",
        "NaN values",
        "No ObjId",
        "Invalid ObjId range",
        "Description altered",
        "Refused",
        "Truncated",
        "Broken JSON",
        "Request failed",
        "Target not among the objects",
        "No usable frame",
        "Target hidden in every frame",
        "Text already holds an id",
    ]


def test_rows_jsonl_format_is_pinned():
    kept_row, rejected_row = map(json.loads, export.serialize_rows(RESULTS, "geometry").splitlines())
    assert kept_row == {
        "key": "a",
        "scene_id": "room",
        "text": "a lamp on a desk",
        "target": "3",
        "kept": True,
        "reason": None,
        "detail": "",
        "tagged": "a lamp <OBJ003> on a desk <OBJ001>",
        "landmarks": ["1"],
        "frame": 7,
        "rating": 4,
        "rating_reasons": "fine",
        "labelled_by": "geometry",
    }
    assert (rejected_row["kept"], rejected_row["reason"], rejected_row["rating"]) == (False, "No usable frame", None)


def test_detailed_scanrefer_format_is_pinned(office_scene):
    (row,) = json.loads(export.serialize_detailed_scanrefer(RESULTS, {"room": Capture(office_scene)}))
    camera = row.pop("camera")
    assert row == {
        "scene_id": "room",
        "obj_id": 3,
        "prompt": 'Repeat this description with each object\'s id after its name: "a lamp on a desk"',
        "caption": "a lamp <OBJ003> on a desk <OBJ001>",
        "isDetailedScanrefer": True,
    }
    assert list(camera) == ["position", "rotation", "lookat"]
    assert (camera["position"], camera["lookat"]) == ([1, 2, 3], pytest.approx([2, 2, 3]))


def test_report_sections_are_pinned():
    assert summary.count_rejections(RESULTS) == {
        "Before processing": 2,
        "Inconsistent first ObjId": 0,
        "NaN values": 0,
        "No ObjId": 0,
        "Invalid ObjId range": 0,
        "No usable frame": 1,
        "After processing": 1,
    }
    counts = {"1": 0, "2": 0, "3": 0, "4": 1, "5": 0}
    assert summary.summarize_ratings(RESULTS) == {"counts": counts, "rated": 1, "mean": 4}
    assert summary.summarize_costs(RESULTS, TokenPrice(1, 10), None) == {
        "this_run": {"requests": 1, "input_tokens": 1000, "output_tokens": 10, "dollars": 0.0011},
        "with_stored_replies": {"requests": 2, "input_tokens": 3000, "output_tokens": 30, "dollars": 0.0033},
    }
    skipped = SkippedFrames(scene_id="room", untracked_count=2, empty_depth_frames={5}, read_errors={6: "corrupt"})
    assert summary.summarize_frames(RESULTS, [skipped, skipped]) == {
        "descriptions_with_a_frame": 1,
        "without_a_pose": 2,
        "with_empty_depth": 1,
        "unreadable": ["corrupt"],
    }
    examples_by_key = {"a": Example("a", "room", "text", landmarks=("1", "2"))}
    assert summary.score_landmarks(RESULTS, examples_by_key) == {"landmarks": 1, "right": 100, "recalled": 50}


def render_report_page(results):
    report = {
        "dataset": "generated-by-geometry/train",
        "source": "generated/train",
        "objects": "annotated",
        "labelled_by": "geometry",
        "dry_run": False,
        "processing": summary.count_rejections(results),
        "ratings": summary.summarize_ratings(results),
        "known_landmarks": None,
        "frames": summary.summarize_frames(results, []),
        "spending": None,
        "notes": [],
    }
    return html_page.render_page(report, html_page.sample_results(results), {}).decode()


def test_page_says_when_nothing_was_kept_or_rejected():
    assert "No description was rejected" in render_report_page(RESULTS[:1])
    assert "No description was kept" in render_report_page(RESULTS[1:])


@requires_chromium
def test_page_explains_each_rejection_reason_and_links_to_its_examples(tmp_path):
    rejected_results = [
        AnnotationResult(Example(f"{reason}-{index}", "room", f"<img> {reason.name}", "0"), rejection_reason=reason)
        for reason in RejectionReason
        for index in range(12 if reason == RejectionReason.NAN else 1)
    ]
    (tmp_path / "report.html").write_text(render_report_page([KEPT_RESULT, *rejected_results]), encoding="utf-8")
    with launch_chromium() as browser:
        for page_options in PAGE_OPTIONS_BY_DEVICE.values():
            page = browser.new_page(**page_options)
            page.goto((tmp_path / "report.html").as_uri())
            rows = [" ".join(text.split()) for text in page.locator("#outcomes tr").all_inner_texts()]
            assert rows[:2] == ["Kept 1 4.0%", "Rejected 24 96.0%"]
            assert rows[2] == f"{' '.join(EXPLANATIONS_BY_REASON[RejectionReason.NAN])} 12 48.0%"
            for reason in RejectionReason:
                page.get_by_role("link", name=EXPLANATIONS_BY_REASON[reason].title).dispatch_event("click")
                expect(page.get_by_text(f"<img> {reason.name}").first).to_be_in_viewport()
            expect(page.get_by_text("10 of 12 shown")).to_have_count(1)
            assert_no_horizontal_overflow(page)
