from dataclasses import replace

import numpy as np
import pytest

from gevlm import InputError, Store, ingest
from gevlm.data.coordinate_frame import FileFrame
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.evaluate import text_metrics
from gevlm.evaluate.captioning import CHAT_SCENE_VARIANT, OFFICIAL_VARIANT, match_proposals_greedily
from gevlm.evaluate.question_answering import CORRECT_SCENE, is_exact_match, is_refined_match
from gevlm.evaluate.run import build_evaluator
from gevlm.geometry.cameras import make_level_rotation
from gevlm.text.answers import normalize_answer


@pytest.fixture
def has_java(request, monkeypatch):
    """Hide Java unless the fixture's parameter is True, and return the parameter."""
    needs_java = getattr(request, "param", False)
    if not needs_java:
        monkeypatch.setenv("PATH", "")
    text_metrics.has_java.cache_clear()
    if needs_java and not text_metrics.has_java():
        pytest.skip("Java is not installed")
    yield needs_java
    text_metrics.has_java.cache_clear()


@pytest.mark.parametrize(
    ("prediction", "reference", "expected_exact", "expected_refined"),
    [
        ("The  2 TVs.", "two tvs", True, True),
        ("none", "0", True, True),
        ("Backwards", "backward", True, True),
        ("dark brown", "brown", False, True),
        ("no", "north", False, True),
        ("red", "brown", False, False),
        ("", "brown", False, False),
        ("?", "", False, False),
    ],
)
def test_exact_and_refined_match_of_normalized_answers(prediction, reference, expected_exact, expected_refined):
    arguments = (normalize_answer(prediction), [normalize_answer(reference)])
    assert (is_exact_match(*arguments), is_refined_match(*arguments)) == (expected_exact, expected_refined)


@pytest.mark.parametrize("has_java", [True, False], indirect=True)
def test_reference_answers_score_100_with_and_without_java(has_java, store_directory):
    evaluator = build_evaluator(Store(store_directory), "generated/val-questions")
    rows = [{"predicted": f"{example.answers[0].title()}."} for example in evaluator.examples]
    metrics = evaluator.compute_metrics(CORRECT_SCENE, rows)["overall"]
    assert [metrics[name] for name in ("em", "raw_em", "bleu1", "rouge_l")] == [100, 0, 100, 100]
    assert metrics["meteor"] == (100 if has_java else None)
    assert text_metrics.tokenize_texts(["A\u2028b\rcat.", "", "It's d"]) == ["a b cat", "", "it 's d"]


def test_control_condition_answers_from_another_scene(
    has_java, run_evaluation, install_grounder, tmp_path, office_scene
):
    class SceneNameAnswerer:
        def ask_best_many(self, scene, queries):
            return [scene.name] * len(queries)

    store, scene_ids = Store(tmp_path / "store", create=True), ["attic", "cellar"]
    store.put_scenes("annotated", "test", [replace(office_scene, name=scene_id) for scene_id in scene_ids])
    examples = [Example(name, name, "which room is this?", task="answer", answers=(name,)) for name in scene_ids]
    store.put_examples("custom", "val", "test", examples)
    install_grounder(SceneNameAnswerer())
    report, rows = run_evaluation(store.location, "custom/val", "--control")
    exact_matches = {condition: results["overall"]["em"] for condition, results in report["results"].items()}
    assert exact_matches == {"its room": 100, "another room": 0}
    assert list(rows[0]) == ["condition", "key", "scene_id", "text", "answers", "predicted"]
    assert list(report["results"]["its room"]["overall"]) == [
        *("count", "em", "refined_em", "raw_em"),
        *("bleu1", "bleu2", "bleu3", "bleu4", "meteor", "rouge_l", "cider"),
    ]


def test_position_condition_passes_the_recorded_position_in_the_files_frame(
    has_java, run_evaluation, install_grounder, tmp_path, office_scene
):
    class PositionAnswerer:
        def ask_best_many(self, scene, queries):
            return [str(query.position) for query in queries]

    store, example = (
        Store(tmp_path / "store", create=True),
        Example("a", "office", "where?", task="answer", answers=("x",)),
    )
    store.put_scenes("annotated", "test", [replace(office_scene, file_frame=FileFrame("cm", "y"))])
    store.put_examples("custom", "val", "test", [replace(example, camera_pose=Pose(position=np.array([1.0, 2, 0])))])
    store.put_examples("custom", "test", "test", [example])
    install_grounder(PositionAnswerer())
    _, rows = run_evaluation(store.location, "custom/val", "--position")
    assert {row["condition"]: row["predicted"] for row in rows} == {
        "its room": "None",
        "with position": "(100.0, 0.0, -200.0)",
    }
    with pytest.raises(InputError, match="position: 1 questions in custom/test have no position"):
        build_evaluator(store, "custom/test", "annotated", None).select_position_condition()


