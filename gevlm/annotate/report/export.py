"""Serialization of `rows.jsonl` and `DetailedScanrefer.json`. Every dictionary key here is part of those formats."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from gevlm.annotate.records import AnnotationResult
from gevlm.captures.capture import Capture
from gevlm.data.pose import Pose
from gevlm.geometry.cameras import convert_rotation_to_threejs

_TRAINING_PROMPT = 'Repeat this description with each object\'s id after its name: "{}"'


def serialize_rows(results: Sequence[AnnotationResult], annotator_name: str) -> bytes:
    """Return one JSON line for each result, kept or rejected."""
    rows = (
        {
            "key": result.example.key,
            "scene_id": result.example.scene_id,
            "text": result.example.text,
            "target": result.example.target,
            "kept": result.is_kept,
            "reason": result.rejection_reason,
            "detail": result.detail,
            "tagged": result.tagged_text,
            "landmarks": result.landmarks,
            "frame": result.frame_number,
            "rating": result.rating and result.rating.score,
            "rating_reasons": result.rating and result.rating.reasons,
            "labelled_by": annotator_name,
        }
        for result in results
    )
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def serialize_detailed_scanrefer(results: Sequence[AnnotationResult], captures: Mapping[str, Capture]) -> bytes:
    """Return the kept results in the GeVLM authors' JSON format. `captures` is keyed by scene id."""
    rows = [
        {
            "scene_id": result.example.scene_id,
            "obj_id": result.target_tag,
            "prompt": _TRAINING_PROMPT.format(result.example.text),
            "caption": result.tagged_text,
            "isDetailedScanrefer": True,
            **_serialize_camera(result.example.known_pose, captures[result.example.scene_id].alignment),
        }
        for result in results
        if result.is_kept
    ]
    return json.dumps(rows).encode()


def _serialize_camera(pose: Pose, aligned_from_raw: Float[np.ndarray, "4 4"]) -> dict[str, Any]:
    """Convert `pose` to the scan's raw frame, as in ScanRefer. `lookat` is 1 m ahead; only its direction is used."""
    if pose.rotation is None or pose.position is None:
        return {}
    rotation = pose.rotation @ aligned_from_raw[:3, :3]
    position = (pose.position - aligned_from_raw[:3, 3]) @ aligned_from_raw[:3, :3]
    camera = {"position": position, "rotation": convert_rotation_to_threejs(rotation), "lookat": position + rotation[2]}
    return {"camera": {name: value.tolist() for name, value in camera.items()}}
