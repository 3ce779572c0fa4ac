"""A model's log lines. They go through `logging`, each with the file and line of its caller."""

import logging
import sys
from pathlib import PurePath

_logger = logging.getLogger("handrail.model")


class Logger:
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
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


def _write(level: int, message: str) -> None:
    if _logger.isEnabledFor(level):
        caller = sys._getframe(2)
        _logger.log(level, "%s:%d: %s", PurePath(caller.f_code.co_filename).name, caller.f_lineno, message)
