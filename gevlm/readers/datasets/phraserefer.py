"""PhraseRefer (Yuan et al., 2022): people's links from the phrases of ScanRefer and Nr3D descriptions to objects."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from gevlm.data.example import parse_text_column
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.text.object_tags import TAG_PATTERN

PHRASEREFER_ANNOTATOR = "phraserefer"  # its `DatasetOrigin.labelled_by`
_KEY_COLUMNS = ("scene_id", "object_id", "ann_id")
_REQUIRED_COLUMNS = (*_KEY_COLUMNS, "description", "position_start", "position_end", "labeled_id", "labeled_phrase")
_WORD_REMAINDER_PATTERN = re.compile(r"(?<=\w)\w*|")


@dataclass(frozen=True, kw_only=True)
class LinkedDescription:
    row: TableRow  # its first one, for error messages
    scene_id: str
    target: str
    text: str
    # The linked objects, by the offset in `text` at which their phrase ends. A plural phrase has several.
    object_ids_by_offset: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))


def read_phraserefer(path: Path) -> list[LinkedDescription]:
    """Read a file with one row per link. Links whose `is_sure` is 0 are omitted."""
    descriptions: dict[tuple[str, ...], LinkedDescription] = {}
    for row in read_rows(path, _REQUIRED_COLUMNS):
        scene_id, target, text = (
            row.get_text("scene_id"),
            row.get_id("object_id"),
            parse_text_column(row, "description"),
        )
        if TAG_PATTERN.search(text):
            raise row.make_error("the description already has an id tag")
        offset, object_id = _parse_phrase_end(row, text), row.get_id("labeled_id")
        if row.has_value("is_sure") and not row.get_finite_float("is_sure"):
            continue
        key = (scene_id, target, row.get_id("ann_id"), text)
        if key not in descriptions:
            descriptions[key] = LinkedDescription(row=row, scene_id=scene_id, target=target, text=text)
        if object_id not in (object_ids := descriptions[key].object_ids_by_offset[offset]):
            object_ids.append(object_id)
    return list(descriptions.values())


def _parse_phrase_end(row: TableRow, text: str) -> int:
    """Return the offset after the phrase's last word, of which some phrases omit the last letters."""
    start, end = int(row.get_finite_float("position_start")), int(row.get_finite_float("position_end")) + 1
    if not 0 <= start < end <= len(text) or text[start:end].strip() != row.get_text("labeled_phrase").strip():
        raise row.make_error("labeled_phrase is not the description from position_start to position_end, inclusive")
    match = _WORD_REMAINDER_PATTERN.match(text, start + len(text[start:end].rstrip()))
    assert match is not None
    return match.end()
