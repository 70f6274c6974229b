"""Typical dimensions of common objects, for estimating a file's units and up axis."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gevlm.text.labels import get_canonical_label, normalize_label

# Each entry is a label, the longest side, the height and the center's elevation above the floor, in meters.
# Medians over ScanNet's training scenes, rounded to 5 cm:
_HOUSEHOLD_PRIORS = """
armchair 0.9 0.8 0.45, backpack 0.45 0.4 0.25, bag 0.45 0.35 0.5, basket 0.5 0.35 0.55, bathroom stall 1.65 1.55 0.8
bathroom vanity 1.35 0.85 0.6, bathtub 1.45 0.5 0.25, bed 2.2 1.1 0.6, bench 1.25 0.45 0.35, blackboard 3.05 1.3 1.5
blanket 1.05 0.45 0.65, book 0.3 0.1 0.8, books 0.75 0.3 1.1, bookshelf 1.95 1.85 1.05, bottle 0.25 0.25 0.95
box 0.45 0.35 0.65, cabinet 1.25 0.9 0.6, cabinets 2.3 1 0.75, chair 0.8 0.75 0.55, clock 0.3 0.25 1.8
clothes 0.7 0.35 0.85, clothing 0.65 0.5 0.7, coffee maker 0.4 0.4 1.1, coffee table 1 0.45 0.3
computer tower 0.5 0.45 0.3, copier 1.2 1.15 0.6, couch 1.95 0.8 0.45, counter 2.15 0.25 0.9, cup 0.15 0.1 0.85
curtain 2.05 1.7 1.1, desk 1.5 0.85 0.45, door 1.9 1.9 1, doorframe 1.9 1.9 1, doors 1.9 1.8 1, dresser 1.05 0.95 0.5
dumbbell 0.3 0.2 0.1, end table 0.7 0.5 0.35, fan 0.55 0.5 0.65, file cabinet 0.7 0.6 0.35, jacket 0.45 0.2 0.6
keyboard 0.45 0.05 0.75, kitchen cabinet 0.9 0.85 0.5, kitchen cabinets 1.95 0.9 1.7, kitchen counter 2.1 0.25 0.9
lamp 0.5 0.45 1.1, laptop 0.45 0.25 0.85, laundry hamper 0.6 0.6 0.35, light switch 0.15 0.15 1.15
microwave 0.55 0.35 1.1, mini fridge 0.8 0.8 0.45, mirror 1.05 0.7 1.3, monitor 0.55 0.45 1, nightstand 0.7 0.7 0.4
office chair 0.9 0.9 0.5, ottoman 0.75 0.45 0.25, paper towel dispenser 0.4 0.4 1.4, picture 0.6 0.5 1.55
pillow 0.6 0.25 0.75, printer 0.55 0.4 1, radiator 1.15 0.55 0.35, range hood 0.75 0.2 1.6
recycling bin 0.45 0.35 0.25, refrigerator 1.65 1.65 0.85, shelf 1.2 1.05 1.05, shoes 0.35 0.1 0.05
shower curtain 1.8 1.8 1, shower walls 2 2 1.15, sink 0.6 0.25 0.85, soap dispenser 0.25 0.25 1.15
sofa chair 0.9 0.8 0.45, stairs 1.65 1.15 0.6, stool 0.5 0.5 0.3, stove 1.15 1.15 0.6, suitcase 0.7 0.3 0.25
table 1.3 0.75 0.4, telephone 0.3 0.1 0.8, toilet 0.75 0.75 0.4, toilet paper 0.15 0.15 0.6, towel 0.4 0.3 0.95
trash can 0.4 0.4 0.25, tv 0.9 0.6 1.25, tv stand 1.2 0.65 0.45, wardrobe closet 1.9 1.9 0.95
whiteboard 2.1 1.15 1.45, window 1.65 1.2 1.35
"""
# Estimates, not measurements. They prevent warehouses and streets from being detected as rooms in feet:
_INDUSTRIAL_PRIORS = """
barrel 0.9 0.9 0.45, bicycle 1.7 1.05 0.5, bus 11 3.2 1.6, car 4.4 1.5 0.75, conveyor 4 0.9 0.5, crate 0.8 0.6 0.4
fire extinguisher 0.55 0.55 0.8, forklift 2.8 2.1 1.05, ladder 2 2 1, pallet 1.2 0.6 0.4, pedestrian 1.7 1.7 0.85
person 1.6 1.6 0.8, rack 3 2.5 1.3, truck 7 3 1.5, van 5 2.1 1.05, workbench 1.8 0.9 0.45
"""
_ENTRIES = f"{_HOUSEHOLD_PRIORS.strip()}{_INDUSTRIAL_PRIORS}".strip().replace("\n", ", ").split(", ")
_PRIOR_BY_LABEL = {label: tuple(map(float, values)) for label, *values in (entry.rsplit(" ", 3) for entry in _ENTRIES)}


class SizePriors(NamedTuple):
    """In meters, and NaN for an unknown label."""

    lengths: Float[np.ndarray, " objects"]  # of the longest side
    heights: Float[np.ndarray, " objects"]
    elevations: Float[np.ndarray, " objects"]  # of the center above the floor


def get_size_priors(labels: Sequence[str]) -> SizePriors:
    return SizePriors(*np.array([_get_size_prior(label) for label in labels]).T)


@lru_cache(maxsize=8192)
def _get_size_prior(label: str) -> tuple[float, ...]:
    label = normalize_label(label)
    return _PRIOR_BY_LABEL.get(label) or _PRIOR_BY_LABEL.get(get_canonical_label(label), (np.nan,) * 3)
