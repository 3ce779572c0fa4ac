"""The memory that all of a server's clients share, whatever their port or protocol."""

import asyncio
import logging
from typing import Protocol

from handrail.core.errors import ErrorCode, HandrailError

SMALL_BYTES = 2**16  # a request may always hold this, so that uploads that stall cannot shut everyone out

# As multiples of --max-body-size, and of at least MIN_SHARED_BYTES.
MAX_OPEN_BODIES = 16
MAX_UNREAD_ANSWERS = 4
MIN_SHARED_BYTES = 256 * 2**20

_READING_OVERSHOOT = 4  # how far past the bound the answers of clients that are reading may go
# Silence is counted in sweeps, as a clock would take a stall of the loop for one of the clients.
_SWEEP_S, _SILENT_SWEEPS = 0.05, 5


class BodyBudget:
    """The bodies of open requests, as they came and decompressed."""

    def __init__(self, max_body_bytes: int) -> None:
        self.max_bytes = max(MAX_OPEN_BODIES * max_body_bytes, MIN_SHARED_BYTES)
        self.held_bytes = 0

    def take(self, size: int, already_bytes: int = 0) -> int:
        """Returns what the request then holds. It gives that back by lowering `held_bytes`."""
        if self.held_bytes + size > self.max_bytes and already_bytes + size > SMALL_BYTES:
            raise HandrailError("The server holds too many large requests at present.", ErrorCode.OVERLOADED)
        self.held_bytes += size
        return already_bytes + size


class Recipient(Protocol):
    def abort(self) -> None:
        """Let go of the unread answer, and cut its client off."""


class UnreadAnswers:
    """Past the bound, clients that have stopped reading are cut off, the one that has waited longest first.

    Refusing new answers instead would let one such client shut out all the others.
    """

    def __init__(self, max_body_bytes: int) -> None:
        self.max_bytes = max(MAX_UNREAD_ANSWERS * max_body_bytes, MIN_SHARED_BYTES)
        self.held_bytes = 0
        self._held: dict[Recipient, tuple[int, int]] = {}  # bytes and the sweep it was heard in, oldest first
        self._sweeps = 0
        self._timer: asyncio.TimerHandle | None = None

    def hold(self, recipient: Recipient, size: int) -> None:
        """Set what is kept for it, in all. Due again whenever it has read more, and with 0 at the end."""
        self.held_bytes += size - self._held.pop(recipient, (0, 0))[0]
        if not size:
            return
        self._held[recipient] = size, self._sweeps
        while self.held_bytes - size > _READING_OVERSHOOT * self.max_bytes:
            self._cut_off(next(iter(self._held)))
        self._sweep_soon()

    @property
    def _is_over(self) -> bool:
        """No answer is too large for an idle server."""
        return self.held_bytes > self.max_bytes and len(self._held) > 1

    def _sweep_soon(self) -> None:
        if self._timer is None and self._is_over:
            self._timer = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self._sweeps += 1
        for recipient, (_, heard_at) in list(self._held.items()):
            if self._is_over and self._sweeps - heard_at >= _SILENT_SWEEPS:
                self._cut_off(recipient)
        self._sweep_soon()

    def _cut_off(self, recipient: Recipient) -> None:
        logging.getLogger("handrail").warning(
            "Clients have left over %d MiB of answers unread, so the one that is furthest behind is cut off.",
            self.max_bytes >> 20,
        )
        self.hold(recipient, 0)
        recipient.abort()


class Capacity:
    def __init__(self, max_body_bytes: int) -> None:
        self.bodies = BodyBudget(max_body_bytes)
        self.answers = UnreadAnswers(max_body_bytes)
