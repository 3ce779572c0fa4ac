"""`--reload`: replaces a model's workers when its code is edited."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

import watchfiles

from handrail.core.errors import HandrailError
from handrail.supervisor.process import WorkerOptions

logger = logging.getLogger("handrail")

_Reload = Callable[[], Awaitable[None]]


async def reload_on_edit(options: WorkerOptions, reload: _Reload, started: asyncio.Event) -> None:
    """Runs until it is cancelled. An edit made before `started` is set takes effect then."""
    assert options.code_folder
    folder = options.code_folder.resolve()
    edits = watchfiles.awatch(folder, watch_filter=partial(_is_code, folder), ignore_permission_denied=True)
    try:
        async for changes in edits:
            await started.wait()
            await _reload(options, reload, {Path(path) for _, path in changes})
    except Exception:
        logger.exception("Edits to '%s' are no longer noticed.", options.name)


def _is_code(folder: Path, change: watchfiles.Change, name: str) -> bool:
    """Not data: a handler that writes into its own folder would reload itself for ever."""
    path = Path(name)
    if any(part.startswith(".") or part == "site-packages" for part in path.relative_to(folder).parts):
        return False
    is_new_package = change is watchfiles.Change.added and any(path.glob("*.py"))
    return path.suffix == ".py" or path.match("requirements*.txt") or is_new_package


async def _reload(options: WorkerOptions, reload: _Reload, edited: set[Path]) -> None:
    try:
        if options.python is None:  # another Python may have other syntax
            _check_syntax(file for file in edited if file.suffix == ".py" and file.is_file())
        await reload()
    except (HandrailError, OSError) as error:
        logger.error("%s The version before the edit goes on serving.", error)
    else:
        print(f"Reloaded {options.name}.", file=sys.stderr, flush=True)


def _check_syntax(files: Iterable[Path]) -> None:
    """Loading would not notice a fault in a module that is imported only during a call."""
    for file in files:
        try:
            compile(file.read_bytes(), file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            raise HandrailError(f"{type(error).__name__}: {error}.") from error
