"""Serving on Ray. Ray is imported only here, and only once the models are known to be sound."""

import logging
import re
import secrets
import socket

from handrail.app.deployments import plan_layout
from handrail.app.extras import require_ray
from handrail.cluster.connection import connect
from handrail.core.errors import HandrailError
from handrail.core.manager import ModelManager
from handrail.logs.progress import step
from handrail.settings.options import LOCAL, ServerOptions, Settings


def plan_cluster_manager(settings: Settings) -> ModelManager:
    """Find and download the models, and join the cluster. Nothing is deployed."""
    assert settings.ray
    require_ray()
    layout = plan_layout(settings)
    with step("Starting Ray" if settings.ray == LOCAL else "Joining the Ray cluster"):
        variables = connect(settings.ray)

    from handrail.cluster.manager import ClusterModelManager, find_shortage

    if shortage := find_shortage(layout):
        if settings.ray == LOCAL:
            raise HandrailError(shortage)
        logging.getLogger("handrail").warning("%s They will wait for more nodes.", shortage)
    return ClusterModelManager(layout, _prefix(settings.server), variables)


def _prefix(server: ServerOptions) -> str:
    """This process holds its port, so no other living command has the same. Its successor will."""
    address = server.http or server.grpc
    assert address
    words = f"handrail {socket.gethostname()} {address.host} {address.port or secrets.token_hex(4)} "
    return re.sub("[^A-Za-z0-9.]+", "-", words)


def build_serve_application(settings: Settings) -> object:
    if settings.server.allows_shared_memory:
        raise HandrailError("--allow-client-shm cannot be used behind Ray Serve's proxy; use handrail serve.")
    layout = plan_layout(settings)

    from handrail.cluster.ingress import bind_application

    return bind_application(layout, settings.server, settings.limits)
