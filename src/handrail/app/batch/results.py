"""A job's output file, which is also its only record of how far it has come."""

import codecs
import fcntl
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from handrail.app.batch.disk_table import DiskTable
from handrail.core.errors import HandrailError

_OPENING = b'{"source": '
# JSON allows these in a string, but many readers split at them.
_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


class EarlierResult(NamedTuple):
    digest: str  # of the request
    has_failed: bool


def render_result(result: dict[str, Any]) -> bytes:
    """A surrogate, as in a file's name that is not UTF-8, becomes the escape that JSON has for it."""
    text = _LINE_BREAK.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(result, ensure_ascii=False))
    return text.encode(errors="backslashreplace") + b"\n"


class ResultFile:
    def __init__(self, path: Path) -> None:
        """Locks and reads it. Nothing in it changes before `repair`."""
        self.count = 0
        self._path = path
        self._whole_bytes, self._lacks_newline = 0, False
        if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (pathlib raises)
            raise HandrailError(f"'{path}' is not a plain file; for standard output, leave --output out.")
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise HandrailError(f"Cannot write '{path}': {error.strerror}.") from error
        self._earlier = DiskTable()  # by source: 1 if it failed or else 0, and then the digest
        try:
            self._lock()
            self._read()
        except BaseException:
            self.close()
            raise

    def find(self, source: str) -> EarlierResult | None:
        row = self._earlier.get(source)
        return None if row is None else EarlierResult(row[1:], row[0] == "1")

    def repair(self) -> None:
        """Drops a half-written last line."""
        self._file.truncate(self._whole_bytes)
        self.write(b"\n" * self._lacks_newline)

    def write(self, line: bytes) -> None:
        """Unbuffered, so that a kill loses nothing, and a full disk fails here and not again in `close`."""
        try:
            while line:
                line = line[os.write(self._file.fileno(), line) :]
        except OSError as error:
            raise HandrailError(f"Cannot write '{self._path}': {error.strerror}.") from error

    def close(self) -> None:
        self._earlier.close()
        self._file.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HandrailError(f"Another job is writing '{self._path}'.") from None
        except OSError:  # some network file systems have no locks
            return

    def _read(self) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            text = line.removeprefix(codecs.BOM_UTF8).strip()
            if _is_result(result := _parse(text)):
                self._earlier.put(result["source"], f"{'error' in result:d}{result['request']}")
                self.count += 1
            elif result is None and not line.endswith(b"\n") and _is_half_written(text):
                return
            elif text:
                raise HandrailError(
                    f"Line {number} of '{self._path}' is not a job's result; give another --output."
                )
            self._whole_bytes += len(line)
            self._lacks_newline = not line.endswith(b"\n")


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_result(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("source", "request"))


def _is_half_written(line: bytes) -> bool:
    """After a power cut, zeros may stand where the disk was not yet written."""
    return _OPENING.startswith(line.rstrip(b"\0")[: len(_OPENING)])
