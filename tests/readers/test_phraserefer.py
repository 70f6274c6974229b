import json
from dataclasses import replace

import pytest

from gevlm import InputError, Store, ingest
from gevlm.data.example import MODEL_LABELED_SUBSET
from gevlm.store import DatasetOrigin
from gevlm.training_data.corpus import CorpusOptions, load_corpus
from tests.support.helpers import OFFICE_CSV

TEXT = "the chair by the desks, facing the window and a door"
DESCRIPTION = {"scene_id": "office", "object_id": "5", "object_name": "chair", "ann_id": "0", "description": TEXT}
DATASET = "scanrefer-by-phraserefer/train"


def build_link(phrase, labeled_id, **changes):
    start = TEXT.index(phrase)
    positions = {"position_start": str(start), "position_end": str(start + len(phrase) - 1)}
    return DESCRIPTION | positions | {"labeled_id": str(labeled_id), "labeled_phrase": phrase, "is_sure": 1} | changes


LINKS = [
    build_link("windo", 7),
    build_link("desks", 4),
    build_link("desks", 3),
    build_link("desks", 3),
    build_link("chair ", 5),
    build_link("door", 8, is_sure=0),
]


def write_json(path, rows):
    path.write_text(json.dumps(rows))
    return path


@pytest.fixture
def store(tmp_path):
    ingest.import_objects(OFFICE_CSV, tmp_path / "store")
    ingest.import_dataset("scanrefer", write_json(tmp_path / "train.json", [DESCRIPTION]), tmp_path / "store", "train")
    return Store(tmp_path / "store")


def test_import_tags_sure_links_and_takes_landmarks_from_singular_phrases(store, tmp_path):
    path = write_json(tmp_path / "links.json", [*LINKS, build_link("chair", 6, object_id="6")])
    result = ingest.import_phraserefer(path, store.location)
    assert result.notes == ["skipped 1 descriptions that are not in scanrefer/train"]
    (example,) = Store(store.location).read_examples(DATASET)
    tagged_text = "the chair <OBJ005> by the desks <OBJ003> <OBJ004>, facing the window <OBJ007> and a door"
    assert (example.answers, example.landmarks, example.subsets) == ((tagged_text,), ("7",), ())
    assert not ingest.import_phraserefer(path, store.location).changed


def test_training_prefers_links_to_the_labels_of_a_model(store, tmp_path, run_command):
    model_examples = [replace(example, landmarks=("3",)) for example in store.read_examples("scanrefer/train")]
    for name in ("a-model", "z-model"):
        origin = DatasetOrigin(dataset="scanrefer/train", labelled_by=name)
        store.commit(
            lambda stage, o=origin: stage.put_examples(o.labelled_by, "train", "job", model_examples, o), False
        )
    run_command("import", "phraserefer", write_json(tmp_path / "links.json", LINKS), "--store", store.location)
    store = Store(store.location)
    for dataset_names in ([], [DATASET]):
        ((example,),) = load_corpus(store, dataset_names).datasets.values()
        assert (example.landmarks, example.subsets) == (("7",), (MODEL_LABELED_SUBSET,))
    options = CorpusOptions(use_detailed_scanrefer=True, merge_landmark_labels=False)
    assert list(load_corpus(store, ["scanrefer/train"], options).datasets) == [DATASET, "scanrefer/train"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_end": "10"}, "row 1: labeled_phrase is not the description from position_start"),
        ({"position_start": str(4 - len(TEXT))}, "row 1: labeled_phrase is not"),
        ({"labeled_id": "99"}, "row 1: scene office has no object 99"),
        ({"description": f"{TEXT} <OBJ001>"}, "already has an id tag"),
        ({"scene_id": "kitchen"}, "none of its descriptions is in scanrefer/train or nr3d/train"),
    ],
)
def test_invalid_file_is_rejected(store, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        ingest.import_phraserefer(
            write_json(tmp_path / "links.json", [build_link("chair", 5) | changes]), store.location
        )
    assert Store(store.location).list_datasets() == ["scanrefer/train"]
