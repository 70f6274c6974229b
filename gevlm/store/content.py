"""Content ids of scenes, and approximate equality of scenes.

Rooms and appearances are not part of a scene's content: no stored data refers to them, so changing them makes nothing
stale.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from gevlm.data.coordinate_frame import format_up_vector
from gevlm.data.scene import Scene
from gevlm.store.partitions import compute_short_digest

LENGTH_TOLERANCE = 0.001  # meters
COLOR_TOLERANCE = 1.0  # on a scale of 0 to 255
SCORE_TOLERANCE = 0.001
YAW_TOLERANCE = 0.001  # radians: 1 mm at 1 m from the center
_EPSILON = 1e-6  # so that a difference of exactly the tolerance passes after rounding


def compute_content_id(scene: Scene) -> str:
    """Return the box digest of `scene`, followed by its file frame, in which speaker positions are stored."""
    frame = scene.file_frame
    content_id = f"{compute_short_digest(scene.digest())} {frame.units} {frame.up} {frame.handedness}"
    return f"{content_id} {format_up_vector(frame.up_vector)}" if frame.up_vector else content_id


def get_box_digest(content_id: str) -> str:
    return content_id.partition(" ")[0]


def compute_scenes_digest(content_ids: Iterable[tuple[str, str]], scenes: Sequence[Scene] = ()) -> str:
    """Return the digest of an objects partition, from (scene id, content id) pairs and the rest of `scenes`."""
    room_entries = [(scene.name, scene.rooms) for scene in scenes if scene.rooms]
    appearance_entries = [(scene.name, scene.appearances.digest) for scene in scenes if scene.appearances]
    return compute_short_digest(ascii([*content_ids, *room_entries, *appearance_entries]).encode())


def align_objects(scene: Scene, reference: Scene) -> Scene:
    """Return `scene` in the row order of `reference`, which has the same ids."""
    return scene.select_objects([scene.get_object_index(object_id) for object_id in reference.ids])


def is_same_content(scene: Scene, other: Scene) -> bool:
    """Return whether the scenes have the same objects to within rounding, in any row order."""
    if set(scene.ids) != set(other.ids) or scene.file_frame != other.file_frame:
        return False
    other = align_objects(other, scene)
    (labels, scores), (other_labels, other_scores) = _split_ranked_labels(scene), _split_ranked_labels(other)
    return (
        labels == other_labels
        and _is_close(scores, other_scores, SCORE_TOLERANCE)
        and _is_close(scene.centers, other.centers, LENGTH_TOLERANCE)
        and _is_close(scene.sizes, other.sizes, LENGTH_TOLERANCE)
        and _is_close(scene.colors, other.colors, COLOR_TOLERANCE)
        and _is_close(np.angle(np.exp(1j * (scene.yaws - other.yaws))), np.zeros(len(scene)), YAW_TOLERANCE)
    )


def _split_ranked_labels(scene: Scene) -> tuple[list[list[str]], Float[np.ndarray, " labels"]]:
    """Return the ranked labels of each object, and the scores of all labels as one flat array."""
    alternatives = scene.other_labels or ((),) * len(scene)
    ranked = [
        [(label, score), *rest] for label, score, rest in zip(scene.labels, scene.scores, alternatives, strict=True)
    ]
    return [[label for label, _ in row] for row in ranked], np.array([score for row in ranked for _, score in row])


def _is_close(values: Float[np.ndarray, "*shape"], other: Float[np.ndarray, "*shape"], tolerance: float) -> bool:
    return np.allclose(values, other, rtol=0, atol=tolerance + _EPSILON, equal_nan=True)
