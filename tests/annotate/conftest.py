import asyncio
import json

import pytest
from pydantic import SecretStr

from gevlm import Store, ingest
from gevlm.annotate.config import AnnotateConfig
from gevlm.annotate.records import AnnotationResult, AnnotationTask, MarkedFrame
from gevlm.annotate.vlm import client, prompts
from gevlm.annotate.vlm.annotator import VlmAnnotator, VlmConfig
from gevlm.annotate.vlm.parameters import RequestOptions
from gevlm.annotate.vlm.request_limiter import RequestLimiter, RequestLimits
from gevlm.annotate.vlm.response_cache import ResponseCache
from gevlm.data.example import Example
from gevlm.io.filesystem import Directory
from tests.support.mock_chat_server import make_annotation, make_completion

MARKED_FRAME = MarkedFrame(
    frame_number=0, marked_tags=frozenset(), size=(640, 480), jpeg=b"jpeg", digest="digest", legacy_jpeg=b"legacy jpeg"
)


@pytest.fixture
def send_texts(tmp_path, monkeypatch):
    """Send texts through two clients that share a limiter. Return each output or exception, and the final status."""
    monkeypatch.setattr(client, "INITIAL_BACKOFF_SECONDS", 0.001)

    async def send(
        server, texts, *, prompt=prompts.ANNOTATION_PROMPT, api_key="none", options=None, rate=False, **limit_values
    ):
        limits = RequestLimits(**{"requests_per_minute": 1e6} | limit_values)
        limiter = RequestLimiter(limits, SecretStr(api_key))
        cache = ResponseCache.open(Directory.from_location(tmp_path))
        config = VlmConfig(
            base_url=server.url, model="model", annotation_prompt=prompt, rating_prompt=prompts.RATING_PROMPT
        )
        annotators = [
            VlmAnnotator(
                config, client.ApiClient(server.url, limits.timeout, options or RequestOptions(), cache, limiter)
            )
            for _ in range(2)
        ]

        def send_text(annotator, text):
            result = AnnotationResult(Example(text, "room", text, "0", "it"))
            task = AnnotationTask(result=result, candidates=None, marked_frame=MARKED_FRAME)
            return annotator.rate_annotation(task, text) if rate else annotator.annotate_description(task)

        requests = (send_text(annotators[index % 2], str(text)) for index, text in enumerate(texts))
        return await asyncio.gather(*requests, return_exceptions=True), await limiter.poll_status()

    return lambda *arguments, **options: asyncio.run(send(*arguments, **options))


@pytest.fixture
def small_store(tmp_path):
    """A writable store whose generated/train has 3 rooms with 12 descriptions each."""
    ingest.generate_rooms(tmp_path / "store", rooms=4, descriptions=12)
    return Store(tmp_path / "store")


@pytest.fixture
def create_oracle():
    """Create a mock server's handler that appends the target's tag to each description, and rates it 4."""

    def create(store):
        target_by_text = {example.text: int(example.target) for example in store.read_examples("generated/train")}

        def respond(call):
            if call.is_rating:
                return make_completion(json.dumps({"reasons": "<b>fine</b>", "rating": 4}))
            return make_annotation(f"{call.description} <OBJ{target_by_text.get(call.description, 0):03d}>")

        return respond

    return create


@pytest.fixture
def create_vlm_config(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def create(store, server, **overrides):
        options = {"model": "gpt-4o", "base_url": server.url, "requests_per_minute": 60_000} | overrides
        return AnnotateConfig(store=store.location, **options)

    return create
