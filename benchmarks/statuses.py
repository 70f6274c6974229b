"""How often each status is right on human-written descriptions, all of which have one target."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from gevlm.data.queries import Query
from gevlm.evaluate.run import build_evaluator
from gevlm.store import Store


def benchmark_statuses(model: str, store: str, limit: int = 1500) -> dict[str, Any]:
    """Give each status's share of Nr3D's test rows, and the accuracy of its best candidate.

    Args:
        model: The model directory.
        store: A store with nr3d/test.
        limit: The number of rows, sampled at even intervals.
    """
    from gevlm.inference.grounder import Grounder

    evaluator = build_evaluator(Store(store), "nr3d/test", limit=limit)
    examples, flags_by_status = evaluator.examples, defaultdict[str, list[bool]](list)
    scenes = [evaluator.annotated_scenes[example.scene_id] for example in examples]
    answers = Grounder.load(model).ground_each(scenes, [Query(text=item.text) for item in examples], 1, strict=False)
    for example, answer in zip(examples, answers, strict=True):
        flags_by_status[answer.status].append(str(answer.objects[0].id) == example.target)
    return {"benchmark": "statuses", "rows": len(examples)} | {
        status: {"percent": round(100 * len(flags) / len(examples), 1), "accuracy": round(100 * fmean(flags), 1)}
        for status, flags in sorted(flags_by_status.items())
    }
