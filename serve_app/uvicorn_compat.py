"""A timeout for connections that never complete their request headers, which uvicorn lacks.

It depends on the internals of uvicorn's protocol classes.
"""

import asyncio
from typing import Any

from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from serve_app.limits import SOCKET_TIMEOUT_SECONDS


class HeaderTimeoutProtocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
    _header_timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._header_timer = self.loop.call_later(SOCKET_TIMEOUT_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        """Restart the header timer. uvicorn's keep-alive timer is insufficient: any received byte cancels it."""
        self._header_timer.cancel()
        self._header_timer = self.loop.call_later(self.timeout_keep_alive + SOCKET_TIMEOUT_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, error: Exception | None) -> None:
        self._header_timer.cancel()
        super().connection_lost(error)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


def install_header_timeout() -> None:
    """Use `HeaderTimeoutProtocol` in servers that this process starts later. Serve has no option for the protocol."""
    HTTP_PROTOCOLS["auto"] = f"{__name__}:{HeaderTimeoutProtocol.__name__}"
