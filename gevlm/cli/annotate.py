"""`gevlm annotate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from json import dumps
from typing import Any

from gevlm.annotate.config import AnnotateConfig
from gevlm.cli.common import parse_arguments, print_table, replace_unprintable
from gevlm.cli.options import format_cli_option


@dataclass(frozen=True, kw_only=True)
class AnnotateArguments(AnnotateConfig):
    """Tag each object that a dataset's descriptions mention with its id. Run the command again to resume."""

    json: bool = False
    """Print the report as JSON instead of tables."""


def main(arguments: Sequence[str], program: str) -> None:
    config = parse_arguments(AnnotateArguments, arguments, program)
    from gevlm.annotate.run import IncompleteAnnotationError, annotate

    try:
        _print_report(annotate(config), config.json)
    except IncompleteAnnotationError as error:
        if error.report:
            _print_report(error.report, config.json)
        raise


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    from gevlm.annotate.report.summary import format_summary_lines

    if as_json:
        print(dumps(report))
        return
    if stage_counts := report["processing"]:
        print_table(["processing", "count"], ([name, f"{count:,}"] for name, count in stage_counts.items()))
        print()
    if (ratings := report["ratings"]) and (rated_count := ratings["rated"]):
        rows = [[score, f"{count:,}", f"{count / rated_count:.1%}"] for score, count in ratings["counts"].items()]
        print_table(["rating", "count", "share"], [*rows, ["mean", f"{ratings['mean']:.2f}", ""]])
        print()
    print(*map(replace_unprintable, format_summary_lines(report, format_cli_option)), sep="\n")
    if report["dry_run"]:
        print("This was a dry run: nothing was sent or stored.")
        return
    if not stage_counts["After processing"]:
        print("Kept nothing: every description was rejected, for the reasons above.")
    elif report["stored"]:
        print(f"Stored {report['stored']:,} descriptions in {report['dataset']}, labelled by {report['labelled_by']}.")
    print(f"Report: {report['folder']}/report.html")
