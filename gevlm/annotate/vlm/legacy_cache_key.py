"""The cache key of format 1: a hash of the whole request body, including the JPEG bytes.

Every value here is part of that storage format. Do not change them or share them with the code that sends requests.
"""

import base64
import hashlib
import io
import json
from typing import Any

from PIL import Image

_SCHEMA_PROPERTIES: dict[str, dict[str, Any]] = {
    "annotation": {"augmented_description": {"title": "Augmented Description", "type": "string"}},
    "verdict": {
        "reasons": {"title": "Reasons", "type": "string"},
        "rating": {"enum": [1, 2, 3, 4, 5], "title": "Rating", "type": "integer"},
    },
}


def encode_jpeg(marked_image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    marked_image.save(buffer, "JPEG", quality=85, subsampling=0)
    return buffer.getvalue()


def compute_key(base_url: str, model: str, prompt: str, text: str, schema_name: str, jpeg: bytes) -> str:
    """Return the format 1 key. `jpeg` must come from this module's `encode_jpeg`."""
    properties = _SCHEMA_PROPERTIES[schema_name]
    schema = {
        "additionalProperties": False,
        "properties": properties,
        "required": list(properties),
        "title": schema_name.title(),
        "type": "object",
    }
    image_url = {"url": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}", "detail": "high"}
    parts = [
        {"type": "image_url", "image_url": image_url},
        {"type": "text", "text": json.dumps({"description": text}, ensure_ascii=False)},
    ]
    json_schema = {"name": schema_name, "strict": True, "schema": schema}
    body = {
        "model": model,
        "messages": [{"role": "system", "content": prompt}, {"role": "user", "content": parts}],
        "response_format": {"type": "json_schema", "json_schema": json_schema},
        "max_completion_tokens": 256 + len(text.encode()),
        "temperature": 0,
    }
    return hashlib.sha256(json.dumps([base_url, body], sort_keys=True).encode()).hexdigest()
