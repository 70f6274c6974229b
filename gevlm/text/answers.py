"""Normalization of the answers to questions."""

import re

NUMBER_WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)
COLOR_PATTERN = re.compile(
    r"\b((?:light |dark )?(?:black|white|brown|gr[ae]y|blue|red|green|tan|beige|yellow|orange|silver|purple))\b"
)
# The word substitutions of the GeVLM authors' scorer.
_WORD_SUBSTITUTIONS = (
    {"letf": "left", "let": "left", "tehre": "there", "rigth": "right", "rght": "right", "behine": "behind"}
    | {"tv": "TV", "chai": "chair", "wasing": "washing", "waslked": "walked", "oclock": "o'clock"}
    | {str(number): word for number, word in enumerate(NUMBER_WORDS)}
    | {"23": "twenty-three", "none": "zero"}
)


def normalize_answer(text: str) -> str:
    """Normalize a prediction or a reference as the GeVLM authors' scorer does."""
    text = re.sub(r"[^a-z0-9,'\s:-]", "", re.sub(" +", " ", text.lower().strip(" ")))
    text = re.sub(r"\bo' +clock\b", "o'clock", text)
    text = re.sub(r"\w+", lambda match: _WORD_SUBSTITUTIONS.get(match[0], match[0]), text)
    text = re.sub(r"\b([a-zA-Z]+)[0-9]\b", r"\1", text)
    for article in ("a", "an", "the"):
        text = re.sub(rf"\b{article} ([a-zA-Z]+)", r"\1", text)
    return re.sub(r"\bbackwards\b", "backward", text)


def remove_color_words(answer: str) -> str:
    """Return `answer` without its colors, which is empty if it has nothing else."""
    return " ".join(re.sub(rf"{COLOR_PATTERN.pattern}(?: (?:and|colou?r(?:ed)?)\b)?", "", answer).split())
