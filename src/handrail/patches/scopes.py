"""Tells which API key the user's code is working for, when it calls `generate()` or another model.

The thread that runs a batch works for that batch's key. Other threads and tasks may hold work from any
request that they have lived through, so they get a key's scope only if no other key has had a request open
since they began. In every other case the scope is None, and the work shares no cache.
"""

import threading
from collections.abc import Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from weakref import WeakSet

from handrail.core.access import NO_KEY_SCOPE
from handrail.core.runtime import Call, Runtime


@dataclass(slots=True)
class _Period:
    """A time in which all open requests have this scope."""

    scope: str | None
    older_threads: WeakSet[threading.Thread] = field(default_factory=WeakSet)


@dataclass(slots=True)
class _Origin:
    """The batch that began a context. Tasks inherit it."""

    scope: str | None
    period: _Period
    thread_id: int | None  # None once `execute` has returned
    calls: Sequence[Call]  # and then these are dropped, with their requests


class Scopes:
    """Any thread may read `current` and `calls`."""

    def __init__(self) -> None:
        self._period = _Period(NO_KEY_SCOPE)
        self._origin: ContextVar[_Origin | None] = ContextVar("origin", default=None)
        self._open_calls: Collection[Call] = ()

    @property
    def current(self) -> str | None:
        origin, period = self._origin.get(), self._period
        if origin is None:
            return None if threading.current_thread() in period.older_threads else period.scope
        if origin.thread_id == threading.get_ident():
            return origin.scope
        return period.scope if origin.period is period else None

    @property
    def calls(self) -> Sequence[Call]:
        """Those that this thread works for. Outside a batch's context, that is known if only one is open."""
        if (origin := self._origin.get()) and (calls := origin.calls):
            return calls
        calls = list(self._open_calls)
        return calls if len(calls) == 1 and calls[0].scope == self.current else ()

    def admit(self, scope: str | None, open_calls: Collection[Call]) -> None:
        """Before a batch runs. `open_calls` is a live view, and has the batch's own."""
        self._open_calls = open_calls
        if self._period.scope == NO_KEY_SCOPE:  # loading and warming up hold no client's data
            self._period.scope = scope
        elif scope != self._period.scope:
            is_alone = all(call.scope == scope for call in list(open_calls))
            self._period = _Period(scope if is_alone else None, WeakSet(threading.enumerate()))

    def execute(self, runtime: Runtime, calls: Sequence[Call]) -> None:
        origin = _Origin(calls[0].scope, self._period, threading.get_ident(), calls)
        self._origin.set(origin)
        try:
            runtime.execute(calls)
        finally:
            origin.thread_id, origin.calls = None, ()


class ScopedRuntime:
    def __init__(self, runtime: Runtime, scopes: Scopes) -> None:
        self.details = runtime.details
        self._runtime = runtime
        self._scopes = scopes

    def execute(self, calls: Sequence[Call]) -> None:
        self._scopes.execute(self._runtime, calls)

    def close(self) -> None:
        self._runtime.close()
