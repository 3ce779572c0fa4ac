"""Prints a stranger's text, which must not steer the terminal or pass for a line of ours."""

import sys
from typing import TextIO


def escape(text: str) -> str:
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def print_line(line: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    print(escape(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
