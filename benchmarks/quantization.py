"""The effect of int8 layers on a model's grounding accuracy."""

from collections import defaultdict
from typing import Any

import numpy as np

from gevlm.data.queries import Query
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store


def benchmark_quantization(model: str, store: str, dataset: str = "nr3d/test") -> dict[str, Any]:
    """Ground each example among the annotated objects, with and without int8, on the CPU.

    Args:
        model: The model directory.
        store: A store that contains `dataset`.
        dataset: A single-target grounding dataset.
    """
    from gevlm.inference.grounder import Grounder
    from gevlm.models.serialization import load_model

    examples_by_scene = defaultdict(list)
    for example in Store(store).read_examples(dataset):
        examples_by_scene[example.scene_id].append(example)
    scenes = Store(store).read_scenes(GROUND_TRUTH_OBJECT_SET, list(examples_by_scene))

    def predict_ids(cpu_quantization: str | None) -> np.ndarray:
        bundle = load_model(model)
        bundle.model.config = bundle.model.config.with_changes(cpu_quantization=cpu_quantization)
        grounder, predicted_ids = Grounder(bundle, cache_mb=0), []
        for scene_id, examples in examples_by_scene.items():
            best_objects = grounder.ground_best_many(scenes[scene_id], [Query(text=row.text) for row in examples])
            predicted_ids += [str(best_object.id) if best_object else "" for best_object in best_objects]
        return np.array(predicted_ids)

    target_ids = np.array([example.target for examples in examples_by_scene.values() for example in examples])
    float_ids, int8_ids = predict_ids(None), predict_ids("int8")
    differences = (int8_ids == target_ids).astype(float) - (float_ids == target_ids)
    percentages = {
        "float32_accuracy": np.mean(float_ids == target_ids),
        "int8_accuracy": np.mean(int8_ids == target_ids),
        "difference_standard_error": differences.std() / len(differences) ** 0.5,
        "same_object": np.mean(float_ids == int8_ids),
    }
    rounded = {name: round(100 * float(value), 2) for name, value in percentages.items()}
    return {"benchmark": "quantization", "dataset": dataset, "examples": len(target_ids), **rounded}
