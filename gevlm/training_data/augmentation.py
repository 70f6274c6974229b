"""Data augmentations of a training scene."""

import math
import random
from dataclasses import replace

import numpy as np

from gevlm.data.scene import Scene
from gevlm.synthetic.rare_labels import RARE_LABELS
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label
from gevlm.text.synonyms import LABEL_ALIASES

_RARE_LABEL_PROBABILITY = 0.85  # per category
_FLOOR_SCALES = (1, 1, 1.5, 2, 4, 8)
_MAX_OBJECT_SCALE = 1.5

_ALIAS_LABELS_PROBABILITY = 0.15
_DROP_COLORS_PROBABILITY = 0.12
_DROPPED_COLOR_FRACTIONS = (1, 1, 1, 0.5)
_DROP_FEATURES_PROBABILITY = 0.3
_DROP_STRUCTURE_PROBABILITY = 0.15


def mirror_scene(scene: Scene) -> Scene:
    """Reflect `scene` in the plane x = 0."""
    return replace(scene, centers=scene.centers * [-1, 1, 1], yaws=-scene.yaws)


def mirror_heading(heading: float) -> float:
    """Reflect `heading`, in radians from +x towards +y, in the plane x = 0."""
    return math.pi - heading


def mirror_position(position: tuple[float, ...]) -> tuple[float, ...]:
    return (-position[0], *position[1:])


def randomize_domain(scene: Scene, rng: random.Random) -> Scene:
    """Replace most labels with ones that occur in no dataset, and scale the floor plan by up to 8.

    This trains the model to match the query's words to the labels, instead of memorizing a vocabulary or a room size.
    """
    labels = list(map(normalize_label, scene.labels))
    categories = sorted(set(labels) - STRUCTURAL_LABELS)
    new_labels = {label: rng.choice(RARE_LABELS) for label in categories if rng.random() < _RARE_LABEL_PROBABILITY}
    floor_scale = rng.choice(_FLOOR_SCALES)
    box_scales = [
        floor_scale if label in STRUCTURAL_LABELS else min(floor_scale, _MAX_OBJECT_SCALE) for label in labels
    ]
    return replace(
        scene,
        labels=tuple(new_labels.get(label, label) for label in labels),
        centers=(scene.centers - scene.centers[0]) * [floor_scale, floor_scale, 1],
        sizes=scene.sizes * np.array([[scale, scale, 1] for scale in box_scales]),
        other_labels=None,
        features=None,
    )


def simulate_user_table(scene: Scene, rng: random.Random) -> Scene:
    """Randomly substitute label aliases and drop colors, point features or structural objects, as users' tables do."""
    labels = list(map(normalize_label, scene.labels))
    if rng.random() < _ALIAS_LABELS_PROBABILITY:
        aliases = {label: rng.choice([label, *LABEL_ALIASES.get(label, ())]) for label in sorted(set(labels))}
        scene = replace(scene, labels=tuple(aliases[label] for label in labels))
    if rng.random() < _DROP_COLORS_PROBABILITY:
        dropped_fraction = rng.choice(_DROPPED_COLOR_FRACTIONS)
        is_dropped = np.array([rng.random() < dropped_fraction for _ in labels])
        scene = replace(scene, colors=np.where(is_dropped[:, None], np.nan, scene.colors))
    if scene.features and rng.random() < _DROP_FEATURES_PROBABILITY:
        scene = replace(scene, features=None)
    non_structural_indices = [index for index, label in enumerate(labels) if label not in STRUCTURAL_LABELS]
    if non_structural_indices and rng.random() < _DROP_STRUCTURE_PROBABILITY:
        scene = scene.select_objects(non_structural_indices)
    return scene
