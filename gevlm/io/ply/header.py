"""The header of a PLY file: its encoding, and the layout of each element."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

MAX_HEADER_BYTES = 1 << 16
BYTE_ORDER_BY_ENCODING: dict[str, Literal["=", "<", ">"]] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}
TYPE_NAME_BY_CODE = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
# Writers also use sized names, such as float32.
_CODE_BY_TYPE_NAME = {
    alias: code for code, name in TYPE_NAME_BY_CODE.items() for alias in (name, code, np.dtype(code).name)
}


class PlyFormatError(ValueError):
    """The content is not valid PLY."""


class TruncatedPlyError(PlyFormatError):
    """The content ends before the values that the header declares."""


class PropertyLayout(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # None for a scalar


@dataclass(frozen=True)
class ElementLayout:
    name: str
    row_count: int
    properties: list[PropertyLayout] = field(default_factory=list)

    def describe_row(self, row_index: int, property_name: str | None = None) -> str:
        return f"element {self.name!r}, row {row_index}" + (f", property {property_name!r}" if property_name else "")


class PlyHeader(NamedTuple):
    encoding: str
    elements: list[ElementLayout]
    byte_count: int


def parse_header(content: bytes) -> PlyHeader:
    """Parse the header at the start of `content`. The first line determines the line terminator."""
    if not (first_line := re.match(rb"ply(\r\n|\r|\n)", content)):
        raise PlyFormatError("line 1: expected 'ply'")
    encoding, elements, byte_count = None, list[ElementLayout](), first_line.end()
    for line_number, line in enumerate(content[byte_count:].split(first_line[1]), 2):
        byte_count += len(line) + len(first_line[1])
        try:
            match line.decode(errors="replace").split():
                case [] | ["comment" | "obj_info", *_]:
                    pass
                case ["format", name, "1.0"] if encoding is None and name in BYTE_ORDER_BY_ENCODING:
                    encoding = name
                case _ if encoding is None:
                    raise PlyFormatError(f"expected 'format {'|'.join(BYTE_ORDER_BY_ENCODING)} 1.0'")
                case ["element", name, row_count]:
                    elements.append(_parse_element(name, row_count, elements))
                case ["property", *words] if elements:
                    elements[-1].properties.append(_parse_property(words, elements[-1], encoding))
                case ["end_header"]:
                    return PlyHeader(encoding, elements, byte_count)
                case _:
                    raise PlyFormatError("expected 'element NAME COUNT', a property of an element, or 'end_header'")
        except PlyFormatError as error:
            raise PlyFormatError(f"line {line_number}: {error}") from None
    raise TruncatedPlyError("the header has no line 'end_header'")


def _parse_element(name: str, row_count: str, previous_elements: list[ElementLayout]) -> ElementLayout:
    if not re.fullmatch(r"\+?[0-9]{1,20}", row_count):
        raise PlyFormatError(f"the count of element {name!r} must be a non-negative integer of at most 20 digits")
    if any(element.name == name for element in previous_elements):
        raise PlyFormatError(f"element {name!r} is repeated")
    return ElementLayout(name, int(row_count))


def _parse_property(words: list[str], element: ElementLayout, encoding: str) -> PropertyLayout:
    length_dtype: np.dtype | None
    match words:
        case ["list", length_type, value_type, name]:
            length_dtype = _parse_type(length_type, encoding)
            if length_dtype.kind == "f":
                raise PlyFormatError(f"the length of list {name!r} must have an integer type, not {length_type}")
        case [value_type, name]:
            length_dtype = None
        case _:
            raise PlyFormatError("expected 'property TYPE NAME' or 'property list LENGTH_TYPE TYPE NAME'")
    if any(layout.name == name for layout in element.properties):
        raise PlyFormatError(f"property {name!r} is repeated")
    return PropertyLayout(name, _parse_type(value_type, encoding), length_dtype)


def _parse_type(name: str, encoding: str) -> np.dtype:
    if name not in _CODE_BY_TYPE_NAME:
        raise PlyFormatError(f"type {name!r} is not one of {', '.join(TYPE_NAME_BY_CODE.values())}")
    return np.dtype(BYTE_ORDER_BY_ENCODING[encoding] + _CODE_BY_TYPE_NAME[name])
