"""One request and its response, as ASGI's `receive` and `send`."""

import asyncio
import time
from collections.abc import Sequence
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Protocol

from starlette.types import Message, Scope

from handrail.core.eager import Wakeup
from handrail.protocols.bodies import WHOLE_BODY
from handrail.protocols.http import error_response
from handrail.server.records import choose_request_id

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}
_MAX_UNREAD_BYTES = 2**20  # of a body that the application has not asked for yet


class Wire(Protocol):
    """What an exchange needs of its connection."""

    has_room: asyncio.Event  # clear while the client is behind in its reading

    def write(self, head: bytes, body: bytes) -> None: ...

    def read_on(self) -> None: ...


class Exchange:
    def __init__(self, scope: Scope, wire: Wire, *, keeps_alive: bool) -> None:
        self.scope = scope
        self.keeps_alive = keeps_alive
        self.has_whole_body = False
        self.has_begun_response = False
        self.is_answered = False
        self._wire = wire
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._is_read = False
        self._has_asked_for_body = False
        self._arrival: Wakeup | None = None
        self._head = b""
        self._is_chunked = False

    @property
    def is_full(self) -> bool:
        return self._unread_bytes > _MAX_UNREAD_BYTES and not self.is_answered

    def add_body(self, piece: bytes) -> None:
        """The rest of a refused body is dropped: most clients read nothing until they have sent it all."""
        if not self.is_answered:
            self._unread.append(piece)
            self._unread_bytes += len(piece)

    def offer_body(self) -> None:
        """Comes before the application begins."""
        if self.has_whole_body and len(self._unread) == 1:
            self.scope[WHOLE_BODY] = self._unread[0]

    def wake(self) -> None:
        """Let the application read what has come."""
        if self._arrival:
            self._arrival.ring()

    async def receive(self) -> Message:
        """A client that goes is not reported here: its request is cancelled."""
        while self._is_read or not (self._unread or self.has_whole_body):
            if self._is_holding_back() and not self.has_begun_response:
                self._wire.write(b"HTTP/1.1 100 Continue\r\n\r\n", b"")
            self._has_asked_for_body = True
            self._arrival = Wakeup()
            await self._arrival
        body, self._unread, self._unread_bytes = b"".join(self._unread), [], 0
        self._is_read = self.has_whole_body
        if not self._is_read:
            self._wire.read_on()
        return {"type": "http.request", "body": body, "more_body": not self._is_read}

    async def send(self, message: Message) -> None:
        if not self._wire.has_room.is_set():
            await self._wire.has_room.wait()
        if message["type"] == "http.response.body":
            self._write(message.get("body", b""), is_last=not message.get("more_body"))
        else:
            self._head = self._render_head(message["status"], message.get("headers", ()))
            if self._is_chunked:  # a stream's first piece may be long in coming
                self._write(b"", is_last=False)

    def refuse(self, status: int, message: str) -> None:
        """Answer in the application's place, if it has not begun to. The connection is then to be closed."""
        self.keeps_alive = False
        if not self.has_begun_response:
            response = error_response(message, status)
            request_id = (b"x-request-id", choose_request_id(None))
            self._head = self._render_head(status, [*response.raw_headers, request_id])
            self._write(bytes(response.body), is_last=True)

    def _write(self, body: bytes, *, is_last: bool) -> None:
        if self.scope["method"] == "HEAD":
            body = b""
        elif self._is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + (b"0\r\n\r\n" if is_last else b"")
        self._wire.write(self._head, body)
        self._head, self.has_begun_response, self.is_answered = b"", True, is_last

    def _render_head(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
        lines = [_STATUS_LINES[status], _date_line(int(time.time())), *map(b": ".join, headers)]
        if b"content-length" not in dict(headers) and status not in (204, 304):
            self._is_chunked = self.scope["http_version"] == "1.1"  # else closing ends the body
            lines += [b"transfer-encoding: chunked"] if self._is_chunked else []
        if not self.has_whole_body and self._is_holding_back():
            self.keeps_alive = False  # whether a body follows is now the client's choice
        if not self.keeps_alive:
            lines.append(b"connection: close")
        head = b"\r\n".join(lines)
        if not head.count(b"\r") == head.count(b"\n") == len(lines) - 1:
            raise ValueError("A response header holds a line break.")
        return head + b"\r\n\r\n"

    def _is_holding_back(self) -> bool:
        expectation = dict(self.scope["headers"]).get(b"expect", b"")
        return expectation.lower() == b"100-continue" and not self._has_asked_for_body


@lru_cache(maxsize=1)
def _date_line(second: int) -> bytes:
    return f"date: {formatdate(second, usegmt=True)}".encode()
