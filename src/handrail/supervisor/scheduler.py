"""Where a model's requests wait, and which of them a free copy of the model gets next."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Protocol

from handrail.supervisor.calls import OpenCall


class RequestScheduler(Protocol):
    """A rank is the index of a copy of the model, counted from 0. The processes that have it come and go."""

    # Whether a call may be taken before its copy is free. With any choice of order or batch, it may not.
    allows_early: bool = False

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


class FifoScheduler(RequestScheduler):
    allows_early = True

    def __init__(self) -> None:
        self._waiting: OrderedDict[int, OpenCall] = OrderedDict()

    def add(self, call: OpenCall) -> None:
        self._waiting[call.id] = call

    def remove(self, call: OpenCall) -> None:
        self._waiting.pop(call.id, None)

    def take(self, rank: int) -> Sequence[OpenCall]:
        return (self._waiting.popitem(last=False)[1],) if self._waiting else ()

    def reset_rank(self, rank: int) -> None:
        """Any copy will do for any call."""

    def put_back(self, calls: Sequence[OpenCall]) -> None:
        self._waiting = OrderedDict((call.id, call) for call in [*calls, *self._waiting.values()])
