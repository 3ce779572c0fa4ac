"""The gRPC port. The library is imported only when that is opened, as most servers never need it."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from handrail.core.capacity import MAX_OPEN_BODIES, MIN_SHARED_BYTES
from handrail.core.repository import Repository
from handrail.protocols.kserve.headers import compile_header_pattern
from handrail.server.connections import ClientTimeouts
from handrail.server.port import Port
from handrail.server.records import RequestCounts
from handrail.server.tls import Tls
from handrail.settings.options import AccessOptions

_FOR_EVER_S = 1e9  # gRPC's grace cannot be left out; `abort` is what ends it


class GrpcListener:
    def __init__(
        self,
        port: Port,
        repository: Repository,
        header_pattern: str | None,
        counts: RequestCounts,
        *,
        access: AccessOptions,
        tls: Tls | None,
        logs_requests: bool,
        max_message_bytes: int,
        patience: ClientTimeouts | None = None,
    ) -> None:
        self._port = port
        self._repository = repository
        self._header_pattern = compile_header_pattern(header_pattern)
        self._counts = counts
        self._access = access
        self._tls = tls
        self._logs_requests = logs_requests
        self._max_message_bytes = max_message_bytes
        self._patience = patience or ClientTimeouts()
        self._draining = asyncio.Event()
        self._aborting = asyncio.Event()

    async def open(self) -> None:
        """Call this before any worker is started, which would inherit the variables that it sets."""
        with _grpc_variables():
            from grpc import aio

            from handrail.protocols.grpc.memory import Allowance
            from handrail.protocols.grpc.service import InferenceService
            from handrail.server.grpc_gate import GrpcGate

            allowance = Allowance(max(MAX_OPEN_BODIES * self._max_message_bytes, MIN_SHARED_BYTES))
            self._service = InferenceService(
                self._repository, self._header_pattern, allowance, hides_key=bool(self._access.api_keys)
            )
            gate = GrpcGate(
                self._service.handlers(), self._access, self._counts, logs_requests=self._logs_requests
            )
            self._server = aio.server(handlers=[gate], options=list(self._options().items()))
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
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

    def _options(self) -> dict[str, int]:
        from handrail.protocols.grpc.wire import MAX_MESSAGE_BYTES

        stall_ms = int(1000 * self._patience.stall_s)
        return {
            # gRPC refuses a longer one at its first bytes, and its message gives this number.
            "grpc.max_receive_message_length": min(self._max_message_bytes, MAX_MESSAGE_BYTES),
            "grpc.max_send_message_length": MAX_MESSAGE_BYTES,
            "grpc.so_reuseport": 0,  # or a second server would silently get half of the connections
            "grpc.keepalive_permit_without_calls": 1,  # with the next: a client may ping as it likes
            "grpc.http2.max_ping_strikes": 0,
            # A client that has frozen or vanished is cut off, and what its calls hold is freed.
            "grpc.server_handshake_timeout_ms": stall_ms,
            "grpc.keepalive_time_ms": stall_ms,
            "grpc.keepalive_timeout_ms": stall_ms,
            "grpc.http2.ping_timeout_ms": stall_ms,
            # A burst of calls queues here while the loop is busy, and gRPC cancels those over these.
            "grpc.server.max_pending_requests": 2**16,
            "grpc.server.max_pending_requests_hard_limit": 2**16,
        }

    def _take_over_port(self) -> None:
        """gRPC takes no open socket, and would only log why it cannot listen. Ours finds that out first."""
        from grpc import ssl_server_credentials

        self._port.listen()
        address = self._port.numeric_address
        self._port.socket.close()
        try:
            if tls := self._tls:
                self._server.add_secure_port(address, ssl_server_credentials([(tls.key, tls.certificate)]))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise self._port.in_use_error() from error


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback when it tries to end a call just before it hears that the call was cancelled."""
    return not (record.exc_info and str(record.exc_info[1]).startswith('Failed "execute_batch"'))


@contextmanager
def _grpc_variables() -> Iterator[None]:
    """gRPC reads these once, as it starts.

    Its fork handlers would wait for its threads, and print, each time that a worker is started, though a
    worker runs a new program at once. Its own log bypasses ours, and has a line for each failed handshake.
    """
    ours = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": os.environ.get("GRPC_VERBOSITY", "NONE")}
    before = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
        os.environ.update(before)
