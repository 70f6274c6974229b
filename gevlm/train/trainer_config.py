"""The settings that every training worker receives."""

import math
from dataclasses import dataclass

from gevlm.io.filesystem import Directory
from gevlm.train.config import Precision
from gevlm.train.recipes import Recipe

MAX_STEPS_PER_SECOND = 20  # gives a run with a time budget a finite range of pack indices to stream


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """The ZeRO stage, and the other settings that trade speed for memory.

    Only `packs_per_micro_batch` changes the training result, through dropout's masks.
    """

    zero_stage: int = 1
    activation_checkpointing: bool = False
    offload: bool = False  # of LoRA's optimizer state, to host memory
    packs_per_micro_batch: int = 1  # must divide a rank's packs per step

    def __str__(self) -> str:
        flags = {"activation checkpointing": self.activation_checkpointing, "offload": self.offload}
        flags[f"{self.packs_per_micro_batch} packs per micro-batch"] = self.packs_per_micro_batch > 1
        return ", ".join([f"ZeRO {self.zero_stage}", *(name for name, is_enabled in flags.items() if is_enabled)])


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """Exactly one of `steps` and `time_budget_seconds` must be set."""

    recipe: Recipe
    run_directory: Directory
    checkpoint_interval: int  # in steps
    steps: int | None = None
    time_budget_seconds: float | None = None
    start_time: float = 0.0  # Unix time at which the budget starts, so that start-up counts against it
    precision: Precision = "fp32"
    seed: int = 0
    sharding: Sharding = Sharding()
    compile_backend: str | None = None  # of `torch.compile`; None runs eagerly

    @property
    def max_steps(self) -> int:
        return self.steps or math.ceil((self.time_budget_seconds or 0) * MAX_STEPS_PER_SECOND)
