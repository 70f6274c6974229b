"""The floor plan and placed objects of a generated room, with collision detection.

The geometry uses Python floats, which are faster than NumPy for one box at a time.
"""

import math
import random
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from gevlm.synthetic.furniture import FURNITURE_SPECS, Color, FurnitureSpec

MAX_FURNITURE_COUNT = 84  # with the floor, the ceiling and at most 12 wall segments, a room has under 100 objects
_TOLERANCE = 1e-3  # meters
_MAX_FLAT_DEPTH = 0.17
_MAX_RUG_HEIGHT = 0.028
_L_SHAPE_PROBABILITY = 0.3


class Pose(NamedTuple):
    """A frame on the floor plane. An object with this pose faces its local +y."""

    x: float
    y: float
    yaw: float

    def compose(self, x: float, y: float, yaw: float = 0.0) -> Pose:
        """Return the pose at local coordinates `x` and `y`, rotated by `yaw`."""
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        return Pose(self.x + cos * x - sin * y, self.y + sin * x + cos * y, self.yaw + yaw)


class Wall(NamedTuple):
    pose: Pose  # at the midpoint, facing the interior
    length: float


class Bounds(NamedTuple):
    min_x: float
    min_y: float
    min_z: float
    max_x: float
    max_y: float
    max_z: float

    def intersects(self, other: Bounds) -> bool:
        return (
            self.min_x + _TOLERANCE < other.max_x
            and other.min_x + _TOLERANCE < self.max_x
            and self.min_y + _TOLERANCE < other.max_y
            and other.min_y + _TOLERANCE < self.max_y
            and self.min_z + _TOLERANCE < other.max_z
            and other.min_z + _TOLERANCE < self.max_z
        )


def compute_bounds(pose: Pose, width: float, depth: float, bottom: float, top: float) -> Bounds:
    cos, sin = abs(math.cos(pose.yaw)), abs(math.sin(pose.yaw))
    half_x, half_y = (cos * width + sin * depth) / 2, (sin * width + cos * depth) / 2
    return Bounds(pose.x - half_x, pose.y - half_y, bottom, pose.x + half_x, pose.y + half_y, top)


@dataclass(frozen=True, slots=True)
class Variant:
    """An object type with a sampled size and color."""

    name: str
    spec: FurnitureSpec
    width: float
    depth: float
    height: float
    color: Color


@dataclass(slots=True, eq=False)
class PlacedObject:
    variant: Variant
    pose: Pose
    bottom: float
    containers: tuple[PlacedObject, ...] = ()  # the objects that it may intersect, such as the table over a chair
    bounds: Bounds = field(init=False)
    is_flat: bool = field(init=False)  # thin and attached to a wall

    def __post_init__(self) -> None:
        variant = self.variant
        pose = (
            self.pose._replace(yaw=0.0) if variant.spec.is_round and variant.spec.placement != "mounted" else self.pose
        )
        self.bounds = compute_bounds(pose, variant.width, variant.depth, self.bottom, self.bottom + variant.height)
        self.is_flat = variant.spec.placement == "mounted" and variant.spec.size[1] <= _MAX_FLAT_DEPTH

    @property
    def is_rug(self) -> bool:
        return self.bounds.max_z <= _MAX_RUG_HEIGHT

    def conflicts_with(self, other: PlacedObject) -> bool:
        """Whether two objects with intersecting bounds exclude each other."""
        if other in self.containers or self.is_rug != other.is_rug:
            return False
        if other.variant.spec.tuck and self.bottom > 0 and any(table in other.containers for table in self.containers):
            return False  # only the seat of a chair is under the table, so the tabletop is unobstructed
        if self.is_flat == other.is_flat:
            return True
        # Furniture may cover the lower half of a window, curtain or picture.
        flat, solid = (self, other) if self.is_flat else (other, self)
        return solid.bounds.max_z > flat.bottom + flat.variant.height / 2


