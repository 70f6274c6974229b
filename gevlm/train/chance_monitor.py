"""Detection of a run whose grounding accuracy stays at chance."""

import math

from gevlm.models.registry import get_model_spec
from gevlm.models.training_tasks import TaskScore
from gevlm.train.recipes import Recipe

MIN_QUERY_COUNT = 2000
MIN_STEP_COUNT = 100  # with a large batch, `MIN_QUERY_COUNT` alone would be reached during warmup
_STANDARD_ERROR_COUNT = 3
_MAX_MARGIN = 0.05


class ChanceMonitor:
    """Accumulates grounding scores until they are significantly below or above chance plus a margin.

    The margin is the chance accuracy itself, up to `_MAX_MARGIN`, because a prior over objects gains that much.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._has_warned = recipe, False
        self._score, self._step_count = TaskScore(), 0

    def add_step(self, grounding_score: TaskScore) -> str | None:
        """Return a warning, at most once."""
        score = self._score = self._score + grounding_score
        step_count = self._step_count = self._step_count + 1
        if self._has_warned or score.query_count < MIN_QUERY_COUNT or step_count < MIN_STEP_COUNT:
            return None
        threshold = min(score.chance_accuracy + min(score.chance_accuracy, _MAX_MARGIN), 1)
        standard_error = math.sqrt(threshold * (1 - threshold) / score.query_count)
        if abs(score.accuracy - threshold) <= _STANDARD_ERROR_COUNT * standard_error:
            return None
        self._score, self._step_count = TaskScore(), 0
        if score.accuracy > threshold or score.chance_accuracy == 1:
            return None
        self._has_warned = True
        return (
            f"Grounding is at chance: {score.accuracy:.1%} of {score.query_count:,.0f} examples in the last "
            f"{step_count:,} steps, where guessing scores {score.chance_accuracy:.1%}. {self._suggest_remedy()}"
        )

    def _suggest_remedy(self) -> str:
        recipe, remedies = self._recipe, []
        if "curriculum" in get_model_spec(recipe.model).train_options and not recipe.is_fine_tuning:
            remedies += [] if recipe.curriculum else ["--curriculum"]
            remedies += ["all of the backbone's layers (no --layers)"] if recipe.model.layers else []
        return f"Try a new run with {' and '.join(remedies) or 'another --learning-rate'}."
