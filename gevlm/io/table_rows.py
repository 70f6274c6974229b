"""A table's rows and column names, with errors that name the file, row and column."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gevlm.errors import InputError

_MAX_REPORTED_COLUMNS = 50
_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")
AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,300 is either 1300 or 1.3


@dataclass(frozen=True, slots=True)
class TableRow:
    """One row of a table. The getters raise an `InputError` that names the file, row and column."""

    source: str  # the file name to show in errors
    row_number: int  # 1-based; for CSV, the number that a spreadsheet shows
    cells: dict[str, Any]  # by normalized column name
    is_typed: bool = True  # False for CSV and spreadsheets, where a string may represent a number
    decimal_mark: str | None = "."  # None if it cannot be inferred from the file
    headings: Mapping[str, str] | None = None  # the file's name for each column that was renamed

    def get_heading(self, column: str) -> str:
        return self.headings.get(column, column) if self.headings else column

    def make_error(self, cause: str) -> InputError:
        return InputError(f"{self.source}, row {self.row_number}: {cause}")

    def has_value(self, column: str) -> bool:
        """Return False if the cell is missing, null, NaN or the empty string."""
        value = self.cells.get(column)
        return not (value is None or value == "" or value != value)

    def get_value(self, column: str) -> Any:
        if not self.has_value(column):
            raise self.make_error(f"column {self.get_heading(column)} is empty")
        return self.cells[column]

    def get_text(self, column: str) -> str:
        """Return the cell as a string. An integral float is formatted as an integer."""
        value = self.get_value(column)
        if isinstance(value, list | dict):
            raise self.make_error(f"column {self.get_heading(column)} must be text, not a list or an object")
        text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        if not is_valid_unicode(text):
            raise self.make_error(f"column {self.get_heading(column)} is not valid Unicode")
        return text

    def get_id(self, column: str) -> str:
        return normalize_id(self.get_text(column))

    def get_finite_float(self, column: str) -> float:
        """Parse the cell as a finite number. A decimal comma and the Unicode minus sign are accepted."""
        value = raw_value = self.get_value(column)
        if isinstance(value, str):
            if AMBIGUOUS_NUMBER_PATTERN.fullmatch(value) and value[-4] != self.decimal_mark:
                raise self.make_error(
                    f"column {self.get_heading(column)} holds {value!r}, which may be thousands or a decimal; "
                    "save the numbers with a decimal point and no thousands separator"
                )
            value = value.replace(",", ".").replace("\N{MINUS SIGN}", "-")
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except TypeError, ValueError, OverflowError:
            number = math.nan
        if not math.isfinite(number):
            raise self.make_error(
                f"column {self.get_heading(column)} holds {raw_value!r:.40}, which is not a finite number"
            )
        return number


@dataclass(frozen=True)
class HeaderSpec:
    """The columns that a table must have. A subclass can accept other names for them."""

    required_columns: Sequence[str]

    def find_missing_columns(self, columns: Collection[str]) -> list[str]:
        return [name for name in self.required_columns if name not in columns]

    def validate_columns(self, columns: Collection[str], source: str) -> None:
        if missing_columns := self.find_missing_columns(columns):
            raise InputError(
                f"{source}: no column {', '.join(missing_columns)}; the table needs {', '.join(self.required_columns)}"
            )


def is_valid_unicode(text: str) -> bool:
    """Return False if `text` has a lone surrogate, which comes from a JSON escape or a non-UTF-8 argument."""
    return text.isascii() or not _SURROGATE_PATTERN.search(text)


def normalize_id(text: str) -> str:
    """Convert `12.0` to `12`, since some tools export integer ids as floats. Other ids are unchanged."""
    return text.removesuffix(".0") if text.endswith(".0") and re.fullmatch(r"[0-9]+\.0", text) else text


def normalize_column_name(heading: str) -> str:
    """Convert `heading` to snake case: `Size X`, `size-x` and `sizeX` all become `size_x`."""
    heading = unicodedata.normalize("NFC", heading)  # a combining accent is not a word character
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


@lru_cache(maxsize=64)
def normalize_header(headings: tuple[str, ...], source: str) -> list[str]:
    """Return the normalized column names, which must be unique unless they are empty."""
    names = [normalize_column_name(str(heading)) for heading in headings]
    seen_names: set[str] = set()
    for name in filter(None, names):
        if name in seen_names:
            raise InputError(f"{source}: two columns are named {name}")
        seen_names.add(name)
    return names


def find_unread_columns(rows: Iterable[TableRow], read_columns: Collection[str]) -> Iterator[str]:
    """Yield the column of each non-empty cell outside `read_columns`."""
    return (column for row in rows for column in row.cells if column not in read_columns and row.has_value(column))


def describe_unread_columns(source: str, columns: Iterable[str], kind: str = "columns") -> list[str]:
    """Return one warning that lists `columns`, or an empty list if there are none."""
    names = [f"{name:.40}" or "(no heading)" for name in dict.fromkeys(columns)]
    if not names:
        return []
    remainder = f" and {len(names) - _MAX_REPORTED_COLUMNS:,} more" if len(names) > _MAX_REPORTED_COLUMNS else ""
    return [f"{source}: {kind} that were not read: {', '.join(names[:_MAX_REPORTED_COLUMNS])}{remainder}"]
