"""Validation of an annotator's output."""

from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gevlm.annotate.records import RejectionError, RejectionReason
from gevlm.annotate.validation import validate_annotation
from gevlm.text.object_tags import TAG_PATTERN, insert_tags

DESCRIPTION = "a red chair.  it is by the desk."


@pytest.mark.parametrize(
    ("output", "expected_reason"),
    [
        ("NAN", RejectionReason.NAN),
        (' "nan." ', RejectionReason.NAN),
        ("a red chair <OBJ003>.  it is by the desk NAN.", RejectionReason.NAN),
        (DESCRIPTION, RejectionReason.NO_ID),
        ("", RejectionReason.NO_ID),
        ("a red chair <OBJ003>.  it is by the desk <OBJ140>.", RejectionReason.UNKNOWN_ID),
        ("a red chair <OBJ012>.  it is by the desk <OBJ003>.", RejectionReason.WRONG_FIRST_ID),
        ("a blue chair <OBJ003>.  it is by the desk <OBJ012>.", RejectionReason.TEXT_ALTERED),
        ("a red chair <OBJ003>.", RejectionReason.TEXT_ALTERED),
    ],
)
def test_invalid_output_is_rejected_with_its_reason(output, expected_reason):
    with pytest.raises(RejectionError) as exception_info:
        validate_annotation(DESCRIPTION, output, target_tag=3, valid_tags={3, 12})
    assert exception_info.value.reason == expected_reason


def test_original_whitespace_and_case_are_restored():
    output = "A red chair<obj3>. It is by the desk <OBJ012> ."
    tagged_text = validate_annotation(DESCRIPTION, output, target_tag=3, valid_tags={3, 12})
    assert tagged_text == "a red chair <OBJ003>.  it is by the desk <OBJ012>."


@given(st.lists(st.text("aİßé <>.\n中", min_size=1).map(lambda segment: segment + "x"), min_size=1, max_size=5))
def test_valid_output_is_returned_unchanged(segments):
    description = "".join(segments)
    output = insert_tags(description, [(offset, 7) for offset in accumulate(map(len, segments))])
    assert validate_annotation(description, output, target_tag=7, valid_tags={7}) == output
    assert TAG_PATTERN.sub("", output) == description
