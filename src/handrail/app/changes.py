"""Changes to the models of a running server. Those of one name take turns, in the order of their arrival.

Each is a task of its own, so it is carried through even if whoever asked for it has gone.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, TypeVar

from handrail.core.errors import ErrorCode, HandrailError, reportable
from handrail.core.streams import cancel_once
from handrail.supervisor.instance import SHUTTING_DOWN

_T = TypeVar("_T")


class ChangeQueue:
    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], str] = {}
        self._opened = asyncio.Event()
        self._is_closed = False

    def has_any(self, name: str) -> bool:
        return name in self._tasks.values()

    def open(self) -> None:
        """Until now changes wait, as the first models are loading."""
        self._opened.set()

    def close(self) -> None:
        """Give up the changes under way, and refuse any more."""
        self._is_closed = True
        for task in self._tasks:
            cancel_once(task)

    async def wait_closed(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def run(self, name: str, change: Callable[[], Awaitable[_T]], *, overtakes: bool = True) -> _T:
        """One that overtakes ends the name's earlier changes, so a load that hangs holds nothing up."""
        if self._is_closed:
            raise HandrailError(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        earlier = [task for task, its_name in self._tasks.items() if its_name == name]
        for task in earlier if overtakes else ():
            cancel_once(task)
        # Its workers outlive the request, and must not take on its caller or its id.
        task = asyncio.create_task(self._take_turn(change, earlier), context=Context())
        self._tasks[task] = name
        task.add_done_callback(self._tasks.pop)
        await asyncio.wait([task])
        if task.cancelled() and self._is_closed:
            raise HandrailError(SHUTTING_DOWN, ErrorCode.UNAVAILABLE)
        if task.cancelled():
            raise HandrailError(
                f"A later change of '{name}' took the place of this one.", ErrorCode.CANCELLED
            )
        outcome: _T | HandrailError = task.result()
        if isinstance(outcome, HandrailError):
            raise outcome
        return outcome

    async def _take_turn(
        self, change: Callable[[], Awaitable[_T]], earlier: list[asyncio.Task[Any]]
    ) -> _T | HandrailError:
        """An error is returned, as nobody may be left to retrieve it."""
        await self._opened.wait()
        if earlier:
            await asyncio.wait(earlier)
        try:
            return await change()
        except Exception as error:
            return reportable(error)
