"""Exact grounding: a tagger converts a text to a `Program`, which is evaluated on the boxes of a scene."""
