"""Basic color terms for RGB values and color names, from the xkcd color survey that matplotlib ships."""

from functools import cache
from itertools import compress, product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from jellyfish import metaphone
from matplotlib.colors import XKCD_COLORS, to_rgb
from rapidfuzz.distance import OSA
from rapidfuzz.process import extractOne

BASIC_TERMS = ("black", "white", "gray", "red", "orange", "yellow", "green", "blue", "purple", "pink", "brown")
_KERNEL_WIDTH = 0.07  # in RGB, whose channels range from 0 to 1
_MIN_EXPONENT = -40  # avoids subnormal floats, which are slow
_MAX_ACHROMATIC_CHROMA = 0.09
_GRAY_VALUE_RANGE = (0.22, 0.78)
_MIN_NAME_SIMILARITY = 0.65
_MIN_MATCH_PROBABILITY = 0.25
_MIN_CERTAIN_CHROMA = 0.18
# The mean color of a scanned object depends on the lighting, and is mixed with that of its surroundings. Each row is
# an exposure gain, a saturation gain, and a white balance gain for blue relative to red.
_LIGHTING_CORRECTIONS = np.array(list(product((0.55, 1, 1.5, 2.3), (0.4, 1, 2.5), (1, 1.25))))
_MIN_VIVID_CHROMA = 0.5  # of a scene's 90th percentile; 99% of ScanNet's scenes are below it


class ColorFits(NamedTuple):
    probabilities: Float[np.ndarray, " objects"]
    is_match: Bool[np.ndarray, " objects"]


def has_dull_colors(colors: Float[np.ndarray, "objects 3"]) -> bool:
    """Return whether a scene's colors may have been measured by a camera, instead of being nominal values."""
    chromas = np.ptp(colors[~np.isnan(colors).any(1)], axis=1) / 255
    return len(chromas) > 0 and bool(np.quantile(chromas, 0.9) < _MIN_VIVID_CHROMA)


def match_colors(colors: Float[np.ndarray, "objects 3"], term: str) -> ColorFits:
    """Test each RGB color (0 to 255) against the basic `term`. A NaN color does not match."""
    probabilities = np.nan_to_num(compute_term_probabilities(colors)[:, BASIC_TERMS.index(term)])
    return ColorFits(probabilities, probabilities > _MIN_MATCH_PROBABILITY)


def find_plausible_colors(
    colors: Float[np.ndarray, "objects 3"], term: str, is_dull: bool
) -> Bool[np.ndarray, " objects"]:
    """Return False for each color that is certainly not `term`, in any lighting if the scene `is_dull`."""
    is_plausible = np.isnan(colors).any(1) | match_colors(colors, term).is_match
    if is_dull and not is_plausible.all():
        corrected = _correct_lighting(colors[~is_plausible]).reshape(-1, 3)
        is_plausible[~is_plausible] = (
            match_colors(corrected, term).is_match.reshape(len(_LIGHTING_CORRECTIONS), -1).any(0)
        )
    return is_plausible


def list_plausible_terms(color: Float[np.ndarray, "3"]) -> list[str]:
    """Return the basic terms that match a measured RGB `color` in some lighting."""
    probabilities = compute_term_probabilities(np.vstack([color, *_correct_lighting(color[None])]))
    return list(compress(BASIC_TERMS, probabilities.max(0) > _MIN_MATCH_PROBABILITY))


def _correct_lighting(colors: Float[np.ndarray, "objects 3"]) -> Float[np.ndarray, "corrections objects 3"]:
    exposures, saturations, blue_gains = _LIGHTING_CORRECTIONS.T[..., None, None]
    corrected = colors * exposures * blue_gains ** np.array([-0.5, 0, 0.5])
    grays = corrected.mean(-1, keepdims=True)
    return (grays + saturations * (corrected - grays)).clip(0, 255)


def compute_term_probabilities(colors: Float[np.ndarray, "objects 3"]) -> Float[np.ndarray, "objects terms"]:
    """Return the distribution over `BASIC_TERMS` for each RGB color (0 to 255). It is NaN for a NaN color."""
    rgb = np.nan_to_num(colors / 255)
    references, reference_terms = _load_reference_colors()
    # The Gaussian kernel's exponent, up to a constant per color.
    exponents = (rgb.astype(np.float32) @ references.T - (references**2).sum(1) / 2) / _KERNEL_WIDTH**2
    term_weights = np.exp((exponents - exponents.max(1, keepdims=True)).clip(min=_MIN_EXPONENT)) @ reference_terms
    probabilities = term_weights / term_weights.sum(1, keepdims=True)
    # The survey has few names for neutral colors, so those are divided by brightness.
    values, is_achromatic = rgb.max(1), np.ptp(rgb, axis=1) < _MAX_ACHROMATIC_CHROMA
    neutral_indices = np.select([values < _GRAY_VALUE_RANGE[0], values > _GRAY_VALUE_RANGE[1]], [0, 1], 2)
    probabilities[is_achromatic] = np.eye(len(BASIC_TERMS))[neutral_indices[is_achromatic]]
    probabilities[np.isnan(colors).any(1)] = np.nan
    return probabilities


def name_colors(colors: Float[np.ndarray, "objects 3"], is_dull: bool = False) -> list[str | None]:
    """Return the most probable basic term for each RGB color.

    The term is None for a NaN color, and for a grayish one if the scene `is_dull`: there, white objects look gray.
    """
    values, is_grayish = colors.max(1) / 255, np.ptp(colors, axis=1) / 255 < _MIN_CERTAIN_CHROMA
    is_uncertain = is_dull & is_grayish & (values > _GRAY_VALUE_RANGE[0]) & (values < _GRAY_VALUE_RANGE[1])
    return [
        None if is_unnamed else BASIC_TERMS[row.argmax()]
        for row, is_unnamed in zip(compute_term_probabilities(colors), is_uncertain | np.isnan(values), strict=True)
    ]


def find_basic_term(phrase: str) -> str | None:
    """Return the basic term for a color name, such as blue for "navy", or None if the name is unknown."""
    words = phrase.lower().replace("grey", "gray").replace("-", " ").split()
    if terms := [word for word in words if word in BASIC_TERMS]:
        return terms[-1]
    rgb_by_name = _load_named_colors()
    for name in (" ".join(words), *reversed(words)):
        if name in rgb_by_name:
            return name_colors(255 * np.array([rgb_by_name[name]]))[0]
    match = extractOne(
        " ".join(words), BASIC_TERMS, scorer=OSA.normalized_similarity, score_cutoff=_MIN_NAME_SIMILARITY
    )
    return match[0] if match else next((term for term in BASIC_TERMS if metaphone(term) == metaphone(phrase)), None)


@cache
def _load_named_colors() -> dict[str, tuple[float, float, float]]:
    return {name.removeprefix("xkcd:").replace("grey", "gray"): to_rgb(color) for name, color in XKCD_COLORS.items()}


@cache
def _load_reference_colors() -> tuple[Float[np.ndarray, "references 3"], Float[np.ndarray, "references terms"]]:
    """Return the named colors that end in a basic term, and those terms, one-hot."""
    references = [(rgb, name.split()[-1]) for name, rgb in _load_named_colors().items()]
    colors, terms = zip(*(reference for reference in references if reference[1] in BASIC_TERMS), strict=True)
    return np.array(colors, np.float32), (np.array(terms)[:, None] == np.array(BASIC_TERMS)).astype(np.float32)
