"""The views that speakers state or imply when they say "left" or "behind" without a camera."""

import math
import random
from dataclasses import dataclass

import numpy as np

from gevlm.data.spatial_relations import ObjectMask
from gevlm.synthetic.free_form.room import SpeakerRoom

_SEATED_KINDS = {"desk": "seated at", "couch": "seated on", "sofa": "seated on", "toilet": "seated on"}


@dataclass(frozen=True, kw_only=True)
class Viewpoint:
    room_heading: float  # along an axis of the room
    kind: str | None = None  # the prefix of the grammar rules that state the view; None if it is implied
    landmark_index: int | None = None  # None if the statement names the target's group, or no object


def sample_group_viewpoint(room: SpeakerRoom, candidates: ObjectMask, rng: random.Random) -> Viewpoint | None:
    """Face `candidates` from their common front, or from the room's interior. Return None if neither is defined."""
    headings, positions = room.front_view_headings[candidates], room.positions[candidates]
    spreads, centroid = np.ptp(positions, axis=0), positions.mean(0)
    depth_axis = int(spreads.argmin())
    is_front_across_row = round(headings[0] / (math.pi / 2)) % 2 == depth_axis
    is_supported = room.is_on[candidates].all(0).any()
    if not np.ptp(headings) and (is_front_across_row or is_supported):
        heading = float(headings[0])
    elif abs(centroid[depth_axis]) > 0.4 and spreads[depth_axis] < 0.6 * spreads.max():
        heading = math.pi / 2 * depth_axis + math.pi * (centroid[depth_axis] < 0)
    else:
        return None
    return Viewpoint(room_heading=heading, kind="facing" if rng.random() < 0.5 else None)


def sample_landmark_viewpoint(room: SpeakerRoom, target_index: int, rng: random.Random) -> Viewpoint | None:
    """Sample a view that is stated by a landmark, such as "facing the window" or "from the foot of the bed"."""
    headings, labels = room.front_view_headings, room.labels
    has_one_view = ~(room.same_label & (headings[:, None] != headings)).any(1)
    weights = room.salience * has_one_view * ~room.same_label[target_index] * ~room.is_seat
    weights = weights * (np.where(room.is_at_wall, 1, 0.15) + 8 * (room.gaps[target_index] < 0.15))
    if not weights.any():
        return None
    index = rng.choices(range(len(weights)), weights.tolist())[0]
    heading, is_close, selector = float(headings[index]), room.gaps[target_index, index] < 0.5, rng.random()
    kind = "facing"
    if labels[index] in ("door", "doors") and selector < 0.55 and not is_close:
        kind = rng.choice(["entering", "entering", "entering room", "back to"])
    elif labels[index] == "bed" and is_close and selector < 0.7:
        kind = "bed foot" if selector < 0.62 else "lying on"
    elif labels[index] in _SEATED_KINDS and selector < 0.25:
        kind = _SEATED_KINDS[labels[index]]
    elif selector < 0.05 and not is_close:
        kind = "back to"
    is_reversed = kind in ("entering", "entering room", "back to", "lying on", "seated on")
    return Viewpoint(
        room_heading=heading + math.pi * is_reversed,
        kind=kind,
        landmark_index=None if kind == "entering room" else index,
    )
