"""The conversion of a run to the built-in model's files, and the inverse conversion by `assemble_builtin_model`."""

import json
import shutil
import time
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from gevlm import InputError, Store, ingest
from gevlm.models.builtin_assembly import assemble_builtin_model
from gevlm.models.builtin_location import PACKAGED_FILES
from gevlm.models.lora import build_trainable_model
from gevlm.models.metadata import read_metadata
from gevlm.models.serialization import load_model
from gevlm.train import builtin_export
from gevlm.train.builtin_export import export_builtin_model
from gevlm.train.checkpoint import CHECKPOINT_DIRECTORY, Checkpoint, get_checkpoint_weights, write_checkpoint
from gevlm.train.config import TrainConfig
from gevlm.train.export import export_model
from gevlm.train.licenses import collect_licenses
from gevlm.train.run import load_run_corpus
from gevlm.train.run_plan import resolve_run
from gevlm.train.state import StepRecord, TrainState
from tests.support.helpers import OFFICE_CSV


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, store_directory):
    """An exported run on two layers of the real backbone. Its checkpoint has random weights, so it needs no Ray."""
    directory = tmp_path_factory.mktemp("builtin-run")
    config = TrainConfig(store=str(store_directory), out=str(directory), steps=1, layers=2, lora_layers=1, workers=1)
    plan = resolve_run(config, load_run_corpus(config), None, time.time())
    weights = get_checkpoint_weights(build_trainable_model(plan.record.recipe.model, torch.float32, seed=0))
    for name, weight in weights.items():
        if ".lora_B." in name:  # otherwise zero
            torch.nn.init.normal_(weight, std=0.1)
    record = StepRecord(step=1, loss=1, dace_loss=1, accuracy=0, query_count=1, seconds=1)
    checkpoint = Checkpoint(state=TrainState(planned_steps=1, history=[record]), weights=weights, optimizer_state={})
    write_checkpoint(plan.run_directory / CHECKPOINT_DIRECTORY, checkpoint)
    export_model(plan)
    yield directory
    shutil.rmtree(directory)


def write_run_metadata(directory, metadata):
    (directory / "model").mkdir(parents=True)
    (directory / "model/gevlm.json").write_text(metadata.model_dump_json())
    return str(directory)


def test_assembled_model_equals_exported_model_within_float16_tolerance(tmp_path, monkeypatch, run_directory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    export_builtin_model(str(run_directory), out=tmp_path / "packaged")
    assert {path.name for path in (tmp_path / "packaged").iterdir()} == set(PACKAGED_FILES)
    assert str(tmp_path.parent) not in (tmp_path / "packaged/gevlm.json").read_text()

    actual, expected = load_model(assemble_builtin_model(tmp_path / "packaged")), load_model(run_directory / "model")
    assert_close(actual.model.state_dict(), expected.model.state_dict(), rtol=1e-3, atol=1e-4)
    assert json.loads(actual.tokenizer.tokenizer_json) == json.loads(expected.tokenizer.tokenizer_json)
    assert (actual.metadata.model, actual.metadata.licenses) == (expected.metadata.model, expected.metadata.licenses)
    for path in expected.interpreter_directory.iterdir():
        assert (actual.interpreter_directory / path.name).read_bytes() == path.read_bytes(), path.name
    shutil.rmtree(tmp_path / "cache")


@pytest.mark.parametrize(
    ("scene_id", "dataset", "expected_cause"),
    [
        ("scene0000_00", "generated/train", "scenes: ScanNet"),
        ("office", "generated/train", "scenes: other"),
        ("generated-99999", "generated/train", "scenes: other"),
        ("generated-00000", "sqa3d/train", "dataset: sqa3d/train"),
        ("generated-00000", "sentences/train", "dataset: sentences/train"),
    ],
)
def test_run_on_other_than_generated_data_is_rejected(
    tmp_path, run_directory, office_scene, scene_id, dataset, expected_cause
):
    ingest.generate_rooms(tmp_path / "store", rooms=2, descriptions=1, frames=False)
    store = Store(tmp_path / "store")
    if scene_id != "generated-00000":
        store.put_scenes("annotated", str(OFFICE_CSV), [replace(office_scene, name=scene_id)])
    metadata = read_metadata(run_directory / "model")
    metadata.training |= {"sources": {dataset: 1}, "scenes": [scene_id]}
    metadata.licenses = collect_licenses(metadata, store, store.read_scenes(scene_ids=[scene_id]))
    with pytest.raises(InputError, match=rf"gevlm did not generate \({expected_cause}\)"):
        export_builtin_model(write_run_metadata(tmp_path / "run", metadata), out=tmp_path / "packaged")
    assert not (tmp_path / "packaged").exists()


def test_fine_tuned_run_is_rejected(tmp_path, run_directory):
    metadata = read_metadata(run_directory / "model")
    metadata.training["adapted_from"] = {}
    with pytest.raises(InputError, match="is fine-tuned"):
        export_builtin_model(write_run_metadata(tmp_path / "run", metadata), out=tmp_path / "packaged")


def test_run_without_its_final_checkpoint_is_rejected(tmp_path, run_directory):
    run_location = write_run_metadata(tmp_path / "run", read_metadata(run_directory / "model"))
    with pytest.raises(InputError, match="must be that of step 1"):
        export_builtin_model(run_location, out=tmp_path / "packaged")


def test_weights_over_the_size_limit_are_not_written(tmp_path, monkeypatch, run_directory):
    monkeypatch.setattr(builtin_export, "MAX_PACKAGED_BYTES", 6_000_000)
    with pytest.raises(InputError, match="would exceed 6,000,000 bytes"):
        export_builtin_model(str(run_directory), out=tmp_path / "packaged")
    assert not (tmp_path / "packaged").exists()
