"""Pin the private Ray Serve symbols that the server uses, so that a Ray upgrade that changes one fails here."""

import asyncio
import dataclasses
import inspect

import pytest
import ray
from ray.serve._private import constants, replica
from ray.serve._private.common import RequestMetadata
from ray.serve.config import HTTPOptions
from ray.serve.request_router import PendingRequest, RequestRouter

from serve_app import ray_compat
from serve_app.config import DIRECT_INGRESS_ENVIRONMENT, LOW_OVERHEAD_ENVIRONMENT
from serve_app.network import Address


def test_direct_ingress_address_replaces_the_one_that_serve_allocates(monkeypatch):
    signature = inspect.signature(replica.start_asgi_http_server)
    assert "await start_asgi_http_server(" in inspect.getsource(replica)

    async def bind_arguments(*arguments, **options):
        return signature.bind(*arguments, **options).arguments

    monkeypatch.setattr(replica, "start_asgi_http_server", bind_arguments)
    ray_compat.bind_direct_ingress(Address(host="::1", port=1234))
    call = replica.start_asgi_http_server(None, HTTPOptions(port=30000), event_loop=None, enable_so_reuseport=False)
    arguments = asyncio.run(call)
    assert (arguments["http_options"].host, arguments["http_options"].port) == ("::1", 1234)
    assert arguments["enable_so_reuseport"]


@pytest.mark.parametrize(("node_ip", "expected"), [("127.0.0.1", "127.0.0.1:0"), ("192.0.2.1", "[::]:0")])
def test_grpc_server_is_restricted_only_on_loopback_node(monkeypatch, node_ip, expected):
    assert list(inspect.signature(replica.add_port_to_grpc_server).parameters) == ["server", "address"]
    assert '= add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", lambda server, address: address)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: node_ip)
    ray_compat.restrict_grpc_to_loopback()
    assert replica.add_port_to_grpc_server(None, "[::]:0") == expected


def test_pending_request_has_session_id_and_backoff_flag():
    metadata = RequestMetadata(request_id="a", internal_request_id="b", session_id="scene key")

    async def create_request():  # it creates an asyncio future
        return PendingRequest(args=[], kwargs={}, metadata=metadata)

    request = asyncio.run(create_request())
    assert ray_compat.get_session_id(request) == "scene key"
    assert not dataclasses.asdict(request.routing_context)["should_backoff"]
    ray_compat.enable_routing_backoff(request)
    assert dataclasses.asdict(request.routing_context)["should_backoff"]
    assert "routing_context.should_backoff" in inspect.getsource(RequestRouter)


def test_auth_headers_are_empty_when_authentication_is_disabled(monkeypatch):
    from ray._private.authentication import authentication_utils

    monkeypatch.setattr(authentication_utils, "is_token_auth_enabled", lambda: False)
    assert ray_compat.get_ray_auth_headers() == {}  # test_api.py scrapes /v1/metrics with a token


def test_serve_reads_every_environment_variable_that_the_server_sets():
    names = [name for name in LOW_OVERHEAD_ENVIRONMENT | DIRECT_INGRESS_ENVIRONMENT if name.startswith("RAY_")]
    assert [name for name in names if f'"{name}"' not in inspect.getsource(constants)] == []
