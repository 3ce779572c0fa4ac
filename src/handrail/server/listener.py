"""Accepts the connections of a port, whatever protocol they speak."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from handrail.server.connections import ConnectionLimit, Slot
from handrail.server.port import Port

# In one turn of the loop. The connections that these displace give their descriptors back only after it.
_MAX_ACCEPTS = 16
_ACCEPT_RETRY_S = 1.0
# With little in the kernel's buffer, a client that reads slowly can be told from one that has stopped.
_MAX_UNSENT_BYTES = 2**18
# Conda's Python is built against headers that lack the name. 25 is Linux's number.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


class ClientConnection(asyncio.Protocol):
    """It keeps its slot up to date, and releases it at its end."""

    def drain(self) -> None:
        """Close when the open requests have been answered."""
        raise NotImplementedError

    def abort(self) -> None:
        raise NotImplementedError


class TcpListener:
    """It accepts for itself, as asyncio's server shows nothing of a connection during its handshake."""

    def __init__(
        self,
        port: Port,
        connect: Callable[[Slot], ClientConnection],
        limit: ConnectionLimit,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._port = port
        self._connect = connect
        self._limit = limit
        self._tls = tls
        self._connections: dict[Slot, ClientConnection] = {}
        self._handshakes: dict[Slot, asyncio.Task[object]] = {}
        self._draining, self._emptied = asyncio.Event(), asyncio.Event()

    def open(self) -> None:
        self._port.listen()

    async def serve(self) -> None:
        """Answer requests until `drain` is called and those in flight have ended."""
        self._watch_port()
        try:
            await self._draining.wait()
        finally:
            asyncio.get_running_loop().remove_reader(self._port.socket.fileno())
            self._port.socket.close()
        self._end_each(lambda connection: connection.drain())
        while self._connections:
            self._emptied.clear()
            await self._emptied.wait()

    def drain(self) -> None:
        self._draining.set()

    def abort(self) -> None:
        self._end_each(lambda connection: connection.abort())

    def _end_each(self, end: Callable[[ClientConnection], None]) -> None:
        for slot, connection in list(self._connections.items()):
            if slot in self._handshakes:
                slot.shut_down(socket.SHUT_RDWR)
            else:
                end(connection)

    def _watch_port(self) -> None:
        if not self._draining.is_set():
            asyncio.get_running_loop().add_reader(self._port.socket.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(_MAX_ACCEPTS):
            try:
                sock, _ = self._port.socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:  # no descriptor or memory is left, and the port stays readable
                logging.getLogger("handrail").error("A connection cannot be accepted: %s.", error.strerror)
                (loop := asyncio.get_running_loop()).remove_reader(self._port.socket.fileno())
                loop.call_later(_ACCEPT_RETRY_S, self._watch_port)
                return
            if self._limit.make_room():
                self._admit(sock)
            else:
                sock.close()

    def _admit(self, sock: socket.socket) -> None:
        with suppress(OSError):  # the client may have gone already
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
        loop, slot = asyncio.get_running_loop(), Slot(self._limit, sock, self._forget)
        connection = self._connections[slot] = self._connect(slot)
        handshake = loop.create_task(loop.connect_accepted_socket(lambda: connection, sock, ssl=self._tls))
        self._handshakes[slot] = handshake
        handshake.add_done_callback(partial(self._end_handshake, slot, sock))

    def _end_handshake(self, slot: Slot, sock: socket.socket, handshake: asyncio.Task[object]) -> None:
        del self._handshakes[slot]
        if handshake.cancelled() or handshake.exception():
            sock.close()
            slot.release()

    def _forget(self, slot: Slot) -> None:
        self._connections.pop(slot, None)
        if not self._connections:
            self._emptied.set()