@dataclass(frozen=True, kw_only=True)
class FloorPlan:
    """A rectangle that is centered on the origin. In an L-shaped room, `cutout` is removed from one corner."""

    width: float
    depth: float
    height: float
    walls: tuple[Wall, ...]  # counterclockwise
    cutout: Bounds | None

    @classmethod
    def sample(cls, width: float, depth: float, height: float, rng: random.Random) -> Self:
        cutout = None
        if rng.random() < _L_SHAPE_PROBABILITY:
            width_fraction, depth_fraction = rng.uniform(0.15, 0.45), rng.uniform(0.15, 0.45)
            scale = (1 - width_fraction * depth_fraction) ** -0.5  # preserves the floor area
            width, depth = width * scale, depth * scale
            inner_x, inner_y = width * (0.5 - width_fraction), depth * (0.5 - depth_fraction)
            cutout = Bounds(inner_x, inner_y, 0, width, depth, height)
        x, y = width / 2, depth / 2
        corner = [(x, cutout.min_y), (cutout.min_x, cutout.min_y), (cutout.min_x, y)] if cutout else [(x, y)]
        vertices = [(-x, -y), (x, -y), *corner, (-x, y)]
        walls = tuple(
            Wall(Pose((x0 + x1) / 2, (y0 + y1) / 2, math.atan2(y1 - y0, x1 - x0)), math.hypot(x1 - x0, y1 - y0))
            for (x0, y0), (x1, y1) in zip(vertices, vertices[1:] + vertices[:1], strict=True)
        )
        return cls(width=width, depth=depth, height=height, walls=walls, cutout=cutout)

    def contains(self, bounds: Bounds) -> bool:
        return (
            max(-bounds.min_x, bounds.max_x) <= self.width / 2 + _TOLERANCE
            and max(-bounds.min_y, bounds.max_y) <= self.depth / 2 + _TOLERANCE
            and bounds.max_z <= self.height + _TOLERANCE
            and not (self.cutout and self.cutout.intersects(bounds))
        )


class RoomLayout:
    """The mutable state of a room during furnishing."""

    def __init__(self, plan: FloorPlan, rng: random.Random, *, tuck_seats: bool) -> None:
        self.plan, self.rng, self.tuck_seats = plan, rng, tuck_seats
        self.objects: list[PlacedObject] = []
        self.doorways: list[Bounds] = []  # no object may intersect these
        self.access_zones: list[Bounds] = []  # in front of furniture; only companions may intersect these
        self._default_variants: dict[str, tuple[Variant, float]] = {}
        self._selected_names: dict[tuple[str, ...], str] = {}

    def select_name(self, names: tuple[str, ...]) -> str:
        """Sample one of `names`. A choice of seat is constant within the room, so that the seats match."""
        if len(names) > 1 and FURNITURE_SPECS[names[0]].tuck:
            return self._selected_names.setdefault(names, self.rng.choice(names))
        return self.rng.choice(names)

    def sample_variant(self, name: str) -> Variant:
        """Return the room's default variant of `name`, or one that differs in color, size or both."""
        rng = self.rng
        if name not in self._default_variants:
            self._default_variants[name] = self._sample_new_variant(name), rng.choice((0.0, 0.15, 0.4, 0.8, 1.0))
            return self._default_variants[name][0]
        default, variation_probability = self._default_variants[name]
        if rng.random() >= variation_probability:
            return default
        variant = self._sample_new_variant(name)
        return rng.choice(
            (variant, variant, replace(default, color=variant.color), replace(variant, color=default.color))
        )

    def _sample_new_variant(self, name: str) -> Variant:
        rng, spec = self.rng, FURNITURE_SPECS[name]
        shared_deviation = rng.uniform(-1, 1)
        deviations = [shared_deviation if spec.is_round else (shared_deviation + rng.uniform(-1, 1)) / 2 for _ in "xyz"]
        if spec.size[2] > 0.7:  # the height of furniture is more standardized than its footprint
            deviations[2] /= 2
        width, depth, height = (
            length * (1 + spec.variation * deviation) for length, deviation in zip(spec.size, deviations, strict=True)
        )
        return Variant(name, spec, width, depth, height, rng.choice(spec.colors))

    def can_add(self, candidate: PlacedObject, *, keep_access: bool = False) -> bool:
        """Whether `candidate` is in the room and collides with nothing, including `access_zones` if `keep_access`."""
        bounds = candidate.bounds
        if len(self.objects) >= MAX_FURNITURE_COUNT or not self.plan.contains(bounds):
            return False
        if not candidate.is_rug:
            zones = self.doorways + self.access_zones if keep_access and not candidate.is_flat else self.doorways
            if any(map(bounds.intersects, zones)):
                return False
        return not any(bounds.intersects(other.bounds) and candidate.conflicts_with(other) for other in self.objects)

    def try_add(self, candidate: PlacedObject, *, keep_access: bool = False) -> bool:
        if is_valid := self.can_add(candidate, keep_access=keep_access):
            self.objects.append(candidate)
        return is_valid
