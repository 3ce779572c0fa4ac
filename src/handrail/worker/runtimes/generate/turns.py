"""Slots that threads wait for, which API keys and their requests get in fair shares."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from handrail.core.errors import cancelled_error
from handrail.core.owner import Owner, OwnerQueue

_POLL_S = 0.1


class FairSlots:
    """A free slot goes to the key, and then the request, that holds fewest. Equals take turns.

    Where a slot is held for long, that is not enough. `spare` more are for keys that hold none.
    """

    def __init__(self, count: int, spare: int = 0) -> None:
        self._count, self._spare = count, spare
        self._lock = threading.Lock()
        self._holders: dict[threading.Event, Owner] = {}
        self._waiting = OwnerQueue[tuple[threading.Event, Owner]]()

    @contextmanager
    def hold(self, owner: Owner, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        granted = threading.Event()
        with self._lock:
            self._waiting.add(owner, (granted, owner))
            self._grant()
        try:
            while not granted.wait(_POLL_S):
                if is_cancelled():
                    raise cancelled_error()
            yield
        finally:
            with self._lock:
                if self._holders.pop(granted, None):
                    self._waiting.rotate(owner)
                    self._grant()
                else:
                    self._waiting.remove(owner, (granted, owner))

    def _grant(self) -> None:
        holders = self._holders.values()
        while first := next(self._waiting.by_need(holders), None):
            granted, owner = first[0]
            has_none = all(holder.key != owner.key for holder in holders)
            if len(holders) >= self._count + (self._spare if has_none else 0):
                return
            self._waiting.remove(owner, first[0])
            self._holders[granted] = owner
            granted.set()
