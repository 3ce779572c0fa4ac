"""Writes the responses of one connection, no faster than its client reads them."""

import asyncio
import time
from collections import deque
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

from handrail.core.capacity import UnreadAnswers
from handrail.protocols.http import HeaderList
from handrail.wire.codec import LARGEST_JOINED_BYTES

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}
# A large body goes in pieces: a transport reports nothing while it works through a single write, and under
# TLS it encrypts all of one at once.
_PIECE_BYTES = 2**18


def render_head(status: int, headers: HeaderList) -> bytes:
    lines = [_STATUS_LINES[status], _date_line(int(time.time())), *map(b": ".join, headers), b"\r\n"]
    head = b"\r\n".join(lines)
    if not head.count(b"\r") == head.count(b"\n") == len(lines):
        raise ValueError("A response header holds a line break.")
    return head


@lru_cache(maxsize=1)
def _date_line(second: int) -> bytes:
    return f"date: {formatdate(second, usegmt=True)}".encode()


class ResponseWriter:
    def __init__(self, transport: asyncio.Transport, answers: UnreadAnswers) -> None:
        self.is_behind = False  # the transport has all that it should hold
        self.pieces_read = 0  # rises whenever a client that was behind has caught up with a piece
        self._transport = transport
        self._answers = answers
        self._unwritten: deque[memoryview] = deque()
        self._held_bytes = 0  # a view keeps the whole of its body

    def write(self, head: bytes, body: bytes = b"") -> None:
        if self._transport.is_closing():
            return
        if len(body) <= LARGEST_JOINED_BYTES and not self._unwritten:
            self._transport.write(head + body)
        else:
            self._unwritten += (memoryview(head), memoryview(body))
            self._held_bytes += len(body)
            self._flush()

    def resume(self) -> None:
        self.is_behind = False
        self.pieces_read += 1
        self._flush()

    def abort(self) -> None:
        self.close()
        self._transport.abort()

    def close(self) -> None:
        self._unwritten.clear()
        self._held_bytes = 0
        self._answers.hold(self, 0)

    def _flush(self) -> None:
        while self._unwritten and not (self.is_behind or self._transport.is_closing()):
            if len(view := self._unwritten.popleft()) > _PIECE_BYTES:
                self._unwritten.appendleft(view[_PIECE_BYTES:])
            self._transport.write(view[:_PIECE_BYTES])
        if not (self._unwritten or self.is_behind):
            self._held_bytes = 0
        self._answers.hold(self, self._held_bytes)
