"""Placement of a room's doors and furniture by rejection sampling: in runs, rows and grids, or individually."""

import itertools
import math
from dataclasses import replace

from gevlm.synthetic.furniture import FURNITURE_SPECS, ObjectCount, RoomSpec
from gevlm.synthetic.room_companions import add_companions
from gevlm.synthetic.room_layout import PlacedObject, Pose, RoomLayout, Variant, Wall, compute_bounds

_MAX_ATTEMPTS = 14
_DOORWAY_DEPTH = 0.7  # meters
_ACCESS_DEPTH = 0.5
_SEAT_DEPTH = 0.6
_COMMON_FIXTURES = ObjectCount(("light switch", "outlet", "thermostat", "vent", "radiator", "clock"), 0.35, (1, 2))


def furnish_room(layout: RoomLayout, spec: RoomSpec) -> None:
    """Add the objects of `spec` to `layout`, omitting those that do not fit."""
    rng = layout.rng
    _add_run(layout, spec.run)
    door_count = spec.doors.sample_count(rng)
    _add_door(layout)
    for index, object_count in enumerate((*spec.objects, _COMMON_FIXTURES)):
        if index == 2:  # further doors must not displace the room's main furniture
            for _ in range(door_count - 1):
                _add_door(layout)
        count, name = object_count.sample_count(rng), layout.select_name(object_count.names)
        while count > 0:
            furniture_spec = FURNITURE_SPECS[name]
            if furniture_spec.placement == "open":
                count -= _add_grid(layout, name, count)
            elif count > 1 and rng.random() < furniture_spec.row:
                count -= _add_wall_row(layout, name, count if rng.random() < 0.7 else rng.randint(2, count))
            elif furniture_spec.placement == "loose" and rng.random() < (0.6 if furniture_spec.tuck else 0.25):
                count -= _add_loose_object(layout, name)
            else:
                count -= _add_wall_row(layout, name, 1)
            if rng.random() < 0.3:
                name = layout.select_name(object_count.names)


def _sample_wall_pose(layout: RoomLayout, length: float, corner_probability: float) -> Pose | None:
    """Sample the midpoint of a wall interval of `length`, or return None if every wall is shorter."""
    rng = layout.rng
    if not (walls := [wall for wall in layout.plan.walls if wall.length >= length]):
        return None
    wall = rng.choices(walls, [wall.length for wall in walls])[0]
    max_offset = (wall.length - length) / 2
    if rng.random() < corner_probability:
        return wall.pose.compose(rng.choice((-1, 1)) * max(0, max_offset - rng.uniform(0, 0.12)), 0)
    return wall.pose.compose(rng.triangular(-max_offset, max_offset) if max_offset else 0, 0)


def _add_door(layout: RoomLayout) -> None:
    """Add a closed door, an open door or an empty doorframe, and reserve the floor in front of it."""
    rng, door, frame = layout.rng, layout.sample_variant("door"), layout.sample_variant("doorframe")
    frame = replace(frame, width=door.width + 0.14, height=door.height + 0.07)
    for _ in range(_MAX_ATTEMPTS):
        if not (pose := _sample_wall_pose(layout, frame.width, door.spec.corner)):
            return
        doorway = PlacedObject(replace(frame, depth=_DOORWAY_DEPTH), pose.compose(0, _DOORWAY_DEPTH / 2), 0.0)
        doorway.is_flat = False
        if not layout.can_add(doorway):
            continue
        state = rng.choices(("closed", "open", "absent"), (0.6, 0.3, 0.1))[0]
        frames: tuple[PlacedObject, ...] = ()
        if state == "absent" or rng.random() < (0.55 if state == "open" else 0.12):
            frames = (PlacedObject(frame, pose.compose(0, frame.depth / 2), 0.0),)
            layout.objects += frames
        closed_door = PlacedObject(door, pose.compose(0, door.depth / 2), 0.0, frames)
        if state == "open":
            side, angle = rng.choice((-1, 1)), min(math.pi / 2, rng.uniform(0.7, 2.6))
            hinge = pose.compose(side * door.width / 2, door.depth, -side * angle)
            open_door = PlacedObject(door, hinge.compose(-side * door.width / 2, 0), 0.0, frames)
            if layout.try_add(open_door):
                layout.doorways.append(open_door.bounds)
            else:
                layout.try_add(closed_door)
        elif state == "closed":
            layout.try_add(closed_door)
        layout.doorways.append(doorway.bounds)
        return


