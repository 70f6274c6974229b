"""Captions that state only what the boxes record. A linear scorer selects each part among true alternatives."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import FiniteFloat, TypeAdapter

from gevlm.data.scene import Scene
from gevlm.models.interpreter_files import CAPTION_WEIGHTS_FILE
from gevlm.programs.caption_phrases import Candidates, Phrase, is_countable, is_plural, list_candidates
from gevlm.synthetic.description_templates import add_indefinite_article

type CaptionWeights = Mapping[str, float]  # by feature name; a missing weight is 0

DEFAULT_WEIGHTS: CaptionWeights = {
    **{"no adjective": 0.5, "named color": 2, "plausible color": -1, "gray": -1},
    **{f"white|value {level}": 2 for level in (5, 6, 7, 8)},
    **{f"brown|redness {level}": 2 for level in (2, 3, 4)},
    **{"gap": -2, "distance": -2, "landmark size": 1, "landmark count": -1, "landmark score": 4},
    **{"on": 3, "on top of": 3.5, "under": 1.5, "above": 1.5, "at": 1, "next to": 0.5, "near": -0.5, "behind": -2},
    **{"beside": 2, "beside|wall 0": 1, "beside|wall 1": 1, "in front of": 0.5},
    **{"in the corner of the room": 0.5, "on the wall": -2, "in the center of the room": -2},
    **{"against the wall": -4, "on the floor": -5},
    **{"repeated noun|1 words": 1, "repeated noun|2 words": 1},
}


def read_caption_weights(directory: Path) -> CaptionWeights:
    """Return the weights in an interpreter's `directory`, or `DEFAULT_WEIGHTS` if it has none."""
    path = directory / CAPTION_WEIGHTS_FILE
    return TypeAdapter(dict[str, FiniteFloat]).validate_json(path.read_bytes()) if path.exists() else DEFAULT_WEIGHTS


def compose_captions(
    scene: Scene, object_indices: Sequence[int], weights: CaptionWeights = DEFAULT_WEIGHTS
) -> list[str]:
    """Give each object's color or size, label, location and room, as far as `scene` has them."""
    captions = []
    for candidates in list_candidates(scene, object_indices):
        caption = render_caption(candidates.label, *select_phrases(candidates, weights))
        pronoun = "they are" if is_plural(candidates.label) else "it is"
        captions.append(f"{caption} {pronoun} in the {candidates.room}." if candidates.room else caption)
    return captions


def select_phrases(candidates: Candidates, weights: CaptionWeights) -> list[str]:
    """Return the text of the highest-scored phrase of each slot."""
    return [select_phrase(phrases, weights) for phrases in candidates.slots]


def select_phrase(phrases: Sequence[Phrase], weights: CaptionWeights) -> str:
    scores = [sum(weights.get(name, 0) * value for name, value in phrase.features.items()) for phrase in phrases]
    return phrases[scores.index(max(scores))].text if phrases else ""


def render_caption(label: str, location: str, adjective: str, subject: str) -> str:
    noun_phrase = f"{adjective} {label}".lstrip()
    noun_phrase = add_indefinite_article(noun_phrase) if is_countable(label) else noun_phrase
    opening = f"{'these are' if is_plural(label) else 'this is'} {noun_phrase}."
    return f"{opening} {subject} {location}." if location else opening
