"""Conversion of tagged phrases to numbers: "third", "a dozen", "a meter and a half"."""

import re
from fractions import Fraction

from scipy import constants
from text_to_num import alpha2digit

_METERS_BY_UNIT = {
    "mm": constants.milli,
    "millimeter": constants.milli,
    "cm": constants.centi,
    "centimeter": constants.centi,
    "m": 1.0,
    "meter": 1.0,
    '"': constants.inch,
    "in": constants.inch,
    "inch": constants.inch,
    "inche": constants.inch,
    "'": constants.foot,
    "ft": constants.foot,
    "foot": constants.foot,
    "feet": constants.foot,
    "yd": constants.yard,
    "yard": constants.yard,
}
_FRACTION_BY_WORD = {"half": 0.5, "quarter": 0.25}
_NUMBER_BY_WORD = {"couple": 2, "pair": 2, "both": 2, "dozen": 12}
_SECOND_RANK_WORDS = frozenset({"next", "following", "runner"})
_TOKEN_PATTERN = re.compile(r"\d{1,9}/[1-9]\d{0,8}|\d{0,9}\.?\d{1,9}|[^\W\d]+|['\"]", re.ASCII)


def parse_integer(phrase: str) -> int | None:
    """Return the cardinal or ordinal number in `phrase`. One that counts from the end ("second last") is negative."""
    tokens = _tokenize(phrase)
    numbers = [int(token) if token.isdecimal() else _NUMBER_BY_WORD.get(token) for token in tokens]
    number = next(filter(None, numbers), None)
    if "last" in tokens:
        return -(number or (2 if "next" in tokens else 1))
    return number or (2 if _SECOND_RANK_WORDS.intersection(tokens) else None)


def parse_length(phrase: str) -> float | None:
    """Return the length in meters, or None if `phrase` has no known unit."""
    meters, unit, amount = 0.0, None, None
    is_addend = False  # distinguishes "two and a half meters" from "three quarters of a meter"
    for token in _tokenize(phrase):
        word = token.removesuffix("s").replace("metre", "meter")
        if word in _METERS_BY_UNIT:
            unit = _METERS_BY_UNIT[word]
            meters, amount, is_addend = meters + (1 if amount is None else amount) * unit, None, False
        elif word in _FRACTION_BY_WORD or "/" in word:
            fraction = _FRACTION_BY_WORD.get(word) or float(Fraction(word))
            amount = (amount or 0) + fraction if is_addend or "/" in word else (amount or 1) * fraction
        elif word in _NUMBER_BY_WORD or word[-1:].isdecimal():
            amount = _NUMBER_BY_WORD.get(word) or float(word)
        is_addend |= word == "and"
    if unit is None or amount is None:
        return unit and meters
    if amount < 1:  # "a meter and a half"
        return meters + amount * unit
    return meters + amount * (constants.inch if unit == constants.foot else constants.centi)  # "six foot two"


def _tokenize(phrase: str) -> list[str]:
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", phrase.lower()).replace(",", ".")  # "1,200 mm", but "1,5 m"
    return _TOKEN_PATTERN.findall(alpha2digit(text.replace("-", " "), "en", threshold=0))
