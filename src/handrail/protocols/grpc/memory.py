"""A bound on the messages that all open calls hold together: requests, and responses not yet read."""

from handrail.core.errors import ErrorCode, HandrailError
from handrail.protocols.grpc.statuses import Context

SMALL_BYTES = 2**16  # a call may always hold this, so that clients that stall cannot shut everyone out


class Allowance:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.held_bytes = 0


class Holding:
    """One call's share. The rest goes back when gRPC has written the call's last byte, or given up."""

    def __init__(self, allowance: Allowance, context: Context) -> None:
        self.held_bytes = 0
        self._allowance = allowance
        context.add_done_callback(lambda _: self.release(self.held_bytes))  # type: ignore[arg-type]

    @property
    def is_scarce(self) -> bool:
        """A call that can wait should do so now, well before it would be refused."""
        return self.held_bytes > SMALL_BYTES and 2 * self._allowance.held_bytes >= self._allowance.most_bytes

    def take(self, size: int) -> None:
        """The last message that is let in may overshoot, so that none is too large for an idle server."""
        if self._allowance.held_bytes >= self._allowance.most_bytes and self.held_bytes + size > SMALL_BYTES:
            raise HandrailError("The server holds too many large messages at present.", ErrorCode.OVERLOADED)
        self.held_bytes += size
        self._allowance.held_bytes += size

    def trade(self, size: int) -> None:
        """A response in place of its request, so that the two do not count together."""
        if size > self.held_bytes:
            self.release(self.held_bytes)
            self.take(size)

    def release(self, size: int) -> None:
        self.held_bytes -= size
        self._allowance.held_bytes -= size
