import json

import pytest

from gevlm import InputError, Store, ingest
from gevlm.readers.scannet.metadata import Scan
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import OFFICE_CSV


def test_validation_split_is_excluded_by_default_and_rejected_by_name(store_directory):
    store = Store(store_directory)
    validation_scene_ids = {example.scene_id for example in store.read_examples("generated/val")}
    assert load_corpus(store).scenes.keys().isdisjoint(validation_scene_ids)
    with pytest.raises(InputError, match="generated/val is an evaluation split"):
        load_corpus(store, ["generated/val"])


def test_training_dataset_that_describes_a_held_out_scene_is_rejected(tmp_path):
    ingest.import_objects(OFFICE_CSV, tmp_path)
    row = {"scene_id": "office", "object_id": "5", "object_name": "chair", "ann_id": "0"}
    for split in ("train", "val"):
        (tmp_path / "descriptions.json").write_text(json.dumps([row | {"description": f"a {split} chair"}]))
        ingest.import_dataset("scanrefer", tmp_path / "descriptions.json", tmp_path, split)
    with pytest.raises(InputError, match="office, which is held out by scanrefer/val"):
        load_corpus(Store(tmp_path))
    Store(tmp_path).put_scans("lists", [Scan("office", "", "test", None)])
    with pytest.raises(InputError, match="held out by ScanNet's test split"):
        load_corpus(Store(tmp_path))
