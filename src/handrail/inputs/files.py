"""Reads `--data`, and the files that flags name."""

import os
from pathlib import Path

from handrail.core.errors import HandrailError
from handrail.inputs.json_text import as_utf8


def read_body(data: str) -> bytes:
    if not data.startswith("@"):
        return data.encode(errors="surrogateescape")
    return as_utf8(read_file(Path(data[1:])))


def read_file(file: Path) -> bytes:
    try:
        return Path(os.path.expanduser(file)).read_bytes()  # noqa: PTH111 (pathlib raises on ~nobody)
    except OSError as error:
        raise HandrailError(f"Cannot read '{file}': {error.strerror}.") from error
