"""What answers on a port, and the kind that speaks HTTP."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from starlette.types import ASGIApp

from handrail.server.http.connection import Connection, Patience
from handrail.server.http.pacing import paced
from handrail.server.port import Port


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
    def __init__(
        self,
        port: Port,
        application: ASGIApp,
        tls: ssl.SSLContext | None = None,
        patience: Patience | None = None,
    ) -> None:
        self._port = port
        self._tls = tls
        self._connections: set[Connection] = set()
        application = paced(application) if tls else application
        self._connect = partial(Connection, application, patience or Patience(), self._connections)
        self._draining = asyncio.Event()

    async def open(self) -> None:
        self._port.listen()

    async def serve(self) -> None:
        server = await asyncio.get_running_loop().create_server(
            self._connect, sock=self._port.socket, ssl=self._tls, backlog=socket.SOMAXCONN
        )
        try:
            await self._draining.wait()
        finally:
            server.close()
        while self._connections:  # more may finish their handshakes meanwhile
            for connection in (draining := list(self._connections)):
                connection.drain()
            for connection in draining:
                await connection.gone.wait()

    def drain(self) -> None:
        self._draining.set()

    def abort(self) -> None:
        for connection in list(self._connections):
            connection.abort()