def _try_add_group(layout: RoomLayout, members: list[PlacedObject]) -> bool:
    """Add all of `members` with their companions, or none of them."""
    first_index = len(layout.objects)
    if not all(layout.try_add(member, keep_access=True) for member in members):
        del layout.objects[first_index:]
        return False
    for member in members:
        _reserve_access_zone(layout, member)
        add_companions(layout, member)
    return True


def _reserve_access_zone(layout: RoomLayout, member: PlacedObject) -> None:
    variant = member.variant
    if variant.spec.has_front and not member.is_flat and member.bottom < 0.7:
        pose = member.pose.compose(0, (variant.depth + _ACCESS_DEPTH) / 2)
        layout.access_zones.append(compute_bounds(pose, variant.width * 0.8, _ACCESS_DEPTH, 0.0, 1.0))


def _add_wall_row(layout: RoomLayout, name: str, count: int) -> int:
    """Add up to `count` adjacent instances along a wall, and return how many of `count` were consumed (at least 1)."""
    rng, spec = layout.rng, FURNITURE_SPECS[name]
    variants = [layout.sample_variant(name) for _ in range(count)]
    gap, elevation = rng.uniform(*spec.gap), spec.elevation * rng.uniform(0.92, 1.08)
    for attempt in range(_MAX_ATTEMPTS + 2 * count):
        if attempt % 3 == 2 and attempt > 3 and len(variants) > 1:
            variants.pop()
        base_yaw = rng.choice((-1, 1)) * math.pi / 2 if rng.random() < spec.sideways else 0.0
        yaws = [base_yaw + rng.gauss(0, spec.jitter) for _ in variants]
        footprints = [
            compute_bounds(Pose(0, 0, yaw), variant.width, variant.depth, 0, 0)
            for variant, yaw in zip(variants, yaws, strict=True)
        ]
        length = sum(2 * footprint.max_x + gap for footprint in footprints) - gap
        if not (pose := _sample_wall_pose(layout, length, spec.corner if attempt < 8 else 0.5)):
            continue
        wall_distance = {"mounted": 0.0, "loose": rng.uniform(0.02, 0.3)}.get(spec.placement, rng.uniform(0, 0.07))
        members, x = [], -length / 2
        for variant, yaw, footprint in zip(variants, yaws, footprints, strict=True):
            member_pose = pose.compose(x + footprint.max_x, footprint.max_y + wall_distance, yaw)
            members.append(PlacedObject(variant, member_pose, elevation))
            x += 2 * footprint.max_x + gap
        if _try_add_group(layout, members):
            return len(members)
    return 1


def _add_loose_object(layout: RoomLayout, name: str) -> int:
    """Add one instance at a random position and heading, and return 1."""
    rng, plan, variant = layout.rng, layout.plan, layout.sample_variant(name)
    for _ in range(_MAX_ATTEMPTS):
        pose = Pose(rng.uniform(-0.5, 0.5) * plan.width, rng.uniform(-0.5, 0.5) * plan.depth, rng.uniform(0, math.tau))
        if _try_add_group(layout, [PlacedObject(variant, pose, 0.0)]):
            break
    return 1


