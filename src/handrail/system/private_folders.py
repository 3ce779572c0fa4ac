"""Keeps the server's folders out of what clients are told of a failed load. The log has the whole text."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path


class PrivateFolders:
    """Only known folders are cut, as a model's own exception may hold anything that looks like a path."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        caches = (os.environ.get(name, "") for name in ("HOME", "XDG_CACHE_HOME"))  # environments are there
        self.add(map(Path, filter(None, (sys.prefix, sys.base_prefix, *caches))))

    def add(self, folders: Iterable[Path]) -> None:
        """Any thread may call this."""
        spellings = (one for folder in folders for one in (folder.absolute(), Path(os.path.realpath(folder))))
        self._names.update([str(folder) for folder in spellings if folder.name])

    def hide(self, message: str) -> str:
        """A path inside one of them is left relative to the innermost."""
        names = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        return re.sub(rf"(?<![\w./])(?:{names})/", "", message)
