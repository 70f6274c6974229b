"""Effect of the speaker's position on Nr3D accuracy when rooms are joined into apartments."""

import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from gevlm.data.queries import Query
from gevlm.data.scene import Scene
from gevlm.data.splits import is_tuning_scene
from gevlm.evaluate.run import build_evaluator
from gevlm.store import Store
from tests.support.scene_joining import join_scenes_in_grid, sample_position

_WALL_THICKNESS = 0.2  # metres between two rooms


def benchmark_multi_room(
    model: str, store: str, limit: int = 500, rooms: int = 4, tuning_only: bool = False
) -> dict[str, Any]:
    """Score each row in its room alone, and and in an apartment: without a position, and with one in each room.

    Args:
        model: A model's directory.
        store: A store with nr3d/test.
        limit: The number of rows, sampled at even intervals.
        rooms: The number of rooms per apartment.
        tuning_only: Score only the rows of the tuning scenes, to choose settings.
    """
    from gevlm.inference.grounder import Grounder

    evaluator, grounder = build_evaluator(Store(store), "nr3d/test", limit=limit), Grounder.load(model)
    examples_by_scene, is_correct = (
        defaultdict(list),
        defaultdict[str, dict[str, list[bool]]](lambda: defaultdict(list)),
    )
    for example in evaluator.examples:
        if is_tuning_scene(example.scene_id) or not tuning_only:
            examples_by_scene[example.scene_id].append(example)
    rng = random.Random(0)
    for name, apartment, room_index in _join_rooms(
        {name: evaluator.annotated_scenes[name] for name in examples_by_scene}, rooms, rng
    ):
        examples, room, prefix = examples_by_scene[name], evaluator.annotated_scenes[name], f"{room_index}-"
        other_indices = [(room_index + rng.randrange(1, rooms)) % rooms for _ in examples]
        conditions: dict[str, list[Any]] = {
            "room alone": [None] * len(examples),
            "no position": [None] * len(examples),
            "position in the right room": [sample_position(apartment, room_index, rng) for _ in examples],
            "position in another room": [sample_position(apartment, index, rng) for index in other_indices],
        }
        for condition, positions in conditions.items():
            scene, id_prefix = (room, "") if condition == "room alone" else (apartment, prefix)
            queries = [
                Query(text=example.text, position=position)
                for example, position in zip(examples, positions, strict=True)
            ]
            for prediction, example in zip(grounder.ground_best_many(scene, queries), examples, strict=True):
                for subset in ("all", "tuning scenes" if is_tuning_scene(name) else "other scenes"):
                    is_correct[subset][condition].append(
                        str(prediction and prediction.id) == id_prefix + example.target
                    )
    result: dict[str, Any] = {"benchmark": "multi-room"}
    for subset, by_condition in is_correct.items():
        accuracy = {condition: round(100 * float(np.mean(values)), 1) for condition, values in by_condition.items()}
        result[subset] = {"rows": len(by_condition["room alone"]), **accuracy}
    return result


def _join_rooms(scenes: dict[str, Scene], room_count: int, rng: random.Random) -> Iterator[tuple[str, Scene, int]]:
    """Yield each scene's name, its apartment and its room index. No apartment has two scans of one location."""
    pending = rng.sample(sorted(scenes), len(scenes))
    while pending:
        scan_by_location: dict[str, str] = {}
        for name in (*pending, *scenes):
            scan_by_location.setdefault(name.partition("_")[0], name)
        members = list(scan_by_location.values())[:room_count]
        apartment = join_scenes_in_grid([scenes[name] for name in members], _WALL_THICKNESS)
        yield from ((name, apartment, index) for index, name in enumerate(members) if name in pending)
        pending = [name for name in pending if name not in members]
