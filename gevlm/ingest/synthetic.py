"""Generation of synthetic rooms and their datasets: the implementation of `gevlm generate`."""

import dataclasses
import random
from pathlib import Path

from gevlm.captures.capture import Capture
from gevlm.captures.scannet_export import write_scan
from gevlm.data.example import Example
from gevlm.data.scene import Scene
from gevlm.errors import InputError
from gevlm.ingest.result import ImportResult, commit_import
from gevlm.io.filesystem import Location
from gevlm.readers.datasets.generated import GENERATED_DATASET
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store, Transaction
from gevlm.synthetic.descriptions import generate_grounding_examples
from gevlm.synthetic.free_form.examples import generate_free_form_examples
from gevlm.synthetic.multi_target import generate_multi_target_examples
from gevlm.synthetic.questions import generate_question_examples
from gevlm.synthetic.rendering import CAMERA_STATION_COUNT, FRAMES_PER_STATION, sample_camera_stations
from gevlm.synthetic.rooms import generate_furnished_room

MAX_ROOMS = 100_000
MAX_DESCRIPTIONS_PER_ROOM = 1000
VALIDATION_ROOM_INTERVAL = 10
_SOURCE = "generated"
_SPLITS = ("train", "val", "val-several", "val-questions", "val-position")


def generate_rooms(
    store_location: Location,
    rooms: int,
    descriptions: int = 24,
    seed: int = 0,
    frames: bool = True,
    export: Path | None = None,
    *,
    replace: bool = False,
) -> ImportResult:
    """Generate and store rooms with descriptions. Every tenth room, starting with the second, is a validation room.

    Args:
        store_location: The store, which is created if it does not exist.
        rooms: The number of rooms.
        descriptions: The number of examples per room and split.
        seed: The random seed.
        frames: Store camera stations, from which RGB-D frames are rendered when they are read.
        export: A directory to which the rooms are also written as ScanNet scans.
        replace: Proceed despite conflicts with stored data.
    """
    if not 2 <= rooms <= MAX_ROOMS:
        raise InputError(f"must be from 2 to {MAX_ROOMS:,}, not {rooms}", field="rooms")
    if not 1 <= descriptions <= MAX_DESCRIPTIONS_PER_ROOM:
        raise InputError(f"must be from 1 to {MAX_DESCRIPTIONS_PER_ROOM:,}, not {descriptions}", field="descriptions")
    store = Store(store_location, create=True)
    scenes: list[Scene] = []
    stations_by_scene = {}
    examples_by_split: dict[str, list[Example]] = {split: [] for split in _SPLITS}
    for room_index in range(rooms):
        room_seed, is_validation = f"{seed} {room_index}", room_index % VALIDATION_ROOM_INTERVAL == 1
        rng = random.Random(room_seed)
        room = generate_furnished_room(rng)
        scene = dataclasses.replace(room.scene, name=f"{GENERATED_DATASET}-{room_index:05d}")
        scenes.append(scene)
        if is_validation:
            examples_by_split["val"] += generate_grounding_examples(scene, descriptions, rng)
        else:
            examples_by_split["train"] += generate_free_form_examples(scene, room.facing_headings, descriptions, rng)
        if frames:
            stations_by_scene[scene.name] = sample_camera_stations(scene, rng)
        if is_validation:
            for split, examples in _generate_validation_tasks(scene, descriptions, room_seed).items():
                examples_by_split[split] += examples

    def stage_rooms(transaction: Transaction) -> None:
        transaction.put_scenes(GROUND_TRUTH_OBJECT_SET, _SOURCE, scenes)
        transaction.put_camera_stations(_SOURCE, stations_by_scene)
        for split, examples in examples_by_split.items():
            transaction.put_examples(GENERATED_DATASET, split, _SOURCE, examples)

    split_counts = ", ".join(
        f"{len(examples):,} in {GENERATED_DATASET}/{split}" for split, examples in examples_by_split.items()
    )
    frame_summary = f" of {CAMERA_STATION_COUNT * FRAMES_PER_STATION} frames each" if frames else ""
    result = commit_import(store, stage_rooms, replace, f"{rooms:,} rooms{frame_summary}, with texts: {split_counts}")
    if export:
        for scene in scenes:
            write_scan(export, scene, Capture(scene, camera_stations=stations_by_scene.get(scene.name)).open_frames())
    return result


def _generate_validation_tasks(scene: Scene, example_count: int, room_seed: str) -> dict[str, list[Example]]:
    """Return examples by split for the tasks that have no stored training split, since training samples them online."""
    return {
        "val-several": generate_multi_target_examples(scene, example_count, random.Random(f"{room_seed} a")),
        "val-questions": generate_question_examples(scene, example_count, random.Random(f"{room_seed} b")),
        "val-position": generate_grounding_examples(scene, example_count, random.Random(f"{room_seed} c"), True),
    }
