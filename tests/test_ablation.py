import json

import numpy as np
import pytest
import torch

from gevlm import InputError, Scene, ingest
from gevlm.ablation import ABLATION_ROWS, AblationConfig, run_ablation
from gevlm.data.example import Example
from gevlm.evaluate.ablation_statistics import compare_rows, compute_chance_accuracy, compute_example_values
from gevlm.evaluate.metrics import GroundingScores
from gevlm.io.filesystem import Directory
from gevlm.models.lora import build_trainable_model, merge_lora_weights
from gevlm.models.metadata import ModelMetadata
from gevlm.models.serialization import ModelBundle, save_model
from gevlm.train.config import TrainConfig


@pytest.fixture(scope="module")
def parent_model(create_model):
    return merge_lora_weights(create_model(architecture="object_token", object_tokens=70))


@pytest.fixture(scope="module")
def parent_directory(tmp_path_factory, parent_model, tokenizer):
    directory = tmp_path_factory.mktemp("parent")
    metadata = ModelMetadata(recipe="paper", model=parent_model.config, training={})
    save_model(ModelBundle(parent_model, tokenizer, metadata), Directory.from_location(directory))
    return str(directory)


def test_rows_branch_from_the_parent_with_their_own_factors(parent_directory, parent_model):
    config = AblationConfig(store="", out="rows", from_model=parent_directory, curriculum=True)
    for row in ABLATION_ROWS:
        train_config = config.build_train_config(row)
        recipe = train_config.resolve_recipe()
        assert (recipe.model.coordinates if recipe.model.vcpe else None) == row.coordinates
        assert recipe.dace_temperature == (row.dace_temperature or 0)
        assert recipe.use_detailed_scanrefer == row.use_detailed_scanrefer
        assert (recipe.model.object_tokens, train_config.datasets) == (70, ("scanrefer/train",))

    model_config = config.build_train_config(ABLATION_ROWS[0]).resolve_recipe().model
    weights = build_trainable_model(model_config, torch.float32, seed=1, from_trained_model=True).readout.state_dict()
    for name, weight in weights.items():
        assert torch.equal(weight, parent_model.readout.state_dict()[name][..., : weight.shape[-1]]), name


def test_invalid_parent_or_row_is_rejected(model_directory):
    with pytest.raises(InputError, match="must be a model of the paper recipe"):
        run_ablation(AblationConfig(store="", out="rows", from_model=str(model_directory)))
    with pytest.raises(InputError, match="no row is named 'dace'"):
        AblationConfig(store="", out="rows", rows=("world", "dace"))
    with pytest.raises(InputError, match="vcpe cannot be changed with from_model"):
        TrainConfig(store="", out="", from_model=str(model_directory), vcpe=False).resolve_recipe()


def test_differences_are_paired_on_the_examples_to_which_a_metric_applies():
    texts = ["the Left chair", "the chair behind it", "the chair on the right.", "the bright chair"]
    examples = [Example(key=text, scene_id="room", text=text) for text in texts]

    def compute_values(distances):
        iou = (np.array(distances) == 0).astype(float)
        scores = GroundingScores(iou=iou, best_iou=iou, center_distance=np.array(distances, float), is_target=iou > 0)
        return compute_example_values(examples, scores)

    distances = {"world": [0, 1, np.nan, 0], "rotated": [0, 0, 4, 3], "rotated-dace-0.05": [5, 0, 1, 2]}
    comparisons = compare_rows({name: compute_values(values) for name, values in distances.items()})
    assert {comparison["metric"]: list(comparison["difference"].values()) for comparison in comparisons} == {
        "view-dependent accuracy": [3, 33.333, 33.333],
        "view-independent accuracy": [1, -100, None],
        "distance": [4, 0.25, 1.702],
        "miss distance": [2, -2, 1],
    }


def test_chance_accuracy_counts_every_candidate_that_overlaps_the_target():
    def build_scene(x_coordinates):
        box = {"label": "chair", "y": 0, "z": 0.5, "dx": 1, "dy": 1, "dz": 1}
        return Scene.from_rows([box | {"id": str(index), "x": x} for index, x in enumerate(x_coordinates)])

    examples = [Example(key=target, scene_id="room", text="the chair", target=target) for target in "01"]
    candidates, annotated = build_scene([0, 0.2, 0.9, 3]), build_scene([0, 6])
    assert compute_chance_accuracy(examples, {"room": candidates}, {"room": annotated}) == 100 * (2 / 4 + 0) / 2


@pytest.mark.cluster
def test_ablation_branches_from_a_curriculum_run(run_command, tmp_path, backbone_directory):
    ingest.generate_rooms(tmp_path, rooms=3, descriptions=16, frames=False)
    options = ["--store", tmp_path, "--curriculum", "--steps", 3, "--workers", 1]
    run_command(
        "train",
        "--out",
        tmp_path / "parent",
        "--recipe",
        "paper",
        "--backbone",
        backbone_directory,
        "--datasets",
        "generated/train",
        *options,
    )

    row_names = ["chat3d-v2", "rotated", "rotated-dace-0.05"]
    options += ["--from", tmp_path / "parent/model", "--dataset", "generated/val"]
    output = run_command("ablate", "--out", tmp_path / "rows", "--rows", *row_names, *options)
    report = json.loads((tmp_path / "rows/ablation.json").read_text())
    assert [row["name"] for row in report["rows"]] == row_names
    assert [comparison["factor"] for comparison in report["comparisons"]] == ["VCPE", "VCPE", "DACE", "DACE"]
    assert report["training"]["adapted_from"]["steps"] == 3
    assert "rotated-dace-0.05 - rotated" in output
