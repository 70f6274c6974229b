import json
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from gevlm.cli.main import COMMANDS
from gevlm.data.example import Example, ExampleRow
from gevlm.io.tabular import read_rows
from gevlm.readers.datasets.registry import DATASET_SPECS
from gevlm.readers.datasets.spec import DatasetSpec
from tests.support.helpers import OFFICE_CSV, read_office_rows, run_process, snapshot_directory, write_table

HEADER, *ROWS = read_office_rows()


def test_help_imports_neither_torch_nor_ray():
    program = f"""
import contextlib, sys
from gevlm.cli.main import main
for command in [[], ["import", "objects"], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print(sorted({{"torch", "ray"}} & sys.modules.keys()))
"""
    output = run_process(sys.executable, "-c", program).stdout
    assert output.count("usage:") == 2 + len(COMMANDS)
    assert output.splitlines()[-1] == "[]"


def test_import_generate_and_info(run_command, tmp_path):
    assert "Stored 15 objects" in run_command("import", "objects", OFFICE_CSV, "--store", tmp_path, "--set", "mine")
    assert "Unchanged" in run_command("import", "objects", OFFICE_CSV, "--store", tmp_path, "--set", "mine")
    run_command("generate", "--store", tmp_path, "--rooms", 3, "--descriptions", 5)
    summary = json.loads(run_command("info", "--store", tmp_path, "--json"))
    assert list(summary) == ["format_version", "objects", "datasets", "scans", "sources", "stale", "stray_files"]
    assert summary["objects"]["mine"] == {"scenes": 1, "objects": 15}
    assert {name: row["descriptions"] for name, row in summary["datasets"].items()} == {
        "generated/train": 10,
        "generated/val": 5,
        "generated/val-position": 5,
        "generated/val-questions": 5,
        "generated/val-several": 5,
    }
    assert "generated/val" in run_command("info", "--store", tmp_path)


def test_registered_dataset_can_be_imported_and_evaluated(run_command, monkeypatch, tmp_path, model_directory):
    def read_examples(path):
        return [
            ExampleRow(row, Example("key", "office", row.get_text("phrase"), row.get_text("box"), subsets=("short",)))
            for row in read_rows(path, ["phrase", "box"])
        ]

    spec = DatasetSpec(name="custom", read_examples=read_examples, is_scored_by_iou=True, subset_names=("short",))
    monkeypatch.setitem(DATASET_SPECS, "custom", spec)
    store, table = tmp_path / "store", write_table(tmp_path / "custom.csv", [["phrase", "box"], ["the couch", 12]])
    run_command("import", "objects", OFFICE_CSV, "--store", store)
    assert "1 descriptions in custom/val" in run_command("import", "custom", table, "--store", store, "--split", "val")
    options = ["--store", store, "--dataset", "custom/val", "--out", tmp_path, "--json"]
    report = json.loads(run_command("evaluate", model_directory, *options))
    assert report["results"]["no camera"]["short"]["ceiling@0.5"] == 100


def test_failed_import_prints_one_line_and_leaves_the_store_unchanged(run_command, run_failing_command, tmp_path):
    store, table = tmp_path / "store", write_table(tmp_path / "room.csv", [HEADER, *ROWS])
    run_command("import", "objects", table, "--store", store)
    before = snapshot_directory(store)
    write_table(table, [HEADER, *ROWS, ROWS[0]])
    assert "room.csv, rows 2 and 17: id 1 is repeated" in run_failing_command(
        "import", "objects", table, "--store", store
    )
    assert "gone.csv: no such file" in run_failing_command(
        "import", "nr3d", tmp_path / "gone.csv", "--store", store, "--split", "a"
    )
    assert snapshot_directory(store) == before


def test_answer_uses_the_ids_and_units_of_the_table(run_command, tmp_path, model_directory):
    rows = [[f"00{row[0]}", row[1], *(round(1000 * float(cell)) for cell in row[2:8]), *row[8:]] for row in ROWS]
    table = write_table(tmp_path / "mm.csv", [HEADER, *rows])
    answer = json.loads(
        run_command("ground", model_directory, table, "the desk", "--units", "mm", "--top", 99, "--json")
    )
    assert list(answer) == ["objects", "matches", "status", "reason", "landmarks", "frame"]
    boxes = [[box["id"], box["label"], *box["center"], *box["size"]] for box in answer["objects"]]
    assert sorted(boxes) == sorted(row[:8] for row in rows)
    probabilities = [box["probability"] for box in answer["objects"]]
    assert probabilities == sorted(probabilities, reverse=True)
    assert 0 <= probabilities[-1] < probabilities[0] <= 1


