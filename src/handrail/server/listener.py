"""What answers on a port, and the kind that speaks HTTP."""

import asyncio
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp

from handrail.server.port import Port

# Longer than load balancers and connection pools keep theirs, which is up to ten minutes. If the server
# closes first, a request that is already on its way is lost.
_KEEP_ALIVE_S = 650


class Listener(Protocol):
    async def open(self) -> None:
        """Take connections from now on."""

    async def serve(self) -> None:
        """Answer requests until `drain` is called and those in flight have ended."""

    def drain(self) -> None:
        """Take no more requests."""

    def abort(self) -> None:
        """Cut the connections that are still open."""


class ListenerGroup:
    """Several listeners as one. They open in the order given."""

    def __init__(self, members: Sequence[Listener]) -> None:
        self._members = members

    async def open(self) -> None:
        for member in self._members:
            await member.open()

    async def serve(self) -> None:
        await asyncio.gather(*(member.serve() for member in self._members))

    def drain(self) -> None:
        for member in self._members:
            member.drain()

    def abort(self) -> None:
        for member in self._members:
            member.abort()


class HttpListener:
    def __init__(self, port: Port, application: ASGIApp, tls: ssl.SSLContext | None = None) -> None:
        self._port = port
        config = uvicorn.Config(
            application,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        config.load()
        config.ssl = tls
        self._server = _Server(config)

    async def open(self) -> None:
        self._port.listen()

    async def serve(self) -> None:
        await self._server.serve([self._port.socket])

    def drain(self) -> None:
        self._server.should_exit = True

    def abort(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again after draining, before the workers have been stopped."""
        yield
