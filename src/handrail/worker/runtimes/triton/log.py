"""Writes a model's `Logger` lines in Triton's two formats.

It bypasses `logging`, which models and their libraries reconfigure or switch off.
"""

import logging
import os
import sys
from datetime import datetime, timezone
from types import FrameType

from handrail.core.errors import HandrailError
from handrail.core.specs import LogOptions
from triton_python_backend_utils import Logger

_LETTERS: dict[int, str] = {Logger.VERBOSE: "I", Logger.INFO: "I", Logger.WARNING: "W", Logger.ERROR: "E"}


class ModelLog:
    def __init__(self, descriptor: int, iso8601: bool) -> None:
        self._descriptor = descriptor
        self._is_losing_lines = False
        self._opening = "{1:%Y-%m-%dT%H:%M:%SZ} {0}" if iso8601 else "{0}{1:%m%d %H:%M:%S.%f}"

    def write(self, level: int, caller: FrameType, message: str) -> None:
        opening = self._opening.format(_LETTERS[level], datetime.now(timezone.utc))  # noqa: UP017 (3.10)
        place = f"{caller.f_code.co_filename.rpartition('/')[2]}:{caller.f_lineno}"
        # Indented, so that no text of a client's can pass for a line of its own.
        text = "\n    ".join(message.splitlines())
        line = f"{opening} {os.getpid()} {place}] {text}\n".encode(errors="backslashreplace")
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError as error:  # a full disk must not fail a request
            if not self._is_losing_lines:
                logging.getLogger("handrail").error(
                    "Lines of the log file are being lost: %s.", error.strerror
                )
        self._is_losing_lines = bool(line)


def open_log(options: LogOptions) -> ModelLog:
    if options.file is None:
        return ModelLog(sys.stdout.fileno(), options.iso8601)
    try:
        descriptor = os.open(options.file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    except OSError as error:
        raise HandrailError(f"Cannot write the log file {options.file}: {error.strerror}.") from error
    return ModelLog(descriptor, options.iso8601)


def release_root_logger() -> None:
    """Triton leaves it alone, and a model's `logging.basicConfig` does nothing once it has a handler."""
    root, own = logging.getLogger(), logging.getLogger("handrail")
    own.handlers, root.handlers = root.handlers, []
    own.propagate = False
    own.setLevel(root.level)
    root.setLevel(logging.WARNING)


def enabled_levels(options: LogOptions) -> frozenset[int]:
    switches = {
        Logger.VERBOSE: options.verbose,
        Logger.INFO: options.info,
        Logger.WARNING: options.warning,
        Logger.ERROR: options.error,
    }
    return frozenset(level for level, is_on in switches.items() if is_on)
