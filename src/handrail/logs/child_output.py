"""Copies what a child process prints to our own output, each line under the name of its model."""

import os
import re
import select
import threading
import time
from collections.abc import Callable

from handrail.core.shortages import mentions_full_disk
from handrail.logs.lines import defuse, json_line, logs_json, write_whole
from handrail.logs.progress import ProgressStep, watched_steps

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")  # a progress bar ends its lines with a carriage return
_DECORATION = re.compile(r"\x1b\[[0-9;]*[mA]")  # colours, and the step up of nested progress bars
# As tqdm draws it, with a total or without. Whatever is printed next may follow on the same line.
_BAR = re.compile(r".{0,200}?(?:\d%\|[^|]*\| [^[]*\[\d+:\d\d|\[\d+:\d\d, +[\d.?]+ ?\w*/\w)[^]]*\] *")
_TRACEBACK = r"Traceback \(most recent call last\):\n(?: .*\n)+.*\n"
# A line, perhaps opened as by the worker's own logging or by Triton's, with the traceback that follows it.
_ENTRY = re.compile(
    r"(?:[\d-]{10} [\d:,]{12} (?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) |(?=(?P<letter>[WE])\d{4} \d))?"
    rf"(?P<message>(?!{_TRACEBACK})[^\r\n]*[\r\n]+|(?={_TRACEBACK}))(?P<traceback>{_TRACEBACK})?"
)
_LEVELS = {"W": "WARNING", "E": "ERROR"}
_LONGEST_LINE_BYTES = 2**16
_UNFINISHED_LINE_WAIT_MS = 500
_DRAIN_S = 1.0


class LabelledOutput:
    """Give the child `stdout` and `stderr`, and `start` this once the child exists or has failed to."""

    def __init__(self, label: str, *, all_to_stderr: bool, noise: str | None = None) -> None:
        """Lines that begin with `noise` are left out."""
        (printed, self.stdout), (errors, self.stderr) = os.pipe(), os.pipe()
        self.mentions_full_disk = False
        steps = watched_steps() or []

        def render(lines: str, destination: int) -> str:
            self.mentions_full_disk |= mentions_full_disk(lines)
            return _render(label, noise, steps, lines, destination)

        # Threads, as a log that nobody reads must hold up the child and not the event loop.
        self._threads = [
            threading.Thread(target=_copy, args=(source, destination, render), name="output", daemon=True)
            for source, destination in ((printed, 2 if all_to_stderr or logs_json() else 1), (errors, 2))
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


def print_as(label: str, lines: str) -> None:
    """As if that model's child had written them to its standard error."""
    write_whole(2, (_as_json if logs_json() else _as_text)(label, lines))


def _copy(source: int, destination: int, render: Callable[[str, int], str]) -> None:
    arrivals, unfinished = select.poll(), b""
    arrivals.register(source, select.POLLIN)
    while True:
        is_quiet = not arrivals.poll(_UNFINISHED_LINE_WAIT_MS if unfinished else None)
        chunk = b"" if is_quiet else os.read(source, _LONGEST_LINE_BYTES)
        text = unfinished + chunk
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, unfinished = text[:end], text[end:]
        if unfinished and (not chunk or len(unfinished) >= _LONGEST_LINE_BYTES):
            lines, unfinished = lines + unfinished + b"\n", b""
        plain = _DECORATION.sub("", lines.decode(errors="backslashreplace"))
        write_whole(destination, render(plain, destination))
        if not (chunk or is_quiet):
            os.close(source)
            return


def _render(label: str, noise: str | None, steps: list[ProgressStep], lines: str, destination: int) -> str:
    if noise:
        lines = "".join(line for line in _LINE.findall(lines) if not line.startswith(noise))
    if logs_json():
        return _as_json(label, _without_bars(lines, steps))
    return _as_text(label, lines if os.isatty(destination) else _without_bars(lines, steps))


def _without_bars(lines: str, steps: list[ProgressStep]) -> str:
    """For a reader that cannot draw a line again. A command that shows its steps gets the bars instead."""
    if "\r" not in lines and "[" not in lines:
        return lines
    kept = []
    for line in _LINE.findall(lines):
        if bar := _BAR.match(line):
            line = line[bar.end() :]
            for latest in steps[-1:]:
                latest.note = bar[0].strip()
        if line.strip() or not (bar or line.endswith("\r")):
            kept.append(line.rstrip("\r\n") + "\n")
    return "".join(kept)


def _as_text(label: str, lines: str) -> str:
    name = label.replace("\n", "\\n").replace("\r", "\\r")  # the line ends, which `defuse` lets through
    return defuse("".join(line if line == "\r" else f"[{name}] {line}" for line in _LINE.findall(lines)))


def _as_json(label: str, lines: str) -> str:
    objects = []
    for entry in _ENTRY.finditer(lines):
        message, traceback = entry["message"].rstrip(), (entry["traceback"] or "").rstrip()
        level = entry["level"] or _LEVELS.get(entry["letter"], "ERROR" if traceback else "INFO")
        if traceback:
            summary = message or traceback.rpartition("\n")[2]
            objects.append(json_line(level, summary, model=label, traceback=traceback))
        elif message:
            objects.append(json_line(level, message, model=label))
    return "".join(objects)
