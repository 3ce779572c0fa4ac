"""A cap on what a real server's memory may grow by."""

import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

_POLL_S = 0.01
_RUNAWAY_BYTES = 2 * 2**30


@dataclass
class Growth:
    peak_bytes: int = 0


def _resident_bytes(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


@contextmanager
def memory_cap(server, megabytes, *, front_only=False):
    """Fails if the front and its present workers together grow by more than that at any time in the block.

    A server that runs gigabytes past the cap is killed, to spare the machine.
    """
    processes = [psutil.Process(server.process.pid), *([] if front_only else server.workers())]
    start_bytes, cap_bytes = _resident_bytes(processes), megabytes * 10**6
    growth, ended = Growth(), threading.Event()

    def watch():
        is_last = False
        while not is_last:
            is_last = ended.wait(_POLL_S)
            growth.peak_bytes = max(growth.peak_bytes, _resident_bytes(processes) - start_bytes)
            if growth.peak_bytes > cap_bytes + _RUNAWAY_BYTES:
                server.process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growth
    finally:
        ended.set()
        watcher.join()
        assert growth.peak_bytes <= cap_bytes, f"grew by {growth.peak_bytes // 10**6} MB, past {megabytes} MB"
