"""Where an `async def execute` runs."""

import asyncio
import threading
from collections.abc import Awaitable


class SideLoop:
    """One event loop for the instance's life, on its own thread, so a model's tasks run between batches."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def wait_for(self, awaitable: Awaitable[object]) -> object:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=self._loop.run_forever, name="handrail-execute", daemon=True).start()
        outcome = asyncio.run_coroutine_threadsafe(_keeping_exit(awaitable), self._loop).result()
        if isinstance(outcome, SystemExit):
            raise outcome
        return outcome


async def _keeping_exit(awaitable: Awaitable[object]) -> object:
    # SystemExit would stop the loop before the waiting thread had been told.
    try:
        return await awaitable
    except SystemExit as request_to_exit:
        return request_to_exit
