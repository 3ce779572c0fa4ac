"""A model's log lines. With no server they go to `logging`, where a test can capture them."""

import logging
import sys
from enum import IntEnum

from triton_python_backend_utils import _host
from triton_python_backend_utils._text import as_text


class Level(IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    LogLevel = Level
    VERBOSE = Level.VERBOSE
    INFO = Level.INFO
    WARNING = Level.WARNING
    ERROR = Level.ERROR

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        if level not in list(Level):
            raise TypeError("A log level is Logger.VERBOSE, INFO, WARNING or ERROR.")
        _write(level, message)

    @staticmethod
    def log_verbose(message: str) -> None:
        _write(Logger.VERBOSE, message)

    @staticmethod
    def log_info(message: str) -> None:
        _write(Logger.INFO, message)

    @staticmethod
    def log_warn(message: str) -> None:
        _write(Logger.WARNING, message)

    @staticmethod
    def log_error(message: str) -> None:
        _write(Logger.ERROR, message)


def _write(level: int, message: object) -> None:
    if message is None or isinstance(message, bytes):
        message = as_text(message, "A log message")
    if (host := _host.current) is None:
        logging.getLogger("handrail.model").log(level, "%s", message, stacklevel=3)
    elif level in host.log_levels:
        host.write_log(level, sys._getframe(2), str(message))
