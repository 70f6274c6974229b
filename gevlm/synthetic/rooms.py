"""Procedural generation of furnished rooms, which lets every command run without a gated dataset."""

import math
import random
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import Scene
from gevlm.synthetic.furniture import ROOM_SPECS
from gevlm.synthetic.room_boxes import convert_layout_to_boxes
from gevlm.synthetic.room_furnishing import furnish_room
from gevlm.synthetic.room_layout import FloorPlan, RoomLayout
from gevlm.synthetic.scan_artifacts import simulate_scan

SCAN_PROBABILITY = 0.8
_CEILING_PROBABILITY = 0.25  # for a simulated scan
_MIN_FURNITURE_COUNT = 8


@dataclass(frozen=True, kw_only=True)
class FurnishedRoom:
    scene: Scene
    facing_headings: Float[np.ndarray, " objects"]  # radians from +x towards +y; NaN for an object without a front
    room_type: str  # a key of `ROOM_SPECS`


def generate_room(rng: random.Random) -> Scene:
    """Return the scene of `generate_furnished_room`."""
    return generate_furnished_room(rng).scene


def generate_clean_room(rng: random.Random) -> Scene:
    """Generate a room for rendering, with exact boxes, closed walls and no seat under a table."""
    return generate_furnished_room(rng, scan_probability=0.0, tuck_seats=False).scene


def generate_furnished_room(
    rng: random.Random, *, scan_probability: float = SCAN_PROBABILITY, tuck_seats: bool = True
) -> FurnishedRoom:
    """Generate a room of a random type in `ROOM_SPECS`, as at most 100 axis-aligned boxes.

    Args:
        rng: The only source of randomness.
        scan_probability: The probability of simulating a scan. Otherwise, the boxes and colors are exact.
        tuck_seats: Allow seats to be partly under their table, so that the boxes intersect.
    """
    room_type = rng.choices(list(ROOM_SPECS), [spec.weight for spec in ROOM_SPECS.values()])[0]
    spec = ROOM_SPECS[room_type]
    while True:
        plan = FloorPlan.sample(rng.uniform(*spec.width), rng.uniform(*spec.depth), rng.uniform(*spec.height), rng)
        layout = RoomLayout(plan, rng, tuck_seats=tuck_seats)
        furnish_room(layout, spec)
        if len(layout.objects) >= _MIN_FURNITURE_COUNT:
            break
    numpy_rng, is_scan = np.random.default_rng(rng.getrandbits(64)), rng.random() < scan_probability
    boxes = convert_layout_to_boxes(layout, has_ceiling=is_scan and rng.random() < _CEILING_PROBABILITY)
    if is_scan:
        boxes = simulate_scan(boxes, numpy_rng)
    boxes = (boxes.mirror() if rng.random() < 0.5 else boxes).rotate(rng.randrange(4))
    object_count = len(boxes.labels)
    boxes = boxes.select(numpy_rng.permutation(object_count))  # ids must not correlate with labels or positions
    scene = Scene(
        name="room",
        ids=tuple(range(object_count)),
        labels=boxes.labels,
        centers=((boxes.lower + boxes.upper) / 2).round(3) + 0.0,  # adding 0.0 normalizes -0.0
        sizes=(boxes.upper - boxes.lower).round(3),
        yaws=np.zeros(object_count),
        colors=boxes.colors.round(),
        scores=np.full(object_count, np.nan),
    )
    return FurnishedRoom(scene=scene, facing_headings=boxes.facing_headings % math.tau, room_type=room_type)
