"""Runs a coroutine in the very callbacks that bring its input, with no Task and no trip through the loop.

Such a coroutine may wait for any future, but it has no current task, which `asyncio.timeout`, `TaskGroup`
and many libraries need. It calls `become_task` before it uses any of them.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from typing import Any


async def become_task() -> None:
    """Go on in a Task, on the loop's next turn. In one already, this only gives way."""
    await asyncio.sleep(0)


class Wakeup(asyncio.Future[None]):
    """A future that can resume an eager coroutine on the spot. To a Task it is like any other."""

    resume: Callable[..., None] | None = None

    def ring(self) -> None:
        """The waiter may run before this returns, so the caller's state must be whole."""
        if self.done():
            return
        if self.resume:
            self.remove_done_callback(self.resume)
        self.set_result(None)
        if self.resume:
            self.resume()


class EagerRun:
    """The coroutine is to handle its own errors, as nothing awaits it."""

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._coroutine = coroutine
        self._context = copy_context()
        self._awaited: asyncio.Future[Any] | None = None  # what it waits for, or the Task that took it over
        self._is_cancelled = self._must_throw = False

    def advance(self, _: object = None) -> None:
        """Run until it waits or ends. Its owner calls this once, to start it."""
        self._awaited = None
        try:
            if self._must_throw:
                self._must_throw = False
                awaited = self._context.run(self._coroutine.throw, asyncio.CancelledError())
            else:
                awaited = self._context.run(self._coroutine.send, None)
        except (StopIteration, asyncio.CancelledError):
            return
        if awaited is None:  # a bare yield, as in `become_task`
            awaited = asyncio.create_task(self._coroutine, context=self._context)
        else:
            awaited._asyncio_future_blocking = False  # how a future is told that its waiter has been seen to
            awaited.add_done_callback(self.advance)
            if type(awaited) is Wakeup:
                awaited.resume = self.advance
        self._awaited = awaited
        if self._must_throw:
            awaited.cancel()

    def cancel(self) -> None:
        """Like a Task's, but only the first counts, so that a second cannot cut the clean-up short."""
        if not self._is_cancelled:
            self._is_cancelled = self._must_throw = True
            if self._awaited:
                self._awaited.cancel()
