import socket
import threading

import uvicorn
from starlette.responses import PlainTextResponse

from serve_app import uvicorn_compat
from tests.support.helpers import wait_until


def test_connection_with_incomplete_headers_is_closed_after_a_response(monkeypatch):
    monkeypatch.setattr(uvicorn_compat, "SOCKET_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setitem(uvicorn_compat.HTTP_PROTOCOLS, "auto", None)  # restored after the test
    uvicorn_compat.install_header_timeout()
    server = uvicorn.Server(uvicorn.Config(PlainTextResponse("ok"), lifespan="off", timeout_keep_alive=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, thread = listener.getsockname(), threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            with socket.create_connection(address, timeout=30) as connection:
                connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                response = b""
                while not response.endswith(b"ok"):
                    chunk = connection.recv(4096)
                    assert chunk
                    response += chunk
                connection.sendall(b"GET /")
                assert connection.recv(4096) == b""
        finally:
            server.should_exit = True
            thread.join()
