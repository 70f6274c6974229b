"""Accuracy from RGB-D frames to an answer, on the model-labelled descriptions in `recordings/`.

Each line of a label file has a `kind`:

- `present`: `text` describes one object. It is visible at `pixel` (column, row) of the color image numbered `frame`,
  and its longest side is about `length` meters.
- `absent`: `text` describes nothing in the recording.
- `measured`: an object's `label`, `frame` and `pixel`, and its `size` in meters (length, width, height) from the depth
  maps, with null for a side that they do not show.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from benchmarks.spoken_commands import GroundingResult
from gevlm import Scene, Store
from gevlm.data.frames import FrameSequence
from gevlm.errors import InputError
from gevlm.geometry.boxes import rotate_about_z
from gevlm.perception.rgbd.posed_frames import RecordingConventions
from gevlm.readers.recordings.layouts import open_rgbd_recording

type RecordingName = Literal["kitchen", "hololens"]

_DATA_DIRECTORY = Path(__file__).with_name("recordings")
_MAX_LENGTH_RATIO = 2  # of the box's longest side to the target's
_BOX_MARGIN = 0.02  # meters: a target's point is on its surface, and fused points are 2 cm apart
_MAX_PIXEL_DISTANCE = 1.0
_MAX_SIZE_ERROR = 0.3  # relative


@dataclass(frozen=True, kw_only=True)
class Target:
    point: Float[np.ndarray, " 3"]  # in the recording's frame
    length: float


@dataclass(frozen=True, kw_only=True)
class LabelledDescription:
    text: str
    target: Target | None  # None if the object is absent


def benchmark_recorded_scene(
    model: str, store: str, recording: Path, labels: RecordingName, scene_id: str | None = None
) -> dict[str, Any]:
    """Score descriptions of a real recording. A rejected query is a miss.

    Args:
        model: A model's directory.
        store: A store into which `gevlm import rgbd` has imported the recording.
        recording: The recording's directory.
        labels: Which recording it is.
        scene_id: By default, the name of the recording's directory.
    """
    from gevlm.inference.grounder import Grounder

    scene = Store(store).scene(scene_id or recording.resolve().name)
    frames, grounder = open_rgbd_recording(recording), Grounder.load(model)
    descriptions = load_descriptions(labels, frames)
    metrics = score_descriptions(scene, descriptions, lambda text: grounder.ground(scene, text))
    sizes = [
        compare_size(scene, row["label"], back_project_pixel(frames, row["frame"], row["pixel"]), row["size"])
        for row in read_label_rows(labels)
        if row["kind"] == "measured"
    ]
    return {"benchmark": "recordings", "labels": labels, **metrics, "sizes": sizes}


def compare_size(
    scene: Scene, label: str, point: Float[np.ndarray, " 3"], measured_size: Sequence[float | None]
) -> dict[str, Any]:
    """Compare `measured_size` with the box of the first object that contains `point` and has `label`, if any."""
    target, size = Target(point=point, length=np.inf), None
    for index, object_label in enumerate(scene.labels):
        if label in object_label.split() and is_correct_box(scene, index, target):
            *sides, height = scene.sizes[index].round(2).tolist()
            size = [max(sides), min(sides), height]
            break
    errors = np.abs(np.array(size or np.inf) / np.array(measured_size, float) - 1)  # NaN for an unmeasured side
    return {"label": label, "measured": measured_size, "box": size, "is_close": not (errors > _MAX_SIZE_ERROR).any()}


def score_descriptions(
    scene: Scene, descriptions: Sequence[LabelledDescription], ground: Callable[[str], GroundingResult]
) -> dict[str, Any]:
    """A `found` answer for an absent object counts as wrong."""
    correct_flags, wrong_flags, none_flags, misses = list[bool](), list[bool](), list[bool](), dict[str, str]()
    for description in descriptions:
        try:
            answer = ground(description.text)
            status, matches = answer.status, answer.matches
        except InputError:
            status, matches = "rejected", []
        if (target := description.target) is None:
            none_flags.append(is_correct := status == "none")
        else:
            is_single_match = status == "found" and len(matches) == 1
            is_correct = is_single_match and is_correct_box(scene, scene.get_object_index(matches[0]), target)
            correct_flags.append(is_correct)
        if status == "found":
            wrong_flags.append(not is_correct)
        if not is_correct:
            misses[description.text] = status
    return {
        "found_correctly": _summarize_flags(correct_flags),
        "wrong_among_found": _summarize_flags(wrong_flags),
        "none_among_absent": _summarize_flags(none_flags),
        "status_by_miss": misses,
    }


def is_correct_box(scene: Scene, index: int, target: Target) -> bool:
    """Return whether the box at `index` contains the target's point, and is not too long."""
    offset = scene.file_frame.convert_points_from_file(target.point) - scene.centers[index]
    is_inside = np.all(np.abs(rotate_about_z(offset, -scene.yaws[index])) <= scene.sizes[index] / 2 + _BOX_MARGIN)
    return bool(is_inside and scene.sizes[index].max() <= _MAX_LENGTH_RATIO * target.length)


def read_label_rows(name: RecordingName) -> list[dict[str, Any]]:
    return list(map(json.loads, (_DATA_DIRECTORY / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()))


def load_descriptions(name: RecordingName, frames: FrameSequence) -> list[LabelledDescription]:
    descriptions = []
    for row in read_label_rows(name):
        if row["kind"] == "present":
            target = Target(point=back_project_pixel(frames, row["frame"], row["pixel"]), length=row["length"])
            descriptions.append(LabelledDescription(text=row["text"], target=target))
        elif row["kind"] == "absent":
            descriptions.append(LabelledDescription(text=row["text"], target=None))
    return descriptions


def back_project_pixel(frames: FrameSequence, frame_number: int, pixel: Sequence[int]) -> Float[np.ndarray, " 3"]:
    """Return the world point seen at `pixel` of a color image: the nearest depth sample that projects onto it."""
    if frame_number not in frames.frame_numbers:
        raise InputError(f"{frames.source} has no frame {frame_number}", field="labels")
    index = frames.frame_numbers.index(frame_number)
    if (depth := frames.read_depth(index)) is None:
        raise InputError(f"{frames.source}, frame {frame_number}: no depth")
    depth_camera = frames.get_depth_camera(index).scale_to_resolution(*depth.shape[::-1])
    rows, columns = np.nonzero(depth)
    points = np.linalg.inv(depth_camera.matrix) @ np.array([columns, rows, np.ones(len(rows))]) * depth[rows, columns]
    color_camera = frames.get_color_camera(index).scale_to_resolution(*frames.read_color(index).size)
    projected = color_camera.project_points(points + np.array(frames.color_from_depth_translation)[:, None])
    candidates = points[:, np.hypot(projected.columns - pixel[0], projected.rows - pixel[1]) <= _MAX_PIXEL_DISTANCE]
    if not candidates.size:
        raise InputError(f"{frames.source}, frame {frame_number}: no depth at pixel {list(pixel)}")
    world_from_camera = RecordingConventions(camera_axes=frames.camera_axes).convert_pose(frames.poses[index])
    return world_from_camera @ np.append(candidates[:, candidates[2].argmin()], 1)


def _summarize_flags(flags: list[bool]) -> dict[str, float | None]:
    percent = round(100 * sum(flags) / len(flags), 1) if flags else None
    return {"count": sum(flags), "total": len(flags), "percent": percent}
