"""Parse request bodies into validated queries and scenes. These functions may run in the codec worker."""

import json
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from itertools import islice

from pydantic import ValidationError

from gevlm.errors import InputError, format_validation_error
from gevlm.io.table_rows import normalize_column_name
from gevlm.readers.scene_files import parse_scene_file, parse_scene_records
from gevlm.readers.scene_format import DEFAULT_SCENE_ID, SceneCollection
from serve_app.limits import MAX_DECOMPRESSED_BYTES
from serve_app.schemas import FileOptions, SceneRequest, SceneTable, TableConventions
from serve_app.serialized_scene import SerializedScene

_MAX_LISTED_NAMES = 10


@dataclass(frozen=True, kw_only=True)
class ParsedQuery[Body]:
    body: Body  # with `objects` removed
    inline_scene: SerializedScene | None  # None if the body has a scene_id
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class ParsedUpload:
    scene: SerializedScene
    notes: list[str]


def parse_query[Body: SceneRequest](content: bytes, schema: type[Body]) -> ParsedQuery[Body]:
    body, notes = _parse_json(content, schema)
    if body.objects is None:
        return ParsedQuery(body=body, inline_scene=None, notes=notes)
    collection = parse_scene_records(body.objects, **body.get_table_conventions())
    scene = SerializedScene.from_scene(collection.get_scene())
    return ParsedQuery(
        body=body.model_copy(update={"objects": None}), inline_scene=scene, notes=notes + collection.notes
    )


def parse_table_upload(content: bytes, scene_id: str) -> ParsedUpload:
    body, notes = _parse_json(content, SceneTable)
    if body.scene_id and body.scene_id != scene_id:
        notes.append(_describe_id_mismatch(body.scene_id, scene_id))
    return _select_scene(parse_scene_records(body.objects, **body.get_table_conventions()), scene_id, notes)


def parse_file_upload(content: bytes, scene_id: str, options: FileOptions) -> ParsedUpload:
    collection = parse_scene_file(
        content,
        options.name,
        max_uncompressed_bytes=MAX_DECOMPRESSED_BYTES,
        columns=options.columns,
        labels=options.labels,
        **options.get_table_conventions(),
    )
    return _select_scene(collection, scene_id, [])


def describe_unknown_keys(keys: Iterable[str], known_keys: Container[str], noun: str = "keys") -> list[str]:
    """Return a list of one note that names the unknown `keys`, or an empty list if there are none."""
    unknown_keys = (key for key in keys if key not in known_keys and normalize_column_name(key) not in known_keys)
    return [f"ignored {noun}: {names}"] if (names := _format_names(unknown_keys)) else []


def _format_names(names: Iterable[str]) -> str:
    quoted_names = [f"{name!r:.60}" for name in islice(names, _MAX_LISTED_NAMES + 1)]
    if len(quoted_names) > _MAX_LISTED_NAMES:
        quoted_names[-1] = "and others"
    return ", ".join(quoted_names)


def _select_scene(collection: SceneCollection, scene_id: str, notes: list[str]) -> ParsedUpload:
    """Select `scene_id` from a collection of several scenes, or rename a single scene to `scene_id`."""
    if len(collection) > 1 and scene_id not in collection:
        scene_ids = _format_names(collection.list_scene_ids())
        message = f"{collection.source} has {len(collection):,} scenes, and none is {scene_id!r}"
        raise InputError(message, field="scene_id", hint=f"use one of {scene_ids}")
    scene = collection.get_scene(scene_id if len(collection) > 1 else None)
    if scene.name not in (scene_id, DEFAULT_SCENE_ID):
        notes.append(_describe_id_mismatch(scene.name, scene_id))
    return ParsedUpload(scene=SerializedScene.from_scene(replace(scene, name=scene_id)), notes=notes + collection.notes)


def _describe_id_mismatch(body_scene_id: str, url_scene_id: str) -> str:
    return f"the upload names its scene {body_scene_id!r:.200}, and was stored as {url_scene_id!r}"


def _parse_json[Body: TableConventions](content: bytes, schema: type[Body]) -> tuple[Body, list[str]]:
    """Return the validated body, and a note if it has keys that `schema` does not define."""
    try:
        fields = json.loads(content)
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text (at byte {error.start})", field="body") from None
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON ({error.msg})", field="body") from None
    except RecursionError, ValueError:
        raise InputError("the JSON is nested too deeply, or has a number with too many digits", field="body") from None
    if not isinstance(fields, dict):
        raise InputError("expected a JSON object", field="body")
    try:
        body = schema.model_validate(fields)
    except ValidationError as error:
        details = error.errors()[0]
        field = ".".join(map(str, details["loc"])) or None
        raise InputError(format_validation_error({**details, "loc": ()}), field=field) from None
    return body, describe_unknown_keys(fields, schema.model_fields)
