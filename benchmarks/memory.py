"""Watches private memory, which leaves out mapped files and what is only reserved. It needs Linux."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Event, Thread

import psutil  # type: ignore[import-untyped]

_INTERVAL_S = 0.02


def private_bytes(processes: Sequence[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


@contextmanager
def watching(processes: Sequence[psutil.Process]) -> Iterator[list[int]]:
    """The list gains a reading many times a second."""
    readings, ended = [private_bytes(processes)], Event()

    def watch() -> None:
        while not ended.wait(_INTERVAL_S):
            readings.append(private_bytes(processes))

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        ended.set()
        watcher.join()


def own_process() -> list[psutil.Process]:
    return [psutil.Process()]


def child_processes() -> list[psutil.Process]:
    return list(psutil.Process().children(recursive=True))
