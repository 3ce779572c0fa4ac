"""The gRPC port. The library is imported only when that is opened, as most servers never need it."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager

from handrail.core.repository import Repository
from handrail.protocols.kserve.headers import compile_header_pattern
from handrail.server.port import Port

_FORK_SUPPORT = "GRPC_ENABLE_FORK_SUPPORT"
_FOR_EVER_S = 1e9  # gRPC's grace cannot be left out; `abort` is what ends it


class GrpcListener:
    def __init__(self, port: Port, repository: Repository, header_pattern: str | None) -> None:
        self._port = port
        self._repository = repository
        self._header_pattern = compile_header_pattern(header_pattern)
        self._draining = asyncio.Event()
        self._aborting = asyncio.Event()

    async def open(self) -> None:
        """Call this before any worker is started, which would inherit the variable that it sets."""
        with _without_fork_support():
            from grpc import aio

            from handrail.protocols.grpc.service import InferenceService
            from handrail.protocols.grpc.wire import MAX_MESSAGE_BYTES

            self._service = InferenceService(self._repository, self._header_pattern)
            options = {
                "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
                "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
                "grpc.so_reuseport": 0,  # or a second server would silently get half of the connections
                "grpc.keepalive_permit_without_calls": 1,  # with the next: a client may ping as it likes
                "grpc.http2.max_ping_strikes": 0,
                # A burst of calls queues here while the loop is busy, and gRPC cancels those over these.
                "grpc.server.max_pending_requests": 2**16,
                "grpc.server.max_pending_requests_hard_limit": 2**16,
            }
            self._server = aio.server(handlers=self._service.handlers(), options=list(options.items()))
        self._take_over_port()
        await self._server.start()

    async def serve(self) -> None:
        await self._draining.wait()
        self._service.drain()
        stopping = asyncio.create_task(self._server.stop(_FOR_EVER_S))
        stopping.add_done_callback(lambda _: self._aborting.set())
        await self._aborting.wait()
        await self._server.stop(None)
        await stopping

    def drain(self) -> None:
        self._draining.set()

    def abort(self) -> None:
        self._aborting.set()

    def _take_over_port(self) -> None:
        """gRPC takes no open socket, and would only log why it cannot listen. Ours finds that out first."""
        self._port.listen()
        address = self._port.numeric_address
        self._port.socket.close()
        try:
            self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise self._port.in_use_error() from error


@contextmanager
def _without_fork_support() -> Iterator[None]:
    """gRPC's fork handlers would wait for its threads, and print, each time that a worker is started.

    A worker runs a new program at once, and needs none of them. gRPC reads the variable once, as it starts.
    """
    before = os.environ.get(_FORK_SUPPORT)
    os.environ[_FORK_SUPPORT] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_FORK_SUPPORT]
        else:
            os.environ[_FORK_SUPPORT] = before
