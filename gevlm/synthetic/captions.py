"""The wording of a caption, and of an object's location."""

from gevlm.data.evidence import Evidence
from gevlm.synthetic.description_templates import add_indefinite_article


def compose_caption(evidence: Evidence, color: str | None) -> str:
    """Describe the one focus object of `evidence`."""
    label = evidence.relations.labels[evidence.focus_indices[0]]
    noun_phrase = add_indefinite_article(f"{color} {label}" if color else label)
    return f"this is {noun_phrase}. it is {' and '.join(describe_location(evidence))}."


def describe_location(evidence: Evidence) -> list[str]:
    """Return at least one phrase such as "on the desk" for the first focus object."""
    labels = evidence.relations.labels
    phrases = [f"{neighbor.relation} the {labels[neighbor.object_index]}" for neighbor in evidence.find_neighbors()]
    return phrases or ["by itself"]
