"""A real `handrail` process on a pseudo-terminal, and what a user would see there."""

import os
import pty
import re
import select
import subprocess
from contextlib import contextmanager, suppress

from tests.support.servers import HANDRAIL, stop, wait_until


class Terminal:
    def __init__(self, process, descriptor):
        self.process = process
        self._descriptor = descriptor
        self._written = b""

    @property
    def written(self):
        with suppress(OSError):  # the last writer has gone
            while select.select([self._descriptor], [], [], 0)[0]:
                self._written += os.read(self._descriptor, 2**16)
        return self._written.decode(errors="replace")

    @property
    def screen(self):
        """Its lines, less what has been erased."""
        lines = re.sub(r"\x1b\[\dm", "", self.written).split("\r\n")
        return [line.rpartition("\r\x1b[K")[2] for line in lines]

    def wait_for(self, pattern):
        return wait_until(lambda: re.search(pattern, self.written))


@contextmanager
def on_terminal(*arguments, env=None):
    ours, theirs = pty.openpty()
    variables = {**os.environ, "TERM": "xterm", **(env or {})}
    process = subprocess.Popen([HANDRAIL, *map(str, arguments)], stdout=theirs, stderr=theirs, env=variables)
    os.close(theirs)
    terminal = Terminal(process, ours)
    try:
        yield terminal
    finally:
        try:
            stop(process)
        finally:
            print(ascii(terminal.written))  # pytest shows it when the test fails
            os.close(ours)
