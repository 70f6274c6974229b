"""A half-finished format version 1 run of each architecture resumes."""

import json
import sys

import pytest

from gevlm import Grounder
from gevlm.models.migrations import MODEL_FORMAT_VERSION
from tests.support.helpers import read_losses, run_process

CHECKPOINT_STEP = 20
# The release drew a random number for every element, and ran the last layer's MLP on every token. Both determine LoRA's
# dropout masks, and other masks change the losses as much as a lost optimizer state would.
PROGRAM_WITH_RELEASED_DROPOUT_MASKS = """
import sys
from gevlm.cli.main import main
from gevlm.train import ray_train

def run_worker_with_released_masks(loop_config):
    from torch.nn.functional import dropout
    from gevlm.models import lora_linear, packed_backbone
    from gevlm.train.ray_train import _run_worker

    lora_linear.zero_random_elements = lambda values, probability: dropout(values, probability) * (1 - probability)
    packed_backbone._LLAMA_LAYER_MODULES.clear()
    _run_worker(loop_config)

ray_train._run_worker = run_worker_with_released_masks
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("recipe_name", ["small", pytest.param("paper", marks=pytest.mark.cluster)])
def test_run_resumes_with_the_losses_of_its_release(released, expected, run_command, recipe_name):
    """Later losses depend on the restored weights, optimizer state and step, and on the data order."""
    expected_run, run_directory = expected["runs"][recipe_name], released / "runs" / recipe_name
    arguments = ["train", *expected_run["options"].split(), "--out", f"runs/{recipe_name}", "--workers", 1]
    result = run_process(sys.executable, "-c", PROGRAM_WITH_RELEASED_DROPOUT_MASKS, *arguments)
    assert f"Resuming at step {CHECKPOINT_STEP}" in result.stderr
    assert read_losses(run_directory) == pytest.approx(expected_run["losses"], abs=2e-3)
    assert Grounder.load(run_directory / "model").metadata.training["steps"] == len(expected_run["losses"])
    assert json.loads((run_directory / "run.json").read_text())["format_version"] == MODEL_FORMAT_VERSION
    run_command(*arguments)  # the rewritten record is readable
