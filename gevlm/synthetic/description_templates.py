"""Templates of descriptions. {0} and {1} are landmark phrases, and {noun} is the target's noun."""

import colorsys
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gevlm.text.answers import NUMBER_WORDS


@dataclass(frozen=True, kw_only=True)
class RelationTemplates:
    """The phrasings of one relation. A repeated template is sampled more often."""

    clauses: tuple[str, ...]  # follow the noun or "it is"
    adjectives: tuple[str, ...]
    sentences: tuple[str, ...]


def _parse_templates(clauses: str, adjectives: str = "", sentences: str = "") -> RelationTemplates:
    """Split each argument at `|`."""

    def split_templates(text: str) -> tuple[str, ...]:
        return tuple(filter(None, text.split("|")))

    return RelationTemplates(
        clauses=split_templates(clauses), adjectives=split_templates(adjectives), sentences=split_templates(sentences)
    )


def _make_side_templates(side: str, opposite_side: str) -> dict[str, RelationTemplates]:
    """Return the relations of one side, with `side` substituted for SIDE and `opposite_side` for OTHER."""

    def parse_side_templates(*texts: str) -> RelationTemplates:
        return _parse_templates(*(text.replace("SIDE", side).replace("OTHER", opposite_side) for text in texts))

    ordinals = {
        f"{word} from {side}": parse_side_templates(
            f"{word} from the SIDE|the {word} one from the SIDE|{digits} from the SIDE|{word} on the SIDE"
            f"|{word} from SIDE to OTHER|the {word} one counting from the SIDE end",
            "",
            f"it is the {word} {{noun}} from the SIDE|counting from the SIDE, it comes {word}",
        )
        for word, digits in (("second", "2nd"), ("third", "3rd"), ("fourth", "4th"))
    }
    return ordinals | {
        f"{side} of": parse_side_templates(
            "to the SIDE of {0}|to the SIDE of {0}|SIDE of {0}|on the SIDE of {0}|on the SIDE side of {0}"
            "|just SIDE of {0}|directly to the SIDE of {0}|at the SIDE of {0}|on the SIDE hand side of {0}",
            "",
            "there is {0} to its OTHER|{0} is to the OTHER of it|to its OTHER is {0}|it has {0} on its OTHER"
            "|to the OTHER of the {noun} is {0}|{0} is on its OTHER side|there is {0} to the OTHER of it",
        ),
        f"{side} side": parse_side_templates(
            "on the SIDE side of {0}|at the SIDE end of {0}|towards the SIDE of {0}|on the SIDE end of {0}"
        ),
        f"on my {side}": parse_side_templates(
            "on my SIDE|on my SIDE|to my SIDE|SIDE of me|to the SIDE of me|on your SIDE|to your SIDE"
        ),
        f"{side}most": parse_side_templates(
            "on the SIDE|on the SIDE|on the SIDE|on the far SIDE|to the SIDE|furthest to the SIDE"
            "|farthest SIDE|on the SIDE side|on the SIDE hand side|all the way to the SIDE|first from the SIDE",
            "SIDE|SIDEmost|SIDE most|far SIDE|SIDE-hand",
            "it is the SIDEmost one|it is the first {noun} from the SIDE|it is the one on the SIDE"
            "|it is the last {noun} on the SIDE",
        ),
    }


