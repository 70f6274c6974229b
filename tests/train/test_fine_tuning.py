"""`gevlm train --from`, and imported tables of a user's sentences."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gevlm import Grounder, InputError, Store, ingest
from gevlm.data.scene import ObjectFeatures
from gevlm.io.filesystem import Directory
from gevlm.models.lora import build_trainable_model, merge_lora_weights
from gevlm.models.pointer.dataset import PointerDataset
from gevlm.models.serialization import save_model
from gevlm.readers.scannet.metadata import Scan
from gevlm.train.config import TrainConfig
from gevlm.train.fine_tuning import build_fine_tuning_recipe
from gevlm.train.run import load_run_corpus
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import GEVLM_COMMAND, OFFICE_CSV, run_process, snapshot_directory, write_table

SENTENCE_HEADER = ["Text", "Target", "Heading", "Position X", "Position Y"]
SENTENCE_ROWS = [["zorp", 12, "", "", ""], ["blick me", 14, 90, 1, 2]]


@pytest.fixture
def office_store(tmp_path):
    """The directory of a store with one scene and no text."""
    ingest.import_objects(OFFICE_CSV, tmp_path / "store")
    return tmp_path / "store"


def test_initial_weights_equal_the_parent_model(model_bundle, model_directory):
    config = build_fine_tuning_recipe(str(model_directory)).model
    model = build_trainable_model(config, torch.float32, seed=0, from_trained_model=True)
    assert_close(merge_lora_weights(model).state_dict(), model_bundle.model.state_dict())


@pytest.mark.cluster
def test_fine_tuning_learns_new_words_and_keeps_the_parent(tmp_path, office_store, model_directory, run_command):
    sentences_path = write_table(tmp_path / "sentences.csv", [SENTENCE_HEADER, *SENTENCE_ROWS], ";")
    parent_snapshot, run_directory = snapshot_directory(model_directory), tmp_path / "run"

    def evaluate_accuracy(directory):
        options = ["--store", office_store, "--dataset", sentences_path, "--out", tmp_path / "scores", "--json"]
        return json.loads(run_command("evaluate", directory, *options))["results"]["no camera"]["overall"]["accuracy"]

    run_command("import", "sentences", sentences_path, "--store", office_store)
    options = ["--store", office_store, "--out", run_directory, "--steps", 40, "--packs-per-step", 1]
    run_process(*GEVLM_COMMAND, "train", "--from", model_directory, *options, "--learning-rate", 2e-3)
    assert evaluate_accuracy(model_directory) < 100
    assert evaluate_accuracy(run_directory / "model") == 100

    metadata = Grounder.load(run_directory / "model").metadata
    assert metadata.model == Grounder.load(model_directory).metadata.model
    assert metadata.training["scenes"] == ["office"]
    assert snapshot_directory(model_directory) == parent_snapshot


def test_scenes_without_text_are_trained_on_unless_held_out(office_store, office_scene, model_directory, tokenizer):
    indices, store = np.arange(900), Store(office_store)
    hall = replace(office_scene.select_objects(indices % 15), name="hall", ids=tuple(indices.tolist()))
    hall = replace(hall, centers=hall.centers + np.outer(indices // 15, [6, 0, 0]))
    excluded_scenes = [replace(office_scene, name=scene_id) for scene_id in ("held-out", "scene0568_00")]
    store.put_scenes("annotated", "more", [hall, *excluded_scenes])
    store.put_scans("lists", [Scan("held-out", "", "val", None)])

    recipe = build_fine_tuning_recipe(str(model_directory))
    corpus = load_corpus(store, options=recipe.get_corpus_options())
    assert corpus.scenes.keys() == {"office", "hall"}
    dataset = PointerDataset(corpus, tokenizer, pack_tokens=384, seed=0)
    assert 50 < max(len(dataset[index].inputs.scene.centers) for index in range(8)) <= 80


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["it", 99], "row 2: scene office has no object 99"),
        (["", 3], "row 2: column text is empty"),
        (["it", 3, "", 1], "row 2: a position needs two or three"),
        (["it", 3, "", 1000, 1000], "row 2: position: it is"),
    ],
)
def test_invalid_sentence_error_names_its_row(tmp_path, office_store, row, message):
    with pytest.raises(InputError, match=message):
        ingest.import_sentences(write_table(tmp_path / "sentences.csv", [SENTENCE_HEADER, row]), office_store, "train")


def test_model_options_are_rejected(run_failing_command, office_store, model_directory, tmp_path):
    options = ["--from", model_directory, "--store", office_store, "--out", tmp_path, "--layers", 1]
    assert "--layers cannot be changed with --from" in run_failing_command("train", *options)


def test_pointer_parent_rejects_an_object_set(office_store, model_directory):
    config = TrainConfig(store=str(office_store), out="run", from_model=str(model_directory), objects="detected")
    with pytest.raises(InputError, match=r"^objects: does not apply to a pointer model"):
        load_run_corpus(config)


def test_object_token_parent_finds_the_features_of_its_proposals(tmp_path, create_model, model_bundle):
    ingest.generate_rooms(tmp_path / "store", rooms=3)
    store = Store(tmp_path / "store")
    scenes = [
        replace(scene, features=ObjectFeatures("uni3d-ti", np.ones((len(scene), 4), np.float32)))
        for scene in store.read_scenes().values()
    ]
    store.put_scenes("mask3d", "proposals", scenes)
    store.put_features("mask3d", "uni3d-ti", "features", scenes)
    model = merge_lora_weights(create_model(architecture="object_token", feature_kind="uni3d-ti", feature_dim=4))
    metadata = model_bundle.metadata.model_copy(update={"recipe": "paper", "model": model.config})
    save_model(model_bundle._replace(model=model, metadata=metadata), Directory.from_location(tmp_path / "model"))

    config = TrainConfig(store=store.location, out="run", from_model=str(tmp_path / "model"))
    assert load_run_corpus(config).features.kind == "uni3d-ti"
