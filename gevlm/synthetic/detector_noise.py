"""Simulation of a detector's proposals, or a classifier's labels, from annotated boxes, as training augmentations.

The proposals omit structural objects, miss small objects, confuse labels, duplicate boxes, and include fragments,
merged objects and false positives. docs/model.md gives the source of the error rates.
"""

import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import RANK_SCORES, Scene
from gevlm.geometry.boxes import rotate_about_z
from gevlm.text.labels import STRUCTURAL_LABELS, is_same_category, normalize_label

_MAX_LABELS = 250
_MIN_BOX_SIZE = 0.02  # meters
_LOW_SCORE_THRESHOLD = 0.9
_TOP_LABEL_ACCURACY_RANGE = (0.55, 0.85)  # of a scene
_WRONG_RANK_WEIGHTS = (0.45, 0.2, 0.08, 0.05, 0.22)  # the true label is second, ..., fifth, or absent
_SHARED_CONFUSION_PROBABILITY = 0.5  # an object gets the wrong labels of the previous one with its label


@dataclass(frozen=True, slots=True, kw_only=True)
class _Proposal:
    """An axis-aligned box in the room frame."""

    label: str
    center: Float[np.ndarray, "3"]
    size: Float[np.ndarray, "3"]
    color: Float[np.ndarray, "3"]
    room_name: str | None
    score: float = 1.0


@dataclass(frozen=True, kw_only=True)
class _ErrorRates:
    high_score_probability: float
    wrong_label_probability: float  # multiplied by 3.5 if the score is low
    low_score_exponent: float = 0.8  # the other scores are 0.92 * uniform ** exponent


_PARTIAL_MATCH_RATES = _ErrorRates(high_score_probability=0.12, wrong_label_probability=0.1)
_FALSE_POSITIVE_RATES = _ErrorRates(high_score_probability=0.25, wrong_label_probability=0.25)


class LabelConfusionModel:
    """A distribution of wrong labels, based on the frequency, median shape and name of each label in `scenes`."""

    def __init__(self, scenes: Iterable[Scene]) -> None:
        shapes = defaultdict(list)
        for scene in scenes:
            room = scene.room_frame
            scene_shapes = _compute_shape_features(room.extents, room.centers[:, 2] - room.sizes[:, 2] / 2)
            for label, shape in zip(scene.labels, scene_shapes, strict=True):
                shapes[normalize_label(label)].append(shape)
        labels = sorted(shapes.keys() - STRUCTURAL_LABELS, key=lambda label: (-len(shapes[label]), label))
        self.labels = labels[:_MAX_LABELS] or ["object"]
        self._median_shapes = np.array([np.median(shapes.get(label, [[0] * 4]), axis=0) for label in self.labels])
        self._frequency_weights = np.array([len(shapes.get(label, [0])) ** 0.6 for label in self.labels])
        self._name_weights: dict[str, Float[np.ndarray, " labels"]] = {}

    def sample_label(self, label: str, size: Float[np.ndarray, "3"], bottom_height: float, rng: random.Random) -> str:
        """Sample a wrong label for a box whose true label is `label`."""
        return rng.choices(self.labels, self.compute_weights(label, size, bottom_height).tolist())[0]

    def compute_weights(
        self, label: str, size: Float[np.ndarray, "3"], bottom_height: float
    ) -> Float[np.ndarray, " labels"]:
        """Return the positive, unnormalized probability of each of `labels`."""
        if label not in self._name_weights:
            self._name_weights[label] = np.array([_compute_name_weight(label, other) for other in self.labels])
        shape = _compute_shape_features(size, np.array(bottom_height))
        squared_distances = np.square(self._median_shapes - shape).sum(1)
        return self._frequency_weights * self._name_weights[label] / (1 + 2 * squared_distances) ** 3 + 1e-12