RELATION_TEMPLATES: dict[str, RelationTemplates] = {
    "next to": _parse_templates(
        "next to {0}|next to {0}|beside {0}|by {0}|adjacent to {0}|right next to {0}|alongside {0}"
        "|directly beside {0}|up against {0}|to the side of {0}",
        "",
        "there is {0} next to it|{0} is beside it|it has {0} beside it|next to it is {0}",
    ),
    "near": _parse_templates(
        "near {0}|near {0}|close to {0}|by {0}|not far from {0}|near to {0}",
        "",
        "there is {0} nearby|{0} is close to it|there is {0} near it",
    ),
    "at": _parse_templates(
        "at {0}|at {0}|pulled up to {0}|facing {0}|in front of {0}|pushed up to {0}",
        "",
        "it faces {0}|it belongs to {0}|there is {0} in front of it",
    ),
    "around": _parse_templates("around {0}|at {0}|surrounding {0}|arranged around {0}"),
    "on": _parse_templates(
        "on {0}|on {0}|on top of {0}|atop {0}|resting on {0}|lying on {0}|supported by {0}",
        "",
        "{0} is holding it|it rests on {0}",
    ),
    "holding": _parse_templates(
        "holding {0}|supporting {0}|under {0}|beneath {0}",
        "",
        "it has {0} on it|there is {0} on top of it|{0} sits on it|it has {0} on top|on it is {0}",
    ),
    "above": _parse_templates(
        "above {0}|above {0}|over {0}|directly above {0}|up above {0}|just above {0}",
        "",
        "there is {0} below it|{0} is underneath it|under it is {0}|it has {0} beneath it",
    ),
    "under": _parse_templates(
        "under {0}|under {0}|below {0}|beneath {0}|underneath {0}|directly below {0}",
        "",
        "there is {0} above it|{0} is over it|above it is {0}|it has {0} above it",
    ),
    "closest": _parse_templates(
        "closest to {0}|closest to {0}|nearest {0}|nearest to {0}|closer to {0}|nearer to {0}",
        "",
        "it is the closest {noun} to {0}|it is the one nearest {0}",
    ),
    "farthest": _parse_templates(
        "farthest from {0}|furthest from {0}|far from {0}|further away from {0}|far away from {0}"
        "|farthest away from {0}|farther from {0}|most distant from {0}",
        "",
        "it is the farthest {noun} from {0}|it is the one furthest from {0}",
    ),
    "not near": _parse_templates(
        "not next to {0}|not near {0}|away from {0}|not by {0}|not beside {0}",
        "",
        "it does not have {0} next to it|it is not the one by {0}",
    ),
    "between": _parse_templates(
        "between {0} and {1}|between {0} and {1}|in between {0} and {1}|in the middle of {0} and {1}"
        "|flanked by {0} and {1}",
        "",
        "it has {0} on one side and {1} on the other|{0} and {1} are on either side of it",
    ),
    "in front of": _parse_templates(
        "in front of {0}|in front of {0}|just in front of {0}|directly in front of {0}",
        "",
        "there is {0} behind it|{0} is behind it|behind it is {0}",
    ),
    "behind": _parse_templates(
        "behind {0}|behind {0}|just behind {0}|in back of {0}|on the far side of {0}|beyond {0}",
        "",
        "there is {0} in front of it|{0} is in front of it|in front of it is {0}",
    ),
    "in corner": _parse_templates(
        "in the corner|in the corner of the room|in a corner|tucked into the corner", "corner"
    ),
    "in centre": _parse_templates("in the middle of the room|in the center of the room|at the centre of the room"),
    "against wall": _parse_templates("against the wall|by the wall|along the wall|next to the wall|up against a wall"),
    "on wall": _parse_templates("on the wall|hanging on the wall|mounted on the wall|attached to the wall"),
    "on floor": _parse_templates("on the floor|on the ground|down on the floor"),
    "alone": _parse_templates("by itself|on its own|apart from the others|all alone|away from the rest", "lone|single"),
    "middle": _parse_templates(
        "in the middle|in the center|between the others|in the middle of the row", "middle|center"
    ),
    "nearest viewer": _parse_templates(
        "in front|at the front|closest to you|nearest to me|closest to us", "front|near"
    ),
    "at back": _parse_templates("at the back|in the back|farthest from you|at the far end|furthest back", "far|rear"),
    "nearest me": _parse_templates(
        "nearest me|nearest me|nearest to me|closest to me|closest to me|closest to you|nearest you|closer to me"
        "|closest to where i am|nearest to where i am standing|closest to us",
        "nearest|closest",
        "it is the one closest to me|it is the nearest {noun} to me",
    ),
    "farthest from me": _parse_templates(
        "farthest from me|furthest from me|farthest away from me|far from me|furthest from you|furthest away"
        "|farthest from where i am|farthest from here",
        "farthest|furthest|most distant",
        "it is the one farthest from me",
    ),
    "next to me": _parse_templates(
        "next to me|beside me|near me|by me|close to me|right next to you", "", "i am next to it"
    ),
    "ahead of me": _parse_templates(
        "in front of me|in front of me|ahead of me|straight ahead|in front of you|directly ahead|before me",
        "",
        "i am facing it|i am looking at it",
    ),
    "behind me": _parse_templates(
        "behind me|behind me|behind you|at my back|directly behind me|behind us", "", "i have my back to it"
    ),
    "largest": _parse_templates("larger than the rest", "largest|biggest|bigger|larger|big|large"),
    "smallest": _parse_templates("smaller than the rest", "smallest|smaller|small|little|tiny"),
    "tallest": _parse_templates("taller than the rest", "tallest|taller|tall"),
    "shortest": _parse_templates("not as tall", "shortest|shorter|short"),
    "longest": _parse_templates("longer than the rest", "longest|longer|long|widest|wider|wide"),
    "narrowest": _parse_templates("not as wide", "narrowest|narrower|narrow|skinny"),
    "highest": _parse_templates(
        "on top|highest up|at the top|higher up|closest to the ceiling", "top|upper|highest|higher"
    ),
    "lowest": _parse_templates("on the bottom|at the bottom|lower down|closest to the floor", "bottom|lower|lowest"),
    "lightest": _parse_templates("lighter in color", "lighter|lightest|light colored|paler"),
    "darkest": _parse_templates("darker in color", "darker|darkest|dark colored|dark"),
    **_make_side_templates("left", "right"),
    **_make_side_templates("right", "left"),
}
# People also use these for the closest object, regardless of its distance.
LOOSE_CLOSEST_TEMPLATES = ("near {0}", "close to {0}", "next to {0}", "beside {0}", "by {0}")

