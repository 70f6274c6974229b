"""The bookkeeping of beam search over many prompts at once. `PackedBackbone.run_beam_search` runs the model."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    max_new_tokens: int = 64
    beam_count: int = 1  # 1 is greedy decoding
    repetition_penalty: float = 1.0


class Beam(NamedTuple):
    """An unfinished hypothesis. Beams are ordered by their fields, `log_probability` first."""

    log_probability: float
    prompt_index: int
    token_ids: tuple[int, ...]
    parent_index: int  # of the beam that this one extends, among the previous step's active beams


class _Hypothesis(NamedTuple):
    score: float  # the mean log-probability per token
    token_ids: tuple[int, ...]  # without EOS


class BeamSearch:
    """The state of a beam search. It matches that of transformers with `length_penalty=1`."""

    def __init__(self, prompt_count: int, eos_token_id: int, config: GenerationConfig) -> None:
        self._eos_token_id, self._config = eos_token_id, config
        self._finished: list[list[_Hypothesis]] = [[] for _ in range(prompt_count)]
        self.active_beams = [
            Beam(log_probability=0.0, prompt_index=index, token_ids=(), parent_index=index)
            for index in range(prompt_count)
        ]

    def advance(self, log_probabilities: Float[Tensor, "active_beams vocabulary"]) -> None:
        """Extend `active_beams` by one token. The repetition penalty modifies `log_probabilities` in place."""
        beam_count, length = self._config.beam_count, len(self.active_beams[0].token_ids) + 1
        active_beams = []
        for prompt_index, candidates in self._expand_beams(log_probabilities).items():
            finished, unfinished = self._finished[prompt_index], []
            for rank, beam in enumerate(sorted(candidates, reverse=True)):
                has_eos = beam.token_ids[-1] == self._eos_token_id
                if not has_eos and length < self._config.max_new_tokens:
                    unfinished.append(beam)
                elif rank < beam_count:
                    finished.append(_Hypothesis(beam.log_probability / length, beam.token_ids[: length - has_eos]))
            worst_kept_score = sorted(finished)[-beam_count].score if len(finished) >= beam_count else -math.inf
            if unfinished and unfinished[0].log_probability / length > worst_kept_score:
                active_beams += unfinished[:beam_count]
        self.active_beams = active_beams

    def get_best_sequences(self) -> list[list[int]]:
        """Return the token ids of each prompt's best hypothesis. Call it once `active_beams` is empty."""
        return [list(max(hypotheses).token_ids) for hypotheses in self._finished]

    def _expand_beams(self, log_probabilities: Float[Tensor, "active_beams vocabulary"]) -> dict[int, list[Beam]]:
        """Return the `2 * beam_count` most likely extensions of each active beam, grouped by prompt index."""
        if self._config.repetition_penalty != 1:
            for row, beam in zip(log_probabilities, self.active_beams, strict=True):
                row[list(set(beam.token_ids))] *= self._config.repetition_penalty
        top = log_probabilities.topk(2 * self._config.beam_count)
        top_scores, top_token_ids = top.values.tolist(), top.indices.tolist()
        candidates = defaultdict(list)
        for index, beam in enumerate(self.active_beams):
            for score, token_id in zip(top_scores[index], top_token_ids[index], strict=True):
                candidates[beam.prompt_index].append(
                    Beam(beam.log_probability + score, beam.prompt_index, (*beam.token_ids, token_id), index)
                )
        return candidates
