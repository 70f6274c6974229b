"""A Ray Train backend that initializes torch's process group, listening only on the node's IP address.

Torch's default rendezvous server has no authentication, and listens on every interface regardless of its host.
"""

import ipaddress
import os
import socket
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, get_device

_server_store: dist.TCPStore | None = None  # keeps the rendezvous server alive in rank 0's process


@dataclass
class RendezvousConfig(TorchConfig):
    """`backend` is required. If all ranks share `rendezvous_file_path`, a FileStore replaces the TCP server."""

    rendezvous_file_path: str | None = None

    @property
    def backend_cls(self) -> type:
        return _RendezvousBackend


class _RendezvousBackend(Backend):
    share_cuda_visible_devices = True  # NCCL requires access to a node's other GPUs for peer-to-peer transfers

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        address = None if backend_config.rendezvous_file_path else worker_group.execute_single(0, _start_store_server)
        worker_group.execute(_join_process_group, backend_config, address)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        """Do nothing: the workers exit next, and destroying a process group with a failed peer can hang."""


def get_distributed_environment(context: Any, device: torch.device, node_ip: str) -> dict[str, str]:
    """Return the variables that DeepSpeed, Gloo and NCCL read, for a worker with the Ray Train `context`."""
    # DeepSpeed uses LOCAL_RANK as the GPU's index. Ray's local rank differs from that index with over 10 GPUs on a
    # node, or with two nodes on a host.
    local_rank = device.index if device.type == "cuda" else context.get_local_rank()
    ranks = {"RANK": context.get_world_rank(), "WORLD_SIZE": context.get_world_size(), "LOCAL_RANK": local_rank}
    environment = {name: str(value) for name, value in ranks.items()}
    if ipaddress.ip_address(node_ip).is_loopback:
        interface = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    return environment


def _start_store_server() -> tuple[str, int]:
    """Start the rendezvous server, and return its host and port."""
    global _server_store
    host = ray.util.get_node_ip_address()
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    _server_store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
    return host, port


def _join_process_group(config: RendezvousConfig, address: tuple[str, int] | None) -> None:
    context, timeout = ray.train.get_context(), timedelta(seconds=config.timeout_s)
    device = get_device() if config.backend == "nccl" else torch.device("cpu")
    os.environ.update(get_distributed_environment(context, device, ray.util.get_node_ip_address()))
    rank, world_size = context.get_world_rank(), context.get_world_size()
    store = (
        dist.TCPStore(*address, timeout=timeout)
        if address
        else dist.FileStore(str(config.rendezvous_file_path), world_size)
    )
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
