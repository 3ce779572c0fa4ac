"""One client's connection. Its requests are answered in turn, and it is closed if the client stalls."""

import asyncio
import socket

from handrail.core.capacity import UnreadAnswers
from handrail.protocols.http import HeaderList, error_response
from handrail.server.connections import ClientTimeouts, Slot
from handrail.server.exchange import Exchange, HttpService
from handrail.server.http.parsing import IncomingRequest, RefusalError, RequestParser
from handrail.server.http.writer import ResponseWriter, render_head
from handrail.server.listener import ClientConnection
from handrail.server.records import choose_request_id

_DRAIN_AGAIN_S = 1.0


class HttpConnection(ClientConnection):
    _transport: asyncio.Transport
    _parser: RequestParser
    _writer: ResponseWriter

    def __init__(
        self, service: HttpService, answers: UnreadAnswers, timeouts: ClientTimeouts, slot: Slot
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._service = service
        self._answers = answers
        self._timeouts = timeouts
        self._slot = slot
        self._current: IncomingRequest | None = None  # until the last of its answer has been written
        self._exchange: Exchange | None = None  # of that request, while it runs
        self._has_room = asyncio.Event()
        self._resumption: asyncio.Handle | None = None
        self._takes_input = True  # else whatever comes is dropped
        self._is_paused = self._is_lost = False
        self._holds_back_body = False  # the client waits for a 100, and has had none
        self._has_begun_response = self._is_chunked = False
        self._trailer = b""
        self._read_since = self._written_since = self._loop.time()
        self._bytes_read_since = 0
        self._write_progress = (0, 0)

    def drain(self) -> None:
        if self._is_lost:
            return
        self._loop.call_later(_DRAIN_AGAIN_S, self.drain)  # for when its answer has been written
        if self._current:
            self._current.keeps_alive = False
        else:
            # TLS would wait half a minute for the client's own farewell, which an idle one never sends.
            if self._transport.get_extra_info("sslcontext") and not self._transport.get_write_buffer_size():
                self._slot.shut_down(socket.SHUT_RD)
            self._transport.close()

    def abort(self) -> None:
        self._writer.abort()

    # What the event loop calls.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        ends = (transport.get_extra_info(name) or ["unknown"] for name in ("peername", "sockname"))
        self._parser = RequestParser(next(ends)[0], next(ends)[0])
        self._writer = ResponseWriter(transport, self._answers)
        self._watch()

    def data_received(self, data: bytes) -> None:
        if not self._takes_input:
            return
        parser = self._parser
        self._bytes_read_since += len(data)
        if not parser.is_in_request:
            self._read_since, self._bytes_read_since = self._loop.time(), 0
        elif self._bytes_read_since >= self._timeouts.progress_bytes and self._awaits_body:
            self._read_since, self._bytes_read_since = self._loop.time(), 0
            self._slot.mark_idle()
        try:
            parser.feed(data)
        except RefusalError as refusal:
            self._advance()
            self._refuse(refusal)
        else:
            self._advance()

    def eof_received(self) -> bool:
        """A probe such as `nc` shuts its side with its request, whose answer needs one more turn."""
        if self._transport.get_extra_info("sslcontext"):  # which cannot stay open
            return False
        self._loop.call_soon(self._transport.close)
        return True

    def pause_writing(self) -> None:
        self._writer.is_behind = True
        if self._resumption:
            self._resumption.cancel()

    def resume_writing(self) -> None:
        # Not at once: a transport calls this from inside its own writing, which is not safe to enter again.
        self._resumption = self._loop.call_soon(self._write_on)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        self._writer.close()
        self._is_lost = True
        if self._exchange:
            self._give_up()
        else:
            self._slot.release()

    # The exchange's Output.

    def begin(self, status: int, headers: HeaderList, body: bytes | None) -> None:
        current = self._current
        assert current
        current.pieces = None  # the rest of a refused body is read: most clients look no sooner for an answer
        self._is_chunked = body is None and current.is_http_1_1  # else closing ends the body
        if self._is_chunked:
            headers.append((b"transfer-encoding", b"chunked"))
        if self._holds_back_body and not current.is_whole:
            current.keeps_alive = False  # whether a body follows is now the client's choice
        if not current.keeps_alive:
            headers.append((b"connection", b"close"))
        head = render_head(status, headers)
        self._has_begun_response = True
        self._writer.write(head, body if body and current.request.method != "HEAD" else b"")

    async def write(self, piece: bytes) -> None:
        if self._is_chunked:
            self._writer.write(b"%x\r\n" % len(piece), piece + b"\r\n")
        else:
            self._writer.write(b"", piece)
        while self._writer.is_behind:
            self._has_room.clear()
            await self._has_room.wait()

    def write_trailer(self, name: bytes, value: bytes) -> None:
        if self._current and b"trailers" in self._current.request.headers.get(b"te", b"").lower():
            self._trailer = b"%s: %s\r\n" % (name, value)

    def finish(self, *, is_whole: bool) -> None:
        self._exchange = None
        if self._is_lost:
            self._slot.release()
        elif self._current:  # else it was given up
            self._current.keeps_alive &= is_whole
            if is_whole and self._is_chunked:
                self._writer.write(b"0\r\n%s\r\n" % self._trailer)
                self._trailer = b""
            if not self._writer.is_behind:
                self._go_on()

    @property
    def _awaits_body(self) -> bool:
        return bool(self._exchange and self._exchange.wants_body)

    def _advance(self) -> None:
        """Open the next request if none is open, and give the open one what has come of its body."""
        requests = self._parser.requests
        if self._current is None and requests:
            self._open(requests.popleft())
        if (current := self._current) and (exchange := self._exchange):
            if exchange.wants_body:
                piece, current.pieces = b"".join(current.pieces or ()), []
                if current.is_whole:
                    self._slot.mark_busy()
                exchange.feed(piece, is_last=current.is_whole)
            if not exchange.wants_body:
                current.pieces = None
        if bool(requests) != self._is_paused and not self._transport.is_closing():
            self._is_paused, self._read_since = bool(requests), self._loop.time()
            (self._transport.pause_reading if requests else self._transport.resume_reading)()

    def _open(self, incoming: IncomingRequest) -> None:
        self._current, self._has_begun_response = incoming, False
        self._holds_back_body = (
            not incoming.is_whole
            and incoming.is_http_1_1  # RFC 9110, 10.1.1: the expectation of an HTTP/1.0 request is ignored
            and incoming.request.headers.get(b"expect", b"").strip().lower() == b"100-continue"
        )
        self._exchange = exchange = Exchange(self._service, incoming.request, self)
        exchange.open()
        if self._holds_back_body and exchange.wants_body:
            self._holds_back_body = False
            self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _write_on(self) -> None:
        self._writer.resume()
        if not self._writer.is_behind:
            self._has_room.set()
            if self._current and not (self._exchange or self._is_lost):
                self._go_on()

    def _go_on(self) -> None:
        assert self._current
        last, self._current, self._read_since = self._current, None, self._loop.time()
        self._slot.mark_idle()
        if not last.keeps_alive:
            self._close(has_unread_input=self._parser.is_in_request or self._is_paused)
        elif self._parser.requests:
            # Later, as this may be a model's callback, and others get their turn first.
            self._loop.call_soon(self._advance)

    def _refuse(self, refusal: RefusalError) -> None:
        current = self._current
        if current and (current.is_whole or self._has_begun_response):
            # An earlier request is still answered. Closing then tells the client that the rest were not.
            self._takes_input = current.keeps_alive = False
            return
        if self._takes_input and not self._parser.requests:
            response = error_response(refusal.message, refusal.status)
            added = [(b"x-request-id", choose_request_id(None)), (b"connection", b"close")]
            self._writer.write(
                render_head(refusal.status, response.raw_headers + added), bytes(response.body)
            )
        self._close(has_unread_input=True)

    def _close(self, *, has_unread_input: bool) -> None:
        """Closing with unread input resets the connection, and the client may then lose its answer."""
        self._give_up()
        if has_unread_input and not self._transport.is_closing() and self._transport.can_write_eof():
            self._read_since = self._loop.time()
            self._transport.write_eof()
            self._advance()  # to read on, if reading was paused
        else:
            self._transport.close()

    def _give_up(self) -> None:
        """Cancelling a request stops its work."""
        self._takes_input, self._current = False, None
        self._parser.requests.clear()
        if self._exchange:
            self._exchange.cancel()

    def _watch(self) -> None:
        """One slow timer for every deadline, as setting one for each request costs more."""
        now, timeouts = self._loop.time(), self._timeouts
        self._timer = self._loop.call_later(timeouts.stall_s / 4, self._watch)
        progress = (self._transport.get_write_buffer_size(), self._writer.pieces_read)
        if not (progress[0] or self._writer.is_behind) or progress != self._write_progress:
            self._write_progress, self._written_since = progress, now
        quiet_s = 0 if self._is_paused else now - self._read_since
        if now - self._written_since >= timeouts.stall_s:
            self.abort()
        elif not self._current and quiet_s >= (timeouts.idle_s if self._takes_input else timeouts.stall_s):
            self._transport.close()
        elif self._takes_input and self._parser.is_in_request and quiet_s >= timeouts.stall_s:
            self._refuse(RefusalError(408, f"The request stalled for {timeouts.stall_s:g} s."))
