"""Where a model's `async def` methods run."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from typing import cast


class ModelEventLoop:
    """One event loop for the instance's life, on its own thread, so a model's tasks run between batches."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._starting = threading.Lock()
        self._running: set[Future[object]] = set()  # a loop holds its tasks only weakly

    def resolve(self, returned: object) -> object:
        """What a method gave, whether or not it is `async`."""
        return self.start(returned).result() if inspect.isawaitable(returned) else returned

    def thread_id(self) -> int:
        async def identify() -> int:
            return threading.get_ident()

        return cast(int, self.resolve(identify()))

    def start(self, awaitable: Awaitable[object]) -> Future[object]:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run, args=[self._loop], name="handrail-execute", daemon=True).start()
        outcome = asyncio.run_coroutine_threadsafe(_as_coroutine(awaitable), self._loop)
        self._running.add(outcome)
        outcome.add_done_callback(self._running.discard)
        return outcome


def _run(loop: asyncio.AbstractEventLoop) -> None:
    # A task's sys.exit(), or the model's own loop.stop(), would leave every later batch waiting.
    while not loop.is_closed():
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def _as_coroutine(awaitable: Awaitable[object]) -> object:
    return await awaitable
