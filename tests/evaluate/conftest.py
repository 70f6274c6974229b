import json
from pathlib import Path

import pytest

from gevlm import Grounder


@pytest.fixture
def install_grounder(monkeypatch):
    """Return a function that makes `gevlm evaluate` use a stub instead of the model that it loads."""
    return lambda stub: monkeypatch.setattr(Grounder, "load", lambda location: stub)


@pytest.fixture
def run_evaluation(run_command, model_directory, tmp_path):
    """Return a function that runs `gevlm evaluate`, and returns the report and the saved prediction rows."""

    def run(store_location, dataset, *options):
        arguments = ["--store", store_location, "--dataset", dataset, "--out", tmp_path / "out", "--json", *options]
        report = json.loads(run_command("evaluate", model_directory, *arguments))
        return report, list(map(json.loads, Path(report["predictions"]).read_text().splitlines()))

    return run
