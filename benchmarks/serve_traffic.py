"""The requests of the serving benchmarks. A tenth of them are about a scene that no replica has encoded."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.workload import BenchmarkScene
from gevlm.data.scene import Scene
from gevlm.readers.object_table import convert_scene_to_rows
from tests.support.http_load import send_json

QUERIES_PER_SCENE = 10
ACTIVE_SCENE_COUNT = 8

type RequestBody = dict[str, Any]


def prepare_traffic(url: str, workload: Sequence[BenchmarkScene], offsets: Sequence[int]) -> list[RequestBody]:
    """Upload one scene per offset, and randomly interleave the queries of `ACTIVE_SCENE_COUNT` scenes at a time.

    No text repeats unless the range `offsets` is longer than `workload`.
    """
    rng, bodies = random.Random(0), []
    pending_scenes = [
        prepare_scene_queries(url, workload[offset % len(workload)], offset, slice(QUERIES_PER_SCENE))
        for offset in offsets
    ]
    active_scenes: list[list[RequestBody]] = []
    while pending_scenes or active_scenes:
        if pending_scenes and len(active_scenes) < ACTIVE_SCENE_COUNT:
            active_scenes.append(pending_scenes.pop())
        bodies.append(rng.choice(active_scenes).pop(0))
        active_scenes = [scene_bodies for scene_bodies in active_scenes if scene_bodies]
    return bodies


def prepare_scene_queries(url: str, item: BenchmarkScene, offset: int, text_slice: slice) -> list[RequestBody]:
    """Upload the scene, and return its queries. The first has inline objects and is a cache miss."""
    scene_id, rows = f"{item.scene.name}-{offset}", get_translated_rows(item.scene, offset)
    send_json(f"{url}/v1/scenes/{scene_id}", {"objects": rows}, "PUT")
    first_text, *other_texts = item.texts[text_slice]
    return [{"objects": rows, "text": first_text}, *({"scene_id": scene_id, "text": text} for text in other_texts)]


def get_translated_rows(scene: Scene, offset: int) -> list[dict[str, Any]]:
    """Return the rows of `scene` translated by `offset` metres along x, which changes its cache key."""
    return convert_scene_to_rows(replace(scene, centers=scene.centers + np.array([offset, 0, 0])))
