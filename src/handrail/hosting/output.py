"""Copies what a child process prints to our own output, each line under the name of its model."""

import os
import re
import select
import threading
import time
from contextlib import suppress

_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")  # a progress bar ends its lines with a carriage return
_LONGEST_LINE_BYTES = 2**16
_UNFINISHED_LINE_WAIT_MS = 500
_DRAIN_S = 1.0

_writing = threading.Lock()  # a long line is several writes, and must not be cut by another child's


class LabelledOutput:
    """Give the child `stdout` and `stderr`, and `start` this once the child exists or has failed to."""

    def __init__(self, label: str, *, all_to_stderr: bool) -> None:
        (printed, self.stdout), (errors, self.stderr) = os.pipe(), os.pipe()
        prefix = f"[{label}] ".encode(errors="backslashreplace")
        # Threads, as a log that nobody reads must hold up the child and not the event loop.
        self._threads = [
            threading.Thread(target=_copy, args=(source, destination, prefix), name="output", daemon=True)
            for source, destination in ((printed, 2 if all_to_stderr else 1), (errors, 2))
        ]

    def start(self) -> None:
        os.close(self.stdout)
        os.close(self.stderr)
        for thread in self._threads:
            thread.start()

    def drain(self) -> None:
        """Blocks until a dead child's last words are out. One of its own children may keep the pipes open."""
        deadline = time.monotonic() + _DRAIN_S
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _copy(source: int, destination: int, prefix: bytes) -> None:
    arrivals, unfinished = select.poll(), b""
    arrivals.register(source, select.POLLIN)
    while True:
        is_quiet = not arrivals.poll(_UNFINISHED_LINE_WAIT_MS if unfinished else None)
        chunk = b"" if is_quiet else os.read(source, _LONGEST_LINE_BYTES)
        text = unfinished + chunk
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, unfinished = _LINE.findall(text, 0, end), text[end:]
        if unfinished and (not chunk or len(unfinished) >= _LONGEST_LINE_BYTES):
            lines, unfinished = [*lines, unfinished + b"\n"], b""
        _write(destination, b"".join(line if line == b"\r" else prefix + line for line in lines))
        if not (chunk or is_quiet):
            os.close(source)
            return


def _write(destination: int, data: bytes) -> None:
    with _writing, suppress(OSError):  # a closed log must not fail the child's prints
        while data:
            select.select([], [destination], [])  # the descriptor may have been made non-blocking
            data = data[os.write(destination, data) :]
