"""Every use of a private Ray or Serve API in the server. tests/serving/test_ray_compat.py pins each symbol."""

from dataclasses import asdict
from typing import Any

import ray
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.serve.request_router import PendingRequest

from serve_app.network import Address, is_loopback


def bind_direct_ingress(address: Address) -> None:
    """Make this replica's HTTP server listen on `address`. Call it from the deployment's constructor.

    With direct ingress, Serve allocates the port itself, and a replacement replica cannot reuse that port immediately.
    """
    from ray.serve._private import replica

    start_server = replica.start_asgi_http_server

    async def start_server_at_address(app: Any, http_options: Any, **options: Any) -> Any:
        options["enable_so_reuseport"] = True
        return await start_server(app, http_options.model_copy(update=asdict(address)), **options)

    replica.start_asgi_http_server = start_server_at_address


def restrict_grpc_to_loopback() -> None:
    """On a loopback node, bind this replica's gRPC server to loopback. Serve binds it to every interface."""
    from ray.serve._private import replica

    if is_loopback(node_ip := ray.util.get_node_ip_address()):
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{node_ip}:0")


def enable_routing_backoff(request: PendingRequest) -> None:
    """Make Serve sleep between routing attempts for `request`. By default it busy-waits if all replicas are full."""
    request.routing_context.should_backoff = True


def get_session_id(request: PendingRequest) -> str:
    """Return the `session_id` option of the handle that sent `request`."""
    return request.metadata.session_id


def get_ray_auth_headers() -> dict[str, str]:
    """Return the HTTP headers that carry the cluster's token, or no headers if authentication is disabled."""
    return get_auth_headers_if_auth_enabled({})
