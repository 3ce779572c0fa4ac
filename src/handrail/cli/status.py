"""The line at the foot of a terminal that says what a start is waiting for.

Workers, pip, loggers and libraries all write to the terminal meanwhile. So that none of them writes into the
line, their descriptors lead to a pipe until the start is over, and one thread writes both their text and it.
"""

import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic

from handrail.cli.terminal import is_terminal
from handrail.logs.lines import escape
from handrail.logs.progress import ProgressStep, step, watching

_ERASE = b"\r\x1b[K"
_FRAME_S = 0.1
_QUIET_S = 0.4  # a quick start shows nothing
_DRAIN_S = 0.2  # a process that inherited the pipe, as Ray's do, keeps it open
_SPINNER = "|/-\\"
_BAR_CELLS = 20
_NARROWEST_WITH_BAR = 70
_SHORTEST_TITLE = 15
_MARGIN = 4  # for the ^C that the terminal echoes


@contextmanager
def showing_progress(title: str = "Starting") -> Iterator[Callable[[], None]]:
    """Yields the function that ends the display early."""
    steps: list[ProgressStep] = []
    with watching(steps), step(title), ExitStack() as display:
        if is_terminal(sys.stderr):
            display.enter_context(_StatusLine(steps).shown())
        yield display.close


def describe(current: ProgressStep, now_s: float, width: int) -> str:
    """In at most `width` characters. A long title loses its middle, so that the figures stay."""
    elapsed_s = now_s - current.began_s
    figures = f"{elapsed_s:.0f} s"
    if (total := current.total_bytes) >= 1e6:  # a download's small files come before its size is known
        done = min(current.done_bytes, total)
        figures = f"{done / 1e6:,.0f}/{total / 1e6:,.0f} MB  {figures}"
        if width >= _NARROWEST_WITH_BAR:
            figures = f"[{'#' * (_BAR_CELLS * done // total):-<{_BAR_CELLS}}] {figures}"
    title, room = escape(current.title), max(width - len(figures) - 4, _SHORTEST_TITLE)
    if len(title) > room:
        title = f"{title[: _SHORTEST_TITLE - 3]}...{title[len(title) - room + _SHORTEST_TITLE :]}"
    line = f"{_SPINNER[int(now_s / _FRAME_S) % len(_SPINNER)]} {title}  {figures}  {escape(current.note)}"
    return line.rstrip()[:width]


class _StatusLine:
    def __init__(self, steps: list[ProgressStep]) -> None:
        self._steps = steps
        self._writing = threading.Lock()
        self._due_s = monotonic() + _QUIET_S  # when the line may first be drawn
        self._is_over = False
        self._is_drawn = False
        self._is_mid_line = False

    @contextmanager
    def shown(self) -> Iterator[None]:
        shared = [1, 2] if os.isatty(1) and os.path.sameopenfile(1, 2) else [2]
        originals = {descriptor: os.dup(descriptor) for descriptor in shared}
        source, sink = os.pipe()
        relay = threading.Thread(target=self._relay, args=(source, os.dup(2)), name="status", daemon=True)
        relay.start()
        try:
            for descriptor in shared:
                os.dup2(sink, descriptor)
            yield
        finally:
            self._is_over = True
            self._write(originals[2], b"")  # the line goes before anyone has the terminal again
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
                os.close(original)
            os.close(sink)
            relay.join(_DRAIN_S)

    def _relay(self, source: int, terminal: int) -> None:
        while True:
            if not select.select([source], [], [], None if self._is_over else _FRAME_S)[0]:
                self._write(terminal, b"")
            elif text := os.read(source, 2**16):
                self._write(terminal, text)
            else:
                os.close(source)
                os.close(terminal)
                return

    def _write(self, terminal: int, text: bytes) -> None:
        """Above the line, which is then drawn afresh."""
        with self._writing, suppress(OSError):  # a terminal that has gone must not hold up the writers
            if text:
                self._is_mid_line = not text.endswith(b"\n")
            is_due = not (self._is_over or self._is_mid_line) and monotonic() > self._due_s
            line = self._line(terminal) if is_due else b""
            data, self._is_drawn = _ERASE * self._is_drawn + text + line, bool(line)
            while data:
                data = data[os.write(terminal, data) :]

    def _line(self, terminal: int) -> bytes:
        """In ASCII, where a character is one column wide: a line that wrapped could not be erased."""
        if _is_in_background(terminal) or not (latest := self._steps[-1:]):
            return b""
        width = (os.get_terminal_size(terminal).columns or 80) - _MARGIN
        return describe(latest[0], monotonic(), width).replace("█", "#").encode("ascii", "replace")


def _is_in_background(terminal: int) -> bool:
    """Then the last line is the shell's prompt."""
    try:
        return os.tcgetpgrp(terminal) != os.getpgrp()
    except OSError:  # it is not our controlling terminal
        return False
