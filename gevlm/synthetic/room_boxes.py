"""Conversion of a room layout to arrays of axis-aligned boxes, including the floor, walls and ceiling."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from gevlm.synthetic.furniture import PALETTES, Color
from gevlm.synthetic.room_layout import Bounds, Pose, RoomLayout, compute_bounds

_WALL_THICKNESS = 0.08  # meters


class RoomBoxes(NamedTuple):
    labels: tuple[str, ...]
    lower: Float[np.ndarray, "objects 3"]
    upper: Float[np.ndarray, "objects 3"]
    colors: Float[np.ndarray, "objects 3"]
    facing_headings: Float[np.ndarray, " objects"]

    def select(self, indices: Int[np.ndarray, " selected"]) -> RoomBoxes:
        """Return a copy with the objects at `indices`."""
        labels = tuple(self.labels[index] for index in indices)
        return RoomBoxes(
            labels, self.lower[indices], self.upper[indices], self.colors[indices], self.facing_headings[indices]
        )

    def rotate(self, quarter_turn_count: int) -> RoomBoxes:
        """Rotate counterclockwise about the origin."""
        corners = np.stack([self.lower, self.upper])
        for _ in range(quarter_turn_count):
            corners = corners[..., [1, 0, 2]] * [-1, 1, 1]
        headings = self.facing_headings + quarter_turn_count * math.pi / 2
        return self._replace(lower=corners.min(0), upper=corners.max(0), facing_headings=headings)

    def mirror(self) -> RoomBoxes:
        """Negate the x coordinates."""
        corners = np.stack([self.lower, self.upper]) * [-1, 1, 1]
        return self._replace(lower=corners.min(0), upper=corners.max(0), facing_headings=math.pi - self.facing_headings)


def convert_layout_to_boxes(layout: RoomLayout, *, has_ceiling: bool) -> RoomBoxes:
    rng, plan = layout.rng, layout.plan
    rows: list[tuple[str, Bounds, Color, float]] = []
    for placed in layout.objects:
        spec = placed.variant.spec
        heading = placed.pose.yaw + math.pi / 2 if spec.has_front else math.nan
        rows.append((spec.label, placed.bounds, placed.variant.color, heading))
    floor = compute_bounds(Pose(0, 0, 0), plan.width, plan.depth, -_WALL_THICKNESS, 0)
    rows.append(("floor", floor, rng.choice(PALETTES["floor"]), math.nan))
    if has_ceiling:
        ceiling = floor._replace(min_z=plan.height, max_z=plan.height + _WALL_THICKNESS)
        rows.append(("ceiling", ceiling, rng.choice(PALETTES["white"]), math.nan))
    wall_color = rng.choice(PALETTES["wall"])
    for wall in plan.walls:
        bounds = compute_bounds(
            wall.pose.compose(0, -_WALL_THICKNESS / 2), wall.length, _WALL_THICKNESS, 0, plan.height
        )
        rows.append(("wall", bounds, wall_color if rng.random() < 0.92 else rng.choice(PALETTES["wall"]), math.nan))
    labels, all_bounds, colors, headings = zip(*rows, strict=True)
    corners = np.array(all_bounds)
    return RoomBoxes(labels, corners[:, :3], corners[:, 3:], np.array(colors, dtype=float), np.array(headings))
