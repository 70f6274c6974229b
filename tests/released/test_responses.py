"""Responses cached by a released version are not requested again."""

import shutil

from gevlm import Store
from gevlm.annotate import plan
from gevlm.annotate.config import AnnotateConfig
from gevlm.annotate.pipeline.stages import annotate_batch_offline
from gevlm.annotate.run import annotate
from gevlm.annotate.visual_prompt import marks
from tests.support.mock_chat_server import MockChatServer


def count_cached_responses(responses):
    """Return how many distinct responses a dry run finds in the cache. It runs in this process, without Ray."""
    config = AnnotateConfig(store="store", model=responses["model"], base_url=responses["base_url"], dry_run=True)
    store = Store("store")
    chunks = plan.create_scene_chunks(config, store, store.read_examples(config.dataset))
    results = annotate_batch_offline(chunks, plan.create_worker_config(config, store)).results
    return len({request.cache_key for result in results for request in result.requests if request.was_cached})


def test_cached_responses_are_found_after_the_jpeg_encoder_changes(released, expected, monkeypatch):
    monkeypatch.setattr(marks, "encode_jpeg", lambda _: b"other")
    assert count_cached_responses(expected["responses"]) == expected["responses"]["count"]
    assert not (released / "store/replies/v2").exists()


def test_cached_responses_are_not_requested_again(released, expected, monkeypatch):
    responses = expected["responses"]
    with MockChatServer() as server:
        monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
        report = annotate(AnnotateConfig(store="store", model=responses["model"], base_url=responses["base_url"]))
    assert server.calls == []
    assert 2 * report["stored"] == 2 * report["ratings"]["rated"] == responses["count"]

    for legacy_directory in released.glob("store/replies/[0-9a-f][0-9a-f]"):
        shutil.rmtree(legacy_directory)
    assert count_cached_responses(responses) == responses["count"]  # the run copied them to their current keys