def simulate_ranked_labels(scene: Scene, confusion_model: LabelConfusionModel, rng: random.Random) -> Scene:
    """Return `scene` with a classifier's top labels in place of the true ones, as `gevlm import labels` stores them."""
    room, numpy_rng = scene.room_frame, np.random.default_rng(rng.getrandbits(64))
    accuracy, bottom_heights = rng.uniform(*_TOP_LABEL_ACCURACY_RANGE), room.centers[:, 2] - room.sizes[:, 2] / 2
    wrong_labels_by_label: dict[str, list[str]] = {}
    rankings = []
    for label, size, bottom_height in zip(
        map(normalize_label, scene.labels), room.extents, bottom_heights, strict=True
    ):
        if label not in wrong_labels_by_label or rng.random() > _SHARED_CONFUSION_PROBABILITY:
            weights = confusion_model.compute_weights(label, size, bottom_height)
            order = np.argsort(numpy_rng.exponential(size=len(weights)) / weights)  # sampling without replacement
            wrong_labels_by_label[label] = [confusion_model.labels[index] for index in order[: len(RANK_SCORES)]]
        ranking = [other for other in wrong_labels_by_label[label] if other != label]
        is_correct = label in STRUCTURAL_LABELS or rng.random() < accuracy
        ranking.insert(0 if is_correct else rng.choices(range(1, len(RANK_SCORES) + 1), _WRONG_RANK_WEIGHTS)[0], label)
        rankings.append(list(zip(ranking, RANK_SCORES, strict=False)))
    return replace(
        scene,
        labels=tuple(ranking[0][0] for ranking in rankings),
        scores=np.full(len(scene), RANK_SCORES[0]),
        other_labels=tuple(tuple(ranking[1:]) for ranking in rankings),
    )


def simulate_proposals(scene: Scene, confusion_model: LabelConfusionModel, rng: random.Random) -> Scene | None:
    """Return simulated detections in the frame of `scene`, by descending score, or None if there are none."""
    room, numpy_rng = scene.room_frame, np.random.default_rng(rng.getrandbits(64))
    boxes = [
        _Proposal(label=label, center=center, size=size, color=color, room_name=scene.get_room(index))
        for index, (label, center, size, color) in enumerate(
            zip(map(normalize_label, scene.labels), room.centers, room.extents, scene.colors, strict=True)
        )
        if label not in STRUCTURAL_LABELS
    ]
    proposals: list[_Proposal] = []
    for box in boxes:
        # Recall and scores increase with the volume in cubic meters.
        recall = float(np.interp(box.size.prod(), [0.005, 0.05, 0.3], [0.6, 0.8, 0.94]))
        if rng.random() < recall:
            detected_box = _jitter_box(box, numpy_rng) if rng.random() < 0.45 else box
            rates = _ErrorRates(
                high_score_probability=0.9 * recall, wrong_label_probability=0.12, low_score_exponent=0.4
            )
            proposals += _sample_detections(detected_box, rates, confusion_model, rng, numpy_rng)
    for _ in range(round(len(boxes) * rng.uniform(0.25, 0.9))):
        box, selector = rng.choice(boxes), rng.random()
        if selector < 0.35:
            spurious_box, rates = _sample_fragment(box, numpy_rng), _PARTIAL_MATCH_RATES
        elif selector < 0.5:
            spurious_box, rates = _merge_with_neighbor(box, boxes, rng), _PARTIAL_MATCH_RATES
        else:
            spurious_box, rates = _sample_false_positive(box, room.half_extent, numpy_rng), _FALSE_POSITIVE_RATES
        proposals += _sample_detections(spurious_box, rates, confusion_model, rng, numpy_rng)
    if not proposals:
        return None

    max_proposal_count = max(50, len(boxes))  # the published ScanNet proposals have 50 per scene
    proposals = sorted(proposals, key=lambda proposal: -proposal.score)[:max_proposal_count]
    room_centers = np.array([proposal.center for proposal in proposals])
    return Scene(
        name=scene.name,
        ids=tuple(range(len(proposals))),
        labels=tuple(proposal.label for proposal in proposals),
        centers=rotate_about_z(room_centers - room.centers[0], room.yaw_in_scene) + scene.centers[0],
        sizes=np.array([proposal.size for proposal in proposals]),
        yaws=np.full(len(proposals), room.yaw_in_scene),
        colors=np.array([proposal.color for proposal in proposals]),
        scores=np.array([proposal.score for proposal in proposals]),
        rooms=scene.rooms and tuple(proposal.room_name for proposal in proposals),
    )


def _compute_shape_features(
    sizes: Float[np.ndarray, "*boxes 3"], bottom_heights: Float[np.ndarray, "*boxes"]
) -> Float[np.ndarray, "*boxes 4"]:
    """Return the log of the short side, the long side and the height, followed by the scaled bottom height."""
    log_sizes = np.log(sizes + 0.08)
    return np.concatenate([np.sort(log_sizes[..., :2]), log_sizes[..., 2:], 1.5 * bottom_heights[..., None]], -1)


