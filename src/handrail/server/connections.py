"""The bound on a server's connections, over all of its ports."""

import logging
import resource
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

MAX_CONNECTIONS = 16_384
_WANTED_OPEN_FILES = 2**16
_LOG_INTERVAL_S = 60


@dataclass(frozen=True, slots=True)
class ClientTimeouts:
    # Longer than load balancers and connection pools keep theirs, which is up to ten minutes. If the server
    # closes first, a request that is already on its way is lost.
    idle_s: float = 650
    # For a whole head; for each `progress_bytes` of a body; and for a client that has stopped reading.
    stall_s: float = 60
    progress_bytes: int = 2**16


def raise_open_file_limit() -> int:
    """Returns how many connections the limit then allows. A quarter is left for workers and files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return min(wanted * 3 // 4, MAX_CONNECTIONS)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        soft = wanted
    return min(soft * 3 // 4, MAX_CONNECTIONS)


class ConnectionLimit:
    """A connection is idle while the server waits for its client: also in a handshake or half a request."""

    def __init__(self, max_count: int = MAX_CONNECTIONS) -> None:
        self.open: set[Slot] = set()
        self.idle: dict[Slot, None] = {}  # the one that has been silent longest first
        self._max_count = max_count
        self._next_log_s = 0.0

    def make_room(self) -> bool:
        """For one more. False if every connection has a request open."""
        if len(self.open) < self._max_count:
            return True
        if (now_s := time.monotonic()) >= self._next_log_s:
            self._next_log_s = now_s + _LOG_INTERVAL_S
            logging.getLogger("handrail").warning(
                "%s connections are open, which is the limit; each new one %s.",
                f"{self._max_count:,}",
                "closes the one that has been idle longest" if self.idle else "is closed, as none is idle",
            )
        if not self.idle:
            return False
        (oldest := next(iter(self.idle))).mark_busy()
        self.open.remove(oldest)
        oldest.shut_down(socket.SHUT_RDWR)
        return True


class Slot:
    """One connection's place within the limit."""

    def __init__(
        self, limit: ConnectionLimit, sock: socket.socket, on_release: Callable[["Slot"], None]
    ) -> None:
        self._limit = limit
        self._socket = sock
        self._on_release = on_release
        limit.open.add(self)
        self.mark_idle()

    def mark_idle(self) -> None:
        if self in self._limit.open:
            self._limit.idle[self] = self._limit.idle.pop(self, None)  # to the end

    def mark_busy(self) -> None:
        self._limit.idle.pop(self, None)

    def shut_down(self, how: int) -> None:
        """Its transport then reads the end of the stream, whatever state it is in."""
        with suppress(OSError):
            self._socket.shutdown(how)

    def release(self) -> None:
        """Due when the connection is lost and its requests have ended."""
        self.mark_busy()
        self._limit.open.discard(self)
        self._on_release(self)
