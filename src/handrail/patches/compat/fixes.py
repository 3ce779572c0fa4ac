"""Tells the log what was changed, and which line of the user's code asked for it."""

import logging
import os
import sys
from pathlib import Path
from types import FrameType

logger = logging.getLogger("handrail")

_OUR_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"


class FixLog:
    def __init__(self, folder: Path) -> None:
        self._folder = f"{folder}{os.sep}"
        self._told: dict[tuple[str, str], object] = {}

    def note(self, fix: str) -> None:
        """Logged the first time that a line needs it. Any thread may call this."""
        place, token = self._place(), object()
        if self._told.setdefault((place, fix), token) is token:
            logger.warning("--compat: %s: %s.", place, fix)

    def _place(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame:
            file = frame.f_code.co_filename
            # A model's folder may hold a virtual environment, or this very package.
            if file.startswith(self._folder) and not file.startswith(_OUR_FOLDER):
                relative = file.removeprefix(self._folder)
                if "site-packages" not in relative:
                    return f"{relative}:{frame.f_lineno}"
            frame = frame.f_back
        return "in a library"
