"""A parser of the subset of USD's text format that RoomPlan writes.

OpenUSD is not used, because it reads archives only from disk and follows references to paths outside them.
"""

import re
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float

_MAX_DEPTH = 64
_DEFAULT_OPERATIONS = ("xformOp:translate", "xformOp:transform", "xformOp:scale")  # without an xformOpOrder
_TOKEN = re.compile(
    r"""
    \#.*
    | \b(?:def|over)\s++(?:(?P<type>\w++)\s++)?"(?P<name>[^"\n]*+)"
    | (?<![\w:])(?P<key>[\w:]++)\s*+=\s*+
      (?P<value>"[^"\n]*+" | @[^@\n]*+@ | \[[^][]*+\] | \((?:[^()]++|\([^()]*+\))*+\) | [\w.+-]++)
    | "[^"\n]*+"
    | (?P<bracket>[(){}])
    """,
    re.VERBOSE,
)


@dataclass(kw_only=True)
class Prim:
    """A prim, or a layer, whose children are its root prims."""

    type: str = ""
    name: str = ""
    fields: dict[str, str] = field(default_factory=dict)  # the unparsed metadata, `customData` and attributes
    children: list[Prim] = field(default_factory=list)

    def get_text(self, key: str, default: str = "") -> str:
        return self.fields.get(key, default).strip('"')

    def get_numbers(self, key: str) -> Float[np.ndarray, " numbers"]:
        """Return the flattened value of `key`. Raises `KeyError` or `ValueError` if it is missing or not finite."""
        return np.asarray_chkfinite(re.findall(r"[^][(),\s]+", self.fields[key]), dtype=float)

    def list_references(self) -> list[str]:
        return re.findall(r"@([^@]*)@", self.fields.get("references", ""))

    def compute_transform(self) -> Float[np.ndarray, "4 4"]:
        """Return the parent-from-local matrix, for row vectors."""
        matrix, operations = np.eye(4), [name for name in _DEFAULT_OPERATIONS if name in self.fields]
        if "xformOpOrder" in self.fields:
            operations = re.findall(r'"([^"]*)"', self.fields["xformOpOrder"])
        for operation in operations:
            matrix = self._compute_operation_matrix(operation) @ matrix
        return matrix

    def _compute_operation_matrix(self, operation: str) -> Float[np.ndarray, "4 4"]:
        matrix = np.eye(4)
        match operation.split(":")[:2]:
            case ["xformOp", "transform"]:
                matrix = self.get_numbers(operation).reshape(4, 4)
            case ["xformOp", "scale"]:
                matrix[:3, :3] *= self.get_numbers(operation).reshape(3)
            case ["xformOp", "translate"]:
                matrix[3, :3] = self.get_numbers(operation).reshape(3)
            case _:
                raise ValueError(f"{operation!r:.40} is not supported")
        return matrix


def parse_layer(text: str) -> Prim:
    """Parse a `.usda` file. Raises `ValueError` if its brackets are unbalanced."""
    layer = owner = Prim()  # `owner` receives the next field
    open_brackets: list[tuple[str, Prim]] = []  # the closing bracket, and the prim that it returns to
    parent = layer
    for token in _TOKEN.finditer(text):
        if token["name"] is not None:
            owner = Prim(type=token["type"] or "", name=token["name"])
            parent.children.append(owner)
        elif token["key"]:
            owner.fields.setdefault(token["key"], token["value"])
        elif token["bracket"] in ("(", "{"):
            open_brackets.append((")" if token["bracket"] == "(" else "}", parent))
            parent = owner
            if len(open_brackets) > _MAX_DEPTH:
                raise ValueError(f"brackets are nested more than {_MAX_DEPTH} deep")
        elif token["bracket"]:
            if not open_brackets or open_brackets[-1][0] != token["bracket"]:
                raise ValueError("a bracket is unbalanced")
            _, parent = open_brackets.pop()
            owner = parent if token["bracket"] == "}" else owner  # a prim's body follows its metadata
    if open_brackets:
        raise ValueError("a bracket is not closed")
    return layer
