"""`gevlm info MODEL`."""

from typing import Any

from gevlm.cli.common import print_table, replace_unprintable
from gevlm.models.license_records import LicenseRecord
from gevlm.models.license_terms import LicenseCategory
from gevlm.models.metadata import read_metadata

_NOTE_BY_CATEGORY: dict[LicenseCategory, str] = {
    "non-commercial": "Some of these terms forbid commercial use.",
    "restricted": "Some of these terms restrict how, or by whom, the model is used.",
    "unknown": "Some terms are unknown. Check them at their source before you share the model.",
}


def summarize_model(location: str) -> dict[str, Any]:
    """Return the output of `gevlm info MODEL --json`. Only gevlm.json is read."""
    metadata = read_metadata(location)
    return {
        "format_version": metadata.format_version,
        "recipe": metadata.recipe,
        "architecture": metadata.model.architecture,
        "licenses_recorded": metadata.licenses is not None,
        "licenses": [record.model_dump() for record in metadata.list_licenses()],
    }


def print_model_summary(location: str, summary: dict[str, Any]) -> None:
    title = f"{location}: a model of format {summary['format_version']}, from the recipe {summary['recipe']}"
    print(replace_unprintable(title), end="\n\n")
    columns = list(LicenseRecord.model_fields)
    print_table(columns, (list(row.values()) for row in summary["licenses"]), text_column_count=len(columns))
    categories = {row["category"] for row in summary["licenses"]}
    notes = [note for category, note in _NOTE_BY_CATEGORY.items() if category in categories]
    if not summary["licenses_recorded"]:
        notes.append("This model records no terms, so these are inferred from the names in its metadata.")
    if notes:
        print("", *notes, sep="\n")
