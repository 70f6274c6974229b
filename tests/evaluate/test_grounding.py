import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gevlm import InputError, Query, Store, ingest
from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.evaluate.conditions import GROUNDING_CONDITIONS, NO_CAMERA
from gevlm.evaluate.executors import LocalExecutor
from gevlm.evaluate.metrics import compute_calibration_error
from gevlm.evaluate.run import build_evaluator
from gevlm.geometry.cameras import make_level_rotation
from tests.support.helpers import INPUT_DIRECTORY, OFFICE_CSV, write_table


class LabelMatchingGrounder:
    """Predicts the first object whose label equals the query's text, and records the queries."""

    def __init__(self):
        self.queries = []

    def ground_best_each(self, scenes, queries):
        self.queries += queries
        return [
            SimpleNamespace(id=scene.ids[scene.labels.index(query.text)], probability=0.75)
            if query.text in scene.labels
            else None
            for scene, query in zip(scenes, queries, strict=True)
        ]


def score_ids(evaluator, predicted_ids):
    rows = [{"predicted": predicted_id, "probability": 1} for predicted_id in predicted_ids]
    return evaluator.compute_metrics(NO_CAMERA, rows)


def score_ground_truth(evaluator):
    return score_ids(evaluator, [example.target for example in evaluator.examples])


def make_example(target_id, target_name="chair", **fields):
    return Example(f"key {target_id}", "office", "this one", str(target_id), target_name, **fields)


@pytest.fixture
def office_store(tmp_path, office_scene):
    store = Store(tmp_path / "store", create=True)
    store.put_scenes("annotated", "test", [office_scene])
    store.put_nyu40_classes("test", {"chair": "chair", "couch": "sofa", "lamp": "lamp", "plant": "otherprop"})
    name_by_id = {5: "chair", 6: "chair", 12: "couch", 10: "lamp", 13: "plant"}
    examples = [make_example(target_id, name) for target_id, name in name_by_id.items()]
    store.put_examples("scanrefer", "val", "test", examples)
    return store


def test_ground_truth_predictions_score_100(store_directory, office_store):
    results = score_ground_truth(build_evaluator(Store(store_directory), "generated/val"))
    assert {metrics["accuracy"] for metrics in results.values()} == {100}
    results = score_ground_truth(build_evaluator(office_store, "scanrefer/val"))
    for metrics in results.values():
        assert (metrics["acc@0.25"], metrics["acc@0.5"], metrics["mean_distance"]) == (100, 100, 0)
    # The lamp and the plant both have the class "others", so only the couch is unique.
    counts = {subset: metrics["count"] for subset, metrics in results.items()}
    assert counts == {"overall": 5, "unique": 1, "multiple": 4}


def test_proposals_are_scored_by_iou_with_an_upper_bound(office_store, office_scene):
    centers = office_scene.centers.copy()
    centers[4, 0] += office_scene.sizes[4, 0] / 2  # IoU 1/3
    centers[5, 0] += 2  # IoU 0
    office_store.put_scenes("detected", "test", [replace(office_scene, centers=centers)])
    results = score_ids(build_evaluator(office_store, "scanrefer/val", "detected"), ["5", "6", "12", "10", "1"])
    distances = [0.275, 2, 0, 0, np.linalg.norm(office_scene.centers[0] - office_scene.centers[12])]
    assert results["overall"] == pytest.approx(
        {"count": 5, "acc@0.25": 60, "acc@0.5": 40, "ceiling@0.25": 80, "ceiling@0.5": 60}
        | {"mean_distance": np.mean(distances), "median_distance": 0.275},
        abs=1e-3,
    )


def test_either_id_of_a_duplicate_box_is_correct(office_store, office_scene):
    duplicated_scene = replace(office_scene.select_objects([*range(15)] * 2), ids=tuple(range(1, 31)))
    office_store.put_scenes("annotated", "test", [duplicated_scene], replace=True)
    office_store.put_examples("nr3d", "test", "test", [make_example(20), make_example(6)])
    assert score_ids(build_evaluator(office_store, "nr3d/test"), ["5", "5"])["overall"]["accuracy"] == 50


def test_missing_prediction_is_a_miss_without_a_distance(office_store):
    metrics = score_ids(build_evaluator(office_store, "scanrefer/val"), [None, "6", "12", "10", "13"])["overall"]
    assert (metrics["acc@0.25"], metrics["mean_distance"]) == (80, 0)


