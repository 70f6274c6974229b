"""End-to-end annotation jobs on a local Ray session."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from gevlm import InputError, Store, ingest
from gevlm.annotate import plan
from gevlm.annotate.config import AnnotateConfig
from gevlm.annotate.pipeline.stages import VlmWorker
from gevlm.annotate.report import html_page
from gevlm.annotate.run import IncompleteAnnotationError, annotate
from gevlm.cli.main import main
from gevlm.distributed.ray_compat import get_session_directory
from gevlm.distributed.session import open_ray_session
from gevlm.geometry.cameras import convert_threejs_to_rotation
from gevlm.store import ConflictError
from gevlm.training_data.corpus import load_corpus
from tests.support.helpers import snapshot_directory
from tests.support.mock_chat_server import INPUT_TOKENS, OUTPUT_TOKENS, MockChatServer, make_annotation, make_error
from tests.support.server_profiles import OpenAiProfile

API_KEY = "sk-not-a-real-key-9876543210"
REPORT_KEYS = (
    "dataset source objects recipe labelled_by dry_run processing ratings known_landmarks frames spending notes "
    "stored folder"
)


@pytest.fixture(scope="module", autouse=True)
def shared_ray_session():
    with open_ray_session():
        yield


def assert_each_example_has_one_row(report, store):
    rows = map(json.loads, Path(report["folder"], "rows.jsonl").read_text().splitlines())
    assert [row["key"] for row in rows] == [example.key for example in store.read_examples("generated/train")]


def count_repeated_calls(server):
    return len(server.calls) - len({call.messages_digest for call in server.calls})


def test_geometric_landmarks_are_merged_into_the_training_examples(small_store, run_command):
    labeled_examples = small_store.read_examples("generated/train")
    unlabeled_examples = [
        replace(example, landmarks=None, camera_pose=replace(example.camera_pose, position=np.array([0.5, 0, 1.5])))
        for example in labeled_examples
    ]
    small_store.put_examples("custom", "train", "test", unlabeled_examples)
    assert "by geometry" in run_command("annotate", "--store", small_store.location, "--dataset", "custom/train")
    corpus = load_corpus(small_store, ["custom/train", "custom-by-geometry/train"])
    (examples,) = corpus.datasets.values()
    is_correct = [
        set(example.landmarks) == set(expected.landmarks)
        for example, expected in zip(examples, labeled_examples, strict=True)
        if example.landmarks
    ]
    assert corpus.landmark_example_counts == {"custom-by-geometry/train": len(is_correct)}
    assert sum(is_correct) > 0.8 * len(is_correct) > 15

    export_path = Path(small_store.location, "annotations/custom-by-geometry/train/DetailedScanrefer.json")
    row = json.loads(export_path.read_text())[0]
    source_example = next(example for example in unlabeled_examples if example.text in row["prompt"])
    assert f"<OBJ{row['obj_id']:03d}>" in row["caption"]
    rotation = convert_threejs_to_rotation(row["camera"]["rotation"])
    np.testing.assert_allclose(rotation, source_example.known_pose.rotation, atol=1e-6)

    edited_examples = [replace(example, text="the edited one") for example in unlabeled_examples]
    small_store.put_examples("custom", "train", "test", edited_examples)
    assert load_corpus(small_store).landmark_example_counts == {"custom-by-geometry/train": 0}


def test_vlm_run_writes_report_and_rerun_sends_no_request(
    small_store, create_oracle, create_vlm_config, monkeypatch, capsys
):
    first, *others = small_store.read_examples("generated/train")
    examples = [replace(first, text="<script>alert(1)</script>"), *others, replace(others[0], key="duplicate")]
    small_store.put_examples("generated", "train", "generated", examples)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    oracle, store_directory = create_oracle(small_store), Path(small_store.location)
    errors_by_call_index = {
        2: make_error(429, headers={"retry-after-ms": "50"}),
        5: make_error(500, message=API_KEY),
        6: make_error(503),
    }

    with MockChatServer(lambda call: errors_by_call_index.get(call.index) or oracle(call)) as server:
        config = create_vlm_config(small_store, server)
        initial_snapshot = snapshot_directory(store_directory)
        estimate = annotate(replace(config, dry_run=True))["spending"]["this_run"]
        assert not server.calls and snapshot_directory(store_directory) == initial_snapshot
        report = annotate(config)
        assert json.loads(Path(report["folder"], "report.json").read_text()) == report
        costs, call_count = report["spending"]["this_run"], len(server.calls)
        rerun_report = annotate(config)
        assert annotate(replace(config, dry_run=True))["spending"]["this_run"]["requests"] == 0
        partial_report = annotate(replace(config, limit=2))

    assert " ".join(report) == REPORT_KEYS
    assert len(server.calls) == call_count == costs["requests"] + len(errors_by_call_index)
    assert count_repeated_calls(server) == len(errors_by_call_index)
    assert estimate["requests"] == costs["requests"]
    assert costs["dollars"] == pytest.approx(costs["requests"] * (INPUT_TOKENS * 2.5 + OUTPUT_TOKENS * 10) / 1e6)
    assert estimate["dollars"] == pytest.approx(costs["dollars"], rel=0.3)
    assert (rerun_report["spending"]["this_run"]["requests"], rerun_report["processing"]) == (0, report["processing"])
    assert_each_example_has_one_row(report, small_store)
    kept_count = len(small_store.read_examples("generated-by-gpt-4o/train"))
    assert (partial_report["stored"], report["stored"], report["ratings"]["mean"]) == (0, kept_count, 4)
    assert kept_count == report["processing"]["After processing"] > 25
    html = Path(report["folder"], "report.html").read_text()
    assert "data:image/jpeg" in html and "&lt;script&gt;" in html and "<script" not in html and "<b>fine" not in html

    outputs = ["".join(capsys.readouterr()).encode()]
    for directory in (store_directory, get_session_directory() / "logs"):
        outputs += [content for content, _ in snapshot_directory(directory).values()]
    assert not any(API_KEY.encode() in content for content in outputs)


@pytest.mark.cluster
def test_exhausted_quota_stops_the_job_and_rerun_completes_it(small_store, create_oracle, create_vlm_config):
    oracle, quota_error = create_oracle(small_store), make_error(429, "insufficient_quota")
    with MockChatServer(lambda call: oracle(call) if call.index < 10 else quota_error, latency=0.5) as server:
        config = create_vlm_config(small_store, server, rate=0)
        with pytest.raises(IncompleteAnnotationError, match="quota"):
            annotate(config)
        first_run_call_count, server.respond, server.latency = len(server.calls), oracle, 0
        assert_each_example_has_one_row(annotate(config), small_store)
    answered_digests = {call.messages_digest for call in server.calls[:10]}
    assert answered_digests.isdisjoint(call.messages_digest for call in server.calls[first_run_call_count:])


def test_run_that_rejects_every_description_succeeds_and_stores_no_dataset(small_store, run_command):
    with MockChatServer(lambda _: make_annotation("NAN")) as server:
        options = ["--model", "m", "--base-url", server.url, "--limit", 3]
        stdout = run_command("annotate", "--store", small_store.location, *options)
    assert "rejected" in stdout
    assert not any("-by-" in dataset for dataset in small_store.list_datasets())


@pytest.mark.cluster
def test_reasoning_model_works_with_default_options(tmp_path, create_oracle, run_command, monkeypatch):
    ingest.generate_rooms(tmp_path, rooms=2, descriptions=6)
    with MockChatServer(OpenAiProfile(create_oracle(Store(tmp_path)), reasoning_tokens=3000)) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        report = json.loads(run_command("annotate", "--store", tmp_path, "--model", "gpt-6.2-sol", "--json"))
    costs = report["spending"]["this_run"]
    assert report["stored"] == report["ratings"]["rated"] == 6
    assert (costs["requests"], costs["output_tokens"], costs["dollars"]) == (12, 12 * (3000 + OUTPUT_TOKENS), None)


@pytest.mark.cluster
def test_failed_or_smaller_run_exits_1_and_replaces_nothing(tmp_path, create_oracle, capsys):
    ingest.generate_rooms(tmp_path / "store", rooms=2, descriptions=6)
    store, dataset = Store(tmp_path / "store"), "generated-by-m/train"
    oracle, first_text = create_oracle(store), store.read_examples("generated/train")[0].text
    (tmp_path / "prompt.txt").write_text("Another prompt.")

    with MockChatServer(oracle) as server:
        command = ["annotate", "--store", store.location, "--model", "m", "--base-url", server.url, "--rate", "0"]
        assert main(command) == 0
        digest = store.get_dataset_digest(dataset)
        command += ["--prompt", str(tmp_path / "prompt.txt")]
        server.respond = lambda call: oracle(call) if call.description == first_text else make_error(400, message="bad")
        assert main([*command, "--replace"]) == 1
        assert "a request failed for 5 of 6 descriptions" in capsys.readouterr().err
        server.respond = lambda _: make_annotation("NAN")
        assert main(command) == 1
        assert "--replace" in capsys.readouterr().err
        assert store.get_dataset_digest(dataset) == digest
        assert main([*command, "--replace"]) == 0
    assert [example.text for example in store.read_examples(dataset)] == [first_text]


@pytest.mark.cluster
def test_job_completes_after_its_workers_are_killed(small_store, create_oracle, create_vlm_config):
    oracle, cached_counts = create_oracle(small_store), []
    kill_call_index, concurrency = 12, 4

    def respond(call):
        if call.index == kill_call_index:
            for process in psutil.Process(os.getpid()).children(recursive=True):
                if process.status() != psutil.STATUS_ZOMBIE and VlmWorker.__name__ in " ".join(process.cmdline()):
                    process.kill()
                    cached_counts.append(len(list(Path(small_store.location, "replies").rglob("*.json"))))
        return oracle(call)

    with MockChatServer(respond, latency=0.1) as server:
        report = annotate(create_vlm_config(small_store, server, concurrency=concurrency))
    assert_each_example_has_one_row(report, small_store)
    assert cached_counts[0] >= kill_call_index - concurrency
    assert count_repeated_calls(server) <= kill_call_index + concurrency - cached_counts[0]  # the pending requests


def test_stale_output_is_replaced_and_concurrent_scene_change_is_rejected(tmp_path, monkeypatch):
    def generate_rooms(seed):
        ingest.generate_rooms(tmp_path, rooms=2, seed=seed, frames=False, replace=True)

    generate_rooms(0)
    first_count = annotate(AnnotateConfig(store=str(tmp_path)))["stored"]
    generate_rooms(1)
    stored_count = annotate(AnnotateConfig(store=str(tmp_path), limit=4))["stored"]
    assert 0 < len(Store(tmp_path).read_examples("generated-by-geometry/train")) == stored_count < first_count

    # `sample_results` is called after the scenes are read and before the output is stored.
    monkeypatch.setattr(html_page, "sample_results", lambda _: generate_rooms(2) or [])
    with pytest.raises(ConflictError, match="changed while"):
        annotate(AnnotateConfig(store=str(tmp_path)))


def test_scans_without_alignment_or_labels_are_annotated_with_one_note(tmp_path):
    ingest.generate_rooms(tmp_path / "store", rooms=2, descriptions=4, export=tmp_path)
    for path in tmp_path.glob("scans/*/*"):
        if path.suffix == ".json":
            path.unlink()
        elif path.suffix == ".txt":
            path.write_text("sceneType = Office\n")
    ingest.import_scannet(tmp_path, tmp_path / "store")
    report = annotate(AnnotateConfig(store=str(tmp_path / "store")))
    assert report["frames"]["descriptions_with_a_frame"] >= 3
    assert ["identity" in note for note in report["notes"]] == [True]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"base_url": "{address}"}, "base_url: must be a URL"),
        ({"base_url": "http://user:secret@{address}"}, "no password"),
        ({"model": "gpt-6.2-sol", "max_cost": 1}, "max_cost requires price"),
        ({"model": None}, "base_url requires model"),
        ({"extra_body": "reasoning_effort=low"}, "must be a JSON object"),
        ({"extra_body": "[1]"}, "must be a JSON object"),
        ({"extra_body": '{"seed": NaN}'}, "must be a JSON object"),
        ({"extra_body": '{"n": 2}'}, "cannot set 'n'"),
        ({"extra_body": '{"max_tokens": 9}'}, "use max_output_tokens"),
        ({"max_output_tokens": 0}, "max_output_tokens: must be greater than 0"),
        ({"rate": float("nan")}, "rate: must be"),
        ({"timeout": float("inf")}, "timeout: must be a finite number"),
        ({"price": (1, -1)}, "price: must be greater than or equal to 0"),
        ({"concurrency": 4097}, "concurrency: must be less than or equal to 4096"),
        ({"recipe": "other"}, "recipe: must be 'default' or 'paper'"),
        ({"name": "generated"}, "choose another name"),
        ({"objects": "detected"}, "detected"),
    ],
)
def test_invalid_config_is_rejected_before_any_request(store_directory, create_vlm_config, overrides, expected_message):
    with MockChatServer() as server, pytest.raises(InputError, match=expected_message):
        base_url = overrides.get("base_url", server.url).format(address=server.url.removeprefix("http://"))
        annotate(create_vlm_config(Store(store_directory), server, **overrides | {"base_url": base_url}))
    assert not server.calls


def test_default_base_url_requires_an_api_key(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match="no API key"):
        plan.read_api_key(AnnotateConfig(model="gpt-4o"))


def test_only_the_geometric_annotator_works_without_frames(tmp_path, create_vlm_config):
    ingest.generate_rooms(tmp_path, rooms=2, frames=False)
    stored_count = annotate(AnnotateConfig(store=str(tmp_path)))["stored"]
    assert stored_count == len(Store(tmp_path).read_examples("generated-by-geometry/train"))
    with MockChatServer() as server, pytest.raises(InputError, match="has frames"):
        annotate(create_vlm_config(Store(tmp_path), server))
