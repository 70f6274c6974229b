"""Evaluation conditions, which select the fields of an example that the model receives as its query."""

import math
import random
from collections.abc import Callable

import numpy as np

from gevlm.data.example import Example
from gevlm.data.pose import Pose
from gevlm.data.queries import CameraQuery, Query
from gevlm.data.scene import Scene

# Condition names are keys of the report.
NO_CAMERA = "no camera"
CAMERA_HEADING = "heading"


def build_default_query(example: Example) -> Query:
    """Return the query with only what the speaker states. It never contains `example.camera_pose`."""
    return Query(
        text=example.text,
        heading=_get_heading_degrees(example.speaker_pose),
        position=example.speaker_position,
        situation=next(iter(example.situations), None),
    )


def build_positioned_query(example: Example, scene: Scene) -> Query:
    """Return the default query with the position that the dataset records, unless the speaker states one."""
    query, position = build_default_query(example), example.camera_pose.position
    if query.position is not None or position is None:
        return query
    file_position, _ = scene.file_frame.convert_boxes_to_file(position, np.zeros(3))
    return query.model_copy(update={"position": tuple(file_position.tolist())})


def build_camera_query(example: Example, text: str | None = None) -> CameraQuery:
    """Return the query with the recorded camera, which can leak the target. `text` replaces the example's text."""
    pose = example.known_pose
    assert pose.rotation is not None
    return CameraQuery(
        text=example.text if text is None else text,
        heading=_get_heading_degrees(pose),
        camera_rotation=tuple(pose.rotation.ravel()),
        camera_position=None if pose.position is None else tuple(pose.position),
    )


def convert_heading_to_file(query: Query, scene: Scene) -> Query:
    """Convert `query.heading` from the frame of `scene`, which examples use, to its file's frame, which queries use."""
    if query.heading is None or scene.file_frame.handedness != "left":
        return query
    return query.model_copy(update={"heading": scene.file_frame.convert_yaw_to_file(math.radians(query.heading))})


def _get_heading_degrees(pose: Pose) -> float | None:
    return None if pose.heading is None else math.degrees(pose.heading)


# The last three are controls, which measure how much the camera's heading leaks the target.
GROUNDING_CONDITIONS: dict[str, Callable[[Example], Query]] = {
    NO_CAMERA: build_default_query,
    CAMERA_HEADING: build_camera_query,
    "random heading": lambda example: Query(text=example.text, heading=random.Random(example.key).uniform(0, 360)),
    "class name": lambda example: Query(text=f"the {example.target_name}"),
    "class name and heading": lambda example: build_camera_query(example, f"the {example.target_name}"),
}
