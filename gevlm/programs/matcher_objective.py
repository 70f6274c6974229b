"""The label matcher's training batches and loss."""

import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gevlm.programs.matcher import LabelMatcher
from gevlm.programs.training_text import ObjectType, add_typo
from gevlm.text.labels import pluralize_noun

_SEED_TYPE_COUNT = 16  # per batch; each adds two hard negatives
_NEIGHBOR_COUNT = 12
_MAX_MENTIONED_LABELS = 12
_PURPOSE_PROBABILITY = 0.8  # that a type of a batch has a purpose, in addition to a name
_COARSER_LABEL_PROBABILITY = 0.4  # that "coffee table" refers to an object labelled "table"
_BINARY_LOSS_WEIGHT = 0.5  # per label


class MatcherObjective:
    """The negatives of a phrase include similar types, and the other objects that a purpose mentions."""

    def __init__(self, matcher: LabelMatcher, types: Sequence[ObjectType], rng: random.Random) -> None:
        self._matcher, self._types, self._rng = matcher, types, rng
        self._labels = {object_type.names[0] for object_type in types}
        self._indices_by_word = defaultdict[str, list[int]](list)
        self._referring_names = defaultdict[str, set[str]](set)  # by label
        for index, object_type in enumerate(types):
            for word in object_type.names[0].split():
                self._indices_by_word[word].append(index)
            for name in object_type.names:
                self._referring_names[name].update(object_type.names, object_type.hypernyms)
        with torch.no_grad():
            embeddings = matcher.embed([object_type.names[0] for object_type in types])
        self._neighbor_indices = (embeddings @ embeddings.T).topk(_NEIGHBOR_COUNT + 1).indices[:, 1:].tolist()

    def compute_loss(self) -> Tensor:
        rng, types = self._rng, self._sample_types()
        labels = [item.names[0] if rng.random() < 0.85 else rng.choice(item.names) for item in types]
        rows = [(*self._sample_name(item, label), item) for item, label in zip(types, labels, strict=True)]
        purpose_rows = [
            (rng.choice(item.purposes), label, item)
            for item, label in zip(types, labels, strict=True)
            if item.purposes and rng.random() < _PURPOSE_PROBABILITY
        ]
        words = dict.fromkeys(word.removesuffix("s") for purpose, *_ in purpose_rows for word in purpose.split())
        labels += [word for word in words if word in self._labels and word not in labels][:_MAX_MENTIONED_LABELS]
        is_purpose = [False] * len(rows) + [True] * len(purpose_rows)
        rows += purpose_rows
        phrases = [phrase for phrase, *_ in rows]
        phrase_embeddings, label_embeddings = self._matcher.embed(phrases + labels).split([len(phrases), len(labels)])
        logits = self._matcher(phrases, phrase_embeddings, is_purpose, labels, label_embeddings)
        targets = torch.tensor([[self._get_target(name, item, label) for label in labels] for _, name, item in rows])
        ranking_loss = functional.cross_entropy(logits, functional.normalize(targets, p=1))
        binary_loss = functional.binary_cross_entropy_with_logits(logits, targets)
        return ranking_loss + _BINARY_LOSS_WEIGHT * len(labels) * binary_loss

    def _sample_types(self) -> list[ObjectType]:
        rng, indices = self._rng, []
        for index in rng.sample(range(len(self._types)), _SEED_TYPE_COUNT):
            word = rng.choice(self._types[index].names[0].split())
            indices += [index, rng.choice(self._neighbor_indices[index]), rng.choice(self._indices_by_word[word])]
        return [self._types[index] for index in dict.fromkeys(indices)]

    def _sample_name(self, object_type: ObjectType, label: str) -> tuple[str, str]:
        """Return a phrase for `object_type`, and the name that it is a form of."""
        rng = self._rng
        if rng.random() < 0.15:
            misspellings = object_type.misspellings if label == object_type.names[0] else ()
            return rng.choice([add_typo(label, rng), *misspellings]), label
        name = object_type.names[0] if rng.random() < 0.2 else rng.choice(object_type.names + object_type.hypernyms)
        phrase = pluralize_noun(name) if rng.random() < 0.15 else name
        return add_typo(phrase, rng) if rng.random() < 0.03 else phrase, name

    def _get_target(self, name: str, object_type: ObjectType, label: str) -> float:
        if name in self._referring_names[label]:
            return 1.0
        return _COARSER_LABEL_PROBABILITY * (label in object_type.hypernyms)