def _add_grid(layout: RoomLayout, name: str, count: int) -> int:
    """Add up to `count` instances in a grid on the open floor, and return how many were consumed (at least 1)."""
    rng, plan, spec = layout.rng, layout.plan, FURNITURE_SPECS[name]
    is_scattered = bool(spec.around) and rng.random() < 0.4
    variants = [layout.sample_variant(name) for _ in range(1 if is_scattered else count)]
    width, depth = max(variant.width for variant in variants), max(variant.depth for variant in variants)
    margin = _SEAT_DEPTH if spec.around else 0.25
    column_pitch = width + (2 * _SEAT_DEPTH + rng.uniform(0, 0.4) if spec.around else rng.uniform(*spec.gap))
    row_pitch = depth + rng.uniform(0.6, 0.9) + (_SEAT_DEPTH if spec.around else 0.3 if spec.front else 0)
    is_back_to_back = spec.has_front and spec.gap[1] <= 0.1 and rng.random() < 0.6
    for attempt in range(_MAX_ATTEMPTS + 2 * count):
        if attempt % 2 and attempt > 4 and len(variants) > 1:
            variants.pop()
        row_count = rng.randint(1, max(1, round(math.sqrt(len(variants)) + 0.2)))
        column_count = math.ceil(len(variants) / row_count)
        has_opposed_rows = is_back_to_back and row_count == 2
        pitch = depth + 0.01 if has_opposed_rows else row_pitch
        grid_width, grid_depth = (column_count - 1) * column_pitch + width, (row_count - 1) * pitch + depth
        yaw = rng.choice((0, math.pi)) + (math.pi / 2 if rng.random() < 0.3 else 0)
        extent = compute_bounds(Pose(0, 0, yaw), grid_width + 2 * margin, grid_depth + 2 * margin, 0, 0)
        max_x, max_y = plan.width / 2 - extent.max_x, plan.depth / 2 - extent.max_y
        if min(max_x, max_y) < 0:
            continue
        spread = min(1.0, 0.4 + 0.15 * attempt + is_scattered)
        origin = Pose(rng.uniform(-spread, spread) * max_x, rng.uniform(-spread, spread) * max_y, yaw)
        if len(variants) == 1 and rng.random() < 0.08:
            origin = origin.compose(0, 0, rng.uniform(-0.7, 0.7))
        members = []
        for index, variant in enumerate(variants):
            row_index, column_index = divmod(index, column_count)
            x, y = column_index * column_pitch - (grid_width - width) / 2, row_index * pitch - (grid_depth - depth) / 2
            member_yaw = math.pi if has_opposed_rows and row_index == 0 else 0.0
            members.append(PlacedObject(variant, origin.compose(x, y, member_yaw + rng.gauss(0, spec.jitter / 3)), 0.0))
        if _try_add_group(layout, members):
            return len(members)
    return 1 if is_scattered else count


def _add_run(layout: RoomLayout, counts: tuple[ObjectCount, ...]) -> None:
    """Add adjoining units along one wall, continuing on the adjacent or the opposite wall, with their countertops."""
    rng = layout.rng
    names = [
        layout.select_name(object_count.names) for object_count in counts for _ in range(object_count.sample_count(rng))
    ]
    if not names:
        return
    rng.shuffle(names)
    units = [layout.sample_variant(name) for name in names]
    cabinet_color = rng.choice(FURNITURE_SPECS["base cabinet"].colors)
    units = [
        replace(unit, height=0.86, color=cabinet_color if "cabinet" in unit.name else unit.color)
        if unit.spec.cover
        else unit
        for unit in units
    ]
    walls = layout.plan.walls
    wall_indices = (rng.choice((0, -1)), *rng.sample((1, 2), 2))
    for wall in (walls[wall_indices[0]], *(walls[wall_indices[0] + step] for step in wall_indices[1:])):
        units = _add_run_segment(layout, wall, units)


def _add_run_segment(layout: RoomLayout, wall: Wall, units: list[Variant]) -> list[Variant]:
    """Add the `units` that fit along `wall`, and return the rest."""
    members: list[PlacedObject] = []
    remaining_units: list[Variant] = []
    x, end_x = -wall.length / 2, wall.length / 2 - layout.rng.choice((0.0, 0.0, 1.1))
    for unit in units:
        while x + unit.width <= end_x:
            member = PlacedObject(unit, wall.pose.compose(x + unit.width / 2, unit.depth / 2), 0.0)
            if layout.try_add(member):
                members.append(member)
                x += unit.width
                break
            x += 0.1
        else:
            remaining_units.append(unit)
    for member in members:
        _reserve_access_zone(layout, member)
        add_companions(layout, member)
    for has_cover, group in itertools.groupby(members, lambda member: member.variant.spec.cover is not None):
        if has_cover:
            _add_countertop(layout, list(group))
    return remaining_units


def _add_countertop(layout: RoomLayout, units: list[PlacedObject]) -> None:
    first = units[0]
    width = sum(unit.variant.width for unit in units)
    variant = replace(
        layout.sample_variant(first.variant.spec.cover or "counter"), width=width, depth=first.variant.depth
    )
    sinks = tuple(placed for placed in layout.objects if placed.variant.spec.label == "sink")
    countertop = PlacedObject(variant, first.pose.compose((width - first.variant.width) / 2, 0), first.bounds.max_z)
    countertop.containers = sinks
    if layout.try_add(countertop):
        countertop.containers = ()  # objects on the countertop must not intersect the sinks
        add_companions(layout, countertop)
