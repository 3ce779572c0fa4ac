"""One client's HTTP/2 connection. httpunk speaks the protocol; this gives it a socket, and keeps the time.

grpcio's servers are not used: with one client, even an empty echo on them is slower than all of Triton.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from httpunk import Backend, H2Server, HTTPunkError
from httpunk.h2.server import ServerRequest

from handrail.core.capacity import Capacity
from handrail.core.errors import ErrorCode, HandrailError, cancelled_error
from handrail.protocols.grpc.call import PIECE_BYTES, WINDOW_BYTES, GrpcCall
from handrail.protocols.grpc.wire import MAX_MESSAGE_BYTES
from handrail.server.connections import ClientTimeouts, Slot
from handrail.server.listener import ClientConnection

MAX_CALLS = 2048  # a client keeps any more waiting on its own side

_QUICK_S = 0.02  # a call that ends within this is spared the task that listens for its cancellation
_FAREWELL_S = 1.0
# Input that is this slow to read is a flood of tiny frames, and gets only so much of each turn of the loop.
_DENSE_S_PER_BYTE, _DENSE_BYTES = 2e-8, 2**14
_MAX_FRAME_BYTES = 2**17  # each frame costs Python microseconds, and half of one is in no budget
_PING = b"\0\0\x08\x06" + bytes(13)  # the whole frame, which httpunk has no call to send
_SETTINGS_ACK = b"\0\0\0\x04\x01" + bytes(4)
_PREFACE_BYTES, _FRAME_HEAD_BYTES = 24, 9


class _AckFinder:
    """httpunk 0.4 decodes all of a read before it acts on any frame, so it would drop a client whose first
    large frame came in one read with its acknowledgement of our settings. That read must be cut in two."""

    def __init__(self) -> None:
        self._unseen = b""  # less than a frame's head
        self._start = _PREFACE_BYTES  # of the next frame, in that

    def end_in(self, data: bytes) -> int | None:
        joined, start = self._unseen + data, self._start
        while len(head := joined[start : start + _FRAME_HEAD_BYTES]) == _FRAME_HEAD_BYTES:
            start += _FRAME_HEAD_BYTES + int.from_bytes(head[:3])
            if head == _SETTINGS_ACK:
                return start - len(self._unseen)
        self._unseen, self._start = head, max(start - len(joined), 0)
        return None


class GrpcConnection(ClientConnection):
    _transport: asyncio.Transport

    def __init__(
        self,
        answer: Callable[[GrpcCall], Awaitable[None]],
        capacity: Capacity,
        max_message_bytes: int,
        timeouts: ClientTimeouts,
        slot: Slot,
    ) -> None:
        self.client = "unknown"
        self.capacity = capacity
        self.max_message_bytes = min(max_message_bytes, MAX_MESSAGE_BYTES)
        self.progress_bytes = timeouts.progress_bytes
        self.request_bytes = self._open_requests = 0
        self._loop = asyncio.get_running_loop()
        self._answer = answer
        self._stall_s = timeouts.stall_s
        self._slot = slot
        self._received: deque[bytes] = deque()  # b"" is the end
        self._ack_finder: _AckFinder | None = _AckFinder()
        self._arrival: asyncio.Future[None] | None = None
        self.is_writable = asyncio.Event()
        self.is_writable.set()
        self._calls: dict[GrpcCall, asyncio.Task[None] | None] = {}  # each with its watcher
        self._heard_s = self._fed_s = monotonic()
        self._fed_bytes = 0
        self.is_draining = self._has_unwatched = self._is_lost = self._is_closed = False
        self._server = H2Server(
            self,
            backend=Backend.asyncio,
            max_concurrent_streams=MAX_CALLS,
            max_pending_accept_reset_streams=MAX_CALLS,  # a client may cancel them all at once
            max_local_error_reset_streams=None,  # it would count each frame that crosses its call's refusal
            initial_window_size=WINDOW_BYTES,
            initial_connection_window_size=4 * WINDOW_BYTES,  # so that a stream held back stops no other
            data_frame_budget=4 * WINDOW_BYTES,  # such a stream's window may fill with tiny frames
            max_header_list_size=2**19,  # httpunk 0.4 silently drops any more; the gate refuses far less
            max_frame_size=_MAX_FRAME_BYTES,
            max_send_buf_size=PIECE_BYTES,
            auto_date_header=False,
        )

    def drain(self) -> None:
        """Send GOAWAY, and close when the open calls have ended."""
        if not self._is_lost:
            self.is_draining = True
            if not self._is_closed:
                self._farewell = asyncio.ensure_future(self._server.graceful_shutdown())
            for call in self._calls:
                if call.on_drain:
                    call.on_drain()
            self._timer.cancel()
            self._heard_s = monotonic()
            self._watch()

    def abort(self) -> None:
        self._transport.abort()

    def count_requests(self, change: int) -> None:
        self._open_requests += change
        (self._slot.mark_busy if self._open_requests else self._slot.mark_idle)()

    # What the event loop calls.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self.client = (transport.get_extra_info("peername") or [self.client])[0]
        self._serving = self._loop.create_task(self._serve())
        self._watch()

    def data_received(self, data: bytes) -> None:
        if self._is_closed:
            return
        self._heard_s = monotonic()
        if not self._open_requests:
            self._slot.mark_idle()
        if self._ack_finder and (end := self._ack_finder.end_in(data)):
            self._ack_finder = None
            self._received.extend(filter(None, (data[:end], data[end:])))
        else:
            self._received.append(data)
        if len(self._received) >= 2 and not self._is_lost:
            self._transport.pause_reading()
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def pause_writing(self) -> None:
        self.is_writable.clear()

    def resume_writing(self) -> None:
        self._heard_s = monotonic()
        self.is_writable.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_lost = True
        self._timer.cancel()
        self.is_writable.set()
        self.close()
        self._leave_if_done()

    # What httpunk calls.

    async def receive_some(self, max_bytes: int) -> bytes:
        """A client that does not read is not heard, or the answers to its pings and resets would pile up."""
        is_dense = monotonic() - self._fed_s > self._fed_bytes * _DENSE_S_PER_BYTE
        if self._received:
            await asyncio.sleep(0)
        else:
            self._arrival = self._loop.create_future()
            await self._arrival
        if not self.is_writable.is_set():
            await self.is_writable.wait()
        data = self._received.popleft()
        if is_dense and len(data) > _DENSE_BYTES:
            self._received.appendleft(data[_DENSE_BYTES:])
            data = data[:_DENSE_BYTES]
        elif len(self._received) == 1 and not self._transport.is_closing():
            self._transport.resume_reading()
        self._fed_s, self._fed_bytes = monotonic(), len(data)
        return data

    async def send_all(self, data: memoryview) -> None:
        if self._is_closed or self._transport.is_closing():
            raise BrokenPipeError
        self._transport.write(data[:])  # httpunk releases its own view, and reuses no buffer that has another
        if not self.is_writable.is_set():
            await self.is_writable.wait()

    def close(self) -> None:
        """Closing with input on its way would reset the connection, and the client might lose its answers."""
        if self._is_closed:
            return
        self.data_received(b"")
        self._is_closed = True
        if not self._transport.is_closing():
            self._transport.resume_reading()
            (self._transport.write_eof if self._transport.can_write_eof() else self._transport.close)()

    async def _serve(self) -> None:
        with suppress(HTTPunkError, OSError):
            async with self._server:
                async for request in self._server:
                    self._loop.create_task(self._run(request))  # `_calls` holds it from its first step
        self.close()
        del self._server  # it refers back to this, and the collector does not know how large its buffers are

    async def _run(self, request: ServerRequest) -> None:
        call = GrpcCall(request, self)
        self._calls[call] = None
        self._watch_calls_soon()
        try:
            await self._answer(call)
        finally:
            call.release()
            if watcher := self._calls.pop(call):
                watcher.cancel()
            if self.is_draining:  # the farewell is counted from here, as its answer is still on its way
                self._heard_s = monotonic()
            self._leave_if_done()

    def _watch_calls_soon(self) -> None:
        if not self._has_unwatched:
            self._has_unwatched = True
            self._loop.call_later(_QUICK_S, self._watch_calls)

    def _watch_calls(self) -> None:
        self._has_unwatched, now_s = False, monotonic()
        for call in [call for call, watcher in self._calls.items() if watcher is None]:
            if now_s - call.began_s >= _QUICK_S / 2:
                self._calls[call] = self._loop.create_task(_interrupt_when_abandoned(call))
            else:
                self._watch_calls_soon()

    def _watch(self) -> None:
        """One slow timer for every stall."""
        stall_s, silent_s = self._stall_s, monotonic() - self._heard_s
        self._timer = self._loop.call_later((_FAREWELL_S if self.is_draining else stall_s) / 4, self._watch)
        if silent_s >= (_FAREWELL_S if self.is_draining and not self._calls else 2 * stall_s):
            self.abort()
        elif silent_s >= stall_s and not (self._is_closed or self._transport.is_closing()):
            self._transport.write(_PING)
        for call in self._calls:
            if call.stalled_s >= stall_s:
                call.interrupt(HandrailError(f"A message stalled for {stall_s:g} s.", ErrorCode.TIMED_OUT))

    def _leave_if_done(self) -> None:
        if self._is_lost and not self._calls:
            self._slot.release()


async def _interrupt_when_abandoned(call: GrpcCall) -> None:
    try:
        with suppress(HTTPunkError):
            async with asyncio.timeout((deadline_s := call.deadline_s) and deadline_s - monotonic()):
                await call.request.reset_received()
        call.interrupt(cancelled_error())
    except TimeoutError:
        call.interrupt(HandrailError("The call's deadline has passed.", ErrorCode.TIMED_OUT))
