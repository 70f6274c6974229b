"""Import of Chat-Scene's and Mask3D's files, and their conversion to the paper's training rows."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from gevlm import InputError, Store, ingest
from gevlm.captures.scannet_export import write_scan
from gevlm.distributed import devices
from gevlm.models import backbone
from gevlm.models.object_token.dataset import ObjectTokenDataset
from gevlm.models.object_token.inputs import EOS_PLACEHOLDER, ID_TOKEN_OFFSET
from gevlm.readers.scannet.metadata import LABEL_MAP
from gevlm.train.config import TrainConfig
from gevlm.training_data.corpus import load_corpus

SCENE_ID = "scene0001_00"
ANSWER_INSTRUCTION = " Answer the question using a single word or phrase."


@pytest.fixture
def annotations_directory(tmp_path, office_scene):
    """Proposal n is object 14 - n. Proposal 0 is empty, 1 has no features, and 2 overlaps its object by 0.6."""
    directory, boxes = tmp_path / "annotations", np.hstack([office_scene.centers, office_scene.sizes])
    proposals = boxes[::-1].copy()
    proposals[0], proposals[2, 3] = 0, 0.6 * proposals[2, 3]
    directory.mkdir()
    labels = list(office_scene.labels)
    torch.save({SCENE_ID: {"objects": labels, "locs": torch.tensor(boxes)}}, directory / "scannet_train_attributes.pt")
    entry = {"objects": [*labels[::-1], "has no box"], "locs": torch.tensor(proposals)}
    torch.save({SCENE_ID: entry}, directory / "scannet_mask3d_train_attributes.pt")
    torch.save(
        {f"{SCENE_ID}_{n:02d}": torch.full((8,), n) for n in range(2, 15)}, directory / "scannet_mask3d_uni3d_feats.pt"
    )
    format_prompt = 'Going by "{}," give its id.'.format
    files = {
        "scanrefer_mask3d": [
            {"obj_id": 10, "prompt": format_prompt('the "red" chair'), "caption": "<OBJ010>."},
            {"obj_id": 2, "prompt": format_prompt("the plant"), "caption": "<OBJ002>."},
        ],
        "multi3dref_mask3d": [{"prompt": 'Any "chairs"?', "caption": "Yes. <OBJ009> and <OBJ010>.", "eval_type": "mt"}],
        "scanqa": [{"prompt": f"What is it?{ANSWER_INSTRUCTION}", "caption": "A desk."}],
        "sqa3d": [{"prompt": f"I sit. Can I?{ANSWER_INSTRUCTION}", "caption": "No.", "sqa_type": 3}],
        "nr3d_caption_mask3d": [{"obj_id": 4, "prompt": "<OBJ010>?", "caption": "the near chair"}],
        "detailed": [{"prompt": "tag it", "caption": "a chair <OBJ010> at a desk <OBJ012>."}],
    }
    for name, rows in files.items():
        (directory / f"{name}_train.json").write_text(json.dumps([{"scene_id": SCENE_ID} | row for row in rows]))
    return directory


def load_paper_corpus(store, **options):
    config = TrainConfig(store="", out="", recipe="paper", **options)
    corpus_options = config.resolve_recipe().get_corpus_options()
    return load_corpus(store, config.datasets, corpus_options, config.objects, config.features)


def test_chat_scene_import_gives_paper_training_mix(run_command, tmp_path, annotations_directory, tokenizer):
    command = ["import", "chat-scene", annotations_directory, "--store", tmp_path]
    assert "Stored proposals of 1 scenes" in run_command(*command)
    assert "Unchanged" in run_command(*command)
    store = Store(tmp_path)
    assert [(example.text, example.target) for example in store.read_examples("scanrefer/train")] == [
        ('the "red" chair', "4"),
        ("the plant", "12"),
    ]
    assert store.read_examples("multi3drefer/train")[0].targets == ("5", "4")
    (question,) = store.read_examples("sqa3d/train")
    assert (question.text, question.answers, question.subsets) == ("I sit. Can I?", ("No",), ("can",))
    with pytest.raises(InputError, match="needs DetailedScanRefer"):
        load_paper_corpus(store)
    run_command("import", "detailedscanrefer", annotations_directory / "detailed_train.json", "--store", tmp_path)

    corpus = load_paper_corpus(store)
    candidates = corpus.candidate_scenes[SCENE_ID]
    assert candidates.ids == tuple(range(1, 15))
    assert (candidates.features.missing_count, candidates.features.values[5, 0]) == (1, 6)
    recipe = TrainConfig(store="", out="", recipe="paper").resolve_recipe()
    model_config = recipe.with_model(feature_kind="uni3d-g").model
    dataset = ObjectTokenDataset(corpus, model_config, tokenizer, 8, seed=0)
    # The plant's proposal fails the IoU filter.
    assert dataset.row_counts == dict.fromkeys(corpus.datasets, 1) | {"objalign/train": 13}
    assert len(corpus.datasets) == 8

    def count_answers(pack_indices):
        packs = [dataset[index].targets for index in pack_indices]
        return Counter(
            tuple(targets.token_ids[targets.sample_indices == sample_index])
            for targets in packs
            for sample_index in range(targets.query_count)
        )

    first_epoch, second_epoch = count_answers(range(3)), count_answers(range(3, 6))
    assert first_epoch == second_epoch and first_epoch.total() == 20
    assert (
        ID_TOKEN_OFFSET + candidates.index_by_id["10"],
        *tokenizer.encode_cased("."),
        EOS_PLACEHOLDER,
    ) in first_epoch
    with pytest.raises(InputError, match="over the backbone's 100 tokens"):
        dataset.validate_sequence_lengths(100)


def test_paper_recipe_reports_missing_data_and_insufficient_memory(
    store_directory, run_failing_command, tmp_path, monkeypatch
):
    with pytest.raises(InputError, match="need multi3drefer/train, nr3d/train, scanqa/train, scanrefer/train, sqa3d/"):
        load_paper_corpus(Store(store_directory))
    with pytest.raises(InputError, match="have no uni3d-g features"):
        load_paper_corpus(Store(store_directory), datasets=("generated/train",), features="uni3d-g")

    monkeypatch.setattr(devices, "inspect_cpu", lambda: devices.DeviceInfo(True, 16e9))
    monkeypatch.setattr(backbone, "snapshot_download", lambda *_, **__: pytest.fail("it downloaded"))
    for recipe in ("paper", "large"):
        message = run_failing_command(
            "train", "--store", store_directory, "--out", tmp_path, "--recipe", recipe, "--workers", 1
        )
        assert "has 16 GB" in message and "--recipe small" in message


def test_official_scenes_are_not_replaced_and_pickled_code_is_not_executed(
    run_command, run_failing_command, tmp_path, annotations_directory, office_scene
):
    store = Store(tmp_path, create=True)
    store.put_scenes("annotated", "official", [replace(office_scene, name=SCENE_ID, ids=tuple(range(15)))])
    run_command("import", "chat-scene", annotations_directory, "--store", tmp_path)
    assert np.isfinite(store.scene(SCENE_ID).colors).all()
    torch.save({SCENE_ID: print}, annotations_directory / "scannet_train_attributes.pt")
    assert "holds more than tensors" in run_failing_command(
        "import", "chat-scene", annotations_directory, "--store", tmp_path
    )


@pytest.mark.parametrize("uses_scene_subdirectory", [False, True])
def test_mask3d_masks_are_converted_to_boxes(run_command, tmp_path, office_scene, uses_scene_subdirectory):
    write_scan(tmp_path, replace(office_scene, name=SCENE_ID), None, subdivisions=1)
    (tmp_path / LABEL_MAP).write_text("id\traw_category\tcategory\tnyu40id\tnyu40class\n2\tseat\tchair\t5\tchair\n")
    ingest.import_scannet(tmp_path, tmp_path / "store")
    export_directory, vertex_object_indices = tmp_path / "export/val", np.arange(15).repeat(24)
    (export_directory / "pred_mask" / SCENE_ID).mkdir(parents=True)
    paths = [
        export_directory / "pred_mask" / f"{SCENE_ID}{'/' if uses_scene_subdirectory else '_'}{index}.txt"
        for index in range(3)
    ]
    for path, object_index in zip(paths, (4, -1, 11), strict=True):
        np.savetxt(path, vertex_object_indices == object_index, "%d")
    (export_directory / f"{SCENE_ID}.txt").write_text(
        "".join(f"pred_mask/{SCENE_ID}_{index}.txt 2 0.{9 - index}\r\n" for index in range(3))
    )
    run_command("import", "mask3d", export_directory.parent, "--store", tmp_path / "store")
    scene = Store(tmp_path / "store").scene(SCENE_ID, "mask3d")
    assert (scene.ids, scene.labels, scene.scores.tolist()) == ((0, 2), ("chair", "chair"), [0.9, 0.7])
    np.testing.assert_allclose(
        [scene.centers, scene.sizes], [office_scene.centers[[4, 11]], office_scene.sizes[[4, 11]]], atol=1e-5
    )

    run_command("import", "mask3d", export_directory.parent, "--store", tmp_path / "store", "--top", 1)
    assert Store(tmp_path / "store").scene(SCENE_ID, "mask3d").scores.tolist() == [0.9]

    paths[0].write_text("1\n0\n")
    with pytest.raises(InputError, match="has 2 lines, and the scan's mesh has 360 vertices"):
        ingest.import_mask3d(export_directory, tmp_path / "store")


@pytest.mark.cluster
def test_ablation_trains_and_evaluates_every_row(run_command, tmp_path, backbone_directory):
    ingest.generate_rooms(tmp_path, rooms=3, descriptions=8, frames=False)
    run_command("annotate", "--store", tmp_path)
    options = ["--datasets", "generated/train", "--dataset", "generated/val", "--steps", 2, "--packs-per-step", 1]
    output = run_command(
        "ablate", "--store", tmp_path, "--out", tmp_path / "rows", "--backbone", backbone_directory, *options
    )
    assert "camera (leaks the answer)" in output
    model_metadata = [json.loads(path.read_text()) for path in tmp_path.glob("rows/*/model/gevlm.json")]
    settings = {
        (
            metadata["model"]["vcpe"],
            metadata["model"]["coordinates"],
            len(metadata["training"]["sources"]),
            metadata["training"]["dace_temperature"],
        )
        for metadata in model_metadata
    }
    assert len(settings) == len(json.loads((tmp_path / "rows/ablation.json").read_text())["rows"]) == 8
