"""Has glibc reuse the memory of large bodies."""

import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_LARGEST_REUSED_BYTES = 32 * 2**20  # the most that glibc allows


def reuse_large_buffers() -> None:
    """By default each goes back to the system when freed, and the next one's page faults halve the rate."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_REUSED_BYTES)
