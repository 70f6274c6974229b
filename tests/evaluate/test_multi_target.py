from types import SimpleNamespace

import numpy as np
import pytest

from gevlm import Store
from gevlm.data.example import Example
from gevlm.evaluate.conditions import NO_CAMERA, build_default_query
from gevlm.evaluate.multi_target import compute_f1_scores
from gevlm.evaluate.run import build_evaluator


@pytest.mark.parametrize(
    ("ious", "expected"),
    [
        (np.zeros((0, 0)), [1, 1]),
        (np.zeros((0, 1)), [0, 0]),
        (np.zeros((2, 0)), [0, 0]),
        ([[1, 0.3, 0]], [0.5, 0.5]),
        ([[0.6, 0.45], [0.45, 0]], [1, 0]),  # the assignment maximizes total IoU, not the number of matches
    ],
)
def test_f1_scores_at_both_thresholds(ious, expected):
    assert compute_f1_scores(np.array(ious)) == expected


def test_ground_truth_predictions_score_100_in_every_subset(store_directory):
    evaluator = build_evaluator(Store(store_directory), "generated/val-several")
    results = evaluator.compute_metrics(NO_CAMERA, [{"predicted": example.targets} for example in evaluator.examples])
    assert {metrics["f1@0.5"] for metrics in results.values()} == {100}
    assert {"zt_w_d", "zt_wo_d", "mt"} < results.keys()


def test_command_reports_the_mean_f1_of_the_matches(run_evaluation, install_grounder, tmp_path, office_scene):
    targets_by_text = {"exact": ("5", "6"), "partial": ("5", "6", "12"), "absent": (), "spurious": ()}
    matches_by_text = {"exact": [6, 5], "partial": [12], "absent": [], "spurious": [5]}  # F1: 1, 0.5, 1, 0

    class StubGrounder:
        def ground_each(self, scenes, queries, top, strict):
            return [SimpleNamespace(matches=matches_by_text[query.text], status="found") for query in queries]

    store = Store(tmp_path / "store", create=True)
    store.put_scenes("annotated", "test", [office_scene])
    examples = [Example(text, "office", text, task="find", targets=ids) for text, ids in targets_by_text.items()]
    store.put_examples("custom", "val", "test", examples)
    install_grounder(StubGrounder())
    report, rows = run_evaluation(store.location, "custom/val")
    assert report["results"] == {"no camera": {"overall": {"count": 4, "f1@0.25": 62.5, "f1@0.5": 62.5}}}
    assert list(rows[0]) == ["condition", "key", "scene_id", "text", "targets", "predicted", "status"]


def test_command_saves_the_model_matches(run_evaluation, store_directory, grounder):
    _, rows = run_evaluation(store_directory, "generated/val-several", "--limit", 8)
    store = Store(store_directory)
    example_by_key = {example.key: example for example in store.read_examples("generated/val-several")}
    assert len(rows) == 8 and any(row["predicted"] for row in rows)
    for row in rows:
        query = build_default_query(example_by_key[row["key"]])
        (expected,) = grounder.ground_many(store.scene(row["scene_id"]), [query], strict=False)
        assert (row["predicted"], row["status"]) == (list(map(str, expected.matches)), expected.status)
