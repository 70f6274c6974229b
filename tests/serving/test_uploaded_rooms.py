"""Rooms pass through the server's parser, registry and renderers, without Ray."""

import asyncio
import json
from dataclasses import replace

from gevlm.readers.object_table import convert_scene_to_rows
from serve_app.parsing import parse_table_upload
from serve_app.rendering import render_table, render_view
from serve_app.scene_registry import SceneRegistry


def test_new_registry_has_the_rooms_of_the_last_upload(tmp_path, model_bundle, office_scene):
    def create_registry():
        return SceneRegistry(model_bundle.metadata, str(tmp_path), "annotated")

    for rooms in (("old",) * 15, ("hall", None, "101") * 5):
        body = json.dumps({"objects": convert_scene_to_rows(replace(office_scene, rooms=rooms))}).encode()
        assert asyncio.run(create_registry().put_scene("office", parse_table_upload(body, "office").scene)) is None
        scene = create_registry().get_scene("office")
        for records in (
            json.loads(render_table(scene))["objects"],
            json.loads(render_view(scene, True, None))["boxes"],
        ):
            assert tuple(record.get("room") for record in records) == rooms
