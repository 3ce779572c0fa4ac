"""One gRPC call on an HTTP/2 stream: its metadata, its messages each way, and its status.

A message is a byte that says whether it is compressed, four of length, and then that many bytes.
"""

import asyncio
import re
import struct
from collections.abc import AsyncGenerator, Callable, Iterator
from time import monotonic
from typing import Protocol, cast

from httpunk import HeaderMap
from httpunk.h2.server import SendStream, ServerRequest

from handrail.core.capacity import SMALL_BYTES, Capacity
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.records import Buffer
from handrail.protocols.grpc.statuses import GrpcStatus, encode_details
from handrail.protocols.kserve.compression import decompress
from handrail.timing.record import RequestRecord

CALL_BYTES = 2**13  # about what an open call takes before any message
WINDOW_BYTES = 2**22  # what a client may send on a stream beyond what has been read
PIECE_BYTES = 2**18  # of a response, handed on one at a time; a connection keeps buffers of this size

_SMALL_CALLS = 4  # times SMALL_BYTES is what one connection may always hold
_PREFIX = struct.Struct(">BI")
_RESPONSE_HEADERS = {"content-type": "application/grpc", "grpc-accept-encoding": "identity,deflate,gzip"}
_RESPONSE_HEAD = HeaderMap(_RESPONSE_HEADERS.items())
_NOT_METADATA = re.compile(r"te|content-type|grpc-.*|.*-bin")
_TIMEOUT = re.compile(rb"([0-9]{1,8})([HMSmun])")
_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


class CallConnection(Protocol):
    """What a call needs of its connection."""

    client: str
    capacity: Capacity
    max_message_bytes: int
    progress_bytes: int
    request_bytes: int  # that its calls hold together
    is_writable: asyncio.Event
    is_draining: bool

    def count_requests(self, change: int) -> None:
        """Those that have arrived whole, and are not yet answered."""

    def abort(self) -> None: ...


