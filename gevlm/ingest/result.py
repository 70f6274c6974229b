"""The result of an import, for display."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gevlm.store import Store, Transaction


@dataclass(frozen=True)
class ImportResult:
    summary: str  # one line that counts the imported data
    changed: bool  # False if the store already had identical content
    notes: list[str] = field(default_factory=list)  # warnings


def commit_import(
    store: Store, stage: Callable[[Transaction], object], replace: bool, summary: str, notes: Sequence[str] = ()
) -> ImportResult:
    """Commit `stage` as one transaction, and append the transaction's notes to `notes`."""
    result = store.commit(stage, replace)
    return ImportResult(summary=summary, changed=result.changed, notes=[*notes, *result.notes])
