"""Object tags in text, as in `a brown guitar <OBJ018>`."""

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

TAG_PATTERN = re.compile(r"\s*<\s*OBJ[ _]?([0-9]{1,9})\s*>", re.IGNORECASE)


def format_tag_name(tag_number: int) -> str:
    return f"OBJ{tag_number:03d}"


def format_tag(tag_number: int) -> str:
    return f"<{format_tag_name(tag_number)}>"


def parse_tag_numbers(text: str) -> list[int]:
    return [int(digits) for digits in TAG_PATTERN.findall(text)]


def insert_tags(text: str, tags: Iterable[tuple[int, int]]) -> str:
    """Insert a tag into `text` for each `(character_offset, tag_number)` in `tags`, which are sorted by offset."""
    boundaries = [(0, -1), *tags]
    segments = (f"{text[start:end]} {format_tag(number)}" for (start, _), (end, number) in pairwise(boundaries))
    return "".join(segments) + text[boundaries[-1][0] :]


def assign_tag_numbers(object_ids: Sequence[int | str]) -> list[int]:
    """Return `object_ids` if all are integers from 0 to 999, and otherwise the object indices."""
    if all(isinstance(object_id, int) and 0 <= object_id < 1000 for object_id in object_ids):
        return [int(object_id) for object_id in object_ids]
    return list(range(len(object_ids)))
