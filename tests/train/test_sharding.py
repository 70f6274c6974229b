"""The worker count, the ZeRO stage, activation checkpointing, offloading and resuming change no result."""

import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pytest
from torch.testing import assert_close

from gevlm import Store
from gevlm.io.filesystem import Directory
from gevlm.models.registry import get_model_spec
from gevlm.train.checkpoint import BEST_CHECKPOINT_DIRECTORY, CHECKPOINT_DIRECTORY, load_latest_checkpoint
from gevlm.train.recipes import RECIPES
from gevlm.train.trainer_config import Sharding, TrainerConfig
from gevlm.train.validation import build_validation_packs
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import run_ranks

STEPS, CHECKPOINT_INTERVAL = 6, 3
ZERO_1 = Sharding(zero_stage=1)
ZERO_2_OFFLOAD = Sharding(zero_stage=2, offload=True)
ZERO_3 = Sharding(zero_stage=3)
MIN_MEMORY = Sharding(zero_stage=3, activation_checkpointing=True, offload=True)
CASES = [(name, sharding) for name in ("small", "paper") for sharding in (ZERO_1, ZERO_2_OFFLOAD, ZERO_3, MIN_MEMORY)]


class Run(NamedTuple):
    config: TrainerConfig
    dataset: Any
    validation_packs: list

    def copy_to(self, directory, **changes):
        """Return a run in `directory`, with `changes` applied to its config."""
        return self._replace(config=replace(self.config, run_directory=Directory.from_location(directory), **changes))

    def load_checkpoint(self, subdirectory=CHECKPOINT_DIRECTORY):
        return load_latest_checkpoint(self.config.run_directory / subdirectory)

    def load_losses(self):
        return [record.loss for record in self.load_checkpoint().state.history]


def execute_runs(directory, world_size, runs):
    run_ranks(directory, world_size, list(map(tuple, runs)))


def copy_first_half(run, directory, **changes):
    """Copy a finished run without its final checkpoint, so that it resumes from `CHECKPOINT_INTERVAL`."""
    shutil.copytree(run.config.run_directory.path, directory)
    (directory / CHECKPOINT_DIRECTORY / f"step-{STEPS:08d}.safetensors").unlink()
    return run.copy_to(directory, **changes)


def assert_same_result(run, expected_run):
    checkpoint, expected = run.load_checkpoint(), expected_run.load_checkpoint()
    assert expected.state.step == STEPS
    assert run.load_losses() == pytest.approx(expected_run.load_losses(), abs=1e-4)
    assert checkpoint.state.validation_accuracies == pytest.approx(expected.state.validation_accuracies)
    # Adam's update is invariant to the gradient's scale, so a wrong scale shows only in its state.
    assert_close(checkpoint.optimizer_state["exp_avg"], expected.optimizer_state["exp_avg"], atol=1e-4, rtol=1e-2)


@pytest.fixture(scope="module")
def create_run(store_directory, backbone_directory, tokenizer):
    def create(recipe_name, directory, packs_per_step=4, **model_changes):
        model_changes = {"cpu_quantization": None} | model_changes  # int8 amplifies rounding differences
        recipe = replace(
            RECIPES[recipe_name].with_model(backbone=str(backbone_directory), **model_changes),
            packs_per_step=packs_per_step,
            use_detailed_scanrefer=False,
        )
        store, pack_size = Store(store_directory), {"small": 160, "paper": 4}[recipe_name]
        corpus = load_corpus(store, ["generated/train"], recipe.get_corpus_options())
        dataset = get_model_spec(recipe.model).build_dataset(
            corpus, recipe.model, tokenizer, pack_size=pack_size, seed=0, max_sequence_length=2048
        )
        config = TrainerConfig(
            recipe=recipe,
            run_directory=Directory.from_location(directory),
            steps=STEPS,
            checkpoint_interval=CHECKPOINT_INTERVAL,
        )
        return Run(config, dataset, build_validation_packs(store, corpus, recipe.model, tokenizer)[:3])

    return create


@pytest.fixture(scope="module")
def finished_runs(tmp_path_factory, create_run):
    """Each case on two ranks and resumed on one, and each recipe on one rank without sharding."""
    directory = tmp_path_factory.mktemp("sharding")
    baselines = {
        "small": create_run("small", directory / "small", lora_layers=1),
        "paper": create_run("paper", directory / "paper"),
    }
    two_rank_runs = {
        (name, sharding): baselines[name].copy_to(directory / f"{name} {sharding}", sharding=sharding)
        for name, sharding in CASES
    }
    bf16_run = baselines["small"].copy_to(directory / "bf16", sharding=MIN_MEMORY, precision="bf16")
    execute_runs(directory, 2, [*two_rank_runs.values(), bf16_run])
    resumed_runs = {
        (name, sharding): copy_first_half(run, directory / f"{name} {sharding} resumed")
        for (name, sharding), run in two_rank_runs.items()
    }
    execute_runs(directory, 1, [*resumed_runs.values(), *baselines.values()])
    return {"baseline": baselines, "two ranks": two_rank_runs, "resumed": resumed_runs, "bf16": bf16_run}


