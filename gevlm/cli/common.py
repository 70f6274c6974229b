"""Argument parsing and terminal output that the commands share."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import tyro
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gevlm.progress import log_message

if TYPE_CHECKING:
    from gevlm.ingest import ImportResult

ReplaceFlag = Annotated[
    bool,
    tyro.conf.arg(help="Override conflicts with stored data. Data that refers to a changed scene becomes stale."),
]
_CONSOLE_WIDTH = 1000  # columns; wide enough that no cell is truncated


def parse_arguments[Result](target: Callable[..., Result], arguments: Sequence[str], program: str) -> Result:
    """Call the function or dataclass `target` with the parsed `arguments`. `program` is shown in the usage line."""
    return tyro.cli(target, args=arguments, prog=program, config=(tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1) -> None:
    """Print a table whose first `text_column_count` columns are left-aligned, and the rest right-aligned."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_column_count else "right")
    for row in rows:
        table.add_row(*(Text(replace_unprintable(str(cell))) for cell in row))
    Console(width=_CONSOLE_WIDTH).print(table)


def print_notes(notes: Iterable[str]) -> None:
    """Print `notes` to standard error, so that standard output contains only the result."""
    for note in notes:
        print(replace_unprintable(f"Note: {note}"), file=sys.stderr)


def print_import_result(result: ImportResult) -> None:
    for note in result.notes:
        log_message(replace_unprintable(note))
    print(replace_unprintable(f"{'Stored' if result.changed else 'Unchanged:'} {result.summary}"))


def replace_unprintable(text: str) -> str:
    """Replace unprintable characters with spaces, so that user data cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else " " for character in text)
