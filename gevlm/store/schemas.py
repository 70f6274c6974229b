"""The Arrow schema of each table, and the serializers between its rows and Python objects.

Column names are part of the storage format. They are written as literals, so renaming an attribute cannot change them.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from gevlm.data.appearance import EncoderId, ObjectAppearances
from gevlm.data.coordinate_frame import FileFrame
from gevlm.data.example import SPEAKER_POSITION_SUBSET, Example
from gevlm.data.pose import Pose
from gevlm.data.scene import ObjectFeatures, Scene
from gevlm.readers.scannet.metadata import Scan

type StoredRow = dict[str, Any]

_STRING, _STRING_LIST, _FLOAT_LIST = pa.string(), pa.list_(pa.string()), pa.list_(pa.float64())
_FEATURE_DTYPE, _EMBEDDING_DTYPE = "<f4", "<f2"

# The first column of each table is its key.
SCENE_SCHEMA = pa.schema(
    {"scene_id": _STRING, "ids": _STRING_LIST, "numeric_ids": pa.bool_(), "labels": _STRING_LIST}
    | dict.fromkeys(("centers", "sizes", "yaws", "colors", "scores"), _FLOAT_LIST)
    | {"units": _STRING, "up": _STRING}
)
EXAMPLE_SCHEMA = pa.schema(
    dict.fromkeys(("key", "scene_id", "text", "target", "target_name"), _STRING)
    | {"landmarks": _STRING_LIST, "rotation": _FLOAT_LIST, "position": _FLOAT_LIST}
    | {"needs_heading": pa.bool_(), "subsets": _STRING_LIST}
)
FEATURE_SCHEMA = pa.schema({"scene_id": _STRING, "boxes": pa.binary(), "values": pa.large_binary()})
MASK_SCHEMA = pa.schema({"scene_id": _STRING, "listing": _STRING, "boxes": pa.binary()})
SCAN_SCHEMA = pa.schema({"scene_id": _STRING, "folder": _STRING, "split": _STRING, "aligned_from_raw": _FLOAT_LIST})
CLASS_SCHEMA = pa.schema({"label": _STRING, "nyu40_class": _STRING})
CAMERA_STATION_SCHEMA = pa.schema({"scene_id": _STRING, "stops": _FLOAT_LIST})

# Optional columns are written only if a row needs them, so that other tables keep their digest across releases.
_OTHER_LABELS_COLUMN = pa.field("other_labels", _STRING)
_HANDEDNESS_COLUMN = pa.field("handedness", _STRING)
_ROOMS_COLUMN = pa.field("rooms", _STRING_LIST)
_UP_VECTOR_COLUMN = pa.field("up_vector", _FLOAT_LIST)
_APPEARANCES_COLUMN = pa.field(
    "appearances",
    pa.struct(
        {"encoder": _STRING, "revision": _STRING, "embeddings": pa.large_binary()}
        | {"label_similarities": _FLOAT_LIST, "crops": pa.list_(pa.binary())}
    ),
)
_TASK_COLUMNS = pa.schema({"task": _STRING} | dict.fromkeys(("targets", "answers", "situations"), _STRING_LIST))


def build_scene_schema(scenes: Sequence[Scene]) -> pa.Schema:
    """Return `SCENE_SCHEMA` with the optional columns that `scenes` need."""
    schema = SCENE_SCHEMA
    if any(scene.other_labels for scene in scenes):
        schema = schema.append(_OTHER_LABELS_COLUMN)
    if any(scene.file_frame.handedness == "left" for scene in scenes):
        schema = schema.append(_HANDEDNESS_COLUMN)
    if any(scene.rooms for scene in scenes):
        schema = schema.append(_ROOMS_COLUMN)
    if any(scene.file_frame.up_vector for scene in scenes):
        schema = schema.append(_UP_VECTOR_COLUMN)
    if any(scene.appearances for scene in scenes):
        schema = schema.append(_APPEARANCES_COLUMN)
    return schema


def serialize_scene(scene: Scene) -> StoredRow:
    return {
        "scene_id": scene.name,
        "ids": list(map(str, scene.ids)),
        "numeric_ids": isinstance(scene.ids[0], int),
        "labels": scene.labels,
        "centers": _flatten_array(scene.centers),
        "sizes": _flatten_array(scene.sizes),
        "yaws": _flatten_array(scene.yaws),
        "colors": _flatten_array(scene.colors),
        "scores": _flatten_array(scene.scores),
        "units": scene.file_frame.units,
        "up": scene.file_frame.up,
        "other_labels": json.dumps(scene.other_labels) if scene.other_labels else None,
        "handedness": scene.file_frame.handedness,
        "rooms": scene.rooms,
        "up_vector": scene.file_frame.up_vector,
        "appearances": scene.appearances and _serialize_appearances(scene.appearances),
    }


def deserialize_scene(row: StoredRow) -> Scene:
    other_labels = json.loads(row.get("other_labels") or "[]")
    return Scene(
        name=row["scene_id"],
        ids=tuple(map(int if row["numeric_ids"] else str, row["ids"])),
        labels=tuple(row["labels"]),
        centers=_restore_array(row["centers"], -1, 3),
        sizes=_restore_array(row["sizes"], -1, 3),
        yaws=_restore_array(row["yaws"], -1),
        colors=_restore_array(row["colors"], -1, 3),
        scores=_restore_array(row["scores"], -1),
        file_frame=FileFrame(
            units=row["units"],
            up=row["up"],
            handedness=row.get("handedness") or "right",
            up_vector=tuple(row.get("up_vector") or ()) or None,
        ),
        other_labels=tuple(tuple(map(tuple, ranked_labels)) for ranked_labels in other_labels) or None,
        rooms=tuple(row.get("rooms") or ()) or None,
        appearances=_deserialize_appearances(row["appearances"]) if row.get("appearances") else None,
    )


def _serialize_appearances(appearances: ObjectAppearances) -> StoredRow:
    return {
        "encoder": appearances.encoder.name,
        "revision": appearances.encoder.revision,
        "embeddings": appearances.embeddings.astype(_EMBEDDING_DTYPE).tobytes(),
        "label_similarities": appearances.label_similarities,
        "crops": appearances.crops,
    }


def _deserialize_appearances(record: StoredRow) -> ObjectAppearances:
    return ObjectAppearances(
        encoder=EncoderId(record["encoder"], record["revision"]),
        embeddings=np.frombuffer(record["embeddings"], _EMBEDDING_DTYPE).reshape(len(record["crops"]), -1),
        label_similarities=np.array(record["label_similarities"]),
        crops=tuple(record["crops"]),
    )


def build_example_table(examples: Sequence[Example]) -> pa.Table:
    """Return `examples` as a table, with the task columns only if a row needs them."""
    is_grounding_only = all(example.task == "ground" and not example.answers for example in examples)
    schema = EXAMPLE_SCHEMA if is_grounding_only else pa.unify_schemas([EXAMPLE_SCHEMA, _TASK_COLUMNS])
    return pa.Table.from_pylist(list(map(serialize_example, examples)), schema)


def serialize_example(example: Example) -> StoredRow:
    """Return the row for `example`. Its two poses share the columns `rotation` and `position`.

    The column `needs_heading` and `SPEAKER_POSITION_SUBSET` record which of the two belong to `speaker_pose`.
    """
    if (example.speaker_pose.position is not None) != (SPEAKER_POSITION_SUBSET in example.subsets):
        raise ValueError(
            f"example {example.key}: speaker_pose.position must be set if and only if subsets "
            f"contains {SPEAKER_POSITION_SUBSET!r}"
        )
    pose = example.known_pose
    return {
        "key": example.key,
        "scene_id": example.scene_id,
        "text": example.text,
        "target": example.target,
        "target_name": example.target_name,
        "landmarks": example.landmarks,
        "rotation": _flatten_array(pose.rotation),
        "position": _flatten_array(pose.position),
        "needs_heading": example.speaker_pose.rotation is not None,
        "subsets": example.subsets,
        "task": example.task,
        "targets": example.targets,
        "answers": example.answers,
        "situations": example.situations,
    }


def deserialize_example(row: StoredRow) -> Example:
    rotation, position = _restore_array(row["rotation"], 3, 3), _restore_array(row["position"], -1)
    is_speaker_rotation, is_speaker_position = row["needs_heading"], SPEAKER_POSITION_SUBSET in row["subsets"]
    return Example(
        key=row["key"],
        scene_id=row["scene_id"],
        text=row["text"],
        target=row["target"],
        target_name=row["target_name"],
        landmarks=None if row["landmarks"] is None else tuple(row["landmarks"]),
        camera_pose=Pose(
            rotation=None if is_speaker_rotation else rotation, position=None if is_speaker_position else position
        ),
        speaker_pose=Pose(
            rotation=rotation if is_speaker_rotation else None, position=position if is_speaker_position else None
        ),
        subsets=tuple(row["subsets"]),
        task=row.get("task", "ground"),
        targets=tuple(row.get("targets", ())),
        answers=tuple(row.get("answers", ())),
        situations=tuple(row.get("situations", ())),
    )


def serialize_features(scene: Scene, features: ObjectFeatures) -> StoredRow:
    """Return the row for `features`, with the digest of the boxes that they were computed for."""
    return {"scene_id": scene.name, "boxes": scene.digest(), "values": features.values.astype(_FEATURE_DTYPE).tobytes()}


def deserialize_features(row: StoredRow, kind: str, object_count: int) -> ObjectFeatures:
    return ObjectFeatures(kind, np.frombuffer(row["values"], _FEATURE_DTYPE).reshape(object_count, -1))


def serialize_mask_listing(scene: Scene, listing_path: Path) -> StoredRow:
    return {"scene_id": scene.name, "listing": str(listing_path), "boxes": scene.digest()}


def serialize_scan(scan: Scan) -> StoredRow:
    return {
        "scene_id": scan.name,
        "folder": scan.directory,
        "split": scan.split,
        "aligned_from_raw": _flatten_array(scan.aligned_from_raw),
    }


def deserialize_scan(row: StoredRow) -> Scan:
    return Scan(row["scene_id"], row["folder"], row["split"], _restore_array(row["aligned_from_raw"], 4, 4))


def serialize_camera_stations(scene_id: str, camera_stations: Float[np.ndarray, "stations 4"]) -> StoredRow:
    return {"scene_id": scene_id, "stops": _flatten_array(camera_stations)}


def deserialize_camera_stations(row: StoredRow) -> Float[np.ndarray, "stations 4"]:
    return _restore_array(row["stops"], -1, 4)


def _flatten_array(values: Float[np.ndarray, "*shape"] | None) -> Float[np.ndarray, " values"] | None:
    return None if values is None else np.ravel(values)


def _restore_array(values: list[float] | None, *shape: int) -> Any:
    """Return `values` as an array of `shape`, or None for a null cell."""
    return None if values is None else np.array(values).reshape(shape)
