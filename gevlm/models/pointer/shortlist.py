"""Selection of the possible targets and landmarks in a large scene, from labels alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import Scene
from gevlm.models.pointer.mentioned_objects import MentionedObjects, ObjectIndices
from gevlm.models.pointer.utterance import Utterance
from gevlm.models.predictions import Prediction

# Margins below the highest label logit. On the tuning scenes, 99.8% of the model's correct answers are within 4, and
# all are within 6.
_TARGET_MARGIN = 4.0
_MENTIONED_TARGET_MARGIN = 6.0  # for a label that the text mentions, in case the model misidentifies the target noun
_LANDMARK_MARGIN = 2.0

type TileScreener = Callable[[Sequence[Scene]], list[Prediction]]


@dataclass(frozen=True, kw_only=True)
class SceneScorer:
    """The model operations that tiling and room selection use.

    Attributes:
        ground: Grounds each utterance in the corresponding scene, which must fit in one forward pass.
        score_labels: For a scene of any size, returns each object's label logit for the target slot (row 0) and for
            each active landmark slot, which is one whose gate logit is positive.
        build_screener: Given a reference scene and an utterance, returns a fast approximation of `ground` for that
            utterance in scenes that resemble the reference. If it is None, every tile is scored by `ground`.
    """

    ground: Callable[[Sequence[Scene], Sequence[Utterance]], list[Prediction]]
    score_labels: Callable[[Scene, Utterance], Float[np.ndarray, "active_slots objects"]]
    build_screener: Callable[[Scene, Utterance], TileScreener] | None = None

    def ground_in_subscenes(
        self, scene: Scene, subscenes: Sequence[ObjectIndices], utterance: Utterance
    ) -> list[Prediction]:
        """Ground `utterance` in each of `subscenes`, and return predictions with indices into `scene`."""
        predictions = self.ground(list(map(scene.select_objects, subscenes)), [utterance] * len(subscenes))
        return [prediction.map_to_parent_scene(scene) for prediction in predictions]


@dataclass(frozen=True, kw_only=True)
class Shortlist:
    target_logits: Float[np.ndarray, " objects"]
    target_indices: ObjectIndices
    landmark_groups: list[ObjectIndices]  # one for each category that the text may refer to


def build_shortlist(scorer: SceneScorer, scene: Scene, utterance: Utterance, mentions: MentionedObjects) -> Shortlist:
    target_logits, *landmark_logits = scorer.score_labels(scene, utterance)
    is_mentioned = np.zeros(len(scene), bool)
    for group in mentions.groups:
        is_mentioned[group] = True
    if mentions.groups:
        margins = np.where(is_mentioned, _MENTIONED_TARGET_MARGIN, _TARGET_MARGIN)
        target_indices = np.flatnonzero(target_logits >= target_logits.max() - margins)
    else:  # a text such as "the red one" excludes no label
        target_indices = np.arange(len(scene))
    predicted_groups = [
        np.flatnonzero(logits >= logits.max() - _LANDMARK_MARGIN)
        for logits in landmark_logits
        if not is_mentioned[logits.argmax()]
    ]
    return Shortlist(
        target_logits=target_logits,
        target_indices=target_indices,
        landmark_groups=[*mentions.groups, *predicted_groups],
    )