class GrpcCall:
    """It belongs to the task that makes it. Its methods raise HTTPunkError once the client has gone."""

    def __init__(self, request: ServerRequest, connection: CallConnection) -> None:
        self.request = request
        self.connection = connection
        self.began_s = monotonic()
        self.open_requests = self.request_bytes = self.response_bytes = 0
        self.interruption: HandrailError | None = None
        self.on_drain: Callable[[], None] | None = None
        self.report_request: Callable[[RequestRecord, GrpcStatus], None] | None = None  # each of a stream's
        self.is_secret: Callable[[bytes, bytes], bool] | None = None  # of a header's name and value
        self._task = asyncio.current_task()
        self._unread = bytearray()
        self._response: SendStream | None = None
        self._read_since_s: float | None = None
        self._written_since_s: float | None = None

    @property
    def metadata(self) -> list[tuple[str, str]]:
        """Binary metadata and the API key are left out, and so is what gRPC itself sends."""
        return [
            (name, value.decode(errors="replace"))
            for name, value in self.request.headers.items()
            if not (
                _NOT_METADATA.fullmatch(name) or (self.is_secret and self.is_secret(name.encode(), value))
            )
        ]

    @property
    def deadline_s(self) -> float | None:
        timeout = _TIMEOUT.fullmatch(self.request.headers.get("grpc-timeout", b""))
        return self.began_s + int(timeout[1]) * _UNITS_S[timeout[2]] if timeout else None

    @property
    def stalled_s(self) -> float:
        """How long the client has kept a message waiting, in either direction."""
        now = monotonic()
        return now - min(self._read_since_s or now, self._written_since_s or now)

    def interrupt(self, error: HandrailError) -> None:
        """End the call from outside its task."""
        if self._task and not self.interruption:
            self.interruption = error
            self._task.cancel()

    def abort(self) -> None:
        """It has left its responses unread. What is on its way to a full socket can only go with that."""
        self.interrupt(HandrailError("Too many responses were left unread.", ErrorCode.OVERLOADED))
        if not self.connection.is_writable.is_set():
            self.connection.abort()

    # Memory.

    def take_room(self, size: int) -> None:
        """For requests, from the budget that HTTP's bodies have too."""
        connection = self.connection
        held_bytes = max(self.request_bytes, connection.request_bytes - (_SMALL_CALLS - 1) * SMALL_BYTES)
        connection.capacity.bodies.take(size, held_bytes)
        connection.request_bytes += size
        self.request_bytes += size

    def give_room(self, size: int) -> None:
        self.connection.capacity.bodies.held_bytes -= size
        self.connection.request_bytes -= size
        self.request_bytes -= size

    def count_unread(self, change: int) -> None:
        self.response_bytes += change
        self.connection.capacity.answers.hold(self, self.response_bytes)

    def end_request(self, size: int) -> None:
        self.give_room(size)
        self.open_requests -= 1
        self.connection.count_requests(-1)

    def release(self) -> None:
        self._unread, self._task, self.on_drain, self.report_request = bytearray(), None, None, None
        self.give_room(self.request_bytes)
        self.connection.count_requests(-self.open_requests)
        if self.response_bytes:
            self.count_unread(-self.response_bytes)

    # Requests.

    async def read_only(self) -> Buffer:
        """The message of a unary call."""
        message = await self.read(is_due=True)
        if message is None or self._unread or await self._read_until(1, is_due=True):
            raise HandrailError("This method takes exactly one message.")
        return message

    async def read(self, *, is_due: bool = False) -> Buffer | None:
        """The next message, for which room has been taken; None after the last."""
        if not await self._read_until(_PREFIX.size, is_due):
            return None
        is_compressed, size = _PREFIX.unpack_from(self._unread)
        if size > (limit := self.connection.max_message_bytes):
            refusal = f"The message has {size} bytes, and the limit is {limit} (--max-body-size)."
            raise HandrailError(refusal, ErrorCode.TOO_LARGE)
        if len(self._unread) < (end := _PREFIX.size + size):
            await self._read_until(end, is_due)
        if 2 * end < len(self._unread):  # copy the shorter side
            message = self._unread[:end]
            del self._unread[:end]
        else:
            message, self._unread = self._unread, self._unread[end:]
            del message[end:]
        del message[: _PREFIX.size]
        self.give_room(_PREFIX.size)
        self.open_requests += 1
        self.connection.count_requests(1)
        return await self._decompress(message) if is_compressed else message

    async def _read_until(self, size: int, is_due: bool) -> bool:
        """False if the client has finished instead. Only between messages may a stream stay silent."""
        unread = self._unread
        if len(unread) >= size:
            return True
        self._read_since_s = monotonic() if is_due or unread else None
        next_bytes = len(unread) + self.connection.progress_bytes
        # httpunk's iterator keeps a chunk until the next one comes, doubling a stalled call's memory.
        # So the last chunk is not copied yet, and no iterator outlives this method.
        last, chunks = b"", cast("AsyncGenerator[bytes]", self.request.aiter_bytes())
        try:
            async for chunk in chunks:
                self.take_room(len(chunk))
                unread += last
                last, received = chunk, len(unread) + len(chunk)
                if received >= size:
                    unread += chunk
                    return True
                if received >= next_bytes or (chunk and not self._read_since_s):
                    self._read_since_s, next_bytes = monotonic(), received + self.connection.progress_bytes
        finally:
            self._read_since_s = None
            await chunks.aclose()
        if unread or last:
            raise HandrailError("The call ended in the middle of a message.")
        return False

    async def _decompress(self, message: bytearray) -> bytes:
        encoding = self.request.headers.get("grpc-encoding", b"identity").decode("latin-1")
        if encoding == "identity":
            raise HandrailError("The message is marked as compressed, but the call names no grpc-encoding.")
        if encoding not in ("gzip", "deflate"):
            refusal = f"Handrail does not support grpc-encoding: {encoding}; use gzip or deflate."
            raise HandrailError(refusal, ErrorCode.UNSUPPORTED)
        limit = self.connection.max_message_bytes
        try:
            content = await asyncio.to_thread(decompress, message, encoding, limit)
        except HandrailError as error:
            if error.code is not ErrorCode.TOO_LARGE:
                raise
            refusal = f"The message decompresses to more than the limit of {limit} bytes (--max-body-size)."
            raise HandrailError(refusal, error.code) from None
        self.give_room(len(message))
        self.take_room(len(content))
        return content

    # Responses.

    async def write(self, parts: list[Buffer], size: int) -> None:
        """One message, which has been counted as unread until the socket has taken nearly all of it."""
        if self._response is None:
            self._response = await self.request.send_response(200, headers=_RESPONSE_HEAD)
        for piece in _pieces([_PREFIX.pack(False, size), *parts], size):
            if self.response_bytes > SMALL_BYTES:
                self._written_since_s = monotonic()
                self.count_unread(0)  # shows that the client is reading
            await self._response.send_data(piece)
            if not self.connection.is_writable.is_set():
                await self.connection.is_writable.wait()
        self._written_since_s = None
        self.count_unread(-size)

    async def finish(self, status: GrpcStatus, details: str, request_id: bytes, timing: bytes) -> None:
        trailers = {"grpc-status": str(status), "x-request-id": request_id.decode()}
        if timing:
            trailers["server-timing"] = timing.decode()
        if details:
            trailers["grpc-message"] = encode_details(details)
        if self._response:
            await self._response.send_trailers(trailers)
        else:
            await self.request.send_response(200, headers=_RESPONSE_HEADERS | trailers, end_stream=True)


def _pieces(parts: list[Buffer], size: int) -> Iterator[bytes]:
    if size <= PIECE_BYTES:
        yield b"".join(parts)
        return
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            yield bytes(memoryview(part)[start : start + PIECE_BYTES])
