"""Where a model's requests wait, and which of them a free copy of the model gets next."""

from collections.abc import Collection, Hashable, Sequence
from typing import Protocol

from handrail.core.owner import Owner, OwnerQueue
from handrail.core.requests import GenerationRequest
from handrail.supervisor.calls import OpenCall


class RequestScheduler(Protocol):
    """A rank is the index of a copy of the model, counted from 0. The processes that have it come and go."""

    # Whether a call may be taken before its copy is free. With any choice of order or batch, it may not.
    allows_early: bool = False
    is_empty: bool = False  # one that keeps this up to date is spared the search for a free copy

    def add(self, call: OpenCall) -> None:
        """Raises a HandrailError to turn the call away."""

    def remove(self, call: OpenCall) -> None:
        """Its caller is done with it, whether it is waiting, running or answered. May be repeated."""

    def take(self, rank: int) -> Sequence[OpenCall]:
        """The next batch for a copy that is free, or nothing."""

    def reset_rank(self, rank: int) -> None:
        """The process of that rank has gone, with all that it remembered."""

    def rank_of(self, call: OpenCall) -> int | None:
        """The only one that may take this waiting call; None if any may."""
        return None

    @property
    def open_sequences(self) -> Collection[int | str]:
        """The ids of those whose state the model's processes keep, or are about to."""
        return ()

    def sequence_of(self, call: OpenCall) -> int | str | None:
        return None

    def put_back(self, calls: Sequence[OpenCall]) -> None:
        """They were taken early, in this order, and never begun."""
        assert not calls


class FairScheduler(RequestScheduler):
    """API keys take turns. A key's calls go in order, but alternate with those of a request of many."""

    allows_early = True

    def __init__(self) -> None:
        self._queue = OwnerQueue[OpenCall]()
        self._owners: dict[int, Owner] = {}  # of the calls in the queue
        self._lone: OpenCall | None = None  # most are taken at once, so one joins the queue only with another
        self._returned: list[OpenCall] = []  # they have had their turns
        self._last: tuple[str | None, Hashable] = Owner()
        self.is_empty = True

    def add(self, call: OpenCall) -> None:
        if self.is_empty:
            self._lone, self.is_empty = call, False
            return
        for one in (self._lone, call) if self._lone else (call,):
            owner = self._owners[one.id] = Owner(*_owner_fields(one))
            self._queue.add(owner, one)
        self._lone = None

    def remove(self, call: OpenCall) -> None:
        if call is self._lone:
            self._lone = None
        elif call.id in self._owners:
            self._queue.remove(self._owners.pop(call.id), call)
        elif call in self._returned:
            self._returned.remove(call)

    def take(self, rank: int) -> Sequence[OpenCall]:
        if self._returned:
            return (self._returned.pop(0),)
        if lone := self._lone:
            self._lone, self._last, self.is_empty = None, _owner_fields(lone), True
            return (lone,)
        if not self._owners:
            self.is_empty = True
            return ()
        if len(self._owners) > 1:
            self._queue.rotate(Owner(*self._last))  # only now, to go behind those that came during its call
        call = self._queue.first()[0]
        self._last = owner = self._owners.pop(call.id)
        self._queue.remove(owner, call)
        self.is_empty = not self._owners
        return (call,)

    def reset_rank(self, rank: int) -> None:
        """Any copy will do for any call."""

    def put_back(self, calls: Sequence[OpenCall]) -> None:
        self._returned[:0], self.is_empty = calls, False


def _owner_fields(call: OpenCall) -> tuple[str | None, Hashable]:
    """An Owner takes far longer to make, and a call that never waits needs none."""
    return call.scope, call.request.share if type(call.request) is GenerationRequest else None
