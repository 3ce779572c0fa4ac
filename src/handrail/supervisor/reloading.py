"""`--reload`: notices edits to the models' code, and to the files of ONNX and TorchScript models."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from handrail.core.errors import HandrailError

if TYPE_CHECKING:
    import watchfiles

OnEdit = Callable[[str, Path, set[Path]], Awaitable[None]]  # a model's name and folder, and the edited files


@dataclass(frozen=True, slots=True)
class _FolderWatch:
    inode: int  # a folder that has been replaced as a whole needs a new watch
    task: asyncio.Task[None]
    ended: asyncio.Event

    def end(self) -> None:
        self.ended.set()  # a cancellation alone waits for the watching thread's timeout of 5 s
        self.task.cancel()


class CodeWatcher:
    def __init__(self, on_edit: OnEdit) -> None:
        self._on_edit = on_edit
        self._wanted: set[tuple[str, Path, Path | None]] = set()  # until it runs
        self._watches: dict[tuple[str, Path], _FolderWatch] = {}
        self._is_running = False

    def watch(self, name: str, folder: Path, exported: Path | None = None) -> None:
        """Due before each load, so that an edit during it is not missed."""
        if not self._is_running:
            self._wanted.add((name, folder, exported))
            return
        try:
            inode = folder.stat().st_ino
        except OSError:  # the load reports it
            return
        if former := self._watches.get((name, folder)):
            if former.inode == inode and not former.task.done():
                return
            former.end()
        ended = asyncio.Event()
        task = asyncio.create_task(self._watch(name, folder, exported, ended), context=Context())
        self._watches[name, folder] = _FolderWatch(inode, task, ended)

    def start(self) -> None:
        self._is_running = True
        while self._wanted:
            self.watch(*self._wanted.pop())

    def forget(self, name: str, *, but: Path | None) -> None:
        for key in [key for key in self._watches if key[0] == name and key[1] != but]:
            self._watches.pop(key).end()

    async def stop(self) -> None:
        self._is_running = False
        for watch in self._watches.values():
            watch.end()
        await asyncio.gather(*(watch.task for watch in self._watches.values()), return_exceptions=True)

    async def _watch(self, name: str, folder: Path, exported: Path | None, ended: asyncio.Event) -> None:
        import watchfiles

        root = folder.resolve()
        counts = partial(_is_export, root, exported.name) if exported else partial(_is_code, root)
        edits = watchfiles.awatch(root, watch_filter=counts, stop_event=ended, ignore_permission_denied=True)
        try:
            async with aclosing(edits):
                async for changes in edits:
                    await self._on_edit(name, folder, {Path(path) for _, path in changes})
        except Exception:
            logging.getLogger("handrail").exception("Edits to '%s' are no longer noticed.", name)


def _is_code(folder: Path, change: "watchfiles.Change", name: str) -> bool:
    """Not data: a handler that writes into its own folder would reload itself for ever."""
    path = Path(name)
    if any(part.startswith(".") or part == "site-packages" for part in path.relative_to(folder).parts):
        return False
    is_new_package = change.name == "added" and any(path.glob("*.py"))
    return path.suffix == ".py" or path.match("requirements*.txt") or is_new_package


def _is_export(folder: Path, file_name: str, change: "watchfiles.Change", name: str) -> bool:
    """Such a model writes nothing, so any file of a version counts: it may be a graph's external data."""
    parts = Path(name).relative_to(folder).parts or (".",)
    is_own = parts[0].isdecimal() or parts[0].startswith((file_name, "requirements"))
    return is_own and not any(part.startswith(".") for part in parts)


def check_syntax(edited: Iterable[Path]) -> None:
    """Loading would not notice a fault in a module that is imported only during a call."""
    for file in (file for file in edited if file.suffix == ".py" and file.is_file()):
        try:
            compile(file.read_bytes(), file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, OSError) as error:
            raise HandrailError(f"{type(error).__name__}: {error}.") from error
