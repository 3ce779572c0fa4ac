"""What a job is to answer: the files of a folder or a pattern, or the lines of a JSONL file."""

import glob
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from handrail.app.batch.disk_table import DiskTable
from handrail.core.errors import HandrailError

_JSONL_ENDINGS = (".jsonl", ".ndjson")
_SKIPPED_CHARACTERS = 2**20  # at a time, of a line that is too long


@dataclass(frozen=True, slots=True)
class BatchInput:
    source: str  # a file's path, or FILE:NUMBER for a line
    line: bytes | None = None  # None for a file; cut short somewhere past the limit on a body

    def digest(self, salt: bytes) -> str:
        """Of its content, as a file's size and time neither prove an edit nor survive a copy."""
        found = hashlib.sha256(salt + (self.line or b""))
        if self.line is None:
            with suppress(OSError), Path(self.source).open("rb") as file:  # answering it names the cause
                hashlib.file_digest(file, lambda: found)
        return found.hexdigest()[:12]


class BatchInputs:
    """It can be walked several times. Files are listed once, and come in the order of their paths."""

    def __init__(self, given: str, max_line_bytes: int, *, excluded: Path | None = None) -> None:
        self._path = os.path.normpath(os.path.expanduser(given)) if given else ""  # noqa: PTH111
        self._max_line_bytes = max_line_bytes
        self._files: DiskTable | None = None
        self.are_lines = self._path.lower().endswith(_JSONL_ENDINGS) and not self._names_files()
        if self.are_lines and _is_same(self._path, excluded):
            raise HandrailError(f"'{given}' is both the input and the output.")
        try:
            if not self.are_lines:
                self._files = DiskTable()
                for file in (file for file in self._find_files() if not _is_same(file, excluded)):
                    self._files.put(os.path.normpath(file))
            if (first := next(iter(self), None)) is None:
                found = "has no lines" if self.are_lines else "matches no file, and is no folder that has one"
                raise HandrailError(f"The input '{given}' {found}.")
            if first.line and (first.line == b"{" or first.line.startswith(b"[")):
                raise HandrailError(f"'{given}' is an array or indented JSON; put one object on each line.")
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[BatchInput]:
        return self._lines() if self._files is None else map(BatchInput, self._files)

    def close(self) -> None:
        if self._files is not None:
            self._files.close()

    def _names_files(self) -> bool:
        """Although it ends as a JSONL file does."""
        if glob.escape(self._path) != self._path and not os.path.exists(self._path):  # noqa: PTH110
            raise HandrailError(f"'{self._path}' is a pattern of JSONL files; join them, or give one.")
        return os.path.isdir(self._path)  # noqa: PTH112 (pathlib raises)

    def _find_files(self) -> Iterator[str]:
        """A name that exists is no pattern, though it may have brackets."""
        if os.path.isdir(self._path):  # noqa: PTH112
            return _walk(self._path)
        known = self._path
        while known and not os.path.lexists(known):
            known = known.rpartition(os.sep)[0]
        pattern = glob.escape(known) + self._path[len(known) :]
        return filter(os.path.isfile, glob.iglob(pattern, recursive=True))  # noqa: PTH207

    def _lines(self) -> Iterator[BatchInput]:
        try:
            with _open_text(self._path) as file:
                for number, line in enumerate(iter(lambda: _read_line(file, self._max_line_bytes), ""), 1):
                    # Files that were joined have a byte-order mark where each began.
                    if text := line.lstrip("\ufeff").strip():
                        yield BatchInput(f"{self._path}:{number}", text.encode(errors="surrogateescape"))
        except OSError as error:
            raise HandrailError(f"Cannot read '{self._path}': {error.strerror}.") from error
        except UnicodeError as error:
            raise HandrailError(f"'{self._path}' is broken UTF-16 or UTF-32; save it as UTF-8.") from error


def _walk(folder: str) -> Iterator[str]:
    """Unlike `os.walk`, it holds no list of a folder's names. Links to folders are left, as they may loop."""
    try:
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(".")):
                if entry.is_dir(follow_symlinks=False):
                    yield from _walk(entry.path)
                elif os.path.isfile(entry) or not os.path.exists(entry):  # noqa: PTH110, PTH113
                    yield entry.path  # a broken link gets its error, as any unreadable file does
    except OSError as error:
        raise HandrailError(f"Cannot list '{folder}': {error.strerror}.") from error


def _is_same(path: str, other: Path | None) -> bool:
    with suppress(OSError):
        return other is not None and other.samefile(path)
    return False


def _open_text(path: str) -> TextIO:
    """A byte that is not UTF-8 is kept, to fail its own line and no other."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise HandrailError(f"'{path}' is not a plain file, and a job reads its input more than once.")
    with Path(path).open("rb") as file:
        return Path(path).open(encoding=json.detect_encoding(file.read(4)), errors="surrogateescape")


def _read_line(file: TextIO, max_bytes: int) -> str:
    line = rest = file.readline(max_bytes + 2)  # a mark may open it
    while rest and not rest.endswith("\n"):
        rest = file.readline(_SKIPPED_CHARACTERS)
    return line
