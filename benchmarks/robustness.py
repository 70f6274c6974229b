"""Nr3D accuracy under rigid transforms, unfamiliar labels, and with other rooms in the scene."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gevlm.data.queries import Query
from gevlm.data.scene import Scene
from gevlm.evaluate.run import build_evaluator
from gevlm.geometry.boxes import rotate_about_z
from gevlm.store import Store
from gevlm.text.labels import STRUCTURAL_LABELS
from gevlm.text.synonyms import CANONICAL_LABELS
from tests.support.scene_joining import join_scenes_in_grid, sample_position

# Replacements for Nr3D's most frequent labels that are in no synonym list. Phrases contain a known word; words do not.
_PHRASES = """chair: visitor chair; office chair: ergonomic chair; table: work bench; desk: study desk; door: room door
window: glass window; trash can: rubbish can; pillow: bed cushion; monitor: lcd monitor; box: storage carton
shelf: wall shelves; picture: framed photo; cabinet: wooden cupboard; couch: corner sofa; bed: guest bed
sink: bathroom basin; lamp: reading lamp; towel: cotton towel; backpack: hiking rucksack; bookshelf: tall bookcase"""
_WORDS = """chair: chaise; table: slab; desk: escritoire; door: hatch; window: skylight; trash can: receptacle
pillow: squab; monitor: vdu; box: coffer; shelf: etagere; picture: tableau; cabinet: locker; couch: daybed; bed: crib"""
_MORE_WORDS = """lamp: torchiere; towel: facecloth; armchair: bergere; office chair: aeron; books: hardcovers
bookshelf: bookstand; plant: ficus; keyboard: qwerty; curtain: portiere; file cabinet: kardex; sink: lavabo
toilet paper: bogroll; whiteboard: wipeboard; coffee table: teapoy; stool: tuffet; shoes: brogues; backpack: haversack
bottle: carafe; computer tower: minitower; cup: demitasse; book: octavo; radiator: calorifier; dresser: chiffonier
bag: holdall; end table: gueridon; printer: inkjet; coffee maker: cafetiere; suitcase: portmanteau; bench: settle
toilet: privy"""
PHRASES, WORDS, MORE_WORDS = (
    dict(pair.split(": ") for pair in table.replace("\n", "; ").split("; "))
    for table in (_PHRASES, _WORDS, _MORE_WORDS)
)


@dataclass(frozen=True, kw_only=True)
class PerturbedScene:
    scene: Scene
    id_prefix: str = ""  # precedes the original room's object ids in `scene`
    sample_speaker_position: Callable[[], tuple[float, ...] | None] = lambda: None


def benchmark_robustness(model: str, store: str, limit: int = 1500, only: tuple[str, ...] = ()) -> dict[str, Any]:
    """Score Nr3D's test rows under each perturbation.

    Args:
        model: The model directory.
        store: A store with nr3d/test.
        limit: The number of rows, sampled at even intervals.
        only: The perturbations to score. By default all.
    """
    from gevlm.inference.grounder import Grounder

    assert CANONICAL_LABELS.keys().isdisjoint([*PHRASES.values(), *WORDS.values(), *MORE_WORDS.values()])
    evaluator, grounder = build_evaluator(Store(store), "nr3d/test", limit=limit), Grounder.load(model)
    rooms = evaluator.annotated_scenes
    examples_by_scene, is_correct = defaultdict(list), defaultdict[str, list[bool]](list)
    for example in evaluator.examples:
        examples_by_scene[example.scene_id].append(example)
    for scene_id, examples in examples_by_scene.items():
        for name, perturbed in _build_perturbations(rooms[scene_id], list(rooms.values())).items():
            if only and name not in only:
                continue
            queries = [Query(text=example.text, position=perturbed.sample_speaker_position()) for example in examples]
            predictions = grounder.ground_best_many(perturbed.scene, queries)
            is_correct[name] += [
                str(prediction and prediction.id) == perturbed.id_prefix + example.target
                for prediction, example in zip(predictions, examples, strict=True)
            ]
    accuracy = {name: round(100 * float(np.mean(values)), 1) for name, values in is_correct.items()}
    return {"benchmark": "robustness", "rows": len(evaluator.examples), "accuracy": accuracy}


def _build_perturbations(room: Scene, all_rooms: Sequence[Scene]) -> dict[str, PerturbedScene]:
    rng = random.Random(room.name)
    angle = rng.uniform(0, 2 * math.pi)
    synonyms = {label: word for word, label in rng.sample(sorted(CANONICAL_LABELS.items()), len(CANONICAL_LABELS))}
    single_rooms = {
        "as it is": room,
        "moved and turned": replace(room, centers=rotate_about_z(room.centers, angle) + 100, yaws=room.yaws + angle),
    }
    replacements = {"listed synonyms": synonyms, "unlisted phrases": PHRASES, "14 unlisted words": WORDS}
    for name, new_labels in (replacements | {"44 unlisted words": WORDS | MORE_WORDS}).items():
        single_rooms[name] = replace(room, labels=tuple(new_labels.get(label, label) for label in room.labels))
    other_rooms, room_index = rng.sample([other for other in all_rooms if other is not room], 10), rng.randrange(11)
    rooms = [*other_rooms[:room_index], room, *other_rooms[room_index:]]
    return {name: PerturbedScene(scene=scene) for name, scene in single_rooms.items()} | {
        "among ten others": _join_rooms(rooms, room_index, 0.2, rng),
        "among ten others, with no floors": _join_rooms(rooms, room_index, 0.2, rng, {"floor"}),
        "among ten others 3 m apart, with no floors or walls": _join_rooms(
            [room, *other_rooms], 0, 3, rng, STRUCTURAL_LABELS
        ),
    }


def _join_rooms(
    rooms: list[Scene], room_index: int, gap: float, rng: random.Random, removed_labels: Collection[str] = ()
) -> PerturbedScene:
    """Join `rooms`, `gap` metres apart, with the speaker in the one at `room_index`."""
    joined = join_scenes_in_grid(rooms, gap)
    indices = [index for index, label in enumerate(joined.labels) if label not in removed_labels]
    return PerturbedScene(
        scene=joined.select_objects(indices),
        id_prefix=f"{room_index}-",
        sample_speaker_position=lambda: sample_position(joined, room_index, rng),
    )
