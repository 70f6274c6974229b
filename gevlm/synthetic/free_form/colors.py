"""Color terms for the mean colors of scanned objects, which are darker and less saturated than the real ones."""

import random

import numpy as np
from jaxtyping import Float

# Each term has a prior weight and an RGB prototype.
_PROTOTYPES = {
    "black": (1.0, (42, 40, 38)),
    "gray": (0.5, (98, 96, 92)),
    "white": (1.0, (178, 172, 160)),
    "brown": (1.0, (100, 72, 52)),
    "tan": (0.5, (155, 132, 100)),
    "blue": (1.0, (68, 80, 102)),
    "red": (0.7, (118, 56, 50)),
    "green": (0.6, (80, 96, 66)),
    "yellow": (0.4, (170, 145, 60)),
    "orange": (0.3, (170, 98, 50)),
    "purple": (0.3, (92, 68, 100)),
    "pink": (0.2, (178, 125, 130)),
}
COLOR_TERMS = tuple(_PROTOTYPES)


def compute_color_log_probs(colors: Float[np.ndarray, "objects 3"]) -> Float[np.ndarray, "objects terms"]:
    """Return the log probability that a speaker uses each of `COLOR_TERMS`. An unknown color gives NaN."""
    priors, prototypes = zip(*_PROTOTYPES.values(), strict=True)
    offsets = _compute_color_features(colors)[:, None] - _compute_color_features(np.array(prototypes))
    logits = np.log(priors) - (offsets**2).sum(-1) / 2
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def sample_color_index(log_probs: Float[np.ndarray, " terms"], rng: random.Random) -> int | None:
    """Sample an index into `COLOR_TERMS`, or return None if the color is unknown."""
    return None if np.isnan(log_probs[0]) else rng.choices(range(len(log_probs)), np.exp(log_probs).tolist())[0]


def _compute_color_features(colors: Float[np.ndarray, "colors 3"]) -> Float[np.ndarray, "colors 3"]:
    """Return brightness and two opponent channels, in units of the standard deviation within one term."""
    red, green, blue = colors.T
    brightness = colors.mean(1) + 30
    return np.stack([4.5 * np.log(brightness), 11 * (red - green) / brightness, 11 * (green - blue) / brightness], 1)