def _compute_name_weight(label: str, other_label: str) -> float:
    if label == other_label:
        return 0
    shares_word = not set(label.split()).isdisjoint(other_label.split())
    return 12 if is_same_category(label, other_label) else 4 if shares_word else 1


def _sample_detections(
    box: _Proposal,
    rates: _ErrorRates,
    confusion_model: LabelConfusionModel,
    rng: random.Random,
    numpy_rng: np.random.Generator,
) -> list[_Proposal]:
    """Return `box` with a sampled score, label and color, followed by any lower-scoring duplicates."""

    def sample_wrong_label() -> str:
        return confusion_model.sample_label(box.label, box.size, box.center[2] - box.size[2] / 2, rng)

    if rng.random() < rates.high_score_probability:
        score = 1 - 0.1 * rng.random() ** 2
    else:
        score = 0.92 * rng.random() ** rates.low_score_exponent
    is_low_score = score < _LOW_SCORE_THRESHOLD
    color = (box.color + numpy_rng.normal(-3, 10) + numpy_rng.normal(0, 4, 3)).clip(0, 255)
    is_mislabeled = rng.random() < rates.wrong_label_probability * (3.5 if is_low_score else 1)
    label = sample_wrong_label() if is_mislabeled else box.label
    detections = [replace(box, label=label, color=color, score=score)]
    while rng.random() < (0.45 if is_low_score or label != box.label else 0.1):
        score *= rng.uniform(0.05, 0.95)
        label = box.label if label != box.label and rng.random() < 0.6 else sample_wrong_label()
        detections.append(replace(box, label=label, color=color, score=score))
    return detections


def _replace_bounds(box: _Proposal, lower: Float[np.ndarray, "3"], upper: Float[np.ndarray, "3"]) -> _Proposal:
    return replace(box, center=(lower + upper) / 2, size=(upper - lower).clip(min=_MIN_BOX_SIZE))


def _jitter_box(box: _Proposal, numpy_rng: np.random.Generator) -> _Proposal:
    offsets = numpy_rng.laplace(0, 0.07, (2, 3)) * (box.size + 0.1)
    return _replace_bounds(box, box.center - box.size / 2 + offsets[0], box.center + box.size / 2 + offsets[1])


def _sample_fragment(box: _Proposal, numpy_rng: np.random.Generator) -> _Proposal:
    """Return a smaller box in one corner of `box`."""
    size = box.size * numpy_rng.uniform(0.15, 1, 3)
    return replace(box, center=box.center + numpy_rng.choice([-0.5, 0.5], 3) * (box.size - size), size=size)


def _merge_with_neighbor(box: _Proposal, boxes: list[_Proposal], rng: random.Random) -> _Proposal:
    """Return the box that encloses `box` and the nearest of up to 12 sampled `boxes`, preferring an equal label."""

    def compute_distance(other: _Proposal) -> float:
        return float(np.abs(other.center - box.center).sum()) * (1 if other.label == box.label else 2)

    candidates = [other for other in rng.sample(boxes, min(len(boxes), 12)) if other is not box]
    neighbor = min(candidates, key=compute_distance, default=box)
    lower = np.minimum(box.center - box.size / 2, neighbor.center - neighbor.size / 2)
    return _replace_bounds(box, lower, np.maximum(box.center + box.size / 2, neighbor.center + neighbor.size / 2))


def _sample_false_positive(
    box: _Proposal, half_extent: Float[np.ndarray, "2"], numpy_rng: np.random.Generator
) -> _Proposal:
    """Return a rescaled and recolored copy of `box` at a random position along a wall."""
    size = box.size * numpy_rng.uniform(0.4, 1.1, 3)
    relative_position = numpy_rng.uniform(-1, 1, 2)
    short_axis = int(size[1] < size[0])
    relative_position[short_axis] = np.sign(relative_position[short_axis]) * numpy_rng.uniform(0.8, 1)
    center = np.array([*relative_position * (half_extent - size[:2] / 2).clip(min=0), box.center[2]])
    return replace(box, center=center, size=size, color=box.color + numpy_rng.normal(0, 25))
