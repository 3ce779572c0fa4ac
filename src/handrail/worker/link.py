"""The worker's end of the socket to the front process."""

import itertools
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from handrail.core import codec
from handrail.core.events import Readiness
from handrail.core.frames import (
    Ask,
    Batch,
    Cancel,
    FromWorker,
    Load,
    Notice,
    Probe,
    Reply,
    Stop,
    ToWorker,
    Withdraw,
)
from handrail.core.runtime import Call
from handrail.core.upstream import Question


class Link:
    """A thread reads frames, so a cancellation or the front's death is noticed while user code runs."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._send_lock = threading.Lock()
        self._open_calls: dict[int, Call] = {}
        self._batches: queue.SimpleQueue[list[Call] | None] = queue.SimpleQueue()
        self._open_asks: dict[int, Callable[[Reply], None]] = {}
        self._ask_ids = itertools.count()
        self._is_ready: Callable[[], bool] = lambda: True

    def open(self) -> Load:
        load = self._receive()
        assert isinstance(load, Load)
        os.register_at_fork(after_in_child=self._disown)
        threading.Thread(target=self._read_frames, name="handrail-link", daemon=True).start()
        return load

    def close(self) -> None:
        """Say that nothing more will come. The front then ends this process, if it does not exit."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def next_batch(self) -> list[Call] | None:
        """None when it is time to stop."""
        return self._batches.get()

    def send(self, frame: FromWorker) -> None:
        packet = codec.encode(frame)
        try:
            with self._send_lock:
                self._connection.sendall(packet)
        except OSError:
            _exit_with_children()

    def tell(self, notice: Notice) -> None:
        self.send(notice)

    def ask(self, question: Question, deliver: Callable[[Reply], None]) -> Callable[[], None]:
        ask_id = next(self._ask_ids)
        self._open_asks[ask_id] = deliver
        self.send(Ask(ask_id, question))
        return lambda: self.send(Withdraw(ask_id))

    def answer_probes(self, is_ready: Callable[[], bool]) -> None:
        self._is_ready = is_ready

    def _disown(self) -> None:
        """A forked child that returns from the user's code must exit, not answer a second time."""
        self._send_lock = threading.Lock()
        if (descriptor := self._connection.detach()) >= 0:
            os.close(descriptor)

    def _deliver(self, reply: Reply) -> None:
        self.send(reply)
        if reply.final:
            del self._open_calls[reply.call_id]

    def _receive(self) -> ToWorker:
        try:
            frame: ToWorker = codec.read_packet(self._incoming)
        except (EOFError, OSError):
            _exit_with_children()
        return frame

    def _read_frames(self) -> None:
        while True:
            match self._receive():
                case Batch(requests):
                    calls = {key: Call(key, request, self._deliver) for key, request in requests.items()}
                    self._open_calls.update(calls)
                    self._batches.put(list(calls.values()))
                case Cancel(call_id) if call := self._open_calls.get(call_id):
                    call.cancelled = True
                case Reply(ask_id, final=final) as reply:
                    (self._open_asks.pop(ask_id) if final else self._open_asks[ask_id])(reply)
                case Probe():
                    threading.Thread(
                        target=self._report_readiness, name="handrail-probe", daemon=True
                    ).start()
                case Stop():
                    self._batches.put(None)

    def _report_readiness(self) -> None:
        self.send(Readiness(self._is_ready()))


def _exit_with_children() -> NoReturn:
    """The front has gone, so nobody else will end this process group."""
    if os.getpgrp() == os.getpid():  # false in a forked child, which must take only itself
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
