"""Error rates of the units and up-axis validation on real rooms."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro
from scipy.optimize import minimize
from scipy.special import log_softmax

from gevlm import Scene
from gevlm.data.coordinate_frame import FileFrame
from gevlm.errors import InputError
from gevlm.readers.frame_estimation import compute_up_features
from gevlm.readers.object_table import convert_scene_to_rows
from gevlm.store import GROUND_TRUTH_OBJECT_SET, Store
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label

FILE_FRAMES = {"right": FileFrame(), "y_up": FileFrame(up="y"), "x_up": FileFrame(up="x")}
FILE_FRAMES |= {"minus_y_up": FileFrame(up="-y"), "minus_z_up": FileFrame(up="-z")}
FILE_FRAMES |= {"feet": FileFrame("ft"), "inches": FileFrame("in"), "feet_y_up": FileFrame("ft", "y")}


def remove_labels(scene: Scene, labels: frozenset[str]) -> Scene:
    return scene.select_objects(
        [i for i, label in enumerate(scene.labels) if normalize_label(label) not in labels] or [0]
    )


def anonymize_labels(scene: Scene) -> Scene:
    return replace(scene, labels=("thing",) * len(scene))


VARIANTS: dict[str, Callable[[Scene], Scene]] = {
    "whole": lambda scene: scene,
    "no_floor": lambda scene: remove_labels(scene, frozenset({"floor"})),
    "no_structure": lambda scene: remove_labels(scene, STRUCTURAL_LABELS),
    "unknown_labels": anonymize_labels,
    "unknown_labels_no_structure": lambda scene: anonymize_labels(remove_labels(scene, STRUCTURAL_LABELS)),
}


def benchmark_frame_detection(
    store: str, objects: str = GROUND_TRUTH_OBJECT_SET, split: str = "val", rooms: int = 300
) -> dict[str, object]:
    """Read ScanNet rooms without frame options, and count correct frames rejected and wrong frames accepted."""
    scenes = _read_split(store, objects, split)[:rooms]
    errors = {
        variant: {
            name: sum(is_accepted(transform(scene), frame) != (name == "right") for scene in scenes)
            for name, frame in FILE_FRAMES.items()
        }
        for variant, transform in VARIANTS.items()
    }
    return {"rooms": len(scenes), "errors": errors}


def fit_up_weights(store: Path) -> list[float]:
    """Fit `UP_WEIGHTS` by softmax regression on the training scenes."""
    features = np.array(
        [compute_up_features(scene) for scene in _augment(_read_split(str(store), GROUND_TRUTH_OBJECT_SET, "train"))]
    )

    def compute_loss(weights: np.ndarray) -> float:
        return float(-log_softmax(features @ weights, axis=1)[:, 0].sum() + 2 * weights @ weights)

    return minimize(compute_loss, np.zeros(features.shape[-1])).x.round(2).tolist()


def _read_split(store: str, objects: str, split: str) -> list[Scene]:
    source = Store(store)
    names = [name for name, scan in source.read_scans().items() if scan.split == split]
    return [scene for _, scene in sorted(source.read_scenes(objects, names).items())]


def _augment(scenes: list[Scene]) -> Iterator[Scene]:
    rng = random.Random(0)
    for scene in scenes:
        for transform in VARIANTS.values():
            yield (variant := transform(scene))
            yield variant.select_objects(rng.sample(range(len(variant)), rng.randint(1, len(variant))))


def is_accepted(scene: Scene, frame: FileFrame) -> bool:
    try:
        Scene.from_rows(convert_scene_to_rows(replace(scene, file_frame=frame)))
    except InputError:
        return False
    return True


if __name__ == "__main__":
    print(json.dumps(tyro.cli(fit_up_weights)))
