"""One client's connection. Its requests are answered in turn, and it is closed if the client stalls."""

import asyncio
import logging
import os
import socket
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from starlette.types import ASGIApp, Scope

from handrail.core.eager import EagerRun, become_task
from handrail.core.errors import internal_error
from handrail.server.http.exchange import Exchange
from handrail.server.http.parsing import RefusalError, RequestParser
from handrail.wire.codec import LARGEST_JOINED_BYTES

logger = logging.getLogger("handrail")

_MAX_PIPELINED = 64


@dataclass(frozen=True, slots=True)
class Patience:
    # Longer than load balancers and connection pools keep theirs, which is up to ten minutes. If the server
    # closes first, a request that is already on its way is lost.
    idle_s: float = 650
    # For a whole head; for each `progress_bytes` of a body; and for a client that has stopped reading.
    stall_s: float = 60
    progress_bytes: int = 2**16


class Connection(asyncio.Protocol):
    """It is among `open_ones` until it is closed and its request has ended."""

    _transport: asyncio.Transport

    def __init__(self, application: ASGIApp, patience: Patience, open_ones: set["Connection"]) -> None:
        self._loop = asyncio.get_running_loop()
        self.gone = asyncio.Event()
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._application = application
        self._patience = patience
        self._open_ones = open_ones
        self._parser: RequestParser | None = None  # None: whatever else comes is dropped
        self._incoming: Exchange | None = None  # its body is being read
        self._waiting: deque[Exchange] = deque()  # the first is being answered
        self._run: EagerRun | None = None
        self._is_in_request = self._is_paused = self._is_lost = False
        self._read_since = self._written_since = self._loop.time()
        self._bytes_read_since = self._unwritten_bytes = 0

    def drain(self) -> None:
        """Close when the open request has been answered."""
        if self._waiting:
            self._waiting[0].keeps_alive = False
        else:
            self._hang_up()

    def abort(self) -> None:
        self._transport.abort()

    # What the event loop calls.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._open_ones.add(self)
        client, server = (end and end[:2] for end in map(transport.get_extra_info, ("peername", "sockname")))
        scheme = "https" if transport.get_extra_info("sslcontext") else "http"
        self._parser = RequestParser(
            self, {"type": "http", "scheme": scheme, "client": client, "server": server}
        )
        self._watch()

    def data_received(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed(data)
        except RefusalError as refusal:
            self._refuse(refusal)
        if self._waiting and self._run:
            self._waiting[0].wake()
        elif self._waiting:
            self._answer_next()
        if self._incoming or self._is_paused or len(self._waiting) > 1:
            self.read_on()

    def pause_writing(self) -> None:
        self.has_room.clear()

    def resume_writing(self) -> None:
        self.has_room.set()
        self._unwritten_bytes = 0

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self._is_lost = True
        self._give_up()
        if not self._run:
            self._leave()

    # What the parser calls.

    def begin_request(self) -> None:
        self._is_in_request, self._read_since, self._bytes_read_since = True, self._loop.time(), 0

    def take_head(self, scope: Scope, *, keeps_alive: bool) -> None:
        if len(self._waiting) >= _MAX_PIPELINED:
            raise RefusalError(429, "Too many requests wait on this connection.")
        self._incoming = Exchange(scope, self, keeps_alive=keeps_alive)
        self._waiting.append(self._incoming)

    def take_body(self, piece: bytes) -> None:
        assert self._incoming
        self._incoming.add_body(piece)
        self._bytes_read_since += len(piece)
        if self._bytes_read_since >= self._patience.progress_bytes and not self._incoming.is_answered:
            self._read_since, self._bytes_read_since = self._loop.time(), 0

    def end_request(self) -> None:
        assert self._incoming
        self._incoming.has_whole_body = True
        self._incoming, self._is_in_request = None, False

    # What an exchange calls.

    def write(self, head: bytes, body: bytes) -> None:
        if self._transport.is_closing():
            return
        if len(body) <= LARGEST_JOINED_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.write(head)
            self._transport.write(body)

    def read_on(self) -> None:
        """Read, unless what has been read is piling up."""
        must_wait = len(self._waiting) > 1 or bool(self._incoming and self._incoming.is_full)
        if must_wait != self._is_paused and not self._transport.is_closing():
            self._is_paused, self._read_since = must_wait, self._loop.time()
            (self._transport.pause_reading if must_wait else self._transport.resume_reading)()

    def _answer_next(self, *, is_pipelined: bool = False) -> None:
        self._run = EagerRun(self._answer(self._waiting[0], is_pipelined))
        self._run.advance()

    async def _answer(self, exchange: Exchange, is_pipelined: bool) -> None:
        try:
            if is_pipelined:  # other clients get their turn first
                await become_task()
            exchange.offer_body()
            await self._application(exchange.scope, exchange.receive, exchange.send)
        except Exception:
            logger.exception("A request failed inside Handrail.")
            exchange.refuse(500, internal_error().message)
        finally:
            self._run = None
            if self._is_lost:
                self._leave()
            elif self._waiting:  # else it was given up
                self._go_on(self._waiting.popleft())

    def _go_on(self, last: Exchange) -> None:
        self._read_since = self._loop.time()
        if not (last.is_answered and last.keeps_alive):
            self._close(has_unread_input=self._is_in_request or self._is_paused)
        elif self._waiting:
            self._answer_next(is_pipelined=True)
        if self._is_paused:
            self.read_on()

    def _refuse(self, refusal: RefusalError) -> None:
        if self._waiting and self._waiting[0] is not self._incoming:
            # An earlier request is still answered. Closing then tells the client that the rest were not.
            self._parser, self._waiting[0].keeps_alive = None, False
            return
        unknown = {"method": "", "http_version": "1.1", "headers": []}
        (self._incoming or Exchange(unknown, self, keeps_alive=False)).refuse(refusal.status, refusal.message)
        self._close(has_unread_input=True)

    def _close(self, *, has_unread_input: bool) -> None:
        """Closing with unread input resets the connection, and the client may then lose its answer."""
        self._give_up()
        if has_unread_input and not self._transport.is_closing() and self._transport.can_write_eof():
            self._read_since = self._loop.time()
            self._transport.write_eof()
        else:
            self._transport.close()

    def _hang_up(self) -> None:
        """TLS would wait half a minute for the client's own farewell, which an idle one never sends."""
        transport = self._transport
        if transport.is_closing():
            return
        if transport.get_extra_info("sslcontext") and not transport.get_write_buffer_size():
            descriptor = transport.get_extra_info("socket").fileno()  # uvloop's own has no `shutdown`
            with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as twin:
                twin.shutdown(socket.SHUT_RD)
        transport.close()

    def _give_up(self) -> None:
        """Cancelling a request closes its stream, and so stops the work."""
        self._parser = self._incoming = None
        self._waiting.clear()
        if self._run:
            self._run.cancel()

    def _watch(self) -> None:
        """One slow timer for every deadline, as setting one for each request costs more."""
        now, patience = self._loop.time(), self._patience
        self._timer = self._loop.call_later(patience.stall_s / 4, self._watch)
        unwritten_bytes = self._transport.get_write_buffer_size()
        if not unwritten_bytes or unwritten_bytes != self._unwritten_bytes:
            self._unwritten_bytes, self._written_since = unwritten_bytes, now
        quiet_s = 0 if self._is_paused else now - self._read_since
        if now - self._written_since >= patience.stall_s:
            self.abort()
        elif not self._waiting and quiet_s >= (patience.idle_s if self._parser else patience.stall_s):
            self._transport.close()
        elif self._parser and self._is_in_request and quiet_s >= patience.stall_s:
            self._refuse(RefusalError(408, f"The request stalled for {patience.stall_s:g} s."))

    def _leave(self) -> None:
        self._open_ones.discard(self)
        self.gone.set()
