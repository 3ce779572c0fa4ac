"""The way to the front for a process that the model forks, such as one of a `multiprocessing.Pool`.

The worker relays for it. A child connects on first use, by passing the worker one end of a socket pair, so
there is no address that another process could reach.
"""

import itertools
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from handrail.core.events import Reply
from handrail.core.runtime import Front
from handrail.core.upstream import Notice, Question
from handrail.wire import codec
from handrail.wire.frames import Ask, Withdraw
from triton_python_backend_utils._host import BackendHost, Stage

_Jobs = queue.SimpleQueue[Callable[[], object]]


def serve_forked_children(host: BackendHost) -> None:
    arrivals, entrance = socket.socketpair(type=socket.SOCK_DGRAM)
    jobs: _Jobs = queue.SimpleQueue()
    _start(partial(_accept, arrivals, host.front, jobs))
    _start(partial(_work_off, jobs))

    def enter_child() -> None:
        host.front, host.batch_threads = _ChildFront(entrance), set()
        if host.stage is Stage.LOADING:  # a pool that `initialize` makes would never learn of its return
            host.stage = Stage.SERVING

    os.register_at_fork(after_in_child=enter_child)


class _ChildFront:
    def __init__(self, entrance: socket.socket) -> None:
        self._entrance = entrance
        self._connection: socket.socket | None = None
        self._lock = threading.Lock()
        self._ask_ids = itertools.count()
        self._open_asks: dict[int, Callable[[Reply], None]] = {}

    def tell(self, notice: Notice) -> None:
        self._send(notice)

    def ask(self, question: Question, deliver: Callable[[Reply], None]) -> Callable[[], None]:
        self._open_asks[ask_id := next(self._ask_ids)] = deliver
        self._send(Ask(ask_id, question))
        return partial(self._send, Withdraw(ask_id))

    def answer_probes(self, is_ready: Callable[[], bool]) -> None:
        """Only the worker is probed."""

    def _send(self, frame: Ask | Withdraw | Notice) -> None:
        with self._lock:
            if self._connection is None:
                self._connection, far_end = socket.socketpair()
                with far_end:
                    socket.send_fds(self._entrance, [b"\0"], [far_end.fileno()])
                _start(partial(self._read, self._connection))
            self._connection.sendall(codec.encode(frame))

    def _read(self, connection: socket.socket) -> None:
        for reply in _frames(connection):
            (self._open_asks.pop(reply.call_id) if reply.final else self._open_asks[reply.call_id])(reply)


class _ChildProxy:
    """The worker's end for one child. A child that dies has its calls cancelled."""

    def __init__(self, connection: socket.socket, front: Front, jobs: _Jobs) -> None:
        self._connection = connection
        self._front = front
        self._jobs = jobs
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()  # a child may be slow to read
        self._withdrawals: dict[int, Callable[[], None]] = {}  # only jobs touch this

    def read(self) -> None:
        for frame in _frames(self._connection):
            self._jobs.put(partial(self._pass_up, frame))
        self._jobs.put(self._end)

    def write(self) -> None:
        with self._connection:
            while reply := self._replies.get():
                with suppress(OSError):
                    self._connection.sendall(codec.encode(reply))

    def _pass_up(self, frame: Ask | Withdraw | Notice) -> None:
        match frame:
            case Ask(ask_id, question):
                self._withdrawals[ask_id] = self._front.ask(
                    question, lambda reply: self._jobs.put(partial(self._pass_down, ask_id, reply))
                )
            case Withdraw(ask_id):
                if withdraw := self._withdrawals.get(ask_id):
                    withdraw()
            case _:
                self._front.tell(frame)

    def _pass_down(self, ask_id: int, reply: Reply) -> None:
        if ask_id in self._withdrawals:
            self._replies.put(replace(reply, call_id=ask_id))
            if reply.final:
                del self._withdrawals[ask_id]

    def _end(self) -> None:
        self._replies.put(None)
        while self._withdrawals:
            self._withdrawals.popitem()[1]()


def _accept(arrivals: socket.socket, front: Front, jobs: _Jobs) -> None:
    while True:
        for descriptor in socket.recv_fds(arrivals, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            proxy = _ChildProxy(socket.socket(fileno=descriptor), front, jobs)
            _start(proxy.read)
            _start(proxy.write)


def _work_off(jobs: _Jobs) -> None:
    """One thread asks for all children. It is older than any, so `Scopes` lends none a later API key."""
    while True:
        jobs.get()()


def _frames(connection: socket.socket) -> Iterator[Any]:
    with connection.makefile("rb") as stream, suppress(EOFError, OSError):
        while True:
            yield codec.read_packet(stream)


def _start(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="handrail-fork", daemon=True).start()
