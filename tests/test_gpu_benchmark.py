"""The training benchmarks, on tiny CPU models."""

import json
import subprocess
import sys

import pytest
from transformers import LlamaConfig

from benchmarks import flops
from benchmarks.training_throughput import Measurement, measure_in_alternating_rounds
from tests.support.helpers import REPOSITORY_ROOT


def build_backbone_config(layer_count):
    return LlamaConfig(
        vocab_size=99, hidden_size=64, intermediate_size=32, num_attention_heads=2, num_hidden_layers=layer_count
    )


def test_sides_alternate_on_disjoint_packs():
    calls = []

    def build_side(name):
        def measure(selection):
            calls.append((name, list(range(4)[selection])))
            return Measurement(examples_per_second=len(calls) ** 2, peak_gb=len(calls), workers=None)

        return measure

    measurements = measure_in_alternating_rounds({name: build_side(name) for name in "ab"}, round_count=2)
    assert calls == [("a", [0, 2]), ("b", [0, 2]), ("b", [1, 3]), ("a", [1, 3])]
    assert (measurements["a"].examples_per_second, measurements["a"].peak_gb) == (8.5, 4)


@pytest.mark.cluster
def test_gpu_benchmark_prints_a_stage_before_the_summary(store_directory):
    command = [sys.executable, "-m", "benchmarks", "gpu", "--tiny", "--store", store_directory, "--stages", "default"]
    output = subprocess.run(
        command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True, timeout=600
    ).stdout
    stage, summary = map(json.loads, output.splitlines())
    assert stage["default"]["examples_per_second"] > 0
    assert summary == {"benchmark": "gpu"} | stage


def test_counts_extrapolated_from_two_layers_match_a_deeper_model(store_directory, monkeypatch):
    monkeypatch.setattr(flops, "VICUNA_LAYER_COUNT", 3)
    monkeypatch.setattr(flops, "round", lambda value, _: value, raising=False)  # a tiny model's counts round to 0
    extrapolated, counted = (
        flops.count_recipes(build_backbone_config(layer_count), str(store_directory)) for layer_count in (2, 3)
    )
    for recipe_name in ("paper", "large"):
        assert min(counted[recipe_name].values()) > 0
        assert extrapolated[recipe_name] == pytest.approx(counted[recipe_name], rel=0.02)
