"""What the writers of the server's log share: its JSON form, and whole lines that stay text."""

import io
import json
import os
import re
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime, timezone

RESIDENCY_LOGGER = "handrail.residency"
REQUEST_LOGGER = "handrail.requests"  # a record's `fields` go into its JSON

# Holds the id of the request being served. The list is emptied at the request's end, as a task that it
# started, such as the supervision of a model that it loaded, keeps its context for ever.
open_request: ContextVar[list[bytes]] = ContextVar("open_request")

# Controls but tab and the two line ends; Unicode's own line ends; and what reverses the direction of text.
_STEERING = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_writing = threading.Lock()  # a long line is several writes, and must not be cut by another


@contextmanager
def logged_as(request_id: bytes) -> Iterator[None]:
    previous = open_request.set([request_id])
    try:
        yield
    finally:
        open_request.reset(previous)


def defuse(text: str) -> str:
    """Spells out the characters that would steer a terminal."""
    return _STEERING.sub(lambda match: ascii(match[0])[1:-1], text)


def escape(text: str) -> str:
    """As `defuse`, for a text that must stay on one line."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def announce(text: str) -> None:
    """One line for whoever runs the server. A closed or full log must not fail the work that it tells of."""
    with suppress(OSError):
        if sys.stderr:  # given None, print would write among the answers
            print(escape(text), file=sys.stderr, flush=True)


def json_line(level: str, message: str, **fields: object) -> str:
    """All ASCII, so that nothing in it is a line end or a control to any reader."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")  # noqa: UP017 (3.10)
    return json.dumps({"time": now, "level": level, "message": message, **fields}) + "\n"


def write_whole(descriptor: int, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    with _writing, suppress(OSError):  # a closed log must not fail whoever writes to it
        while data:
            select.select([], [descriptor], [])  # the descriptor may have been made non-blocking
            data = data[os.write(descriptor, data) :]


class JsonStderr(io.TextIOBase):
    """Stands in for `sys.stderr`, and makes an object of each thing that is printed."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._unfinished = ""

    def write(self, text: str) -> int:
        if text.startswith("\r"):  # a progress bar is drawn again
            self._unfinished = ""
        self._unfinished += text
        if text.endswith("\n"):
            message, self._unfinished = self._unfinished.strip(), ""
            if message:
                write_whole(2, json_line("ERROR" if message.startswith("error:") else "INFO", message))
        return len(text)


def logs_json() -> bool:
    return isinstance(sys.stderr, JsonStderr)
