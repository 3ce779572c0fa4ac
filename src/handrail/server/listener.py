"""The HTTP port."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from handrail.core.errors import HandrailError


class Listener:
    """Takes its port before any model is fetched, so that a port in use is reported at once.

    Connections are refused, rather than left waiting, until `serve` runs.
    """

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._server: uvicorn.Server | None = None

    @property
    def url(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{host}:{self._socket.getsockname()[1]}"

    def bind(self) -> None:
        if not self._host:  # to a socket this means every address, and it is likelier an unset variable
            self._socket.close()
            raise HandrailError("--host is empty; give an address, such as 127.0.0.1 or 0.0.0.0.")
        with self._explaining_errors():
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind((self._host, self._port))

    def listen(self, application: ASGIApp) -> None:
        with self._explaining_errors():
            self._socket.listen()
        config = uvicorn.Config(
            application,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
        )
        self._server = _Server(config)

    async def serve(self) -> None:
        """Answer requests until `drain` is called and those in flight have ended."""
        assert self._server
        await self._server.serve([self._socket])

    def drain(self) -> None:
        """Take no more requests."""
        assert self._server
        self._server.should_exit = True

    def abort(self) -> None:
        """Cut the connections that are still open."""
        assert self._server
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._socket.close()
            if error.errno == errno.EADDRINUSE:
                raise HandrailError(f"Port {self._port} is in use; choose another with --port.") from error
            raise HandrailError(f"Cannot listen on {self._host}:{self._port}: {error.strerror}.") from error


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again after draining, before the workers have been stopped."""
        yield
