"""`gevlm evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from json import dumps
from typing import Any

from gevlm.cli.common import parse_arguments, print_table
from gevlm.evaluate.config import EvaluateConfig
from gevlm.evaluate.run import evaluate


@dataclass(frozen=True, kw_only=True)
class EvaluateArguments(EvaluateConfig):
    """Evaluate a model on a dataset by its official protocol."""

    json: bool = False
    """Print the report as JSON instead of a table."""


def main(arguments: Sequence[str], program: str) -> None:
    config = parse_arguments(EvaluateArguments, arguments, program)
    report = evaluate(config)
    if config.json:
        print(dumps(report))
    else:
        _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    model, training = report["model"], report["training"]
    print(
        f"{report['dataset']}, choosing among {report['objects']} objects ({report['objects_per_scene']:g} per scene)"
    )
    layer_summary = f"at most {model['layers']} layers of " if model["layers"] else ""
    feature_kind = model["feature_kind"] or "no"
    print(f"Model: {model['recipe']}, on {layer_summary}{model['backbone']}, with {feature_kind} features")
    sources = ", ".join(training["sources"]) or "generated text"
    print(f"Trained on {sources} for {training['minutes']:g} minutes ({training['workers']})\n")
    metrics_by_row = {
        (condition, subset): metrics
        for condition, metrics_by_subset in report["results"].items()
        for subset, metrics in metrics_by_subset.items()
    }
    metric_names = list(next(iter(metrics_by_row.values())))  # the first row has every metric
    print_table(
        ["condition", "subset", *(name.replace("_", " ") for name in metric_names)],
        (
            [condition, subset, *(_format_metric(name, metrics) for name in metric_names)]
            for (condition, subset), metrics in metrics_by_row.items()
        ),
        text_column_count=2,
    )
    print("", *report["notes"], f"Predictions: {report['predictions']}", sep="\n")


def _format_metric(name: str, metrics: dict[str, float | None]) -> str:
    if (value := metrics.get(name)) is None:
        return "absent" if name in metrics else ""
    if "distance" in name:
        return f"{value:.2f} m"
    return format(value, {"count": ",", "calibration_error": ".3f"}.get(name, ".1f"))
