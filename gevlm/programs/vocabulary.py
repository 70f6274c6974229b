"""The labels and names that a model was trained on, and the assignment of other labels to them."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, ConfigDict

from gevlm.data.scene import Scene
from gevlm.programs.lexicon import Lexicon
from gevlm.programs.name_index import NameScorer, normalize_phrase
from gevlm.text.labels import STRUCTURAL_LABELS, get_canonical_label, normalize_label

_MIN_FAMILIAR_COUNT = 3  # training objects with a label
_MIN_CLASS_COUNT = 20
_MAX_CLASSES = 200
_MAX_UNFAMILIAR_LABELS = 128  # per scene; the most frequent ones are assigned
_MIN_VARIANCE = 0.02
_BACKGROUND_CLASS = ""  # has the statistics of all objects
_NAME_WEIGHT, _SIZE_WEIGHT, _FREQUENCY_WEIGHT = 0.6, 1.0, 1.6
_MIN_SCORE = -12.0
_MAX_LABEL_CLASSES, _ALTERNATIVE_TEMPERATURE, _MIN_RATIO, _MAX_ALTERNATIVE_WEIGHT = 4, 2.0, 0.05, 0.7
_MIN_KNOWN_NAME_LOGIT = -5.0  # a `freezer` is not a `chair`, whatever its size
_EXCLUDED_CLASSES = STRUCTURAL_LABELS | {"object"}


class SizeDistribution(BaseModel):
    """A Gaussian over `_compute_size_features`."""

    count: int
    mean: list[float]
    covariance: list[list[float]]


class Vocabulary(BaseModel):
    """The contents of vocabulary.json. Field names are its keys."""

    model_config = ConfigDict(extra="forbid")

    labels: list[str] = []  # normalized
    classes: dict[str, SizeDistribution] = {}  # the most frequent of `labels`
    # The arguments of `Lexicon`.
    synonym_sets: list[list[str]] = []
    hypernyms: dict[str, list[str]] = {}
    learned_names: dict[str, list[str]] = {}

    def merge_parent(self, parent: Vocabulary) -> Vocabulary:
        """Return the vocabulary of a model that was fine-tuned from one with the vocabulary `parent`."""
        learned_names = {
            phrase: sorted({*labels, *parent.learned_names.get(phrase, ())})
            for phrase, labels in self.learned_names.items()
        }
        return Vocabulary(
            labels=sorted({*self.labels, *parent.labels}),
            classes=self.classes | parent.classes,
            synonym_sets=parent.synonym_sets,
            hypernyms=parent.hypernyms,
            learned_names=parent.learned_names | learned_names,
        )


def build_vocabulary(scenes: Iterable[Scene]) -> Vocabulary:
    rows_by_label = defaultdict[str, list[np.ndarray]](list)
    for scene in scenes:
        for label, row in zip(scene.labels, _compute_size_features(scene), strict=True):
            rows_by_label[normalize_label(label)].append(row)
            rows_by_label[_BACKGROUND_CLASS].append(row)
    counts = Counter({label: len(rows) for label, rows in rows_by_label.items()})
    return Vocabulary(
        labels=sorted(label for label, count in counts.items() if label and count >= _MIN_FAMILIAR_COUNT),
        classes={
            label: SizeDistribution(
                count=count,
                mean=np.mean(rows_by_label[label], 0).round(4).tolist(),
                covariance=(np.cov(rows_by_label[label], rowvar=False) + _MIN_VARIANCE * np.eye(4)).round(4).tolist(),
            )
            for label, count in counts.most_common(_MAX_CLASSES)
            if count >= _MIN_CLASS_COUNT
        },
    )


class LabelClassifier:
    """Assigns an unfamiliar label, such as `escritoire`, to a class, by its meaning and the sizes of its boxes."""

    def __init__(self, vocabulary: Vocabulary, scorer: NameScorer, lexicon: Lexicon) -> None:
        self._scorer, self._familiar_labels = scorer, frozenset(vocabulary.labels)
        self._lexicon = lexicon
        self._names = sorted(vocabulary.classes.keys() - _EXCLUDED_CLASSES)  # the background is first
        distributions = [vocabulary.classes[name] for name in self._names]
        counts = np.array([item.count for item in distributions])
        covariances = np.array([item.covariance for item in distributions]).reshape(-1, 4, 4)
        self._log_frequencies = np.log(counts[1:] / counts[:1])
        self._means = np.array([item.mean for item in distributions])
        self._precisions, self._log_determinants = np.linalg.inv(covariances), np.linalg.slogdet(covariances).logabsdet

    def classify_labels(self, scene: Scene) -> dict[str, dict[str, float]]:
        """Return the classes of each normalized label of `scene` that is unfamiliar and has a probable class.

        The assigned class is first, with the weight 1. The alternatives have lower weights.
        """
        labels = np.array(list(map(normalize_label, scene.labels)))
        counts = Counter(labels.tolist())
        unfamiliar_labels = [label for label, _ in counts.most_common() if not self._is_familiar(label)]
        unfamiliar_labels = list(filter(normalize_phrase, unfamiliar_labels))[:_MAX_UNFAMILIAR_LABELS]
        if not unfamiliar_labels or len(self._names) < 2:
            return {}
        class_names, features = self._names[1:], _compute_size_features(scene)
        name_logits = self._scorer.compute_logits(list(map(normalize_phrase, unfamiliar_labels)), class_names)
        size_scores = np.array([self._score_sizes(features[labels == label]) for label in unfamiliar_labels])
        scores = _NAME_WEIGHT * name_logits + _SIZE_WEIGHT * size_scores + _FREQUENCY_WEIGHT * self._log_frequencies
        scores[:, [name in counts for name in class_names]] = -np.inf  # a file has one label per class
        is_known = np.array([self._lexicon.has_name(normalize_phrase(label)) for label in unfamiliar_labels])
        scores[is_known[:, None] & (name_logits < _MIN_KNOWN_NAME_LOGIT)] = -np.inf
        return {
            unfamiliar_labels[row]: _weigh_classes(class_names, scores[row], column)
            for row, column in _assign_classes(scores)
        }

    def _is_familiar(self, label: str) -> bool:
        return label in self._familiar_labels or get_canonical_label(label) in self._familiar_labels

    def _score_sizes(self, features: Float[np.ndarray, "objects 4"]) -> Float[np.ndarray, " classes"]:
        """Return the log-likelihood ratio to the background. It grows sublinearly, because the boxes are correlated."""
        offsets = features[:, None] - self._means
        distances = np.einsum("ocf,cfg,ocg->oc", offsets, self._precisions, offsets)
        log_likelihoods = -(distances + self._log_determinants).mean(0) / 2
        return (log_likelihoods[1:] - log_likelihoods[0]) * min(len(features), 9) ** 0.5


def _assign_classes(scores: Float[np.ndarray, "labels classes"]) -> list[tuple[int, int]]:
    """Return the (label, class) pairs of the best one-to-one assignment, without those that score too low."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    pairs = zip(*linear_sum_assignment(scores.clip(min=_MIN_SCORE), maximize=True), strict=True)
    return [(row, column) for row, column in pairs if scores[row, column] > _MIN_SCORE]


def _weigh_classes(names: list[str], scores: Float[np.ndarray, " classes"], assigned_index: int) -> dict[str, float]:
    ratios = np.exp((scores - scores[assigned_index]).clip(max=0) / _ALTERNATIVE_TEMPERATURE)
    indices = [index for index in np.argsort(-scores, kind="stable")[:_MAX_LABEL_CLASSES] if index != assigned_index]
    return {names[assigned_index]: 1.0} | {
        names[index]: _MAX_ALTERNATIVE_WEIGHT * float(ratios[index]) for index in indices if ratios[index] > _MIN_RATIO
    }


def _compute_size_features(scene: Scene) -> Float[np.ndarray, "objects 4"]:
    """Return the logs of the shorter and the longer horizontal side, of the height and of the center's elevation."""
    room = scene.room_frame
    lengths = np.column_stack([np.sort(room.sizes[:, :2], axis=1), room.sizes[:, 2], room.centers[:, 2]])
    return np.log(lengths.clip(min=0) + 0.05)
