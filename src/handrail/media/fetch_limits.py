"""What fetching one file may cost."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from handrail.core.errors import ErrorCode, HandrailError, cancelled_error

_PIECE_BYTES = 2**18


@dataclass(frozen=True, slots=True)
class FetchLimits:
    max_bytes: int
    too_large: str  # the message for passing `max_bytes`
    deadline: float  # on the monotonic clock
    too_slow: str
    is_cancelled: Callable[[], bool]

    def check_time(self) -> None:
        if self.is_cancelled():
            raise cancelled_error()
        if time.monotonic() > self.deadline:
            raise HandrailError(self.too_slow)

    def check_size(self, size_bytes: int) -> None:
        if size_bytes > self.max_bytes:
            raise HandrailError(self.too_large, ErrorCode.TOO_LARGE)

    def collect(self, read: Callable[[int], bytes]) -> bytes:
        """All that `read` gives. It is never asked for more than a piece, so an endless source is safe."""
        pieces, size_bytes = [], 0
        while piece := read(_PIECE_BYTES):
            size_bytes += len(piece)
            self.check_size(size_bytes)
            self.check_time()
            pieces.append(piece)
        return b"".join(pieces)
