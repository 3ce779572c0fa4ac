"""`--overlap`: requests take turns at the user's code, which therefore never runs twice at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class UserCodeLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None

    @property
    def can_yield(self) -> bool:
        """False without --overlap, and on a thread that the user's code started."""
        return self._holder == threading.get_ident()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wait for the lock, and keep it for the block."""
        with self._lock:
            self._holder = threading.get_ident()
            try:
                yield
            finally:
                self._holder = None

    @contextmanager
    def yielded(self) -> Iterator[None]:
        """Let other requests run during the block, which must touch nothing of the user's."""
        assert self.can_yield
        self._holder = None
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
            self._holder = threading.get_ident()
