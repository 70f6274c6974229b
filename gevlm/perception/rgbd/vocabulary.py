"""The labels that an object can get: the built-in ones, or those of `--vocabulary`."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from gevlm.errors import InputError
from gevlm.io.text_files import read_text

MAX_VOCABULARY_SIZE = 20_000
_MAX_LABEL_LENGTH = 100
# Model-written. `length` is the typical longest side in meters, or empty if it varies widely.
_LABELS_FILE = Path(__file__).with_name("labels.csv")


@dataclass(frozen=True, kw_only=True)
class LabelVocabulary:
    labels: list[str]
    lengths: Float[np.ndarray, " labels"]  # NaN if unknown
    is_common: Bool[np.ndarray, " labels"]  # true for all of the user's
    is_selectable: Bool[np.ndarray, " labels"]  # the others only keep an object from getting a wrong label


def read_vocabulary(option: str | None) -> LabelVocabulary:
    """Return the built-in labels, and those of the file or list `option`, which are then the only selectable ones."""
    with _LABELS_FILE.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    lengths = {row["label"]: float(row["length"] or "nan") for row in rows}
    user_labels = [] if option is None else _read_user_labels(option)
    common_labels = {*user_labels, *(row["label"] for row in rows if row["is_common"] == "1")}
    selectable_labels = dict.fromkeys(user_labels or lengths)
    labels = list(selectable_labels | lengths)
    return LabelVocabulary(
        labels=labels,
        lengths=np.array([lengths.get(label, np.nan) for label in labels]),
        is_common=np.array([label in common_labels for label in labels]),
        is_selectable=np.array([label in selectable_labels for label in labels]),
    )


def _read_user_labels(option: str) -> list[str]:
    """`option` is a path unless it has a comma and names no file."""
    is_inline = "," in option and not Path(option).is_file()
    source, text = ("vocabulary", option) if is_inline else (option, read_text(Path(option)))
    lines = (line for line in text.splitlines() if not line.lstrip().startswith("#"))
    items = (item.strip().strip("\"'“”") for line in lines for item in re.split("[,;\t]", line))
    labels = list(filter(None, (" ".join(item.replace("_", " ").lower().split()) for item in items)))
    for label in labels:
        if len(label) > _MAX_LABEL_LENGTH or re.search(r"^[\W\d]*$|[][{}=:]", label) or not label.isprintable():
            raise InputError(f"{source}: {label!r:.40} is not a label", hint="list only names, one per line")
    if not 0 < len(labels) <= MAX_VOCABULARY_SIZE:
        raise InputError(f"{source}: must have 1 to {MAX_VOCABULARY_SIZE:,} labels, not {len(labels):,}")
    return labels
