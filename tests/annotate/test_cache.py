"""Cache keys and request bodies. The literal digests were computed by earlier versions: never update them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from gevlm import Store, ingest
from gevlm.annotate.config import RECIPES
from gevlm.annotate.pipeline.inputs import SceneChunk
from gevlm.annotate.pipeline.steps import prepare_chunk
from gevlm.annotate.records import MarkedFrame
from gevlm.annotate.visual_prompt import marks
from gevlm.annotate.vlm import legacy_cache_key
from gevlm.annotate.vlm.completions import CompletionRequest
from gevlm.annotate.vlm.parameters import RequestOptions
from gevlm.annotate.vlm.prompts import ANNOTATION_PROMPT, RATING_PROMPT, AnnotationOutput, RatingOutput
from gevlm.geometry.projection import Camera
from gevlm.io.filesystem import Directory
from gevlm.readers.scannet.recordings import open_recording
from gevlm.readers.scannet.sens import write_sens
from tests.support.mock_chat_server import MockChatServer, echo_description, make_annotation, make_completion

BASE_URL = "http://annotator.invalid/v1"  # only hashed
MARKS = [
    marks.Mark(tag_number=7, anchor=(10.2, 20.0), label_box=(0, 0, 9, 9)),
    marks.Mark(tag_number=3, anchor=(300.0, 40.7), label_box=(20, 20, 29, 29)),
]
TEXT, TAGGED_TEXT = "a café chair", "a café chair <OBJ000>"
RATING_OUTPUT = RatingOutput(reasons="", rating=1)


def create_request(frame_digest="frame", size=(640, 480), frame_marks=MARKS, jpeg=b"jpeg", **overrides):
    digest = marks.compute_marked_frame_digest(frame_digest, size, frame_marks)
    request = CompletionRequest(
        base_url=BASE_URL,
        model="gpt-4o",
        prompt="Tag it.",
        text=TEXT,
        marked_frame=MarkedFrame(frame_number=0, marked_tags=frozenset(), size=size, jpeg=jpeg, digest=digest),
        typical_output=AnnotationOutput(augmented_description=""),
    )
    return replace(request, **overrides)


def test_cache_key_is_pinned():
    assert create_request().cache_key == "eddb9bb490e46acad130952680443dfb4968d4bd96c4a412e1962bc0f87ecbc3"


@pytest.mark.parametrize(
    ("overrides", "expected_key"),
    [
        ({"prompt": ANNOTATION_PROMPT}, "bad2dbc97cc5e9a9e8acc2de3dd0d20d764144b797e60435c2cc29ea26da2ef5"),
        (
            {"prompt": RATING_PROMPT, "text": TAGGED_TEXT, "typical_output": RATING_OUTPUT},
            "20be05562b1508e38abb5f9a41f4afc15012994ed41229765cdc2e14eb06413d",
        ),
    ],
    ids=["annotation", "rating"],
)
def test_cache_keys_of_default_prompts_are_pinned(overrides, expected_key):
    request = create_request(model="model", **overrides)
    assert replace(request, marked_frame=replace(request.marked_frame, digest="digest")).cache_key == expected_key


def test_request_bodies_are_pinned(send_texts):
    with MockChatServer() as server:
        send_texts(server, [TEXT])
        send_texts(server, [TAGGED_TEXT], rate=True)
    assert [call.body_digest for call in server.calls] == [
        "e85e3ab0454c8818b0d91478bdf4b4fd04bf396537ee4e51e7e6e2eb215b747b",
        "127287b4575de57ff9d1659a7c46c9bfbffce65df5a6023b8b3061f18f2fabee",
    ]


@pytest.mark.parametrize("output_type", [AnnotationOutput, RatingOutput])
def test_literal_schema_matches_the_parsed_fields(output_type):
    generated_schema = output_type.model_json_schema()
    assert output_type.output_schema["properties"] == generated_schema["properties"]
    assert output_type.output_schema["required"] == generated_schema["required"]


@pytest.mark.parametrize(
    ("schema_name", "expected_key"),
    [
        ("annotation", "4340f05706bee232e1950dae20a568aa72ce450476591d3ae259a3376e3d1043"),
        ("verdict", "392ad05453a18c56720bbe8e3dcecc09eb9cec4e1ebfa14ec9f16be983222d81"),
    ],
)
def test_legacy_key_equals_the_format_1_key(schema_name, expected_key):
    assert legacy_cache_key.compute_key(BASE_URL, "gpt-4o", "Tag it.", TEXT, schema_name, b"jpeg") == expected_key


@pytest.mark.parametrize(
    "overrides",
    [
        {"base_url": "http://other.invalid/v1"},
        {"model": "other"},
        {"prompt": "Other."},
        {"text": "other"},
        {"typical_output": RATING_OUTPUT},
        {"frame_digest": "other"},
        {"size": (320, 240)},
        {"frame_marks": MARKS[:1]},
        {"frame_marks": [replace(MARKS[0], tag_number=8), MARKS[1]]},
        {"frame_marks": [replace(MARKS[0], anchor=(12.0, 20.0)), MARKS[1]]},
    ],
)
def test_cache_key_depends_on_request_content(overrides):
    assert create_request(**overrides).cache_key != create_request().cache_key


def test_cache_key_ignores_jpeg_bytes_and_label_layout():
    moved_marks = [replace(mark, label_box=(50, 50, 70, 70)) for mark in reversed(MARKS)]
    assert create_request(jpeg=b"other", frame_marks=moved_marks).cache_key == create_request().cache_key


def test_cache_key_and_body_ignore_class_name_and_docstring():
    class RenamedOutput(AnnotationOutput):
        """A docstring, which pydantic copies into a generated JSON schema."""

    request, expected = create_request(typical_output=RenamedOutput(augmented_description="x")), create_request()
    assert (request.cache_key, request.build_body()) == (expected.cache_key, expected.build_body())


def test_cache_key_ignores_request_options(send_texts):
    options = RequestOptions(max_output_tokens=999, extra_body={"temperature": 1})
    with MockChatServer(echo_description) as server:
        send_texts(server, ["a"])
        outputs, _ = send_texts(server, ["a"], options=options)
    assert (outputs, len(server.calls)) == (["a"], 1)


def test_marked_frame_digest_depends_on_frame_content_but_not_the_encoder(tmp_path, monkeypatch):
    ingest.generate_rooms(tmp_path, rooms=2, descriptions=1)
    store = Store(tmp_path)
    (example,) = store.read_examples("generated/train")
    capture = store.read_captures(store.read_scenes())[example.scene_id]

    def render_frame(capture):
        chunk = SceneChunk(capture=capture, examples=[example])
        return prepare_chunk(chunk, RECIPES["paper"], render_frames=True).tasks[0].marked_frame

    original = render_frame(capture)
    recolored = render_frame(replace(capture, scene=replace(capture.scene, colors=255 - capture.scene.colors)))
    monkeypatch.setattr(marks, "encode_jpeg", lambda _: b"other")
    assert render_frame(capture) == replace(original, jpeg=b"other")
    assert recolored.marked_tags == original.marked_tags and recolored.digest != original.digest


def test_frame_digest_hashes_stored_bytes_without_decoding(tmp_path):
    camera = Camera(4, 4, 3.5, 3.5, 8, 8)
    for name in ("color", "intrinsic"):
        (tmp_path / name).mkdir()
    np.savetxt(tmp_path / "intrinsic/intrinsic_color.txt", camera.matrix)
    Image.new("RGB", (8, 8)).save(tmp_path / "color/1.jpg")
    (tmp_path / "color/0.jpg").write_bytes(b"abc")
    write_sens(tmp_path / "scan.sens", (camera, camera), np.eye(4)[None], [(b"abc", b"")])
    digests = {open_recording(path).compute_color_digest(0) for path in (tmp_path, tmp_path / "scan.sens")}
    assert digests == {"ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"}  # SHA-256 of "abc"


@pytest.mark.parametrize(
    ("cached_response", "expected_output", "expected_call_count"),
    [
        (make_annotation("old"), "old", 0),
        (make_completion("", "length"), "new", 1),
        (make_completion("{", "error"), "new", 1),
    ],
)
def test_legacy_entry_is_reused_only_if_usable(
    send_texts, tmp_path, cached_response, expected_output, expected_call_count
):
    with MockChatServer(lambda _: make_annotation("new")) as server:
        key = legacy_cache_key.compute_key(server.url, "model", ANNOTATION_PROMPT, "a", "annotation", b"legacy jpeg")
        Directory.from_location(tmp_path).write(f"{key[:2]}/{key}.json", json.dumps(cached_response.body).encode())
        for _ in range(2):
            outputs, _ = send_texts(server, ["a"])
            assert outputs == [expected_output]
    assert len(server.calls) == expected_call_count
