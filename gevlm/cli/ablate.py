"""`gevlm ablate`."""

from collections.abc import Sequence
from typing import Any

from gevlm.ablation import DISTANCE_TABLE_ROWS, AblationConfig, run_ablation
from gevlm.cli.common import parse_arguments, print_table
from gevlm.evaluate.ablation_statistics import Estimate

type AblationRow = dict[str, Any]  # an element of "rows" in ablation.json


def main(arguments: Sequence[str], program: str) -> None:
    config = parse_arguments(AblationConfig, arguments, program)
    report = run_ablation(config)
    rows = report["rows"]
    results = rows[0]["results"]
    subsets = [subset for subset in ("unique", "multiple", "overall") if subset in results]
    columns = [(subset, metric) for subset in subsets for metric in results[subset]]

    print(f"Table 4: {report['dataset']} with its cameras, choosing among {report['objects']} objects\n")
    _print_accuracy_table(rows, [(subset, metric) for subset, metric in columns if metric.startswith("acc")])
    print("\nThe standard error is that of the first overall metric. It excludes the variance between seeds.")
    print(f"A random object scores {report['chance_accuracy']:.1f} at IoU 0.25.")
    distance_columns = [(subset, metric) for subset, metric in columns if metric.endswith("distance")]
    if distance_columns and {row["name"] for row in rows}.issuperset(DISTANCE_TABLE_ROWS.values()):
        print("\nTable 5: distance between the predicted and the target center, in meters\n")
        _print_distance_table(rows, distance_columns)
    print("\nMeans ± standard errors. Accuracy is in percent at IoU 0.25, and distances are in meters\n")
    print_table(
        ["row", *rows[0]["estimates"]],
        ([row["name"], *map(_format_estimate, row["estimates"].values())] for row in rows),
    )
    if report["comparisons"]:
        print("\nPaired differences, on the examples for which both rows have the metric\n")
        _print_comparison_table(report["comparisons"])
    print(f"\nReport: {config.out}/ablation.json")


def _print_accuracy_table(rows: Sequence[AblationRow], columns: Sequence[tuple[str, str]]) -> None:
    """Print each row's settings, and its value for each (subset, metric) in `columns`."""
    print_table(
        ["VCPE", "Detailed", "DACE", *(f"{subset} {metric}" for subset, metric in columns), "standard error"],
        (
            [
                *_format_settings(row),
                *(f"{row['results'][subset][metric]:.1f}" for subset, metric in columns),
                row["noise"],
            ]
            for row in rows
        ),
        text_column_count=3,
    )


def _print_distance_table(rows: Sequence[AblationRow], columns: Sequence[tuple[str, str]]) -> None:
    results_by_row = {row["name"]: row["results"] for row in rows}
    print_table(
        ["system", *(f"{subset} {metric.removesuffix('_distance')}" for subset, metric in columns)],
        (
            [title, *(results_by_row[row_name][subset][metric] for subset, metric in columns)]
            for title, row_name in DISTANCE_TABLE_ROWS.items()
        ),
    )


def _print_comparison_table(comparisons: Sequence[dict[str, Any]]) -> None:
    print_table(
        ["factor", "rows", "metric", "difference"],
        (
            [
                item["factor"],
                f"{item['row']} - {item['baseline_row']}",
                item["metric"],
                _format_estimate(item["difference"]),
            ]
            for item in comparisons
        ),
        text_column_count=3,
    )


def _format_estimate(estimate: Estimate) -> str:
    if estimate["standard_error"] is None:
        return f"- (n={estimate['count']})"
    return f"{estimate['mean']:.2f} ± {estimate['standard_error']:.2f} (n={estimate['count']:,})"


def _format_settings(row: AblationRow) -> list[str]:
    """Return the VCPE, Detailed and DACE cells of `row`."""
    vcpe = (row["coordinates"] or "none (Chat-3D v2)") + (" (leaks the answer)" if row["leaks"] else "")
    return [vcpe, "yes" if row["detailed"] else "-", f"T={row['temperature']}" if row["temperature"] else "-"]
