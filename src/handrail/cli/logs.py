"""The form of the server's log: text, or one JSON object a line."""

import atexit
import logging
import queue
import sys
import threading
from contextlib import suppress
from urllib.parse import quote

from handrail.logs.lines import (
    REQUEST_LOGGER,
    RESIDENCY_LOGGER,
    JsonStderr,
    defuse,
    json_line,
    logs_json,
    open_request,
    write_whole,
)

_MAX_WAITING_LINES = 10_000
_LAST_LINES_S = 1.0
_ID_CHARACTERS = ":/+=@"  # which a label keeps, as it does letters, digits and "_.-~"


def start_logging() -> None:
    logging.basicConfig(handlers=[_Handler()])
    logging.getLogger(RESIDENCY_LOGGER).setLevel(logging.INFO)
    requests = logging.getLogger(REQUEST_LOGGER)
    requests.setLevel(logging.INFO)
    requests.handlers, requests.propagate = [_BackgroundHandler()], False


def switch_to_json() -> None:
    sys.stderr = JsonStderr()
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: logging.getLogger("handrail").error("The server failed.", exc_info=error)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write(_as_json(record) if logs_json() else _as_text(record))
        except Exception:
            self.handleError(record)

    def _write(self, line: str) -> None:
        if logs_json():
            write_whole(2, line)
        else:  # with no lock, which a worker's line may hold while it waits for standard output
            print(line, end="", file=sys.stderr, flush=True)


class _BackgroundHandler(_Handler):
    """For the lines that any client can cause: a log that nobody reads must not stop the event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._copy, name="log", daemon=True)

    def _write(self, line: str) -> None:
        if self._writer.ident is None:
            self._writer.start()
            atexit.register(self._finish)
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def _copy(self) -> None:
        """All that waits goes in one write, as a busy loop is slow to give the GIL back after each."""
        while True:
            lines = [self._lines.get() for _ in range(max(self._lines.qsize(), 1))]
            write_whole(2, "".join(filter(None, lines)))
            if None in lines:
                return

    def _finish(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(_LAST_LINES_S)


def _as_text(record: logging.LogRecord) -> str:
    """Later lines are indented, so that no text of a client's can pass for an entry."""
    formatter = logging.Formatter()
    labels = "".join(
        f" {name}={quote(str(value), _ID_CHARACTERS, errors='replace')}"
        for name, value in _labels(record).items()
    )
    text = f"{formatter.formatTime(record)} {record.levelname} {record.getMessage()}{labels}"
    if record.exc_info:
        text += f"\n{formatter.formatException(record.exc_info)}"
    return "\n    ".join(defuse(text).splitlines()) + "\n"


def _as_json(record: logging.LogRecord) -> str:
    fields = _labels(record) | getattr(record, "fields", {})
    if record.exc_info:
        fields["traceback"] = logging.Formatter().formatException(record.exc_info)
    return json_line(record.levelname, record.getMessage(), **fields)


def _labels(record: logging.LogRecord) -> dict[str, object]:
    request_ids = open_request.get(None)
    labels: dict[str, object] = {"request_id": request_ids[0].decode()} if request_ids else {}
    return labels | getattr(record, "labels", {})
