"""Exceptions that are reported to the user as one line, without a traceback."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

# Control characters but tab and newline, bidirectional overrides, surrogates, and the two that XML also forbids.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Option:
    """A reference, within an error message, to a parameter that the caller can set.

    `Option("units", "mm")` is shown as `units='mm'` in Python, `--units mm` by the CLI and `"units": "mm"` over HTTP.
    """

    name: str  # the Python parameter or config field
    value: object = None  # None to show the name alone


type Message = str | Sequence[str | Option]
type OptionFormatter = Callable[[Option], str]


def format_python_option(option: Option) -> str:
    return option.name if option.value is None else f"{option.name}={option.value!r}"


class GevlmError(Exception):
    """An expected failure. It is formatted as `field: message; hint`.

    Args:
        message: The cause.
        field: The name of the parameter that has the invalid value.
        hint: How to correct it.
    """

    def __init__(self, message: Message = "", *, field: str | None = None, hint: Message | None = None) -> None:
        super().__init__(message)
        self.message, self.field, self.hint = message, field, hint

    def format_message(self, format_option: OptionFormatter) -> str:
        """Return the text for one interface, with each `Option` rendered by `format_option`."""
        parts: list[str | Option] = [Option(self.field), ": "] if self.field else []
        parts += _to_parts(self.message)
        if self.hint:
            parts += ["; ", *_to_parts(self.hint)]
        text = "".join(part if isinstance(part, str) else format_option(part) for part in parts)
        return escape_unprintable(text)  # messages quote user input

    def add_context(self, context: str) -> GevlmError:
        """Prefix the message with `context`, such as a file name, and return this error for re-raising."""
        field: list[str | Option] = [Option(self.field), ": "] if self.field else []
        self.message, self.field = [f"{context}: ", *field, *_to_parts(self.message)], None
        return self

    def __str__(self) -> str:
        return self.format_message(format_python_option)


class InputError(GevlmError):
    """A file, argument or query is invalid."""


def escape_unprintable(text: str) -> str:
    """Replace characters that would control a terminal, or break UTF-8 or XML, with their Python escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_validation_error(error: ValidationError | Mapping[str, Any]) -> str:
    """Format the first of pydantic's validation errors as `field: cause`."""
    first = error.errors()[0] if isinstance(error, ValidationError) else error
    field = ".".join(map(str, first["loc"]))
    cause = first["msg"].removeprefix("Value error, ")
    return f"{field}: {cause}" if field else cause


def _to_parts(message: Message) -> list[str | Option]:
    return [message] if isinstance(message, str) else list(message)