@pytest.mark.cluster
def test_two_ranks_resume_a_single_rank_run_at_every_zero_stage(tmp_path, create_run):
    """A fast subset of the cluster tests below."""
    baseline = create_run("small", tmp_path / "baseline", lora_layers=1)
    execute_runs(tmp_path, 1, [baseline])
    resumed_runs = [
        copy_first_half(baseline, tmp_path / str(sharding), sharding=sharding)
        for sharding in (ZERO_1, ZERO_2_OFFLOAD, MIN_MEMORY)
    ]
    execute_runs(tmp_path, 2, resumed_runs)
    for run in resumed_runs:
        assert_same_result(run, baseline)

    accuracies = baseline.load_checkpoint().state.validation_accuracies
    best_checkpoint = baseline.load_checkpoint(BEST_CHECKPOINT_DIRECTORY)
    assert list(accuracies) == [CHECKPOINT_INTERVAL, STEPS]
    assert accuracies[best_checkpoint.state.step] == max(accuracies.values()) > 0
    assert best_checkpoint.optimizer_state == {}


@pytest.mark.cluster
def test_micro_batches_of_several_packs_match_single_packs(tmp_path, create_run):
    baseline = create_run("small", tmp_path / "baseline", lora_layers=1, dropout=0, pair_hidden_size=4)
    runs = [
        baseline.copy_to(tmp_path / str(sharding), sharding=replace(sharding, packs_per_micro_batch=pack_count))
        for sharding, pack_count in ((ZERO_1, 4), (ZERO_2_OFFLOAD, 2), (MIN_MEMORY, 2))
    ]
    execute_runs(tmp_path, 1, [baseline, *runs])
    for run in runs:
        assert_same_result(run, baseline)


@pytest.mark.cluster
def test_int8_run_resumes_exactly_and_stays_close_to_float32(tmp_path, create_run):
    float_run = create_run("small", tmp_path / "float32", lora_layers=1)
    baseline = create_run("small", tmp_path / "baseline", lora_layers=1, cpu_quantization="int8")
    sharded = baseline.copy_to(tmp_path / "sharded", sharding=MIN_MEMORY)
    execute_runs(tmp_path, 1, [float_run, baseline, sharded])
    resumed = copy_first_half(baseline, tmp_path / "resumed")
    execute_runs(tmp_path, 1, [resumed])
    assert resumed.load_losses() == baseline.load_losses() != float_run.load_losses()
    for run in (baseline, sharded):
        assert run.load_losses() == pytest.approx(float_run.load_losses(), rel=0.05)


@pytest.mark.cluster
def test_compiled_runs_match_an_eager_run(tmp_path, create_run):
    """The cases compile the whole step, the layers under activation checkpointing, and nothing."""
    baseline = create_run("small", tmp_path, lora_layers=1, pair_hidden_size=4)
    baseline = baseline.copy_to(tmp_path / "baseline", sharding=Sharding(packs_per_micro_batch=4))
    runs = [
        baseline.copy_to(
            tmp_path / str(sharding), sharding=replace(sharding, packs_per_micro_batch=4), compile_backend="aot_eager"
        )
        for sharding in (ZERO_1, Sharding(zero_stage=2, activation_checkpointing=True), MIN_MEMORY)
    ]
    execute_runs(tmp_path, 1, [baseline, *runs])
    for run in runs:
        assert_same_result(run, baseline)


@pytest.mark.cluster
def test_two_ranks_resume_a_run_with_several_packs_per_micro_batch(tmp_path, create_run):
    baseline = create_run("small", tmp_path, lora_layers=1)
    baseline = baseline.copy_to(tmp_path / "baseline", sharding=Sharding(packs_per_micro_batch=2))
    execute_runs(tmp_path, 1, [baseline])
    resumed = copy_first_half(baseline, tmp_path / "resumed")
    execute_runs(tmp_path, 2, [resumed])
    assert_same_result(resumed, baseline)


@pytest.mark.cluster
@pytest.mark.parametrize("variant", ["two ranks", "resumed"])
@pytest.mark.parametrize(("recipe_name", "sharding"), CASES, ids=str)
def test_sharded_run_matches_a_single_rank(finished_runs, recipe_name, sharding, variant):
    assert_same_result(finished_runs[variant][recipe_name, sharding], finished_runs["baseline"][recipe_name])


@pytest.mark.cluster
def test_sharded_bf16_losses_are_close_to_fp32(finished_runs):
    expected_losses = finished_runs["baseline"]["small"].load_losses()
    assert finished_runs["bf16"].load_losses() == pytest.approx(expected_losses, rel=0.05)


@pytest.mark.cluster
def test_zero_3_resumes_on_a_worker_count_that_divides_no_parameter(tmp_path, create_run):
    # LoRA's matrices have 96, 192 or 384 elements.
    baseline = create_run("small", tmp_path / "baseline", packs_per_step=5, lora_rank=4)
    execute_runs(tmp_path, 1, [baseline])
    resumed = copy_first_half(baseline, tmp_path / "resumed", sharding=ZERO_3)
    execute_runs(tmp_path, 5, [resumed])
    assert_same_result(resumed, baseline)


@pytest.mark.cluster
@pytest.mark.skipif(not shutil.which("unshare"), reason="mount namespaces are not available")
def test_full_disk_is_reported_with_the_checkpoint_step(tmp_path, create_run):
    mount_point, runs_file = tmp_path / "disk", tmp_path / "runs"
    mount_point.mkdir()
    runs_file.write_bytes(pickle.dumps([tuple(create_run("small", mount_point, packs_per_step=1))]))
    mount_command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64k none "$0" && exec "$@"', mount_point]
    rank_command = [sys.executable, Path(__file__).with_name("ranks.py"), runs_file, "0", "1", "cpu"]
    stderr = subprocess.run([*mount_command, *rank_command], capture_output=True, text=True, timeout=600).stderr
    assert re.search(f"checkpoint of step {CHECKPOINT_INTERVAL} could not be written.*No space left", stderr), stderr
