"""Many calls open at once, in libraries that were written for one.

Each call has a thread, and only the thread that holds the lock runs. It gives the lock up where it waits: for
the engine, or for a file to be fetched and decoded. So a tokenizer's settings stay as a call left them until
it next waits, and no longer.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

from handrail.core.errors import cancelled_error
from handrail.core.phases import Phase
from handrail.core.runtime import Call
from handrail.patches.user_code_lock import UserCodeLock

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# For each API key; all keys together have twice as many. A large call may hold many decoded pictures.
_SMALL_CALLS, _LARGE_CALLS = 32, 8
_ITEMS_AT_ONCE = 16  # of one call's list
_ITEM_THREADS = 64
_HAND_OVER_S = 1e-4  # a lock that is taken again at once never reaches those that wait for it


class _Lane:
    """Small calls have one of their own, so that they never wait for a large one to end."""

    def __init__(self, calls_per_key: int) -> None:
        self.items = ThreadPoolExecutor(_ITEM_THREADS, "pipeline-item")
        self._calls = ThreadPoolExecutor(2 * calls_per_key, "pipeline-call")
        self._calls_per_key = calls_per_key
        self._lock = threading.Lock()
        self._running = Counter[str | None]()
        self._waiting: dict[Call, Callable[[], None]] = {}  # oldest first

    def submit(self, call: Call, answer: Callable[[], None]) -> None:
        with self._lock:
            self._waiting[call] = answer
            self._admit(call)
            if call in self._waiting:
                call.enter(Phase.QUEUE)

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
        for pool in (self._calls, self.items):
            pool.shutdown(wait=False)

    def _admit(self, newcomer: Call | None = None) -> None:
        for call in [call for call in self._waiting if call.cancelled]:
            del self._waiting[call]
            call.fail(cancelled_error())
        while self._waiting and self._running.total() < 2 * self._calls_per_key:
            call = min(self._waiting, key=lambda call: self._running[call.scope])
            if self._running[call.scope] == self._calls_per_key:
                return
            self._running[call.scope] += 1
            if call is not newcomer:
                call.enter(Phase.COMPUTE)
            self._calls.submit(self._run, call, self._waiting.pop(call))

    def _run(self, call: Call, answer: Callable[[], None]) -> None:
        try:
            answer()
        finally:
            with self._lock:
                self._running[call.scope] -= 1
                self._admit()


class _CurrentCall(threading.local):
    call: Call | None = None
    lane: _Lane | None = None  # None where a list's items go one after another


class CallThreads:
    def __init__(self) -> None:
        self._lock = UserCodeLock()
        self._small, self._large = _Lane(_SMALL_CALLS), _Lane(_LARGE_CALLS)
        self._state = _CurrentCall()

    @property
    def call(self) -> Call | None:
        """The one that this thread works for. None while the model loads."""
        return self._state.call

    @property
    def is_small(self) -> bool:
        """Whether this thread's call is one of the many that are open because they take little memory."""
        return self._state.lane is self._small

    def run(self, call: Call, work: Callable[[], _Result], lane: _Lane | None = None) -> _Result:
        """On this thread."""
        with self._lock.held():
            self._state.call, self._state.lane = call, lane
            try:
                return work()
            finally:
                self._state.call = None

    def submit(self, call: Call, answer: Callable[[], None], *, is_large: bool) -> None:
        """`answer` must end the call, and raise nothing."""
        lane = self._large if is_large else self._small
        lane.submit(call, lambda: self.run(call, answer, lane))

    def unlocked(self) -> AbstractContextManager[None]:
        """Lets other calls run during the block, which must touch nothing of the pipeline's."""
        return self._lock.yielded() if self._lock.can_yield else nullcontext()

    def wait(self, future: Future[_Result]) -> _Result:
        with self.unlocked():
            return future.result()

    def give_way(self) -> None:
        """Between the parts of a long piece of work."""
        with self.unlocked():
            time.sleep(_HAND_OVER_S)
        self.check_wanted()

    def check_wanted(self) -> None:
        if (call := self.call) and (call.cancelled or call.ended):
            raise cancelled_error()

    def map(self, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """Several items are open at once, so that they share the engine's steps. Results are in order."""

        def do(item: _Item) -> _Result:
            self.check_wanted()
            return work(item)

        call, lane = self._state.call, self._state.lane
        if call is None or lane is None or len(items) == 1:
            return [do(item) for item in items]
        results: list[_Result] = []
        begun: deque[Future[_Result]] = deque()  # after a failure, the rest find that the call has ended
        with self.unlocked():
            for item in items:
                if len(begun) == _ITEMS_AT_ONCE:
                    results.append(begun.popleft().result())
                begun.append(lane.items.submit(self.run, call, partial(do, item)))
            return results + [future.result() for future in begun]

    def close(self) -> None:
        self._small.close()
        self._large.close()
