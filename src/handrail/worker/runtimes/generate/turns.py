"""Slots that threads wait for, which API keys and their requests get in fair shares."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from handrail.core.errors import cancelled_error
from handrail.core.owner import Owner, OwnerQueue

_POLL_S = 0.1


class FairSlots:
    """A free slot goes to the key, and then the request, that holds fewest. Equals take turns."""

    def __init__(self, count: int) -> None:
        self._count = count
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
        if len(self._holders) < self._count and (
            first := next(self._waiting.by_need(self._holders.values()), None)
        ):
            granted, owner = first[0]
            self._waiting.remove(owner, first[0])
            self._holders[granted] = owner
            granted.set()
