"""A weighted context-free grammar, which is read from the model-written files in `wording/`.

Syntax:
    [name]          Starts a rule. Each following line is one template, and the header line may end with one too.
    3* text         A template with weight 3. The default weight is 1.
    (a|b|)          Equally likely alternatives, which may be empty or nested.
    <name>          An expansion of another rule.
    {0}, {noun}     Arguments of `expand_rule`.
    # text          A comment line.

A rule whose name contains SIDE is defined for left and for right, with OTHER as the opposite side. One whose name
contains ORDINAL is defined for each of `ORDINALS`.
"""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

ORDINALS = ("second", "third", "fourth")
_WORDING_DIRECTORY = Path(__file__).with_name("wording")
_HEADER_PATTERN = re.compile(r"^\[(.+?)\]", re.MULTILINE)
_WEIGHT_PATTERN = re.compile(r"(?:([\d.]+)\* )?(.*)")
_TOKEN_PATTERN = re.compile(r"<[^>]+>|[(|)]|[^<(|)]+")


@dataclass(frozen=True, slots=True)
class Choice:
    """Weighted alternatives. An item of an alternative is a literal, a `<name>` reference or a nested choice."""

    alternatives: list[list[str | Choice]]
    cumulative_weights: list[float] | None = None  # None for equal weights


def expand_rule(name: str, rng: random.Random, *arguments: str, **named_arguments: str) -> str:
    """Sample one text of the rule `name`, with single spaces and no space before punctuation."""
    return normalize_spaces(_expand_choice(load_rules()[name], rng).format(*arguments, **named_arguments))


def has_rule(name: str) -> bool:
    return name in load_rules()


def normalize_spaces(text: str) -> str:
    return " ".join(text.split()).replace(" ,", ",").replace(" .", ".")


@cache
def load_rules() -> dict[str, Choice]:
    """Parse every file in `wording/`, and return the rules by name."""
    rules: dict[str, Choice] = {}
    for path in sorted(_WORDING_DIRECTORY.glob("*.txt")):
        _, *parts = _HEADER_PATTERN.split(re.sub(r"(?m)^#.*", "", path.read_text(encoding="utf-8")))
        for header, body in zip(parts[::2], parts[1::2], strict=True):
            for name, templates in _iter_rule_variants(header, body):
                if name in rules:
                    raise ValueError(f"{path}: rule [{name}] is defined twice")
                rules[name] = _parse_rule(templates)
    return rules


def _iter_rule_variants(name: str, body: str) -> Iterator[tuple[str, str]]:
    """Yield the name and body for each value of SIDE and ORDINAL."""
    if "SIDE" in name:
        for side, other_side in (("left", "right"), ("right", "left")):
            side_body = body.replace("SIDE", side).replace("OTHER", other_side)
            yield from _iter_rule_variants(name.replace("SIDE", side), side_body)
    elif "ORDINAL" in name:
        for ordinal in ORDINALS:
            yield name.replace("ORDINAL", ordinal), body.replace("ORDINAL", ordinal)
    else:
        yield name, body


def _parse_rule(body: str) -> Choice:
    matches = [match for line in body.splitlines() if (match := _WEIGHT_PATTERN.match(line.strip())) and match[2]]
    alternatives: list[list[str | Choice]] = [
        [_parse_choice(iter(_TOKEN_PATTERN.findall(match[2])))] for match in matches
    ]
    return Choice(alternatives, list(accumulate(float(match[1] or 1) for match in matches)))


def _parse_choice(tokens: Iterator[str]) -> Choice:
    """Consume `tokens` up to the first unmatched closing parenthesis."""
    alternatives: list[list[str | Choice]] = [[]]
    for token in tokens:
        if token == ")":
            break
        if token == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(_parse_choice(tokens) if token == "(" else token)
    return Choice(alternatives)


def _expand_choice(choice: Choice, rng: random.Random) -> str:
    (items,) = rng.choices(choice.alternatives, cum_weights=choice.cumulative_weights)
    texts = []
    for item in items:
        if isinstance(item, Choice):
            texts.append(_expand_choice(item, rng))
        else:
            texts.append(_expand_choice(load_rules()[item[1:-1]], rng) if item.startswith("<") else item)
    return "".join(texts)