FACING_TEMPLATES = (
    "facing {0}, ",
    "when facing {0}, ",
    "if you face {0}, ",
    "looking at {0}, ",
    "as you look towards {0}, ",
    "stand facing {0}. ",
)
_REQUEST_TEMPLATES = (
    *["the {}"] * 8,
    *("{}", "{}", "find the {}", "choose the {}", "select the {}", "pick the {}", "it is the {}"),
    *("i want the {}", "look for the {}", "where is the {}", "go to the {}", "show me the {}"),
)
_OPENING_TEMPLATES = (
    *["this is {a}"] * 4,
    *["there is {a}"] * 3,
    *("it is {a}", "{a}", "the {bare}", "the object is {a}", "this object is {a}", "you want the {bare}"),
)
_SUBJECT_TEMPLATES = (*["it is"] * 6, *["the {noun} is"] * 3, "it's", "this {noun} is", "it sits", "placed")
_VERBS = (*[""] * 8, "located ", "placed ", "sitting ", "positioned ", "situated ")


def add_indefinite_article(noun_phrase: str) -> str:
    return f"{'an' if noun_phrase[0] in 'aeiou' else 'a'} {noun_phrase}"


def join_with_and(phrases: Sequence[str]) -> str:
    """Join `phrases` as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def format_count(count: int) -> str:
    return NUMBER_WORDS[count] if count < 20 else "twenty or more"


def compose_request(noun_phrase: str, clauses: list[str], sentences: list[str], rng: random.Random) -> str:
    """Compose an Nr3D-style text, such as "find the red chair that is next to the desk"."""
    joined_clauses = rng.choice([" and ", ", ", " "]).join(clauses)
    connector = rng.choice(["", "", "", "that is ", "which is "]) if clauses else ""
    request = rng.choice(_REQUEST_TEMPLATES).format(f"{noun_phrase} {connector}{joined_clauses}".strip())
    return ". ".join([request, *sentences])


def compose_statements(
    noun_phrase: str, noun: str, clauses: list[str], sentences: list[str], rng: random.Random
) -> str:
    """Compose a ScanRefer-style text, such as "this is a red chair. it is next to the desk."."""
    clauses, selector = list(clauses), rng.random()
    if clauses and selector < 0.25:
        opening = f"{rng.choice(['the', 'the', 'this'])} {noun_phrase} is {rng.choice(_VERBS)}{clauses.pop(0)}"
    elif clauses and selector < 0.3:
        opening = f"{clauses.pop(0)} {rng.choice(['is', 'there is'])} {add_indefinite_article(noun_phrase)}"
    else:
        opening = rng.choice(_OPENING_TEMPLATES).format(a=add_indefinite_article(noun_phrase), bare=noun_phrase)
        if clauses and selector < 0.45:
            opening += f" {clauses.pop(0)}"
    if len(clauses) > 1 and rng.random() < 0.5:
        clauses = [rng.choice([" and ", ", ", ", and "]).join(clauses)]
    statements = list(sentences)
    for clause in clauses:
        subject = rng.choice(_SUBJECT_TEMPLATES).format(noun=noun)
        statements.append(f"{subject} {rng.choice(_VERBS) if subject.endswith('is') else ''}{clause}")
    rng.shuffle(statements)
    return ". ".join([opening, *statements]) + "."


def get_color_name(color: Float[np.ndarray, "3"]) -> str | None:
    """Return the basic color term for an RGB `color` in [0, 255], or None if it is NaN or between two terms.

    The brightness threshold of white is low, because scans are underexposed.
    """
    hue, saturation, value = colorsys.rgb_to_hsv(*(color / 255).tolist())
    if math.isnan(value):
        return None
    if value < 0.2 or (value < 0.28 and saturation < 0.2):
        return "black"
    if saturation < 0.16:
        return "white" if value > 0.68 else "gray" if 0.33 < value < 0.58 else None
    hue_degrees = hue * 360
    if 18 < hue_degrees < 48:
        return "brown" if saturation > 0.35 and value < 0.62 else "tan" if 0.25 < saturation < 0.5 else None
    if saturation > 0.25 and 80 < hue_degrees < 250:
        return "green" if hue_degrees < 165 else "blue" if hue_degrees > 195 else None
    if saturation > 0.5:
        return "red" if hue_degrees < 14 or hue_degrees > 340 else "yellow" if 48 <= hue_degrees < 65 else None
    return None
