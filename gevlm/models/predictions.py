"""The inference interface that each architecture implements, and its result. Does not import torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

import numpy as np
from jaxtyping import Float

from gevlm.data.queries import Query, Viewpoint
from gevlm.data.scene import Scene
from gevlm.data.situation import split_situation

AMBIGUITY_PROBABILITY_RATIO = 0.5  # a second candidate this likely, relative to the best, makes the result ambiguous
_MIN_SCORED_PROBABILITY = 1e-30  # ranks every scored object above the unscored ones
UNKNOWN_ANSWER = "unknown"
Status = Literal["found", "none", "ambiguous"]


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The result of grounding one text. Indices refer to `scene`, which may be a subset of the queried scene."""

    scene: Scene
    probabilities: Float[np.ndarray, " objects"]
    match_indices: list[int]
    status: Status
    landmark_probabilities: dict[int, float]  # by object index
    best_index: int | None  # the forced choice, whatever the status; None if the model's output is not an object
    no_match_nll: float = 0.0  # -log P(no object matches), which is comparable between scenes
    reason: str | None = None  # why the status is not "found", if more is known than the status says

    @property
    def has_multiple_matches(self) -> bool:
        return self.status == "found" and len(self.match_indices) > 1

    def map_to_parent_scene(self, parent: Scene) -> Self:
        """Re-index this prediction for `parent`, which contains every object of `scene`."""
        return self.map_to_scene(parent, [parent.index_by_id[str(object_id)] for object_id in self.scene.ids])

    def map_to_scene(self, scene: Scene, indices: Sequence[int]) -> Self:
        """Re-index this prediction for `scene`, in which object `i` has the index `indices[i]`."""
        probabilities = np.zeros(len(scene))
        np.maximum.at(probabilities, np.array(indices, int), self.probabilities + _MIN_SCORED_PROBABILITY)
        return replace(
            self,
            scene=scene,
            probabilities=probabilities,
            match_indices=list(dict.fromkeys(indices[index] for index in self.match_indices)),
            landmark_probabilities={
                indices[index]: probability for index, probability in self.landmark_probabilities.items()
            },
            best_index=None if self.best_index is None else indices[self.best_index],
        )


@dataclass(frozen=True, kw_only=True)
class AnswerPrediction:
    """The answer to one question."""

    text: str
    scene: Scene
    object_indices: Sequence[int] = ()  # the objects of `scene` that the answer is derived from
    confidence: float | None = None  # that the question was understood and grounded correctly, if it is known
    reason: str | None = None  # why the answer is "unknown"


class Predictor(Protocol):
    """Batched inference with one model. `Grounder` calls it in inference mode."""

    def validate_query(self, task: Literal["ground", "ask"], query: Query) -> None:
        """Raise `InputError` if `query` lacks an input that its text needs, or has one that `task` would ignore."""

    def validate_viewpoint(self, viewpoint: Viewpoint) -> None:
        """Raise `InputError` if captioning would ignore an input of `viewpoint`."""

    def ground(self, scenes: Sequence[Scene], queries: Sequence[Query], best_only: bool = False) -> list[Prediction]:
        """Ground `queries[i]` in `scenes[i]`. With `best_only`, only `probabilities` and `best_index` are needed."""

    def answer(self, scene: Scene, queries: Sequence[Query], best_only: bool = False) -> list[AnswerPrediction]:
        """Answer each question. With `best_only`, guess instead of computing the answer "unknown"."""

    def caption(self, scene: Scene, object_indices: Sequence[int], viewpoints: Sequence[Viewpoint | None]) -> list[str]:
        """Generate a caption of the object `object_indices[i]`, as seen from `viewpoints[i]`."""


def select_single_target(probabilities: Float[np.ndarray, " objects"]) -> tuple[list[int], Status]:
    """Return the match indices, best first, and the status for a text that refers to exactly one object."""
    ranking = np.argsort(-probabilities, kind="stable")
    match_indices = ranking[probabilities[ranking] >= AMBIGUITY_PROBABILITY_RATIO * probabilities.max()].tolist()
    return match_indices, "found" if len(match_indices) == 1 else "ambiguous"


def has_question_form(text: str) -> bool:
    """Detect a question by its first words, for a model that has no interpreter. "Can you find it?" is a command."""
    pattern = r"\W*(?:what|whats|how|who|why|is|are|am|do|does|can i|which (?:way|direction|side|room))\b"
    return re.match(pattern, split_situation(text)[1], re.IGNORECASE) is not None
