"""Memory that the front shares with one worker. Large buffers cross it in half the time of a socket.

The two take turns, and so need no lock: only a Batch that is not early may use it, and then the packet with
that batch's BatchTaken. The reader copies the buffers out at once, as a model or a client may keep them.
"""

import fcntl
import mmap
import os
from contextlib import suppress
from io import FileIO

NO_AREA = memoryview(b"")

_AREA_BYTES = 2**24  # a page takes memory from its first use until the worker ends


def create_area() -> FileIO:
    """It needs no room in /dev/shm, and is empty where the system has no such memory."""
    try:
        file = FileIO(os.memfd_create("handrail", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+")
    except (AttributeError, OSError):
        return FileIO(os.devnull, "r+")
    with suppress(AttributeError, OSError):  # `ulimit -f` applies to it, and some Pythons lack the seals
        file.truncate(_AREA_BYTES)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # or a worker could give the front a SIGBUS
    return file


def map_area(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0)) if os.fstat(descriptor).st_size else NO_AREA
