"""Reads a file: URL from under the one folder that the operator has opened to clients."""

import os
import re
import stat
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import unquote_to_bytes

from handrail.core.errors import HandrailError
from handrail.media.addresses import check_spelling
from handrail.media.fetch_limits import FetchLimits

_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(/(?!/)[^?#]*)", re.IGNORECASE)
# One message for all of these, so that a client cannot learn what exists elsewhere.
_NO_FILE = "The file: URL names no readable, regular file under the server's --media-root."


def read_file(url: str, root: str | None, limits: FetchLimits) -> bytes:
    if root is None:
        raise HandrailError("The server reads file: URLs only if started with --media-root.")
    check_spelling(url)
    if (match := _FILE_URL.fullmatch(url)) is None:
        raise HandrailError("A file: URL is written file:///PATH, with no host, query or fragment.")
    try:
        folder = Path(os.path.realpath(root))
        inside = Path(os.path.realpath(os.fsdecode(unquote_to_bytes(match[1])))).relative_to(folder)
        with ExitStack() as opened:
            descriptor = _open_without_links(folder, inside, opened)
            if not stat.S_ISREG((facts := os.fstat(descriptor)).st_mode):
                raise HandrailError(_NO_FILE)
            limits.check_size(facts.st_size)
            return limits.collect(lambda size: os.read(descriptor, size))
    except (OSError, ValueError):
        raise HandrailError(_NO_FILE) from None


def _open_without_links(folder: Path, inside: Path, opened: ExitStack) -> int:
    """The path has been resolved, so a link on it was put there since, and could lead anywhere."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    opened.callback(os.close, descriptor)
    for name in inside.parts:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
        opened.callback(os.close, descriptor)
    return descriptor
