"""Serve gives each replica a gRPC port on every interface, and has no setting for that."""

from typing import Any

import ray
from ray.serve._private import replica


def keep_to_loopback() -> None:
    """On a node that is itself on loopback. For a deployment's constructor, which runs before Serve binds."""
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    if host not in ("127.0.0.1", "::1"):
        return
    module: Any = replica
    add_port = module.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    module.add_port_to_grpc_server = lambda server, _: add_port(server, address)
