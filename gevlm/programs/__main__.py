"""`python -m gevlm.programs`, which rebuilds the weights that gevlm ships."""

from pathlib import Path
from typing import Literal

import torch
import tyro

from gevlm.programs.encoder import save_trained_weights
from gevlm.programs.training import train_matcher, train_tagger
from gevlm.programs.training_text import list_unambiguous_needs, read_object_types, read_sentences
from gevlm.progress import log_message

_DEFAULT_STEPS = {"tagger": 5000, "matcher": 2000}
_REPORT_INTERVAL = 100  # steps


def main(network: Literal["tagger", "matcher"], out: Path, /, steps: int | None = None) -> None:
    """Train `network` on the corpus, and write its adapters and heads to the safetensors file `out`."""
    steps, losses = steps or _DEFAULT_STEPS[network], list[float]()

    def report_loss(step: int, loss: float) -> None:
        losses.append(loss)
        if step % _REPORT_INTERVAL == 0:
            log_message(f"step {step} of {steps}: loss {sum(losses[-_REPORT_INTERVAL:]) / _REPORT_INTERVAL:.3f}")

    torch.set_flush_denormal(True)
    out.parent.mkdir(parents=True, exist_ok=True)
    types = read_object_types()
    if network == "tagger":
        purposes = list_unambiguous_needs(types)
        save_trained_weights(train_tagger(read_sentences(), purposes, steps, report_loss), out)
    else:
        save_trained_weights(train_matcher(types + read_object_types("rooms.psv"), steps, report_loss), out)


if __name__ == "__main__":
    tyro.cli(main)
