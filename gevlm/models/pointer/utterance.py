"""A text with its speaker's pose. Importing this module loads no torch."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from gevlm.data.queries import Query
from gevlm.data.scene import Scene


@dataclass(frozen=True)
class Utterance:
    """A query's text and its speaker's pose in the scene's frame."""

    text: str
    _: KW_ONLY
    heading: float | None = None  # radians
    position: tuple[float, ...] | None = None  # x, y and optionally z, in meters

    @classmethod
    def from_query(cls, scene: Scene, query: Query) -> Self:
        """Convert the pose of `query` from the frame of the scene's file."""
        return cls(
            query.text,
            heading=None if query.heading is None else scene.file_frame.convert_heading_from_file(query.heading),
            position=None if query.position is None else scene.convert_position_from_file(query.position),
        )


def transform_poses_to_room(
    scene: Scene, utterances: Sequence[Utterance]
) -> tuple[Float[np.ndarray, " utterances"], Float[np.ndarray, "utterances 2"]]:
    """Return the headings and the horizontal positions in the room frame of `scene`. Unknown values are NaN."""
    scene_headings = np.array([utterance.heading for utterance in utterances], float)  # None becomes NaN
    positions = np.full((len(utterances), 2), np.nan, np.float32)
    for row, utterance in enumerate(utterances):
        if utterance.position is not None:
            positions[row] = scene.room_frame.transform_to_room(np.array(utterance.position))[:2]
    return (scene_headings - scene.room_frame.yaw_in_scene).astype(np.float32), positions
