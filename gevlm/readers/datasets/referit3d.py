"""ReferIt3D's Nr3D and Sr3D (Achlioptas et al., 2020), with the subsets of their evaluation protocol."""

import hashlib
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from gevlm.data.example import Example, ExampleRow, parse_text_column
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.readers.datasets.spec import TEMPLATED_TEXT_WEIGHT, DatasetSpec, derive_caption_examples

UNSCORED_SUBSET = "outside the protocol"  # the utterance is too long, or does not mention the target's class
MAX_SCORED_TOKENS = 24
VIEW_WORDS = frozenset(
    ["front", "behind", "back", "right", "left", "facing", "leftmost", "rightmost", "looking", "across"]
)
_REQUIRED_COLUMNS = ("scan_id", "target_id", "instance_type", "utterance", "stimulus_id")
_MAX_EASY_INSTANCE_COUNT = 2  # objects of the target's class, including the target


def read_referit3d(path: Path) -> list[ExampleRow]:
    example_rows, occurrence_counts = [], Counter[str]()
    for row in read_rows(path, _REQUIRED_COLUMNS):
        scene_id, target_id = row.get_text("scan_id"), row.get_id("target_id")
        text = parse_text_column(row, "utterance")
        # Rows have no id, and the same utterance can occur more than once for a target.
        key_prefix = f"{scene_id}-{target_id}-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        occurrence_counts[key_prefix] += 1
        example = Example(
            key=f"{key_prefix}-{occurrence_counts[key_prefix]}",
            scene_id=scene_id,
            text=text,
            target=target_id,
            target_name=row.get_text("instance_type").replace("_", " "),
            landmarks=_parse_anchor_ids(row),
            subsets=_assign_subsets(row, text),
        )
        example_rows.append(ExampleRow(row, example))
    return example_rows


def _parse_anchor_ids(row: TableRow) -> tuple[str, ...] | None:
    return tuple(re.findall(r"\d+", str(row.get_value("anchor_ids")))) if row.has_value("anchor_ids") else None


def _assign_subsets(row: TableRow, text: str) -> tuple[str, ...]:
    if not (stimulus := re.search(r"-(?P<instance_count>\d+)-\d+(-\d+)*$", row.get_text("stimulus_id")[:2000])):
        raise row.make_error("column stimulus_id must read <scan>-<class>-<count>-<target>-<distractors>")
    if row.has_value("tokens"):  # a Python list literal
        matches = re.findall(r"'([^']*)'|\"([^\"]*)\"", str(row.get_value("tokens")))
        tokens = [single_quoted or double_quoted for single_quoted, double_quoted in matches]
    else:
        tokens = re.findall(r"[a-z0-9]+", text.lower())
    omits_target_class = str(row.cells.get("mentions_target_class")).lower() in ("false", "0")
    if omits_target_class or len(tokens) > MAX_SCORED_TOKENS:
        return (UNSCORED_SUBSET,)
    return (
        "easy" if int(stimulus["instance_count"]) <= _MAX_EASY_INSTANCE_COUNT else "hard",
        "view-independent" if VIEW_WORDS.isdisjoint(tokens) else "view-dependent",
    )


NR3D_SPEC = DatasetSpec(
    name="nr3d",
    read_examples=read_referit3d,
    mixes_splits=True,
    subset_names=("easy", "hard", "view-dependent", "view-independent"),
)
SR3D_SPEC = replace(NR3D_SPEC, name="sr3d", sampling_weight=TEMPLATED_TEXT_WEIGHT)
NR3D_CAPTIONS_SPEC = DatasetSpec(
    name="nr3d-captions", source_dataset="nr3d", derive_examples=derive_caption_examples, has_referring_captions=True
)
