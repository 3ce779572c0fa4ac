"""`--reload`: replaces a model's workers when its code is edited."""

import asyncio
import logging
import sys
from pathlib import Path

import watchfiles

from handrail.core.errors import HandrailError
from handrail.hosting.supervisor import SupervisedModel

logger = logging.getLogger("handrail")


async def reload_on_edit(model: SupervisedModel, folder: Path, started: asyncio.Event) -> None:
    """Runs until it is cancelled. An edit made before `started` is set takes effect then."""

    def is_code(change: watchfiles.Change, path: str) -> bool:
        # Not data: a handler that writes into its own folder would reload itself for ever.
        parts = Path(path).relative_to(folder).parts
        is_hidden = any(part.startswith(".") or part == "site-packages" for part in parts)
        return not is_hidden and (path.endswith(".py") or Path(path).match("requirements*.txt"))

    async for _ in watchfiles.awatch(folder, watch_filter=is_code, ignore_permission_denied=True):
        await started.wait()
        try:
            await model.reload()
        except HandrailError as error:
            logger.error("%s The version before the edit goes on serving.", error.message)
        else:
            print(f"Reloaded {model.info.name}.", file=sys.stderr, flush=True)
