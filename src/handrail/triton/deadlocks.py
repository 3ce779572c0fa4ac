"""Finds models that wait for one another, and fails the newest wait among them.

A worker is blocked while its batch, or its `initialize`, waits for a call or a load. A call cannot end
if its own worker is blocked for good, or if it is queued and all the workers that may take it are.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from handrail.core.access import Caller, current_caller
from handrail.core.errors import HandrailError
from handrail.core.model import ModelInfo
from handrail.core.upstream import Asker
from handrail.supervisor.calls import OpenCall

# A batch may or may not be waiting for a call that a thread or a coroutine has made. It is taken to be,
# once both have lasted this long.
PRESUMED_BLOCKING_S = 10.0
_CHECK_INTERVAL_S = 0.25


class WatchedModel(Protocol):
    """One version of a Triton model."""

    info: ModelInfo
    is_starting: bool

    @property
    def overlaps(self) -> bool: ...

    def workers_for(self, call: OpenCall) -> list[Asker | None]:
        """Those that may take a queued call, with None for one that has yet to load."""


@dataclass(slots=True, eq=False)
class Wait:
    """An open question of one of `model`'s workers, and the work that its answer depends on."""

    deadlocks: "DeadlockDetector"
    model: WatchedModel
    worker: Asker
    blocks_batch: bool  # for certain
    began_ns: int = field(default_factory=time.monotonic_ns)
    calls: dict[OpenCall, WatchedModel] = field(default_factory=dict)
    loads: set[str] = field(default_factory=set)
    caller: Caller = field(default_factory=current_caller.get)


_Blocked = dict[Asker, list[Wait]]

# It follows a question into the steps of an ensemble, which run in tasks of their own.
_current: ContextVar[Wait | None] = ContextVar("wait", default=None)


def await_call(model: WatchedModel, call: OpenCall) -> None:
    if wait := _current.get():
        wait.calls = {other: callee for other, callee in wait.calls.items() if not other.has_ended}
        wait.calls[call] = model


def await_loads(names: Iterable[str]) -> None:
    """Due before a load is begun or waited for. HandrailError: it could never end."""
    if wait := _current.get():
        wait.loads = set(names)
        if cycle := wait.deadlocks.cycle_through(wait):
            raise HandrailError(f"A model cannot wait for its own load: {cycle}.")


class DeadlockDetector:
    def __init__(self) -> None:
        self._waits: dict[Wait, None] = {}  # oldest first
        self._timer: asyncio.TimerHandle | None = None

    @contextmanager
    def watch(self, model: WatchedModel, worker: Asker, *, blocks_batch: bool) -> Iterator[Wait]:
        """For a question that is answered in a task of its own."""
        _current.set(wait := Wait(self, model, worker, blocks_batch))
        self._waits[wait] = None
        self._check_soon()
        try:
            yield wait
        finally:
            del self._waits[wait]

    def cycle_through(self, wait: Wait) -> str | None:
        return _cycle_through(wait, self._blocked_for_good())

    def _check_soon(self) -> None:
        if self._waits and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_INTERVAL_S, self._check)

    def _check(self) -> None:
        self._timer = None
        self._check_soon()
        if not (blocked := self._blocked_for_good()):
            return
        for wait in reversed(self._waits):
            if not all(call.has_ended for call in wait.calls) and (cycle := _cycle_through(wait, blocked)):
                remedy = "Break the cycle, or raise the count in instance_group."
                message = f"These calls wait for one another, and no instance is free: {cycle}. {remedy}"
                for call in wait.calls:
                    call.end(HandrailError(message))
                return

    def _blocked_for_good(self) -> _Blocked:
        """All the blocked workers, less, again and again, those whose waits can end."""
        blocked: _Blocked = {}
        for wait in filter(_is_blocking, self._waits):
            blocked.setdefault(wait.worker, []).append(wait)
        while free := [
            worker for worker, waits in blocked.items() if not any(_blockers(one, blocked) for one in waits)
        ]:
            for worker in free:
                del blocked[worker]
        return blocked


def _is_blocking(wait: Wait) -> bool:
    if wait.blocks_batch or (wait.loads and wait.model.is_starting):
        return True
    if (batch_began_ns := wait.worker.batch_began_ns) is None:
        return False
    # Under --overlap, a later batch may be waiting for the turn of the one that made the call.
    may_wait = batch_began_ns <= wait.began_ns or wait.model.overlaps
    return may_wait and _is_long_ago(max(batch_began_ns, wait.began_ns))


def _is_long_ago(moment_ns: int) -> bool:
    return time.monotonic_ns() - moment_ns >= PRESUMED_BLOCKING_S * 1e9


def _blockers(wait: Wait, blocked: _Blocked) -> list[Asker]:
    """Those of the blocked workers that keep it from ending."""
    starting = ((worker, waits[0].model) for worker, waits in blocked.items() if waits[0].model.is_starting)
    found = [worker for worker, model in starting if model.info.name in wait.loads]
    for call, callee in wait.calls.items():
        if call.has_ended:
            continue
        if execution := call.progress.execution:
            # Under --overlap, the blocked batch keeps its turn from all the others. A decoupled model's
            # earlier request may have gone on to a thread, which needs no turn.
            needs_turn = callee.overlaps and (not callee.info.is_decoupled or _is_long_ago(wait.began_ns))
            holders = (worker for worker in blocked if call in worker.held_calls)
            # Between batches, what is blocked is the turn or the event loop, which all requests share.
            found += [
                one for one in holders if needs_turn or one.batch_began_ns in (None, execution.started_ns)
            ]
        elif blocked.keys() >= set(workers := callee.workers_for(call)):
            found += filter(None, workers)
    return found


def _cycle_through(first: Wait, blocked: _Blocked) -> str | None:
    """The models on a way from a wait back to its own worker."""
    if first not in blocked.get(first.worker, ()):
        return None
    paths, seen = [[first]], set()
    for path in paths:
        for worker in _blockers(path[-1], blocked):
            if worker is first.worker:
                names = (wait.model.info.name for wait in (*path, first))  # some for other clients' requests
                return " -> ".join(f"'{one}'" if first.caller.may_use(one) else "a model" for one in names)
            if worker not in seen:
                seen.add(worker)
                paths += [[*path, wait] for wait in blocked[worker]]
    return None
