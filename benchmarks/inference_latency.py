"""Latency of grounding, question answering and captioning through Python, the CLI and HTTP."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.timing import GEVLM_COMMAND, measure_command_seconds, measure_seconds
from gevlm.data.queries import Query
from gevlm.data.scene import MAX_OBJECTS, Scene
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.synthetic.descriptions import generate_grounding_examples
from gevlm.synthetic.rooms import generate_room
from serve_app.config import ServeConfig
from serve_app.run import serving
from tests.support.http_load import require_success, send_ground_requests, send_json
from tests.support.scene_joining import pad_with_scenes

OBJECT_COUNTS, QUERY_BATCH_SIZE = (20, 150, MAX_OBJECTS), 16
TEXT, QUESTION = "the lamp nearest the window", "what is on the desk?"
_LOAD_BACKBONE_SCRIPT = "import sys, torch, transformers; transformers.AutoModel.from_pretrained(sys.argv[1])"
SecondsByOperation = dict[str, float]


def benchmark_inference_latency(model: str) -> dict[str, Any]:
    """Measure seconds per call on scenes of 20, 150 and 5,000 objects. Only the server caches encoded scenes.

    Args:
        model: The model directory.
    """
    rng = random.Random(1)
    scenes = {
        object_count: pad_with_scenes(generate_room(rng), partial(generate_room, rng), object_count, gap=0)
        for object_count in OBJECT_COUNTS
    }
    texts = [example.text for example in generate_grounding_examples(scenes[OBJECT_COUNTS[1]], QUERY_BATCH_SIZE, rng)]
    return {
        "benchmark": "asking",
        "python": _measure_python_api(model, scenes, texts),
        "command": _measure_cli(model, scenes, texts),
        "http": _measure_http(model, scenes, texts),
    }


def _measure_python_api(model: str, scenes: dict[int, Scene], texts: list[str]) -> dict[Any, SecondsByOperation]:
    from gevlm.inference.grounder import Grounder

    grounder = Grounder.load(model, cache_mb=0)
    grounder.ask(generate_room(random.Random(0)), QUESTION)  # warm-up: page in the memory-mapped weights

    def measure_scene(scene: Scene) -> SecondsByOperation:
        calls: dict[str, Callable[[], object]] = {
            "ground": partial(grounder.ground, scene, TEXT),
            "ground_many": partial(grounder.ground_many, scene, [Query(text=text) for text in texts]),
            "ask": partial(grounder.ask, scene, QUESTION),
            "caption": partial(grounder.caption, scene, scene.ids[-1]),
        }
        return {name: measure_seconds(call) for name, call in calls.items()}

    return {object_count: measure_scene(scene) for object_count, scene in scenes.items()}


def _measure_cli(model: str, scenes: dict[int, Scene], texts: list[str]) -> dict[Any, SecondsByOperation]:
    backbone_load_seconds = measure_command_seconds(sys.executable, "-c", _LOAD_BACKBONE_SCRIPT, model)
    result: dict[Any, SecondsByOperation] = {
        "start-up": {"help": measure_command_seconds(*GEVLM_COMMAND, "--help"), "load_backbone": backbone_load_seconds}
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        table, queries = Path(temporary_directory, "scene.json"), Path(temporary_directory, "queries.jsonl")
        queries.write_text("\n".join(json.dumps({"text": text}) for text in texts))
        for object_count, scene in scenes.items():
            table.write_text(json.dumps(convert_scene_to_rows(scene)))
            result[object_count] = {
                "ground": measure_command_seconds(*GEVLM_COMMAND, "ground", model, table, TEXT),
                "ground_many": measure_command_seconds(*GEVLM_COMMAND, "ground", model, table, "--queries", queries),
                "ask": measure_command_seconds(*GEVLM_COMMAND, "ask", model, table, QUESTION),
                "caption": measure_command_seconds(*GEVLM_COMMAND, "caption", model, table, scene.ids[-1]),
            }
    return result


def _measure_http(model: str, scenes: dict[int, Scene], texts: list[str]) -> dict[Any, SecondsByOperation]:
    def measure_scene(scene: Scene) -> SecondsByOperation:
        scene_reference = {"scene_id": str(len(scene))}
        calls: dict[str, Callable[[], object]] = {
            "upload": partial(
                send_json, f"{url}/v1/scenes/{len(scene)}", {"objects": convert_scene_to_rows(scene)}, "PUT"
            ),
            "ground": partial(send_json, f"{url}/v1/ground", scene_reference | {"text": TEXT}),
            "ground_many": lambda: require_success(
                send_ground_requests(url, (scene_reference | {"text": text} for text in texts), QUERY_BATCH_SIZE)
            ),
            "ask": partial(send_json, f"{url}/v1/ask", scene_reference | {"text": QUESTION}),
            "caption": partial(send_json, f"{url}/v1/caption", scene_reference | {"object_id": scene.ids[-1]}),
        }
        return {name: measure_seconds(call) for name, call in calls.items()}

    start_time = time.perf_counter()
    with serving(ServeConfig(model=model, max_replicas=1), port=0) as url:
        result: dict[Any, SecondsByOperation] = {"start-up": {"serve": round(time.perf_counter() - start_time, 2)}}
        return result | {object_count: measure_scene(scene) for object_count, scene in scenes.items()}
