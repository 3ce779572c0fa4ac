"""How many pixels one request may have decoded, over all of its files."""

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.limits import DEFAULT_LIMITS, RequestLimits


class PixelBudget:
    def __init__(self, max_bytes: int, limits: RequestLimits) -> None:
        """`max_bytes` is for the default limit on pixels, and grows with a higher one."""
        self._max_bytes = max(
            max_bytes, max_bytes * limits.max_image_pixels // DEFAULT_LIMITS.max_image_pixels
        )
        self._spent_bytes = 0

    def spend(self, width: int, height: int, count: int = 1) -> None:
        self._spent_bytes += 3 * width * height * count
        if self._spent_bytes > self._max_bytes:
            raise HandrailError(
                f"The images and frames hold more than {self._max_bytes >> 20} MiB of pixels; "
                "send fewer or smaller ones, or lower max_frames.",
                ErrorCode.TOO_LARGE,
            )
