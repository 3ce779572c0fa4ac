"""Lets a vision tower stop between two operations, and go on after the engine has taken other steps.

The work runs as a greenlet, so a model's own code needs no change. On a thread it would keep a second team
of OpenMP's, which slows decoding. What it shares with the steps between is its caller's to put in place.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Generic, TypeVar

_T = TypeVar("_T")

_switch_back: ContextVar[Callable[[], object]] = ContextVar("switch_back")  # each greenlet has its own


def is_pausable() -> bool:
    return _switch_back.get(None) is not None


def pause() -> None:
    """Does nothing outside a `Pausable`."""
    if switch_back := _switch_back.get(None):
        switch_back()


class Pausable(Generic[_T]):
    """For one thread. Dropping it unwinds the work, which must not refer to it: that cycle is never freed."""

    def __init__(self, work: Callable[[], _T]) -> None:
        from greenlet import getcurrent, greenlet  # --accelerate never pauses, and may run without it

        self._greenlet = greenlet(partial(_run, work, getcurrent().switch))

    def advance(self, should_stop: Callable[[], bool]) -> _T | None:
        """The work's result, or None if it has paused. After a result or an error it is spent."""
        while True:
            result: _T = self._greenlet.switch()
            if self._greenlet.dead:
                return result
            if should_stop():
                return None


def _run(work: Callable[[], _T], switch_back: Callable[[], object]) -> _T:
    _switch_back.set(switch_back)
    return work()
