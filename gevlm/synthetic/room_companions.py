"""Placement of objects relative to a parent object: on, inside, beside, in front of, around and above it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gevlm.synthetic.furniture import FURNITURE_SPECS, ObjectCount
from gevlm.synthetic.room_layout import PlacedObject, Pose, RoomLayout, Variant

_MAX_ATTEMPTS = 4
_MAX_STACK_COUNT = 4
_MAX_STACK_HEIGHT = 2.2  # meters


def add_companions(layout: RoomLayout, parent: PlacedObject) -> None:
    """Add a sample of the companions in the spec of `parent`, recursively. Companions that collide are omitted."""
    spec, first_index = parent.variant.spec, len(layout.objects)
    if spec.stack:
        _add_stack(layout, parent)
    for counts, add_group in (
        (spec.around, _add_around),
        (spec.front, _add_in_front),
        (spec.inside, _add_inside),
        (spec.on, _add_on_surface),
        (spec.beside, _add_beside),
        (spec.above, _add_above),
    ):
        for variants in _sample_groups(layout, counts):
            add_group(layout, parent, variants)
    for companion in layout.objects[first_index:]:
        if companion.variant.name != parent.variant.name:
            add_companions(layout, companion)


def _sample_groups(layout: RoomLayout, counts: tuple[ObjectCount, ...]) -> Iterator[list[Variant]]:
    for object_count in counts:
        if count := object_count.sample_count(layout.rng):
            name = layout.select_name(object_count.names)
            if FURNITURE_SPECS[name].placement == "surface" and layout.rng.random() < 0.5:
                names = [layout.select_name(object_count.names) for _ in range(count)]
            else:
                names = [name] * count
            yield [layout.sample_variant(name) for name in names]


def _compute_slot_offset(index: int, count: int, length: float) -> float:
    """Return the center of slot `index` among `count` equal slots on a segment that is centered on 0."""
    return length * ((index + 0.5) / count - 0.5)


def _add_stack(layout: RoomLayout, base: PlacedObject) -> None:
    rng, spec, lower = layout.rng, base.variant.spec, base
    for _ in range(_MAX_STACK_COUNT - 1):
        if rng.random() >= spec.stack:
            return
        variant = layout.sample_variant(base.variant.name)
        bottom = lower.bounds.max_z + (rng.uniform(*spec.gap) if spec.placement == "mounted" else 0)
        pose = lower.pose.compose(0, (variant.depth - lower.variant.depth) / 2, rng.gauss(0, spec.jitter / 2))
        lower = PlacedObject(variant, pose, bottom, base.containers)
        if lower.bounds.max_z > _MAX_STACK_HEIGHT or not layout.try_add(lower):
            return


def _add_on_surface(layout: RoomLayout, parent: PlacedObject, variants: list[Variant]) -> None:
    """Place anchored objects in rows, from the back to the front, and the others at random positions."""
    rng, support = layout.rng, parent.variant
    column_count = max(1, min(len(variants), int(support.width / variants[0].width + 0.15)))
    if len(variants) == 4 and column_count == 3:
        column_count = 2
    row_length = min(support.width, column_count * variants[0].width * rng.uniform(1.1, 2.2))
    row_offset = rng.uniform(-0.3, 0.3) * (support.width - row_length)
    for index, variant in enumerate(variants):
        spec = variant.spec
        if variant.width > support.width * 1.25 or variant.depth > support.depth * 1.35:
            continue
        max_x, max_y = max(0, support.width - variant.width) / 2, max(0, support.depth - variant.depth) / 2
        for attempt in range(_MAX_ATTEMPTS):
            x, y = rng.uniform(-max_x, max_x), rng.uniform(-max_y, max_y)
            if spec.anchor:
                row_index, column_index = divmod(index, column_count)
                y = {"back": -0.85, "center": 0.0, "front": 0.85}[spec.anchor] * max_y
                y = min(max_y, y + row_index * variant.depth * 1.25)
                if attempt < _MAX_ATTEMPTS - 1:
                    x = row_offset + _compute_slot_offset(column_index, column_count, row_length)
            yaw = rng.gauss(0, spec.jitter) * 0.5**attempt
            bottom = parent.bottom + support.height * rng.choice(support.spec.surfaces)
            pose = parent.pose.compose(x, y, yaw)
            if layout.try_add(PlacedObject(variant, pose, bottom, (parent, *parent.containers))):
                break


def _add_inside(layout: RoomLayout, parent: PlacedObject, variants: list[Variant]) -> None:
    rng, container = layout.rng, parent.variant
    for variant in variants:
        spec = variant.spec
        if spec.elevation + variant.height > parent.bounds.max_z + 0.05:
            continue
        max_x, max_y = max(0, container.width - variant.width) / 2, (container.depth - variant.depth) / 2
        for _ in range(_MAX_ATTEMPTS):
            side = rng.choice((-1, 1))
            if spec.placement == "mounted" and container.depth > 1:  # on a side panel
                pose = parent.pose.compose(side * (container.width - variant.depth) / 2, 0, side * math.pi / 2)
            elif spec.placement == "mounted" or spec.corner < 0.2:
                pose = parent.pose.compose(0, -max_y)
            else:
                pose = parent.pose.compose(side * max_x * rng.uniform(0.6, 1), rng.uniform(-1, 1) * max(0, max_y))
            if layout.try_add(PlacedObject(variant, pose, spec.elevation, (parent, *parent.containers))):
                break


def _add_beside(layout: RoomLayout, parent: PlacedObject, variants: list[Variant]) -> None:
    rng = layout.rng
    sides = rng.sample((-1, 1), 2)
    for variant in variants:
        for side in sides:
            x = side * ((parent.variant.width + variant.width) / 2 + rng.uniform(0.01, 0.15))
            pose = parent.pose.compose(x, (variant.depth - parent.variant.depth) / 2)
            if layout.try_add(PlacedObject(variant, pose, variant.spec.elevation, parent.containers)):
                break


def _add_above(layout: RoomLayout, parent: PlacedObject, variants: list[Variant]) -> None:
    rng, base = layout.rng, parent.variant
    row_length = sum(variant.width + 0.15 for variant in variants)
    for index, variant in enumerate(variants):
        if variant.spec.match_parent:
            color = base.color if variant.spec.colors == base.spec.colors else variant.color
            variant = replace(variant, width=base.width, color=color)
        x = _compute_slot_offset(index, len(variants), row_length)
        bottom = max(variant.spec.elevation, parent.bounds.max_z + rng.uniform(0.01, 0.05))
        pose = parent.pose.compose(x, (variant.depth - base.depth) / 2)
        if layout.plan.contains(PlacedObject(variant, pose.compose(0, -0.3), bottom).bounds):
            return  # there is no wall behind it
        layout.try_add(PlacedObject(variant, pose, bottom, parent.containers))


def _add_in_front(layout: RoomLayout, parent: PlacedObject, variants: list[Variant]) -> None:
    rng, base = layout.rng, parent.variant
    for index, variant in enumerate(variants):
        x = _compute_slot_offset(index, len(variants), base.width)
        x += rng.uniform(-0.3, 0.3) * max(0, base.width / len(variants) - variant.width)
        edge = parent.pose.compose(x, base.depth / 2)
        if variant.spec.tuck:
            _add_seat(layout, parent, variant, edge)
        else:
            pose = edge.compose(0, variant.depth / 2 + rng.uniform(*variant.spec.distance))
            layout.try_add(PlacedObject(variant, pose, variant.spec.elevation))


def _add_around(layout: RoomLayout, table: PlacedObject, seats: list[Variant]) -> None:
    """Distribute `seats` along the long sides and the two ends of `table`, or evenly around a round table."""
    rng, width, depth = layout.rng, table.variant.width, table.variant.depth
    if table.variant.spec.is_round:
        phase = rng.uniform(0, math.tau)
        yaws = [phase + math.tau * index / len(seats) for index in range(len(seats))]
        edges = [table.pose.compose(0, 0, yaw).compose(0, depth / 2) for yaw in yaws]
    else:
        side_capacity = max(1, int(width / (seats[0].width + 0.1)))
        end_count = min(2, len(seats) - 1, max(len(seats) - 2 * side_capacity, rng.choice((0, 0, 1, 2))))
        side_total = len(seats) - end_count
        end_yaws = rng.sample((-math.pi / 2, math.pi / 2), end_count)
        edges = [table.pose.compose(0, 0, yaw).compose(rng.gauss(0, 0.04), width / 2) for yaw in end_yaws]
        for yaw, count in zip(rng.sample((0, math.pi), 2), ((side_total + 1) // 2, side_total // 2), strict=True):
            count = min(count, side_capacity)
            offsets = [_compute_slot_offset(index, count, width) + rng.gauss(0, 0.03) for index in range(count)]
            edges += [table.pose.compose(0, 0, yaw).compose(offset, depth / 2) for offset in offsets]
    for seat, edge in zip(seats, edges, strict=False):
        _add_seat(layout, table, seat, edge)


def _add_seat(layout: RoomLayout, table: PlacedObject, seat: Variant, edge: Pose) -> None:
    """Add `seat` facing `table`. `edge` is a point on the outline of `table` that faces outwards."""
    rng = layout.rng
    can_tuck = layout.tuck_seats and seat.spec.tuck > 0
    for attempt in range(_MAX_ATTEMPTS):
        distance = rng.uniform(0.05, 0.45)
        if can_tuck and rng.random() < 0.8:
            distance = -rng.uniform(0, seat.spec.tuck) * seat.depth
        yaw = math.pi + rng.gauss(0, seat.spec.jitter) * 0.4**attempt
        pose = edge.compose(0, seat.depth / 2 + distance, yaw)
        if layout.try_add(PlacedObject(seat, pose, 0.0, (table,) if can_tuck else ())):
            return
