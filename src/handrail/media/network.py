"""Name lookups and sockets whose every wait is cut short by a deadline or a cancellation."""

import errno
import functools
import io
import os
import selectors
import socket
import ssl
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, TypeVar

from handrail.media.addresses import Address
from handrail.media.fetch_limits import FetchLimits
from handrail.media.process import POLL_S
from handrail.system.threads import start_daemon

_CONNECT_TIMEOUT_S = 4.0  # leaves time to try a host's next address
_FRAMING_BYTES = 2**20  # headers and chunk sizes, on top of the file
_T = TypeVar("_T")


def resolve_name(host: str) -> list[Address]:
    answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [ip_address(answer[4][0]) for answer in answers]


def connect_to(address: Address, port: int, limits: FetchLimits) -> socket.socket:
    with ExitStack() as on_failure, selectors.DefaultSelector() as selector:
        family = socket.AF_INET if address.version == 4 else socket.AF_INET6
        connection = on_failure.enter_context(socket.socket(family))
        connection.setblocking(False)
        if (code := connection.connect_ex((str(address), port))) == errno.EINPROGRESS:
            selector.register(connection, selectors.EVENT_WRITE)
            deadline = time.monotonic() + _CONNECT_TIMEOUT_S
            while not selector.select(POLL_S):
                limits.check_time()
                if time.monotonic() > deadline:
                    raise TimeoutError
            code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))
        on_failure.pop_all()
        return connection


@functools.cache
def trust_system() -> ssl.SSLContext:
    return ssl.create_default_context()


@dataclass(frozen=True, slots=True)
class NetworkAccess:
    """The only ways out of this process."""

    resolve: Callable[[str], list[Address]] = resolve_name
    connect: Callable[[Address, int, FetchLimits], socket.socket] = connect_to
    trust: Callable[[], ssl.SSLContext] = trust_system

    def look_up(self, host: str, limits: FetchLimits) -> list[Address]:
        with suppress(ValueError):
            return [ip_address(host)]
        # The system's resolver cannot be interrupted, only left behind.
        answer = start_daemon("resolve", lambda: self.resolve(host))
        while not wait([answer], POLL_S).done:
            limits.check_time()
        return answer.result()


class DeadlineSocket(io.RawIOBase):
    """An open connection, with the part of a socket's interface that http.client uses.

    The limits are checked here, beneath the parser, so that they hold whether a peer drips or floods its
    headers, its chunk sizes, or compressed data that expands to nothing.
    """

    def __init__(self, connection: socket.socket, limits: FetchLimits) -> None:
        connection.settimeout(POLL_S)
        self._connection = connection
        self._limits = limits
        self._received_bytes = 0

    def secure(self, context: ssl.SSLContext, host: str) -> None:
        self._connection = context.wrap_socket(
            self._connection, server_hostname=host.rstrip("."), do_handshake_on_connect=False
        )
        self._persist(self._connection.do_handshake)

    def hang_up(self) -> None:
        self._connection.close()

    def close(self) -> None:
        """http.client closes its socket before the body has been read, so only `hang_up` ends it."""

    def settimeout(self, timeout_s: float | None) -> None:
        """The limits decide."""

    def sendall(self, data: bytes) -> None:
        while data:
            data = data[self._persist(functools.partial(self._connection.send, data)) :]

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._persist(lambda: self._connection.recv_into(buffer))
        self._received_bytes += count
        self._limits.check_size(self._received_bytes - _FRAMING_BYTES)
        return count

    def _persist(self, attempt: Callable[[], _T]) -> _T:
        while True:
            self._limits.check_time()
            try:
                return attempt()
            except TimeoutError as error:
                if error.errno is not None:  # the system gave up on the peer; a poll's timeout has no number
                    raise
