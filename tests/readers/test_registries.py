"""A new dataset or scene file format needs only its definition and one registry entry."""

import json
import pickle
import sys

import numpy as np
import pytest

from gevlm import Scene, Store
from gevlm.data.example import Example, ExampleRow
from gevlm.io.table_rows import TableRow
from gevlm.io.tabular import read_rows
from gevlm.readers.datasets.registry import DATASET_SPECS, get_dataset_spec, list_subset_names
from gevlm.readers.datasets.spec import DatasetSpec, derive_caption_examples
from gevlm.readers.object_table import ObjectTable
from gevlm.readers.scene_files import SCENE_FORMATS, parse_scene_file
from gevlm.readers.scene_format import SceneFormat
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import OFFICE_CSV, run_process, write_table

BOX_COLUMNS = ("x", "y", "z", "size_x", "size_y", "size_z")


def read_toy_examples(path):
    def parse_example(row):
        return Example(
            key=str(row.row_number),
            scene_id="office",
            text=row.get_text("phrase"),
            target=row.get_id("box"),
            subsets=(row.get_text("level"),),
        )

    return [ExampleRow(row, parse_example(row)) for row in read_rows(path, ["phrase", "box", "level"])]


def read_toy_scene(file):
    """Read packed float64 boxes. They are not valid UTF-8, so the text formats must not be tried first."""
    boxes = np.frombuffer(file.content).reshape(-1, 6).tolist()
    rows = [
        TableRow(file.name, row_number, {"label": "crate", **dict(zip(BOX_COLUMNS, box, strict=True))})
        for row_number, box in enumerate(boxes, 1)
    ]
    return ObjectTable(rows, source=file.name, default_scene_id=file.default_scene_id, conventions=file.conventions)


@pytest.fixture
def toy_table(tmp_path, monkeypatch, run_command):
    """Register the dataset "toy", import its scene to `tmp_path / "store"`, and return the dataset's file."""
    spec = DatasetSpec(name="toy", read_examples=read_toy_examples, is_scored_by_iou=True, subset_names=("beginner",))
    monkeypatch.setitem(DATASET_SPECS, "toy", spec)
    run_command("import", "objects", OFFICE_CSV, "--store", tmp_path / "store")
    rows = [["phrase", "box", "level"], ["the desk", 3, "beginner"], ["the door", 1, "expert"]]
    return write_table(tmp_path / "toy.csv", rows)


def test_registered_dataset_is_imported_and_evaluated(tmp_path, toy_table, run_command, model_directory):
    assert "\n  toy " in run_command("import", "--help")
    assert "2 descriptions in toy/val" in run_command(
        "import", "toy", toy_table, "--store", tmp_path / "store", "--split", "val"
    )
    options = ["--store", tmp_path / "store", "--dataset", "toy/val", "--out", tmp_path / "scores"]
    run_command("evaluate", model_directory, *options)
    (report_path,) = (tmp_path / "scores").glob("*.json")
    (metrics_by_subset,) = json.loads(report_path.read_text())["results"].values()
    assert list(metrics_by_subset) == ["overall", "beginner"]
    assert "acc@0.25" in metrics_by_subset["beginner"]


def test_registered_derived_dataset_is_loaded_for_training(tmp_path, toy_table, run_command, monkeypatch):
    spec = DatasetSpec(name="toy-captions", source_dataset="toy", derive_examples=derive_caption_examples)
    monkeypatch.setitem(DATASET_SPECS, spec.name, spec)
    run_command("import", "toy", toy_table, "--store", tmp_path / "store", "--split", "train")
    examples = load_corpus(Store(tmp_path / "store"), ["toy-captions/train"]).datasets["toy-captions/train"]
    assert [(example.task, example.text) for example in examples] == [("caption", "the desk"), ("caption", "the door")]


def test_builtin_datasets_have_expected_weights_and_subset_order():
    names = ["sr3d/train", "generated/train", "nr3d/train", "generated-by-geometry/train"]
    assert [get_dataset_spec(name).sampling_weight for name in names] == [0.3, 0.3, 1, 1]
    assert list_subset_names() == [
        *("unique", "multiple", "easy", "hard", "view-dependent", "view-independent"),
        *("zt_wo_d", "zt_w_d", "st_wo_d", "st_w_d", "mt", "what", "is", "how", "can", "which", "others"),
    ]


def test_registered_scene_format_is_read_by_every_entry_point(tmp_path, monkeypatch, run_command, model_directory):
    monkeypatch.setitem(SCENE_FORMATS, "toy", SceneFormat(name="toy", read=read_toy_scene, suffixes=(".toy",)))
    centers = [[1, 0, 0.3], [3, 0, 0.3]]
    path = tmp_path / "depot.toy"
    path.write_bytes(np.array([[*center, 0.8, 0.6, 0.6] for center in centers]).tobytes())

    assert Scene.read(path).centers.tolist() == centers
    assert parse_scene_file(path.read_bytes(), "upload.toy").get_scene().centers.tolist() == centers
    run_command("import", "objects", path, "--store", tmp_path / "store")
    assert Store(tmp_path / "store").scene("depot").centers.tolist() == centers
    answer = json.loads(run_command("ground", model_directory, path, "the crate", "--json"))
    assert sorted(box["center"] for box in answer["objects"]) == centers


def test_unpickled_scene_class_reads_files():
    """A Ray task receives `Scene` by reference, without importing `gevlm.readers`."""
    script = f"import pickle; print(len(pickle.loads({pickle.dumps(Scene)!r}).read({str(OFFICE_CSV)!r})))"
    assert int(run_process(sys.executable, "-c", script).stdout) == len(Scene.read(OFFICE_CSV))
