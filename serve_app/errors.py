"""HTTP error responses, whose body is an `ErrorResponse`."""

import json
from dataclasses import asdict
from typing import Any, Self

from starlette.responses import Response

from gevlm.errors import GevlmError, InputError, Message, Option, escape_unprintable
from serve_app.limits import RETRY_AFTER_SECONDS

OVERLOADED_MESSAGE = "the server is overloaded; retry later"
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
}


class HttpError(Exception):
    """An error response. `field` is the request field that has the invalid value."""

    def __init__(self, status: int, message: Message, field: str | None = None) -> None:
        super().__init__(status, message, field)
        self.status, self._parts, self._field = status, _list_parts(message), field

    @classmethod
    def from_input_error(cls, error: InputError) -> Self:
        hint_parts = ["; ", *_list_parts(error.hint)] if error.hint else []
        return cls(422, _list_parts(error.message) + hint_parts, error.field)

    @property
    def message(self) -> str:
        """The text of the error. Its field prefix is unquoted, like that of a schema validation error."""
        text = GevlmError(self._parts).format_message(format_http_option)
        return f"{self._field}: {text}" if self._field else text

    def to_response(self) -> Response:
        body: dict[str, Any] = {"error": self.message}
        parts = [Option(self._field), ": ", *self._parts] if self._field else self._parts
        if any(isinstance(part, Option) for part in parts):
            body["parts"] = [asdict(part) if isinstance(part, Option) else escape_unprintable(part) for part in parts]
        headers = _HEADERS_BY_STATUS.get(self.status)
        return Response(json.dumps(body, default=str), self.status, headers, "application/json")


def format_http_option(option: Option) -> str:
    """Format `option` as a field of a JSON body: `units` in backticks, or "units": "mm"."""
    if option.value is None:
        return f"`{option.name}`"
    return f'"{option.name}": {json.dumps(option.value, default=str)}'


def _list_parts(message: Message) -> list[str | Option]:
    return [message] if isinstance(message, str) else list(message)
