"""The request bodies of the OpenAPI schema, each with an example that succeeds on a server that has no scenes."""

from typing import Any

from pydantic import BaseModel

from serve_app.schemas import AskRequest, CaptionRequest, ClassifyRequest, GroundRequest, SceneTable

EXAMPLE_SCENE_ID = "docs-example"

_COLUMNS = ("object_id", "label", "x", "y", "z", "size_x", "size_y", "size_z")
_ROWS = (
    (1, "desk", 1.3, 3.85, 0.37, 1.5, 0.7, 0.74),
    (2, "chair", 1.3, 3.15, 0.48, 0.55, 0.55, 0.96),
    (3, "chair", 4.9, 1.9, 0.45, 0.5, 0.5, 0.9),
)
_OBJECTS = [dict(zip(_COLUMNS, row, strict=True)) for row in _ROWS]
_EXAMPLE_FIELDS: dict[type[BaseModel], dict[str, Any]] = {
    GroundRequest: {"text": "the chair closest to the desk"},
    AskRequest: {"text": "how many chairs are there?"},
    ClassifyRequest: {"text": "how many chairs are there"},
    CaptionRequest: {"object_id": 2},
    SceneTable: {"units": "m", "up": "z"},
}


def describe_json_body(schema: type[BaseModel]) -> dict[str, Any]:
    content = {"schema": schema.model_json_schema(), "example": _EXAMPLE_FIELDS[schema] | {"objects": _OBJECTS}}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def describe_file_body() -> dict[str, Any]:
    """The route ignores the media type. Swagger UI shows a text area for the first, and a file input for the second."""
    table = "".join(f"{','.join(map(str, row))}\n" for row in (_COLUMNS, *_ROWS))
    content = {
        "text/csv": {"schema": {"type": "string"}, "example": table},
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}},
    }
    return {"requestBody": {"content": content}}
