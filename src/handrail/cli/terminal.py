"""Prints a stranger's text, which must not steer the terminal or pass for a line of ours."""

import os
import sys
from typing import TextIO

from handrail.logs.lines import escape


def print_line(line: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(escape(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def is_terminal(stream: TextIO | None) -> bool:
    """Whether it takes control codes. Python has None for a stream that was closed before it started."""
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def bold(text: str, stream: TextIO) -> str:
    return f"\x1b[1m{text}\x1b[0m" if is_terminal(stream) and not os.environ.get("NO_COLOR") else text
