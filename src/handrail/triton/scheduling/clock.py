"""Time as the schedulers see it, so that tests can run them on a clock of their own."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

_LONGEST_SLEEP_NS = 3600 * 10**9  # a request may name a timeout that no float can hold


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def call_at(self, due_ns: int, callback: Callable[[], None]) -> Timer:
        """It rings once, never early and never before this returns. Then the model looks for a batch."""


class LoopClock:
    def __init__(self, dispatch: Callable[[], None]) -> None:
        self._dispatch = dispatch

    def now_ns(self) -> int:
        return time.monotonic_ns()

    def call_at(self, due_ns: int, callback: Callable[[], None]) -> Timer:
        return _LoopTimer(due_ns, callback, self._dispatch)


class _LoopTimer:
    """uvloop rounds timers to milliseconds, and a batching delay is often shorter than one."""

    def __init__(self, due_ns: int, *callbacks: Callable[[], None]) -> None:
        self._due_ns = due_ns
        self._callbacks = callbacks
        self._timer = self._sleep()

    def cancel(self) -> None:
        self._timer.cancel()

    def _sleep(self) -> asyncio.TimerHandle:
        rest_ns = min(self._due_ns - time.monotonic_ns(), _LONGEST_SLEEP_NS)
        return asyncio.get_running_loop().call_later(rest_ns / 10**9, self._wake)

    def _wake(self) -> None:
        if time.monotonic_ns() < self._due_ns:
            self._timer = self._sleep()
        else:
            for callback in self._callbacks:
                callback()