def test_stored_scene_and_its_table_give_the_same_answer(run_command, run_failing_command, tmp_path, model_directory):
    run_command("import", "objects", OFFICE_CSV, "--store", tmp_path)
    table_output = run_command("ground", model_directory, OFFICE_CSV, "the desk", "--heading", -90)
    assert (
        run_command("ground", model_directory, "office", "the desk", "--heading", -90, "--store", tmp_path)
        == table_output
    )
    assert "no scene 'attic'" in run_failing_command(
        "ground", model_directory, "attic", "the desk", "--store", tmp_path
    )


def test_queries_are_answered_in_order_and_errors_are_isolated_per_line(run_failing_command, tmp_path, model_directory):
    rows = [["scene_id", *HEADER], ["a", *ROWS[0]], ["b", *ROWS[1]], ["c", *ROWS[2]], ["c", *ROWS[2]]]
    table, queries_path, output_path = (
        write_table(tmp_path / "floor.csv", rows),
        tmp_path / "in.jsonl",
        tmp_path / "out.jsonl",
    )
    lines = [{"text": "it", "scene_id": name, "expected": 1} for name in "abcda"]
    lines += [{"text": "", "scene_id": "a"}, {"Text": "it", "scene_id": "a", "Heading": "north"}]
    queries_path.write_text("\r\n".join([*map(json.dumps, lines), "", "{"]), encoding="utf-8-sig")
    assert "5 of 8 queries failed" in run_failing_command(
        "ground", model_directory, table, "--queries", queries_path, "--out", output_path
    )
    results = list(map(json.loads, output_path.read_text().splitlines()))
    assert [result.get("objects", [{}])[0].get("id") for result in results] == [1, 2, None, None, 1, None, None, None]
    errors = [result["error"] for result in results if "error" in result]
    expected_causes = [
        "id 3 is repeated",
        "no scene 'd'",
        "row 6: the text is empty",
        "row 7: heading",
        "row 9: not valid JSON",
    ]
    assert [cause in error for cause, error in zip(expected_causes, errors, strict=True)] == [True] * 5


def test_markup_in_labels_is_escaped_in_the_floor_plan(run_command, tmp_path, model_directory):
    labels = ["<img src=x onerror=alert(1)>", r"$\frac{$"]
    table = write_table(
        tmp_path / "markup.csv",
        [HEADER, *([row[0], label, *row[2:]] for row, label in zip(ROWS, labels, strict=False))],
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run_command(
            "ground", model_directory, table, "the $x^$ one", "--heading", 30, "--picture", tmp_path / "plan.svg"
        )
    svg_text = "".join(ElementTree.parse(tmp_path / "plan.svg").getroot().itertext())
    assert all(text in svg_text for text in [*labels, "the $x^$ one", "answer"])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["ground", "model", OFFICE_CSV], "either a description or --queries"),
        (["ground", "model", OFFICE_CSV, "it", "--top", 0], "--top must be at least 1"),
        (["ground", "model", OFFICE_CSV, "it", "--picture", "plan.bmp"], "must end in .png"),
        (["ground", "model", OFFICE_CSV, "--queries", "in.jsonl", "--out", "in.jsonl"], "would overwrite an input"),
        (["ground", "nowhere", OFFICE_CSV, "it"], "nowhere: not a model"),
        (["train", "--store", "nowhere", "--out", "run"], "nowhere: not a store"),
        (["train", "--store", "s", "--out", "run", "--steps", 1, "--minutes", 1], "not both"),
        (["train", "--store", "s", "--out", "run", "--minutes", "nan"], "--minutes: must be a finite number"),
        (["generate", "--store", "s", "--rooms", 0], "--rooms: must be from 2"),
        (["annotate", "--store", "s", "--rate", 2], "--rate"),
        (["annotate", "--store", "s", "--base-url", "http://127.0.0.1:1"], "--base-url"),
        (["paint"], "no command 'paint'"),
    ],
)
def test_invalid_arguments_print_one_error_line(
    run_failing_command, monkeypatch, tmp_path, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    assert expected_message in run_failing_command(*arguments)
    assert not list(tmp_path.iterdir())
