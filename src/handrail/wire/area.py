"""Memory that the front shares with one worker. Large buffers cross it in half the time of a socket.

The two take turns, and so need no lock: only a Batch that is not early may use it, and then the packet with
that batch's BatchTaken. The reader copies the buffers out at once, as a model or a client may keep them.
"""

import mmap
import os
from contextlib import suppress

NO_AREA = memoryview(b"")

_AREA_BYTES = 2**24  # a page takes memory from its first use until the worker ends


def create_area() -> int:
    """Its descriptor. It needs no room in /dev/shm, and is empty where the system has no such memory."""
    try:
        descriptor = os.memfd_create("handrail")
    except (AttributeError, OSError):
        return os.open(os.devnull, os.O_RDWR)
    with suppress(OSError):  # `ulimit -f` applies to it
        os.ftruncate(descriptor, _AREA_BYTES)
    return descriptor


def map_area(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0)) if os.fstat(descriptor).st_size else NO_AREA
