"""The worker's ends of the sockets to the front process."""

import itertools
import os
import signal
import socket
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedReader
from typing import Any, NoReturn

from handrail.core.errors import cancelled_error
from handrail.core.events import Readiness, Reply
from handrail.core.records import Buffer
from handrail.core.requests import Request
from handrail.core.runtime import Call
from handrail.core.upstream import Notice, Question
from handrail.patches.scopes import Scopes
from handrail.wire import (
    codec,
    tensor_packets,  # noqa: F401
)
from handrail.wire.area import NO_AREA, map_area
from handrail.wire.frames import (
    Ask,
    Batch,
    BatchTaken,
    Cancel,
    FromWorker,
    GpuMemory,
    Load,
    MeasureGpus,
    Probe,
    Retire,
    Withdraw,
)
from handrail.worker.gpu_memory import gpu_bytes
from handrail.worker.polling import BUFFER_BYTES, PollingReader

_BATCH_TAKEN = BatchTaken()
_OPEN_CALLS_POLL_S = 0.01
_REMEMBERED_CANCELS = 4096  # well above the calls that can be on their way here at once


class _Gathered(threading.local):
    packet: codec.PacketBuilder | None = None


class FrontChannel:
    """A thread reads interruptions, so a cancellation or the front's death is seen while user code runs."""

    def __init__(self, descriptors: Sequence[int], scopes: Scopes) -> None:
        self._scopes = scopes
        self._area = map_area(descriptors[0])
        os.close(descriptors[0])
        self._sockets = [socket.socket(fileno=descriptor) for descriptor in descriptors[1:]]
        commands, interruptions, self._outgoing = self._sockets
        self._command_reader = PollingReader(commands)
        self._commands = _read_frames(BufferedReader(self._command_reader, BUFFER_BYTES), self._area)
        self._interruptions = _read_frames(interruptions.makefile("rb"), NO_AREA)
        self._send_lock = threading.RLock()
        self._main_thread_id = threading.get_ident()
        self._delayed = codec.PacketBuilder()  # replies that leave with BatchTaken
        self._gathered = _Gathered()
        self._open_calls: dict[int, Call] = {}
        self._cancelled_ids: OrderedDict[int, None] = OrderedDict()  # a Cancel may overtake its Batch
        self._open_asks: dict[int, Callable[[Reply], None]] = {}
        self._ask_ids = itertools.count()
        self._is_ready: Callable[[], bool] = lambda: True
        self._is_retired = self._skips_early = self._is_early = False

    def open(self) -> Load:
        for connection in self._sockets:
            connection.set_inheritable(False)
        load = next(self._commands)
        assert isinstance(load, Load)
        os.register_at_fork(after_in_child=self._disown)
        threading.Thread(target=self._read_interruptions, name="handrail-channel", daemon=True).start()
        return load

    def close(self) -> None:
        """Say that nothing more will come. The front then ends this process, if it does not exit."""
        with suppress(OSError):
            self._outgoing.shutdown(socket.SHUT_WR)

    def next_batch(self) -> list[Call] | None:
        """None when it is time to stop."""
        while isinstance(batch := next(self._commands), Batch):
            self._is_early = batch.is_early
            if batch.is_early and self._skips_early:
                continue  # the front gives it to the next worker
            if batch.is_early or self._open_calls:
                self._command_reader.pause_polling()
            calls = [self._open_call(call_id, one, batch.scope) for call_id, one in batch.requests.items()]
            if not (batch.is_early and calls[0].cancelled):
                self._scopes.admit(batch.scope, self._open_calls.values())
                return calls
            calls[0].fail(cancelled_error())
            self.end_batch()
        while self._is_retired and self._open_calls:  # the front bounds this
            time.sleep(_OPEN_CALLS_POLL_S)
        return None

    def end_batch(self) -> None:
        self._delayed.add(_BATCH_TAKEN)
        with self._send_lock:  # so that the front, by the order of the frames, draws the same line
            self._skips_early = self._is_retired
            self._write(self._delayed.take(NO_AREA if self._is_early else self._area))

    def send(self, frame: FromWorker) -> None:
        self._write(codec.encode_parts(frame))

    def tell(self, notice: Notice) -> None:
        self.send(notice)

    def ask(self, question: Question, deliver: Callable[[Reply], None]) -> Callable[[], None]:
        ask_id = next(self._ask_ids)
        self._open_asks[ask_id] = deliver
        self.send(Ask(ask_id, question, self._scopes.current))
        return lambda: self.send(Withdraw(ask_id))

    def answer_probes(self, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready

    def _write(self, parts: Sequence[Buffer]) -> None:
        try:
            with self._send_lock:
                for part in parts:
                    self._outgoing.sendall(part)
        except OSError:
            _exit_with_children()

    def _disown(self) -> None:
        """A forked child that returns from the user's code must exit, not answer a second time."""
        self._send_lock, self._area = threading.RLock(), NO_AREA
        for connection in self._sockets:
            if (descriptor := connection.detach()) >= 0:
                os.close(descriptor)

    def _open_call(self, call_id: int, request: Request, scope: str | None) -> Call:
        """This and `_cancel` each write before they read, so one of them always sees the other."""
        call = Call(
            call_id, request, self._deliver, scope, self._retire, self._send_for_call, self._gathering
        )
        self._open_calls[call_id] = call
        if call_id in self._cancelled_ids:
            call.cancelled = True
        return call

    def _retire(self, fault: str) -> None:
        with self._send_lock:
            if not self._is_retired:
                self._is_retired = True
                self.send(Retire(fault))

    def _cancel(self, call_id: int) -> None:
        self._cancelled_ids[call_id] = None
        if call := self._open_calls.get(call_id):
            call.cancelled = True
        if len(self._cancelled_ids) > _REMEMBERED_CANCELS:
            self._cancelled_ids.popitem(last=False)

    def _deliver(self, reply: Reply) -> None:
        may_wait = reply.final and self._open_calls.pop(reply.call_id).ends_with_batch
        if may_wait and threading.get_ident() == self._main_thread_id:
            self._delayed.add(reply)
        else:
            self._send_for_call(reply)

    def _send_for_call(self, frame: FromWorker) -> None:
        if (packet := self._gathered.packet) is None:
            self.send(frame)
        else:
            packet.add(frame)

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        """Each write wakes the front, which may take a core from the engine and clear its cache."""
        self._gathered.packet = packet = codec.PacketBuilder()
        try:
            yield
        finally:
            self._gathered.packet = None
            if packet.nodes:
                self._write(packet.take())

    def _read_interruptions(self) -> None:
        while True:
            match next(self._interruptions):
                case Cancel(call_id):
                    self._cancel(call_id)
                case Reply(ask_id, final=final) as reply:
                    (self._open_asks.pop(ask_id) if final else self._open_asks[ask_id])(reply)
                case MeasureGpus():
                    self.send(GpuMemory(gpu_bytes() or 0))
                case Probe():
                    threading.Thread(
                        target=self._report_readiness, name="handrail-probe", daemon=True
                    ).start()

    def _report_readiness(self) -> None:
        self.send(Readiness(self._is_ready()))


def _read_frames(stream: BufferedReader, area: memoryview) -> Iterator[Any]:
    try:
        while True:
            yield from codec.read_values(stream, area)
    except (EOFError, OSError):
        _exit_with_children()


def _exit_with_children() -> NoReturn:
    """The front has gone, so nobody else will end this process group."""
    if os.getpgrp() == os.getpid():  # false in a forked child, which must take only itself
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
