import json
from dataclasses import fields, replace

import pytest

from gevlm import InputError, Store
from gevlm.io.filesystem import Directory
from gevlm.train.config import TrainConfig
from gevlm.train.recipes import RECIPES, Recipe
from gevlm.train.run_record import RunRecord, read_resumable_record, serialize_config, write_run_record
from gevlm.training_data.corpus import load_corpus

OPTIONS_THAT_MAY_CHANGE = {
    "interpreter",
    "store",
    "out",
    "workers",
    "checkpoint_every",
    "zero",
    "activation_checkpointing",
    "offload",
    "compile",
}


@pytest.fixture(scope="module")
def config_fields(store_directory):
    return serialize_config(TrainConfig(store="", out=""), load_corpus(Store(store_directory)))


@pytest.fixture
def record(config_fields):
    return RunRecord(config=config_fields, recipe=RECIPES["small"], precision="fp32", workers="1 on CPUs")


@pytest.fixture
def run_directory(tmp_path, record):
    directory = Directory.from_location(tmp_path)
    write_run_record(directory, record)
    (directory / "checkpoints").write("step-00000001.safetensors", b"")
    return directory


@pytest.mark.parametrize("recipe_name", RECIPES)
def test_record_round_trips(run_directory, record, recipe_name):
    record = replace(record, recipe=RECIPES[recipe_name])
    write_run_record(run_directory, record)
    assert read_resumable_record(run_directory, "RUN", record.config) == record


def test_packs_per_micro_batch_round_trips(run_directory, record):
    record = replace(record, packs_per_micro_batch=4)
    write_run_record(run_directory, record)
    assert read_resumable_record(run_directory, "RUN", record.config) == record


def test_run_without_a_length_option_keeps_its_recorded_time_budget(run_directory, record, config_fields):
    write_run_record(run_directory, replace(record, config=config_fields | {"minutes": 10.0}))
    assert read_resumable_record(run_directory, "RUN", config_fields).config["minutes"] == 10
    with pytest.raises(InputError, match=r"minutes 10\.0, not 60"):
        read_resumable_record(run_directory, "RUN", config_fields | {"minutes": 60})


def test_every_field_that_affects_the_result_is_stored(run_directory, record):
    assert b"curriculum" not in run_directory.read("run.json")  # earlier releases reject the key
    record = replace(
        record, config=record.config | {"curriculum": True}, recipe=replace(record.recipe, curriculum=True)
    )
    write_run_record(run_directory, record)
    assert read_resumable_record(run_directory, "RUN", record.config) == record
    stored = json.loads(run_directory.read("run.json"))
    assert stored["recipe"].keys() == {field.name for field in fields(Recipe)}
    assert stored["config"].keys() - {"data"} == {field.name for field in fields(TrainConfig)} - OPTIONS_THAT_MAY_CHANGE


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda stored: stored.update(extra=1), "unknown key 'extra'"),
        (lambda stored: stored["config"].update(extra=1), "config: unknown key 'extra'"),
        (lambda stored: stored["recipe"].update(clipping=0), "recipe: unknown key 'clipping'"),
        (lambda stored: stored["recipe"]["model"].update(extra=1), "extra"),
        (lambda stored: stored["recipe"].pop("epochs"), "recipe: missing key 'epochs'"),
        (lambda stored: stored["recipe"].update(lr_schedule="linear"), "lr_schedule"),
        (lambda stored: stored.update(format_version=99), "a run of format 99"),
        (lambda stored: stored.update(recipe=None), "not a valid run record"),
        (lambda stored: stored["config"].update(data="0"), "was started with other data"),
    ],
)
def test_invalid_record_is_rejected(run_directory, config_fields, corrupt, message):
    stored = json.loads(run_directory.read("run.json"))
    corrupt(stored)
    run_directory.write("run.json", json.dumps(stored).encode())
    with pytest.raises(InputError, match=message):
        read_resumable_record(run_directory, "RUN", config_fields)


def test_run_without_a_checkpoint_may_restart_with_other_options(run_directory, config_fields):
    (run_directory / "checkpoints").delete("step-00000001.safetensors")
    assert read_resumable_record(run_directory, "RUN", config_fields | {"seed": 1}) is None


def test_directory_with_outputs_but_no_record_is_rejected(run_directory, config_fields):
    run_directory.delete("run.json")
    with pytest.raises(InputError, match="RUN contains checkpoints but no"):
        read_resumable_record(run_directory, "RUN", config_fields)
