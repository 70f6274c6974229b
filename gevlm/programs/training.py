"""Training of the tagger and the label matcher. Neither needs a scene."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import batched

import torch
from torch import Tensor, nn

from gevlm.programs.encoder import fetch_encoder
from gevlm.programs.matcher import LabelMatcher
from gevlm.programs.matcher_objective import MatcherObjective
from gevlm.programs.spans import TaggedText, build_need
from gevlm.programs.tagger import Tagger
from gevlm.programs.training_text import ObjectType, SentenceAugmenter

type LossCallback = Callable[[int, float], None]  # takes the step and its loss

_TAGGER_LAYER_COUNT = 3
_TAGGER_BATCH_SIZE = 24
# Of each epoch's sentences. Both kinds are sampled from the object types.
_NEED_FRACTION, _SHORT_COMMAND_FRACTION = 0.05, 0.12


def train_tagger(
    sentences: Sequence[TaggedText], purposes: Sequence[str], steps: int, report: LossCallback, seed: int = 0
) -> Tagger:
    torch.manual_seed(seed)
    tagger = Tagger(fetch_encoder(), _TAGGER_LAYER_COUNT)
    batches = _sample_sentence_batches(sentences, purposes, random.Random(seed))
    _optimize(tagger, lambda: tagger.compute_loss(next(batches)), steps, report, adapter_rate=1e-3, head_rate=2e-3)
    return tagger


def train_matcher(types: Sequence[ObjectType], steps: int, report: LossCallback, seed: int = 0) -> LabelMatcher:
    torch.manual_seed(seed)
    matcher = LabelMatcher(fetch_encoder())
    objective = MatcherObjective(matcher, types, random.Random(seed))
    _optimize(matcher, objective.compute_loss, steps, report, adapter_rate=7e-4, head_rate=1e-2)
    return matcher


def _optimize(
    model: Tagger | LabelMatcher,
    compute_loss: Callable[[], Tensor],
    steps: int,
    report: LossCallback,
    *,
    adapter_rate: float,
    head_rate: float,
) -> None:
    model.encoder.add_adapters()
    parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    groups = [
        {"params": [weight for name, weight in parameters.items() if "lora_" in name], "lr": adapter_rate},
        {"params": [weight for name, weight in parameters.items() if "lora_" not in name], "lr": head_rate},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 30, 1, 1.5 * (1 - step / steps))
    )
    for step in range(1, steps + 1):
        loss = compute_loss()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters.values(), 1.0)
        optimizer.step()
        scheduler.step()
        report(step, loss.item())


def _sample_sentence_batches(
    sentences: Sequence[TaggedText], purposes: Sequence[str], rng: random.Random
) -> Iterator[Sequence[TaggedText]]:
    """Yield batches of similar length, to minimize padding."""
    augmenter = SentenceAugmenter(sentences, rng)
    needs = list(map(build_need, purposes))
    while True:
        commands = [augmenter.sample_short_command() for _ in range(int(_SHORT_COMMAND_FRACTION * len(sentences)))]
        epoch = [*sentences, *commands, *rng.sample(needs, min(len(needs), int(_NEED_FRACTION * len(sentences))))]
        epoch = sorted(map(augmenter.augment, epoch), key=lambda item: len(item.text) * rng.uniform(0.9, 1.1))
        batches = list(batched(epoch, _TAGGER_BATCH_SIZE, strict=False))
        rng.shuffle(batches)
        yield from batches
