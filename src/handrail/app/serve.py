"""Serves the models on their ports until a signal says to stop."""

import asyncio
import ipaddress
import logging
import signal
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import uvloop

from handrail.app.control import LocalModelControl, check_changes_are_guarded
from handrail.app.manager import LocalModelManager, plan_manager
from handrail.app.settings_follower import SettingsFollower
from handrail.core.errors import HandrailError
from handrail.core.limits import RequestLimits
from handrail.core.manager import ModelControl, ModelManager
from handrail.core.model import Catalog, ModelKind
from handrail.protocols.kserve.headers import compile_header_pattern
from handrail.server.allocator import reuse_large_buffers
from handrail.server.application import build_application
from handrail.server.caller_views import CallerRepository
from handrail.server.connections import ClientTimeouts, ConnectionLimit, raise_open_file_limit
from handrail.server.http.connection import HttpConnection
from handrail.server.keys import Keys, warn_of_unknown_models
from handrail.server.listener import TcpListener
from handrail.server.port import Port
from handrail.server.reporter import RequestTracer
from handrail.server.tls import Tls, load_tls
from handrail.server.tracing import start_tracing
from handrail.settings.options import (
    ANY_ORIGIN,
    AccessOptions,
    ListenAddress,
    ServerOptions,
    Settings,
)
from handrail.settings.sources import SettingSources

_FLUSH_S = 1.0  # for the errors of the requests in flight to be written, once the workers have gone


@dataclass(frozen=True, slots=True)
class ServerUrls:
    """Where a running server answers. None: it does not."""

    http: str | None
    grpc: str | None
    metrics: str | None  # with its path


Announce = Callable[[Catalog, ServerUrls], None]


@dataclass(frozen=True, slots=True)
class _Ports:
    http: Port | None
    grpc: Port | None
    metrics: Port | None
    tls: Tls | None

    @property
    def addresses(self) -> list[str]:
        return [port.numeric_address for port in (self.http, self.grpc, self.metrics) if port]

    def urls(self, *, allows_metrics: bool) -> ServerUrls:
        def url_of(protocol: str, port: Port | None, path: str = "") -> str | None:
            return f"{protocol}{'s' if self.tls else ''}://{port.address}{path}" if port else None

        metrics = url_of("http", self.metrics or self.http, "/metrics") if allows_metrics else None
        return ServerUrls(url_of("http", self.http), url_of("grpc", self.grpc), metrics)


def serve(settings: Settings, *, sources: SettingSources, on_loading: Announce, on_ready: Announce) -> None:
    server = settings.server
    if not (server.http or server.grpc):
        raise HandrailError("--allow-http and --allow-grpc are both false, so no request could arrive.")
    if settings.ray is None:
        check_changes_are_guarded(settings)
    keys = Keys(server.access)  # before any process starts, as it takes secrets out of the environment
    tls = load_tls(server.access.tls) if server.access.tls else None
    bind_grpc = partial(_bind, server.grpc, "--grpc-address", "--grpc-port")
    ports = _Ports(
        _bind(server.http, "--host", "--port"),
        None if server.grpc_is_optional else bind_grpc(),
        _bind(server.metrics, "--metrics-address", "--metrics-port"),
        tls,
    )
    manager = _plan(settings)
    if server.grpc_is_optional and (not ports.http or _serves_triton(manager)):
        ports = replace(ports, grpc=bind_grpc())
    warn_if_exposed(ports.addresses, server.access)
    warn_of_unknown_models(keys, manager.catalog, manager.repository)
    tracer = start_tracing()
    control, take_changes = None, None
    if isinstance(manager, LocalModelManager):
        control = LocalModelControl(manager, sources)
        is_followed = settings.model.code.reload and sources.file.name
        follower = SettingsFollower(manager, control, keys) if is_followed else None
        take_changes = partial(_take_changes, manager, follower)
    listeners = _build_listeners(ports, manager, control, keys, server, settings.limits, tracer)
    urls = ports.urls(allows_metrics=server.allows_metrics)
    announce_loading, announce_ready = (partial(one, manager.catalog, urls) for one in (on_loading, on_ready))
    reuse_large_buffers()
    try:
        uvloop.run(_serve(manager, listeners, server.drain_s, announce_loading, announce_ready, take_changes))
    finally:
        if tracer:
            tracer.close()


