"""`--reload`: notices edits to the models' code."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from contextvars import Context
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from handrail.core.errors import HandrailError

if TYPE_CHECKING:
    import watchfiles

OnEdit = Callable[[str, Path, set[Path]], Awaitable[None]]  # a model's name and folder, and the edited files


class CodeWatcher:
    def __init__(self, on_edit: OnEdit) -> None:
        self._on_edit = on_edit
        self._wanted: set[tuple[str, Path]] = set()
        # Also by inode, as a folder that has been replaced as a whole needs a new watch.
        self._tasks: dict[tuple[str, Path], tuple[int, asyncio.Task[None]]] = {}
        self._is_running = False

    def watch(self, name: str, folder: Path) -> None:
        """Due before each load, so that an edit during it is not missed."""
        if not self._is_running:
            self._wanted.add((name, folder))
            return
        try:
            inode = folder.stat().st_ino
        except OSError:  # the load reports it
            return
        if watched := self._tasks.get((name, folder)):
            if watched[0] == inode and not watched[1].done():
                return
            watched[1].cancel()
        self._tasks[name, folder] = inode, asyncio.create_task(self._watch(name, folder), context=Context())

    def start(self) -> None:
        self._is_running = True
        while self._wanted:
            self.watch(*self._wanted.pop())

    def forget(self, name: str, *, but: Path | None) -> None:
        for key in [key for key in self._tasks if key[0] == name and key[1] != but]:
            self._tasks.pop(key)[1].cancel()

    async def stop(self) -> None:
        self._is_running = False
        tasks = [task for _, task in self._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _watch(self, name: str, folder: Path) -> None:
        import watchfiles

        root = folder.resolve()
        edits = watchfiles.awatch(root, watch_filter=partial(_is_code, root), ignore_permission_denied=True)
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


def check_syntax(edited: Iterable[Path]) -> None:
    """Loading would not notice a fault in a module that is imported only during a call."""
    for file in (file for file in edited if file.suffix == ".py" and file.is_file()):
        try:
            compile(file.read_bytes(), file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError, OSError) as error:
            raise HandrailError(f"{type(error).__name__}: {error}.") from error
