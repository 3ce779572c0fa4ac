"""An HTTP/1.1 client that does little enough to outrun the server, and times each event as it arrives."""

import asyncio
import os
import ssl
from dataclasses import dataclass, field
from functools import cache
from time import perf_counter

import httptools

from handrail.bench.address import BenchUrl
from handrail.bench.targets import RequestError

_MAX_ANSWER_BYTES = 2**30


@dataclass(slots=True)
class ClientResponse:
    sent_s: float
    ended_s: float = 0.0
    status: int = 0
    headers: dict[bytes, bytes] = field(default_factory=dict)  # by their names in lower case
    pieces: list[tuple[float, bytes]] = field(default_factory=list)  # of the body, each with its time

    @property
    def body(self) -> bytes:
        return b"".join([piece for _, piece in self.pieces])

    @property
    def content_type(self) -> bytes:
        return self.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()


def frame_request(address: BenchUrl, method: str, path: str, body: bytes = b"", headers: str = "") -> bytes:
    """`headers` are whole lines. With none, the body is JSON."""
    headers = headers or "Content-Type: application/json\r\n"
    opening = f"{method} {path}{address.query} HTTP/1.1\r\nHost: {address.authority}\r\n"
    opening += "".join(f"{name}: {value}\r\n" for name, value in address.metadata)
    return f"{opening}{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


class BenchConnection:
    """It connects when it is first used, and again after it has been lost."""

    def __init__(self, address: BenchUrl) -> None:
        self._address = address
        self._wire: _ResponseParser | None = None

    async def exchange(self, request: bytes) -> ClientResponse:
        if self._wire is None or self._wire.transport.is_closing():
            self._wire = await self._connect()
        try:
            return await self._wire.send(request)
        except BaseException:
            await self.aclose()  # the rest of this answer must not be taken for the next
            raise

    async def aclose(self) -> None:
        if self._wire:
            self._wire.transport.abort()
            self._wire = None

    async def _connect(self) -> "_ResponseParser":
        address, loop = self._address, asyncio.get_running_loop()
        tls = _tls_context() if address.scheme == "https" else None
        try:
            return (await loop.create_connection(_ResponseParser, address.host, address.port, ssl=tls))[1]
        except OSError as error:
            is_errno = (error.errno or 0) > 0 and not isinstance(error, ssl.SSLError)
            reason = os.strerror(error.errno or 0) if is_errno else error.strerror or str(error)
            raise RequestError("cannot connect", reason) from error


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class _ResponseParser(asyncio.Protocol):
    """The parser calls the methods whose names start with `on_`."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answer = ClientResponse(0)
        self._received_bytes = 0
        self._waiter: asyncio.Future[ClientResponse] | None = None

    def send(self, request: bytes) -> asyncio.Future[ClientResponse]:
        self._waiter = asyncio.get_running_loop().create_future()
        self._answer, self._received_bytes = ClientResponse(perf_counter()), 0
        self.transport.write(request)
        return self._waiter

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._received_bytes += len(data)
        if self._received_bytes > _MAX_ANSWER_BYTES:
            return self._fail("bad answer", f"it is over {_MAX_ANSWER_BYTES // 2**30} GiB")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("bad answer", "it is not HTTP/1.1; a gRPC port needs a grpc:// URL")

    def connection_lost(self, error: Exception | None) -> None:
        is_framed = self._answer.headers.keys() & {b"content-length", b"transfer-encoding"}
        if self._answer.status and not is_framed and error is None:
            self._finish()
        self._fail("connection lost", "it closed before the answer was whole")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._answer.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._answer.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._answer.pieces.append((perf_counter(), piece))

    def on_message_complete(self) -> None:
        if self._answer.status >= 200:  # after a 1xx, the answer is still to come
            self._finish()
            if not self._parser.should_keep_alive():
                self.transport.close()

    def _finish(self) -> None:
        if self._waiter and not self._waiter.done():
            self._answer.ended_s = perf_counter()
            self._waiter.set_result(self._answer)

    def _fail(self, cause: str, detail: str) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(RequestError(cause, detail))
        self.transport.abort()
