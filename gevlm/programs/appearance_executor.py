"""Evaluation of a `Selector` on detected objects, whose labels and boxes are uncertain but which have embeddings."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import softmax

from gevlm.programs.appearance_index import AppearanceIndex
from gevlm.programs.colors import BASIC_TERMS, find_basic_term
from gevlm.programs.executor import Executor, Outcome
from gevlm.programs.geometry import Indices
from gevlm.programs.program import Constraint, Selector

_MAX_DOUBT_GAP = 1.25  # to the most certain candidate, in units of negative log-probability
_INEXACT_RELATION_DOUBT = 1.3
_MIN_COLOR_PROBABILITY, _MIN_LENIENT_COLOR_PROBABILITY = 0.3, 0.02
_MIN_NAMED_COLOR_PROBABILITY = 0.5
_MIN_DETAIL_GAIN = -1.0  # in logits
_GAP_WEIGHT = 6.0  # per meter, so that proximity outweighs the differences in doubt between candidates
_CONTACT_OPERATORS = ("on", "in")


@dataclass(frozen=True, kw_only=True)
class AppearanceExecutor(Executor):
    appearances: AppearanceIndex

    def name_colors(self, indices: Indices) -> list[str | None]:
        return [
            BASIC_TERMS[row.argmax()] if row.max() >= _MIN_NAMED_COLOR_PROBABILITY else None
            for row in self._compute_color_probabilities(indices)
        ]

    def _compute_color_probabilities(self, indices: Indices) -> Float[np.ndarray, "selected terms"]:
        """Return the distribution over `BASIC_TERMS`. Unlike a median pixel, it reflects what people call the color."""
        return softmax(self.appearances.compute_logits([f"{term} object" for term in BASIC_TERMS]), 0).T[indices]

    def _find_contenders(self, doubts: Float[np.ndarray, " candidates"]) -> Bool[np.ndarray, " candidates"]:
        return self.is_lenient | (doubts <= doubts.min() + _MAX_DOUBT_GAP)

    def _evaluate_attribute(self, constraint: Constraint, indices: Indices) -> Outcome:
        if constraint.operator != "color" or (term := find_basic_term(constraint.phrase)) is None:
            return super()._evaluate_attribute(constraint, indices)
        probabilities = self._compute_color_probabilities(indices)[:, BASIC_TERMS.index(term)]
        min_probability = _MIN_LENIENT_COLOR_PROBABILITY if self.is_lenient else _MIN_COLOR_PROBABILITY
        return Outcome(mask=probabilities >= min_probability, costs=1 - probabilities)

    def _evaluate_relation(self, constraint: Constraint, indices: Indices) -> Outcome:
        outcome = super()._evaluate_relation(constraint, indices)
        if outcome.failed_landmark:
            if self.is_lenient and constraint.operator == "supports":
                return Outcome(mask=self._may_show_detail(constraint.landmarks[0], indices))
            return outcome
        if constraint.operator == "near":
            return replace(outcome, costs=_GAP_WEIGHT * outcome.costs)
        if self.is_lenient or constraint.negated or constraint.operator not in _CONTACT_OPERATORS:
            return outcome
        # A box has only the visible surfaces, so an object may not appear to rest on its support.
        lenient = replace(self, is_lenient=True)._evaluate_relation(constraint, indices)
        is_on_floor = self._evaluate_attribute(Constraint(operator="on-floor", phrase="floor"), indices).mask
        doubts = np.where(outcome.mask, 0, _INEXACT_RELATION_DOUBT)
        return Outcome(mask=outcome.mask | (lenient.mask & ~is_on_floor), costs=doubts, doubts=doubts)

    def _may_show_detail(self, detail: Selector, indices: Indices) -> Bool[np.ndarray, " candidates"]:
        """In "the cup with red flowers on it", the flowers are not an object, but may be printed on one."""
        colors = [item.phrase for item in detail.constraints if item.operator == "color" and not item.negated]
        phrases = [" ".join(["object with", *colors, detail.phrase]), "object"]
        detail_logits, base_logits = self.appearances.compute_logits(phrases)[:, indices]
        return detail_logits - base_logits >= _MIN_DETAIL_GAIN
