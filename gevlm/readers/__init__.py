"""Parsers that convert external file formats to the types of `gevlm.data`."""
