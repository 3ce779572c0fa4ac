"""`--timeout`: ends the calls that a worker has had for too long, and then the worker if it keeps them."""

import asyncio
import time
from collections.abc import Iterable
from typing import Protocol

from handrail.supervisor.calls import OpenCall

# How long after its deadline a call must have been given up. The long one is for a worker that others are
# using, or that is not stuck in the call itself, as an engine in the middle of a step.
_SHORT_GRACE_S = 1.0
_LONG_GRACE_RANGE_S = (3.0, 60.0)
_OVERDUE_POLL_S = 0.25


class TimedWorker(Protocol):
    @property
    def batch_began_ns(self) -> int | None:
        """None between batches."""

    @property
    def held_calls(self) -> Iterable[OpenCall]: ...

    def expire(self, call: OpenCall) -> None:
        """May be repeated."""

    def give_up(self) -> None: ...


class Deadlines:
    """One timer, for the oldest piece of work, as setting one for each call costs more."""

    def __init__(self, timeout_s: float, watched: TimedWorker) -> None:
        self._timeout_s = timeout_s
        self._long_grace_s = sorted([timeout_s, *_LONG_GRACE_RANGE_S])[1]
        self._watched = watched
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Called when a batch begins, unless straight after another: the timer runs as long as they do."""
        if self._timeout_s and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._check)

    def stop(self) -> None:
        self._timeout_s = 0
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer, batch_began_ns = None, self._watched.batch_began_ns
        overdue_s = [] if batch_began_ns is None else [self._overdue_s(batch_began_ns)]
        for call in list(self._watched.held_calls):
            if execution := call.progress.execution:
                overdue_s.append(self._overdue_s(execution.started_ns))
                if overdue_s[-1] >= 0:
                    self._watched.expire(call)
        if not overdue_s:
            return
        is_stuck_alone = batch_began_ns is not None and min(overdue_s) >= _SHORT_GRACE_S
        if is_stuck_alone or max(overdue_s) >= self._long_grace_s:
            self._watched.give_up()
        else:
            delay_s = min(-one if one < 0 else _OVERDUE_POLL_S for one in overdue_s)
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._check)

    def _overdue_s(self, began_ns: int) -> float:
        return (time.monotonic_ns() - began_ns) / 1e9 - self._timeout_s
