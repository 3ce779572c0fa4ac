"""Has Linux kill a worker's process group when the front dies, even if native code is holding the worker."""

import fcntl
import os
import signal
import sys


class ParentDeathPipe:
    """A pipe that is never written to. Its closing is the one event for which its reader is signalled."""

    def __init__(self) -> None:
        self.worker_end, self._our_end = os.pipe()
        self._open_ends = [self.worker_end, self._our_end]

    def tie(self, group_id: int) -> None:
        if sys.platform == "linux":
            fcntl.fcntl(self.worker_end, fcntl.F_SETOWN, -group_id)
            fcntl.fcntl(self.worker_end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self.worker_end, fcntl.F_SETFL, os.O_ASYNC)
        os.close(self._open_ends.pop(0))

    def close(self) -> None:
        while self._open_ends:
            os.close(self._open_ends.pop(0))
