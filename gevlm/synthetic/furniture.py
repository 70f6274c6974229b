"""The object and room types of generated rooms, loaded from the TOML files in `specs`. Lengths are in meters."""

import random
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Any, Literal

Color = tuple[float, float, float]
Placement = Literal["wall", "open", "loose", "mounted", "surface"]

_COMPANION_FIELDS = ("on", "inside", "beside", "front", "around", "above")


@dataclass(frozen=True, slots=True)
class ObjectCount:
    """A distribution over the number of instances of one of `names`, which are keys of `FURNITURE_SPECS`."""

    names: tuple[str, ...]
    probability: float  # of a count from `count_range`
    count_range: tuple[int, int]
    default_count: int = 0

    def sample_count(self, rng: random.Random) -> int:
        return rng.randint(*self.count_range) if rng.random() < self.probability else self.default_count


@dataclass(frozen=True, slots=True, kw_only=True)
class FurnitureSpec:
    """An object type. The last six fields list its companions: the objects that are placed relative to it."""

    label: str
    # Against a wall, in a grid on the open floor, anywhere on the floor, attached to a wall, or on another object.
    placement: Placement
    size: tuple[float, float, float]  # width, depth and height
    colors: tuple[Color, ...]
    has_front: bool
    is_round: bool = False
    variation: float = 0.2  # the maximum relative deviation from `size`
    elevation: float = 0.0  # the height of the bottom face
    corner: float = 0.35  # the probability of placement at the end of a wall
    sideways: float = 0.0  # the probability that a side face is against the wall instead of the back face
    row: float = 0.0  # the probability that several instances form a row
    gap: tuple[float, float] = (0.0, 0.1)  # the range of the distance between instances in a row
    stack: float = 0.0  # the probability of a further instance on top
    jitter: float = 0.0  # the standard deviation of the yaw, in radians
    tuck: float = 0.0  # for a seat, the maximum fraction of its depth that is under a table
    distance: tuple[float, float] = (0.0, 0.03)  # the range of the distance from the parent, as a `front` companion
    anchor: Literal["back", "center", "front"] | None = None  # the position on a surface; random if None
    match_parent: bool = False  # as an `above` companion, it has the width of its parent
    cover: str | None = None  # the countertop that spans adjacent members of a run
    surfaces: tuple[float, ...] = (1.0,)  # the heights of supporting surfaces, as fractions of the height
    on: tuple[ObjectCount, ...] = ()
    inside: tuple[ObjectCount, ...] = ()  # within the footprint, such as under a desk or in a stall
    beside: tuple[ObjectCount, ...] = ()
    front: tuple[ObjectCount, ...] = ()
    around: tuple[ObjectCount, ...] = ()
    above: tuple[ObjectCount, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class RoomSpec:
    weight: float  # the relative sampling frequency
    width: tuple[float, float]
    depth: tuple[float, float]
    height: tuple[float, float] = (2.4, 3.0)
    doors: ObjectCount
    run: tuple[ObjectCount, ...]  # units that adjoin along the walls, as in a fitted kitchen
    objects: tuple[ObjectCount, ...]


def _read_toml(file_name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files("gevlm.synthetic") / "specs" / file_name).read_text(encoding="utf-8"))


def _convert_lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


def _parse_counts(table: dict[str, Any]) -> tuple[ObjectCount, ...]:
    """Parse entries whose value is an expected count or `[probability, minimum, maximum]`."""
    counts = []
    for key, value in table.items():
        names = tuple(key.split("|"))
        if isinstance(value, list):
            counts.append(ObjectCount(names, value[0], (value[1], value[2])))
        else:
            counts.append(ObjectCount(names, value % 1, (int(value) + 1, int(value) + 1), int(value)))
    return tuple(counts)


def _load_furniture_specs() -> dict[str, FurnitureSpec]:
    fields_by_name: dict[str, dict[str, Any]] = {}
    specs = {}
    for placement, entries in (_read_toml("furniture.toml") | _read_toml("fixtures.toml")).items():
        defaults = {"placement": placement, "has_front": placement in ("wall", "mounted")}
        defaults["jitter"] = 0.25 if placement in ("loose", "surface") else 0.0
        for name, entry in entries.items():
            inherited = fields_by_name[entry.pop("like")] if "like" in entry else {"label": name}
            fields_by_name[name] = inherited | entry
            fields = _convert_lists(defaults | fields_by_name[name])
            fields["colors"] = tuple(color for palette in fields["colors"].split() for color in PALETTES[palette])
            fields |= {key: _parse_counts(fields[key]) for key in _COMPANION_FIELDS if key in fields}
            specs[name] = FurnitureSpec(**fields)
    return specs


def _load_room_specs() -> dict[str, RoomSpec]:
    specs = {}
    for name, entry in _read_toml("rooms.toml").items():
        fields = _convert_lists(entry)
        fields |= {key: _parse_counts(entry.get(key, {})) for key in ("run", "objects")}
        fields["doors"] = _parse_counts({"door": entry.get("doors", 1.35)})[0]
        specs[name] = RoomSpec(**fields)
    return specs


PALETTES: dict[str, tuple[Color, ...]] = {
    name: tuple(tuple(color) for color in colors) for name, colors in _read_toml("palettes.toml").items()
}
FURNITURE_SPECS = _load_furniture_specs()
ROOM_SPECS = _load_room_specs()
