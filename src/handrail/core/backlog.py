"""The streamed responses of one model that its callers have yet to read.

Making the worker wait for a slow caller would hold up every other, as they share its socket.
"""

from typing import Protocol

from handrail.core.errors import ErrorCode, HandrailError

MAX_UNREAD_BYTES = 256 * 2**20  # by one caller
MAX_BACKLOG_BYTES = 2**30  # by all of them
OVERHEAD_BYTES = 1024  # what each response counts beside its data


class Holder(Protocol):
    def drop(self, error: HandrailError) -> None:
        """Let go of every unread response, and give the caller this in their place."""


class Backlog:
    """When it is full, whoever is furthest behind loses, so that callers who keep up are not shut out."""

    def __init__(self) -> None:
        self._bytes_by_holder: dict[Holder, int] = {}
        self._total_bytes = 0

    def check_lead(self, holder: Holder, message: str) -> None:
        """Refuse to add for one that is too far behind. The message has a place for the limit."""
        if self._bytes_by_holder.get(holder, 0) > MAX_UNREAD_BYTES:
            raise HandrailError(message.format(f"{MAX_UNREAD_BYTES >> 20} MiB"), ErrorCode.UNAVAILABLE)

    def add(self, holder: Holder, size: int) -> None:
        """The newest response may overshoot, so that none is too large for an idle model."""
        held = self._bytes_by_holder
        held[holder] = held.get(holder, 0) + size
        self._total_bytes += size
        while self._total_bytes - size > MAX_BACKLOG_BYTES:
            self.forget(slowest := max(held, key=held.__getitem__))
            message = (
                f"The model's callers have left over {MAX_BACKLOG_BYTES >> 20:,} MiB of responses unread, "
                "and this one the most."
            )
            slowest.drop(HandrailError(message, ErrorCode.UNAVAILABLE))

    def remove(self, holder: Holder, size: int) -> None:
        self._bytes_by_holder[holder] -= size
        self._total_bytes -= size

    def forget(self, holder: Holder) -> None:
        """Its caller is done with it."""
        self._total_bytes -= self._bytes_by_holder.pop(holder, 0)
