"""The query-independent tensors of a scene, which `RelationScorer` computes and inference caches."""

from dataclasses import dataclass
from typing import Self

from jaxtyping import Float
from torch import Tensor

from gevlm.models.pointer.inputs import MIN_DETECTOR_SCORE, LabelInputs, SceneInputs
from gevlm.models.pointer.pair_features import PairGeometry


@dataclass(frozen=True, kw_only=True)
class EncodedLabels:
    inputs: LabelInputs[Tensor]
    name_embeddings: Float[Tensor, "names backbone_hidden"]  # unit vectors
    keys: Float[Tensor, "labels object_hidden"]


@dataclass(frozen=True, kw_only=True)
class InvariantFeatures:
    """The features that are the same in every view."""

    inputs: SceneInputs[Tensor]
    labels: EncodedLabels
    object_keys: Float[Tensor, "objects object_hidden"]
    pair_geometry: PairGeometry
    pair_features: Float[Tensor, "pair_hidden objects objects"]


@dataclass(frozen=True, kw_only=True)
class ViewFeatures:
    """The features that depend on the view, but not on the query."""

    object_features: Float[Tensor, "views objects object_hidden"]
    pair_features: Float[Tensor, "views objects objects pair_hidden"]
    pair_directions: Float[Tensor, "views objects 3 objects"]  # right, ahead and proximity
    orderings: Float[Tensor, "views orderings objects objects"]

    def unsqueeze(self, dim: int) -> Self:
        return type(self)(**{name: tensor.unsqueeze(dim) for name, tensor in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class SceneFeatures:
    """Everything that `RelationScorer` can compute without a query."""

    invariant: InvariantFeatures
    room_views: ViewFeatures


def compute_label_weights(scene: SceneInputs[Tensor]) -> Float[Tensor, "objects labels"]:
    """Normalize each object's label scores to sum to 1. A padding object's weights are 0."""
    return scene.label_scores / scene.label_scores.sum(1, keepdim=True).clamp(min=MIN_DETECTOR_SCORE)
