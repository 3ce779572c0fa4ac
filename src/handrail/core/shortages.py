"""Tells the errors that mean a lack of memory or of disk, whichever library raised or wrapped them.

Words count only at the place where a library puts them, as an error may also quote a client's input.
"""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress

_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT)

_TORCH_MEMORY = re.compile(
    r"\[enforce fail at alloc_cpu|std::bad_alloc|MPS backend out of memory"
    r"|CUDA (out of memory|error: (out of memory|CUBLAS_STATUS_ALLOC_FAILED))"
)
# SQLite's, and then those of torch.save and numpy.save, which say only that a write was cut short.
_SHORT_WRITE = re.compile(
    r"database or disk is full\Z|\[enforce fail at inline_container.*(unexpected pos|file write failed)"
    r"|\d+ requested and \d+ written\Z|Not enough free space to write"
)


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, MemoryError)
        or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
        or (isinstance(cause, RuntimeError) and _is_torch_out_of_memory(cause))
        for cause in causes_of(error)
    )


def is_disk_full(error: BaseException) -> bool:
    return any(map(_is_disk_full, causes_of(error)))


def mentions_full_disk(text: str) -> bool:
    return any(os.strerror(number) in text for number in _DISK_ERRNOS)


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """The error, and all that its traceback would show."""
    unvisited, seen = [error], set()
    while unvisited:
        if id(error := unvisited.pop()) in seen:
            continue
        seen.add(id(error))
        yield error
        if (earlier := error.__cause__ if error.__suppress_context__ else error.__context__) is not None:
            unvisited.append(earlier)
        if type(error).__name__.endswith("ExceptionGroup"):  # Python 3.10 has no such class of its own
            unvisited += getattr(error, "exceptions", ())


def words_of(error: BaseException) -> str:
    """Unlike `str`, this runs none of the user's code."""
    return next((argument for argument in error.args if isinstance(argument, str)), "")


def _is_torch_out_of_memory(error: RuntimeError) -> bool:
    return type(error).__name__ == "OutOfMemoryError" or bool(_TORCH_MEMORY.match(words_of(error)))


def _is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno in _DISK_ERRNOS or _is_temporary_folder_full(error)
    if isinstance(error, shutil.Error) or type(error).__name__ == "SafetensorError":
        return mentions_full_disk(str(error))
    may_be_write = isinstance(error, OSError | RuntimeError) or type(error).__module__ == "sqlite3"
    return may_be_write and bool(_SHORT_WRITE.match(words_of(error)))


def _is_temporary_folder_full(error: OSError) -> bool:
    """`tempfile` tries a write in each folder, and hides why it failed."""
    with suppress(OSError):
        if str(error.strerror).startswith("No usable temporary directory"):
            return not shutil.disk_usage(os.environ.get("TMPDIR", "/tmp")).free
    return False