def test_object_set_without_the_dataset_scenes_is_rejected(office_store, office_scene):
    office_store.put_scenes("detected", "test", [replace(office_scene, name="attic")])
    with pytest.raises(InputError, match="lacks 1 scenes of the dataset, such as office"):
        build_evaluator(office_store, "scanrefer/val", "detected")


def test_only_the_camera_conditions_depend_on_the_camera_pose():
    def build_queries(heading, x):
        example = make_example(5, camera_pose=Pose(rotation=make_level_rotation(heading), position=np.array([x, 0, 1])))
        return {condition: build_query(example) for condition, build_query in GROUNDING_CONDITIONS.items()}

    queries = build_queries(heading=1, x=0)
    for other_queries in (build_queries(heading=2, x=0), build_queries(heading=1, x=3)):
        differing_conditions = [condition for condition in queries if queries[condition] != other_queries[condition]]
        assert differing_conditions == ["heading", "class name and heading"]
    assert (queries[NO_CAMERA].heading, queries["class name"].text) == (None, "the chair")


def test_sentence_about_a_left_handed_scene_is_queried_with_its_original_heading(tmp_path):
    ingest.import_objects(INPUT_DIRECTORY / "unity-left-handed.csv", tmp_path, up="y", handedness="left")
    sentences = write_table(tmp_path / "sentences.csv", [["text", "target", "heading"], ["the left chair", 2, -90]])
    ingest.import_sentences(sentences, tmp_path, "val")
    evaluator, grounder = build_evaluator(Store(tmp_path), "sentences/val"), LabelMatchingGrounder()
    evaluator.predict(LocalExecutor(grounder), NO_CAMERA)
    assert evaluator.examples[0].speaker_pose.heading == pytest.approx(math.pi / 2)
    assert grounder.queries[0].heading == pytest.approx(-90)


def test_command_saves_the_model_prediction_for_each_example(run_evaluation, store_directory, grounder):
    report, rows = run_evaluation(store_directory, "generated/val", "--heading")
    assert (list(report["results"]), report["objects"]) == (list(GROUNDING_CONDITIONS), "annotated")
    store = Store(store_directory)
    examples, scenes = store.read_examples("generated/val"), store.read_scenes()
    rows = [row for row in rows if row["condition"] == "class name"]
    assert [row["key"] for row in rows] == [example.key for example in examples]
    for example, row in zip(examples, rows, strict=True):
        (expected,) = grounder.ground_best_many(scenes[example.scene_id], [Query(text=f"the {example.target_name}")])
        assert (row["predicted"], row["probability"]) == (
            str(expected.id),
            pytest.approx(expected.probability, abs=1e-3),
        )
    expected_accuracy = 100 * np.mean([row["predicted"] == row["target"] for row in rows])
    assert report["results"]["class name"]["overall"]["accuracy"] == pytest.approx(expected_accuracy, abs=0.01)


def test_command_prints_a_table_and_rejects_inapplicable_options(
    run_command, run_failing_command, office_store, model_directory, tmp_path
):
    command = ["evaluate", model_directory, "--store", office_store.location, "--dataset", "scanrefer/val"]
    output = run_command(*command, "--out", tmp_path)
    assert "annotated objects" in output and "acc@0.25" in output
    assert "--heading: 5 descriptions in scanrefer/val have no camera" in run_failing_command(*command, "--heading")
    assert "--control: does not apply" in run_failing_command(*command, "--control")
    assert "--limit: must be greater than or equal to 1" in run_failing_command(*command, "--limit", 0)


def test_report_and_prediction_keys_are_stable(run_evaluation, install_grounder, office_store):
    install_grounder(LabelMatchingGrounder())
    report, rows = run_evaluation(office_store.location, "scanrefer/val")
    assert list(report) == [
        *("dataset", "objects", "objects_per_scene", "model", "training"),
        *("results", "notes", "predictions", "inputs_digest"),
    ]
    assert list(report["model"]) == ["recipe", "backbone", "layers", "feature_kind"]
    assert "scenes" not in report["training"]
    assert list(rows[0]) == ["condition", "key", "scene_id", "text", "target", "predicted", "probability", "iou"]
    assert list(GROUNDING_CONDITIONS) == [
        "no camera",
        "heading",
        "random heading",
        "class name",
        "class name and heading",
    ]
    assert report["predictions"].endswith("/model-scanrefer-val-annotated.jsonl")