def test_command_marks_meteor_absent_without_java(has_java, run_command, tmp_path, store_directory, model_directory):
    options = ["--dataset", "generated/val-questions", "--control", "--limit", 6, "--out", tmp_path]
    output = run_command("evaluate", model_directory, "--store", store_directory, *options)
    assert all(text in output for text in ("absent", "another room", "refined em: either contains the other"))
    assert len(next(tmp_path.glob("*.jsonl")).read_text().splitlines()) == 12


def test_caption_variants_differ_in_items_and_in_the_score_of_a_miss(
    has_java, run_evaluation, install_grounder, tmp_path, office_scene
):
    text_by_id, headings = {"5": "a red chair by a desk .", "12": "the long couch is here ."}, []

    class StubCaptioner:
        def caption_many(self, scene, object_ids, viewpoints):
            headings.append([viewpoint and round(viewpoint.heading) for viewpoint in viewpoints])
            return [text_by_id[object_id] for object_id in object_ids]

    store, centers = Store(tmp_path / "store", create=True), office_scene.centers.copy()
    centers[4, 0] += office_scene.sizes[4, 0] / 2  # IoU 1/3
    store.put_scenes("annotated", "test", [office_scene])
    store.put_scenes("detected", "test", [replace(office_scene, centers=centers)])
    camera_poses = [Pose(rotation=make_level_rotation(heading)) for heading in (0, np.pi / 2)]
    examples = [
        Example(f"{object_id}-{index}", "office", text, object_id, camera_pose=pose)
        for object_id, text in text_by_id.items()
        for index, pose in enumerate(camera_poses)
    ]
    store.put_examples("scanrefer", "val", "test", examples)
    install_grounder(StubCaptioner())
    report, rows = run_evaluation(store.location, "scan2cap/val", "--objects", "detected", "--heading")
    results = report["results"]
    assert {name: (result["IoU 0.25"]["count"], result["IoU 0.25"]["rouge_l"]) for name, result in results.items()} == {
        "official Scan2Cap": (2, 100),
        "Chat-Scene's variant": (2, 100),
        "the paper's viewpoint variant": (4, 100),
    }
    # The official variant scores a miss as 0, and Chat-Scene's as the caption "sos eos".
    assert results[OFFICIAL_VARIANT]["IoU 0.5"]["rouge_l"] == 50
    assert 50 < results[CHAT_SCENE_VARIANT]["IoU 0.5"]["rouge_l"] < 75
    assert headings == [[None, None], [0, 90, 0, 90]]  # Chat-Scene's variant reuses the official variant's captions
    assert list(rows[0]) == ["condition", "scene_id", "target", "references", "proposal", "iou", "predicted"]


def test_greedy_matching_assigns_a_proposal_to_its_best_target_only():
    assert match_proposals_greedily(np.array([[0.9, 0.1], [0.6, 0]]), [0, 1]) == {0: 0}


def test_real_subset_sizes_match_the_published_values(real_data_directory, tmp_path):
    ingest.import_objects(real_data_directory / "objects/annotated.parquet", tmp_path)
    ingest.import_scannet(real_data_directory / "scannet", tmp_path)
    for dataset, split, relative_path in (
        ("sqa3d", "test", "sqa3d/balanced/v1_balanced_questions_test_scannetv2.json"),
        ("scanqa", "val", "scanqa/ScanQA_v1.0_val.json"),
        ("scanrefer", "val", "scanrefer/ScanRefer_filtered_val.json"),
    ):
        ingest.import_dataset(dataset, real_data_directory / relative_path, tmp_path, split)
    store = Store(tmp_path)
    subset_masks = build_evaluator(store, "sqa3d/test").subset_masks
    assert [mask.sum() for mask in subset_masks.values()][:7] == [3519, 1147, 652, 465, 338, 351, 566]
    assert len(build_evaluator(store, "scanqa/val").examples) == 4675
    caption_examples = build_evaluator(store, "scan2cap/val").examples
    assert len({(example.scene_id, example.target) for example in caption_examples}) == 2068
