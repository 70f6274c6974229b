"""Validation of an annotator's output: the four rules of the GeVLM paper's table 6, and an unaltered description."""

import re
from collections.abc import Container

from gevlm.annotate.records import NAN_OUTPUT, RejectionError, RejectionReason
from gevlm.text.object_tags import TAG_PATTERN, format_tag, insert_tags, parse_tag_numbers


def validate_annotation(description: str, output: str, target_tag: int, valid_tags: Container[int]) -> str:
    """Return `description` with the tags of `output` inserted. The two may differ in whitespace and case.

    Raises:
        RejectionError: If `output` violates a rule.
    """
    tag_numbers = parse_tag_numbers(output)
    is_nan = re.fullmatch(rf"\W*{NAN_OUTPUT}\W*", output, re.IGNORECASE)
    if is_nan or output.count(NAN_OUTPUT) > description.count(NAN_OUTPUT):
        raise RejectionError(RejectionReason.NAN)
    if not tag_numbers:
        raise RejectionError(RejectionReason.NO_ID)
    if invalid_tags := [tag_number for tag_number in tag_numbers if tag_number not in valid_tags]:
        raise RejectionError(RejectionReason.UNKNOWN_ID, f"there is no {format_tag(invalid_tags[0])} to name")
    if tag_numbers[0] != target_tag:
        raise RejectionError(RejectionReason.WRONG_FIRST_ID, f"the target is {format_tag(target_tag)}")
    return insert_tags(description, zip(_align_tags(description, output), tag_numbers, strict=True))


def _align_tags(description: str, output: str) -> list[int]:
    """Return the offset in `description` of each tag in `output`, by aligning their non-whitespace characters."""
    segments = ["".join(segment.split()) for segment in TAG_PATTERN.split(output)[::2]]
    # end_offsets[n] is the offset after the first n non-whitespace characters.
    end_offsets = [0, *(offset for offset, character in enumerate(description, 1) if not character.isspace())]
    output_characters = [character.lower() for character in "".join(segments)]
    if output_characters != [description[offset - 1].lower() for offset in end_offsets[1:]]:
        raise RejectionError(RejectionReason.TEXT_ALTERED)
    tag_offsets, character_count = [], 0
    for segment in segments[:-1]:
        character_count += len(segment)
        tag_offsets.append(end_offsets[character_count])
    return tag_offsets