def test_real_subset_sizes_and_upper_bounds_match_the_published_values(real_data_directory, tmp_path):
    ingest.import_objects(real_data_directory / "objects/annotated.parquet", tmp_path)
    ingest.import_objects(real_data_directory / "objects/detected_val.parquet", tmp_path, "detected")
    ingest.import_scannet(real_data_directory / "scannet", tmp_path)
    ingest.import_dataset("scanrefer", real_data_directory / "scanrefer/ScanRefer_filtered_val.json", tmp_path, "val")
    store = Store(tmp_path)
    results = score_ground_truth(build_evaluator(store, "scanrefer/val"))
    assert [results[subset]["count"] for subset in ("overall", "unique", "multiple")] == [9508, 1845, 7663]
    assert results["overall"]["acc@0.5"] == 100
    metrics = score_ids(build_evaluator(store, "scanrefer/val", "detected"), ["0"] * 9508)["overall"]
    assert (metrics["ceiling@0.25"], metrics["ceiling@0.5"]) == (90.49, 82.09)
    for dataset, expected_counts in (("nr3d", [7485, 3669, 2478]), ("sr3d", [17726, 12430, 752])):
        ingest.import_dataset(dataset, real_data_directory / f"referit3d/{dataset}_test.csv", tmp_path, "test")
        results = score_ground_truth(build_evaluator(store, f"{dataset}/test"))
        assert [results[subset]["count"] for subset in ("overall", "easy", "view-dependent")] == expected_counts


def test_calibration_error_sums_the_gap_between_confidence_and_accuracy_per_bin():
    probabilities, is_correct = np.array([0.9, 0.9, 0.3, 0.3, 1.0]), np.array([True, False, False, True, True])
    assert compute_calibration_error(probabilities, is_correct) == pytest.approx((0.8 + 0.4 + 0) / 5)


def test_predicted_labels_reach_the_model_and_are_scored_by_identity(
    tmp_path, office_scene, run_command, run_failing_command, run_evaluation, install_grounder
):
    store_location, labels_path = tmp_path / "store", tmp_path / "labels.csv"
    run_command("import", "objects", OFFICE_CSV, "--store", store_location)
    label_by_id = dict.fromkeys(office_scene.ids, "box") | {5: "piano", 6: "drum", 12: "harp"}
    label_rows = [["scene_id", "object_id", "label_1", "label_2"]]
    label_rows += [["office", object_id, label, "crate"] for object_id, label in label_by_id.items()]
    import_command = ["import", "labels", labels_path, "--store", store_location]
    write_table(labels_path, label_rows[:-1])
    assert "no label for object 15" in run_failing_command(*import_command)
    write_table(labels_path, label_rows)
    run_command(*import_command)
    scene = Store(store_location).scene("office", "predicted")
    assert (list(scene.labels), set(scene.other_labels)) == (list(label_by_id.values()), {(("crate", 0.2),)})

    # Three texts are the target's predicted label, one is another object's, and one is the target's true label.
    sentence_rows = [["text", "target"], ["piano", 5], ["drum", 6], ["harp", 12], ["piano", 6], ["couch", 12]]
    install_grounder(LabelMatchingGrounder())
    sentences = write_table(tmp_path / "sentences.csv", sentence_rows)
    report, rows = run_evaluation(store_location, sentences, "--objects", "predicted")
    assert [row["predicted"] for row in rows] == ["5", "6", "12", "5", None]
    assert report["results"][NO_CAMERA]["overall"] == {"count": 5, "accuracy": 60, "calibration_error": 0}


def test_reports_of_different_inputs_do_not_overwrite_each_other(tmp_path, office_store, run_evaluation):
    for directory, target_id in (("alice", 5), ("bob", 6)):
        (tmp_path / directory).mkdir()
        write_table(tmp_path / directory / "sentences.csv", [["text", "target"], *[["the chair", target_id]] * 3])

    def evaluate_table(directory, limit):
        report, _ = run_evaluation(office_store.location, tmp_path / directory / "sentences.csv", "--limit", limit)
        return report

    reports = [evaluate_table("alice", 1), evaluate_table("bob", 1), evaluate_table("alice", 2)]
    assert evaluate_table("bob", 1) == reports[1]
    saved_reports = [json.loads(path.read_text()) for path in (tmp_path / "out").glob("*.json")]
    assert len(saved_reports) == 3
    assert all(report in saved_reports for report in reports)