def warn_if_exposed(addresses: list[str], access: AccessOptions) -> None:
    """Each address is a numeric HOST:PORT."""
    if access.key_count:
        return
    logger = logging.getLogger("handrail")
    hosts = {address: ipaddress.ip_address(address.rpartition(":")[0].strip("[]")) for address in addresses}
    if exposed := [address for address, host in hosts.items() if not host.is_loopback]:
        logger.warning("Anyone who can reach %s can use this server; set --api-key.", " or ".join(exposed))
    if ANY_ORIGIN in access.cors_origins:
        logger.warning("With --cors-origin '*', any web page can use this server; set --api-key.")


def _plan(settings: Settings) -> ModelManager:
    if settings.ray is None:
        return plan_manager(settings)

    from handrail.app.cluster import plan_cluster_manager

    return plan_cluster_manager(settings)


def _bind(address: ListenAddress | None, host_flag: str, number_flag: str) -> Port | None:
    if address is None:
        return None
    port = Port(address.host, address.port, host_flag=host_flag, number_flag=number_flag)
    port.bind()
    return port


def _serves_triton(manager: ModelManager) -> bool:
    return any(model.info.kind is ModelKind.TRITON for model in manager.catalog)


def _build_listeners(
    ports: _Ports,
    manager: ModelManager,
    control: ModelControl | None,
    keys: Keys,
    options: ServerOptions,
    limits: RequestLimits,
    tracer: RequestTracer | None,
) -> list[TcpListener]:
    application = build_application(
        manager.catalog,
        manager.repository,
        control=control if options.allows_model_changes else None,
        limits=limits,
        header_pattern=options.http_header_pattern,
        allows_metrics=options.allows_metrics,
        allows_shared_memory=options.allows_shared_memory,
        access=options.access,
        keys=keys,
        logs_requests=options.logs_requests,
        tracer=tracer,
    )
    limit, context = ConnectionLimit(raise_open_file_limit()), ports.tls.context if ports.tls else None
    listeners = []
    for port, service in ((ports.http, application.everything), (ports.metrics, application.metrics_only)):
        if port:
            connect = partial(HttpConnection, service, application.capacity.answers, ClientTimeouts())
            listeners.append(TcpListener(port, connect, limit, context))
    if ports.grpc:  # most servers never need these modules, or their libraries
        from handrail.protocols.grpc.service import InferenceService
        from handrail.server.grpc_connection import GrpcConnection
        from handrail.server.grpc_gate import GrpcGate

        pattern = compile_header_pattern(options.grpc_header_pattern)
        methods = InferenceService(
            CallerRepository(manager.repository), pattern, application.regions
        ).methods()
        gate = GrpcGate(methods, keys, application.reporter)
        connect_grpc = partial(
            GrpcConnection, gate.answer, application.capacity, limits.max_body_bytes, ClientTimeouts()
        )
        context = ports.tls.http2_context if ports.tls else None
        listeners.append(TcpListener(ports.grpc, connect_grpc, limit, context))
    return listeners


async def _take_changes(manager: LocalModelManager, follower: SettingsFollower | None) -> None:
    """Until it is cancelled. A load is then pointless, and its client's request would hold up the exit."""
    try:
        await (follower.run() if follower else asyncio.Event().wait())
    finally:
        manager.changer.queue.close()


async def _serve(
    manager: ModelManager,
    listeners: list[TcpListener],
    drain_s: float,
    on_loading: Callable[[], None],
    on_ready: Callable[[], None],
    take_changes: Callable[[], Coroutine[Any, Any, None]] | None,
) -> None:
    def each(action: Callable[[TcpListener], None]) -> None:
        for listener in listeners:
            action(listener)

    each(TcpListener.open)
    serving = asyncio.gather(*map(TcpListener.serve, listeners))
    loading = asyncio.create_task(manager.start())
    changing = asyncio.create_task(take_changes()) if take_changes else None
    signalled = asyncio.Event()
    loop = asyncio.get_running_loop()

    def on_signal() -> None:
        if signalled.is_set():
            manager.kill()
            loop.call_later(_FLUSH_S, each, TcpListener.abort)
        signalled.set()
        loading.cancel()
        if changing:
            changing.cancel()

    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *([] if is_under_nohup else [signal.SIGHUP])):
        loop.add_signal_handler(number, on_signal)
    try:
        on_loading()
        await asyncio.wait([loading])
        if not loading.cancelled():
            loading.result()
            on_ready()
            await signalled.wait()
            each(TcpListener.drain)
            await asyncio.wait([serving], timeout=drain_s)
    finally:
        each(TcpListener.drain)
        await manager.stop()
        await asyncio.wait([serving], timeout=_FLUSH_S)
        each(TcpListener.abort)
        await serving
