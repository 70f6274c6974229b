"""The license records of a model: their collection, inheritance and storage, and `gevlm info MODEL`."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gevlm import Store
from gevlm.io.filesystem import Directory
from gevlm.models.metadata import ModelMetadata, read_metadata
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.serialization import save_model
from gevlm.store import DatasetOrigin
from gevlm.train.config import TrainConfig
from gevlm.train.export import _build_model_bundle
from gevlm.train.licenses import collect_licenses
from gevlm.train.recipes import RECIPES, VICUNA_BACKBONE
from gevlm.train.run import load_run_corpus
from gevlm.train.state import TrainState

SMALL_BACKBONE = RECIPES["small"].model.backbone
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def store(tmp_path, store_directory):
    return Store(shutil.copytree(store_directory, tmp_path / "store"))


def build_metadata(store, datasets=(), scene_ids=("generated-00000",), backbone=SMALL_BACKBONE, **options):
    metadata = ModelMetadata(
        recipe="small",
        model=PointerConfig(backbone=str(backbone), **options.pop("config", {})),
        interpreter=options.pop("interpreter", False),
        training={"sources": dict.fromkeys(datasets, 1), "scenes": list(scene_ids)} | options,
    )
    metadata.licenses = collect_licenses(metadata, store, store.read_scenes(scene_ids=scene_ids))
    return metadata


def write_metadata(directory, metadata, **changes):
    directory.mkdir()
    fields = {key: value for key, value in (metadata.model_dump() | changes).items() if value is not None}
    (directory / "gevlm.json").write_text(json.dumps(fields))
    return directory


def get_categories(metadata):
    return {(record.component, record.name): record.category for record in metadata.list_licenses()}


def test_model_of_generated_rooms_has_only_permissive_terms(store):
    metadata = build_metadata(store, ["generated/train"], interpreter=True)
    assert [list(record.values()) for record in metadata.model_dump()["licenses"]] == [
        ["backbone", SMALL_BACKBONE, "Apache-2.0", "permissive"],
        ["dataset", "generated/train", "MIT", "permissive"],
        ["interpreter", ENCODER, "Apache-2.0", "permissive"],
        ["scenes", "generated", "MIT", "permissive"],
    ]


@pytest.mark.parametrize("datasets", [[], ["generated/train"], ["sqa3d/train"]])
def test_scannet_terms_apply_whatever_the_text(store, datasets):
    assert get_categories(build_metadata(store, datasets, ["scene0000_00"]))["scenes", "ScanNet"] == "non-commercial"


def test_unidentified_inputs_have_unknown_terms(store):
    config = {"feature_kind": "uni3d-g", "feature_dim": 4}
    metadata = build_metadata(store, ["sentences/train"], ["office"], "acme/llama", objects="mask3d", config=config)
    assert get_categories(metadata) == {
        ("backbone", "acme/llama"): "unknown",
        ("dataset", "sentences/train"): "unknown",
        ("features", "uni3d-g"): "unknown",
        ("objects", "mask3d"): "unknown",
        ("scenes", "other"): "unknown",
    }


def test_record_of_local_backbone_omits_its_parent_directories(tmp_path, store):
    assert get_categories(build_metadata(store, backbone=tmp_path / "llama"))["backbone", "llama"] == "unknown"


def test_imported_scene_with_generated_id_has_unknown_terms(store, office_scene):
    store.put_scenes("annotated", "mine.csv", [replace(office_scene, name="generated-00000")], replace=True)
    assert get_categories(build_metadata(store))["scenes", "other"] == "unknown"


def test_derived_dataset_has_terms_of_its_source(store):
    assert get_categories(build_metadata(store, ["scan2cap/train"]))["dataset", "scan2cap/train"] == "non-commercial"


@pytest.mark.parametrize(("annotator", "category"), [("geometry", "permissive"), ("gpt-4o", "unknown")])
@pytest.mark.parametrize("key", ["sources", "model_labelled_landmarks"])
def test_annotated_dataset_has_terms_of_its_source_and_annotator(store, annotator, category, key):
    examples = store.read_examples("generated/train")[:1]
    store.put_examples("tagged", "train", "annotate", examples, DatasetOrigin("scanrefer/train", annotator))
    categories = get_categories(build_metadata(store, **{key: {"tagged/train": 1}}))
    assert categories["dataset", "scanrefer/train"] == "non-commercial"
    assert categories["annotations", annotator] == category


@pytest.mark.parametrize("changes", [{}, {"format_version": 4, "licenses": None}], ids=["recorded", "format 4"])
def test_terms_are_inherited_through_two_generations(tmp_path, store, changes):
    first = build_metadata(store, ["scanqa/train"], ["scene0000_00"], VICUNA_BACKBONE, interpreter=True)
    second = build_metadata(store, ["sentences/train"], backbone=write_metadata(tmp_path / "first", first, **changes))
    third = build_metadata(store, backbone=write_metadata(tmp_path / "second", second))
    assert get_categories(third) == {
        ("backbone", VICUNA_BACKBONE): "restricted",
        ("dataset", "scanqa/train"): "non-commercial",
        ("dataset", "sentences/train"): "unknown",
        ("scenes", "ScanNet"): "non-commercial",
        ("scenes", "generated"): "permissive",
    }


def test_format_4_terms_are_inferred_for_all_ancestors(tmp_path, store):
    ancestors = {"sources": {"nr3d/train": 1}, "adapted_from": {"sources": {"scanrefer/train": 1}}}
    metadata = build_metadata(store, [], ["scene0000_00", "generated-00000"], interpreter=True, adapted_from=ancestors)
    directory = write_metadata(tmp_path / "model", metadata, format_version=4, licenses=None)
    assert get_categories(read_metadata(directory)) == {
        ("backbone", SMALL_BACKBONE): "permissive",
        ("dataset", "nr3d/train"): "unknown",
        ("dataset", "scanrefer/train"): "non-commercial",
        ("interpreter", ENCODER): "permissive",
        ("scenes", "ScanNet"): "non-commercial",
        ("scenes", "other"): "unknown",
    }


def test_export_of_fine_tuned_model_stores_its_terms_and_those_of_its_parent(tmp_path, store, model_bundle):
    parent_licenses = build_metadata(store, ["scanrefer/train"], ["scene0000_00"]).licenses
    parent_metadata = model_bundle.metadata.model_copy(update={"licenses": parent_licenses})
    save_model(model_bundle._replace(metadata=parent_metadata), Directory.from_location(tmp_path / "parent"))
    config = TrainConfig(store=str(tmp_path / "store"), out=str(tmp_path / "run"), from_model=str(tmp_path / "parent"))
    record = SimpleNamespace(recipe=config.resolve_recipe(), workers="1", precision="fp32")
    plan = SimpleNamespace(
        config=config, record=record, corpus=load_run_corpus(config), tokenizer=model_bundle.tokenizer
    )
    checkpoint = SimpleNamespace(state=TrainState(planned_steps=0), load_weights_into=lambda model: None)
    save_model(_build_model_bundle(plan, checkpoint, None), Directory.from_location(tmp_path / "model"))
    assert json.loads((tmp_path / "model/gevlm.json").read_text())["licenses"] == [
        {"component": "backbone", "name": SMALL_BACKBONE, "license": "Apache-2.0", "category": "permissive"},
        {"component": "dataset", "name": "generated/train", "license": "MIT", "category": "permissive"},
        {"component": "dataset", "name": "scanrefer/train", "license": "CC-BY-NC-SA-3.0", "category": "non-commercial"},
        {"component": "scenes", "name": "ScanNet", "license": "ScanNet Terms of Use", "category": "non-commercial"},
        {"component": "scenes", "name": "generated", "license": "MIT", "category": "permissive"},
    ]


def test_info_shows_terms_of_model(tmp_path, store, run_command):
    metadata = build_metadata(store, ["nr3d/train"], ["scene0000_00"])
    directory = write_metadata(tmp_path / "model", metadata)
    output = " ".join(run_command("info", directory).split())
    assert "scenes ScanNet ScanNet Terms of Use non-commercial" in output
    assert "forbid commercial use" in output and "Some terms are unknown" in output and "inferred" not in output
    summary = json.loads(run_command("info", directory, "--json"))
    assert (summary["licenses_recorded"], summary["licenses"]) == (True, metadata.model_dump()["licenses"])


@pytest.mark.parametrize("arguments", [[], ["model", "--store", "store"], ["model", "--sources"]])
def test_info_needs_either_model_or_store(run_failing_command, arguments):
    assert "either MODEL or --store" in run_failing_command("info", *arguments)


def test_info_reports_malformed_training_section(tmp_path, store, run_failing_command):
    directory = write_metadata(tmp_path / "model", build_metadata(store), licenses=None, training={"scenes": 3})
    assert "gevlm.json: training.scenes" in run_failing_command("info", directory)
