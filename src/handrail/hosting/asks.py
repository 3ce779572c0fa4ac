"""The questions that one worker has put to the front. Each gets exactly one final reply."""

import asyncio
import logging
from contextlib import aclosing
from functools import partial

from handrail.core.errors import ErrorCode, HandrailError, internal_error
from handrail.core.frames import Ask, Failure, Reply, Withdraw
from handrail.core.upstream import ChangeSeries, Question, Services
from handrail.hosting.process import WorkerProcess

logger = logging.getLogger("handrail")


class OpenAsks:
    def __init__(self, worker: WorkerProcess, services: Services, asker: object = None) -> None:
        self._worker = worker
        self._services = services
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def handle(self, frame: Ask | Withdraw | ChangeSeries) -> None:
        match frame:
            case Ask(ask_id, question):
                task = self._tasks[ask_id] = asyncio.create_task(self._answer(ask_id, question))
                # Not a `finally` in the task, which may be cancelled before its first step.
                task.add_done_callback(partial(self._conclude, ask_id))
            case Withdraw(ask_id) if ask_id in self._tasks:
                self._tasks[ask_id].cancel()
            case ChangeSeries():
                try:
                    self._services.change(frame)
                except HandrailError as error:
                    logger.error("%s", error)

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _answer(self, ask_id: int, question: Question) -> None:
        async with aclosing(self._services.answer(question)) as events:
            async for event in events:
                self._worker.send(Reply(ask_id, event, final=False))
                await self._worker.flush()

    def _conclude(self, ask_id: int, task: asyncio.Task[None]) -> None:
        del self._tasks[ask_id]
        self._worker.send(Reply(ask_id, _failure_of(task), final=True))


def _failure_of(task: asyncio.Task[None]) -> Failure | None:
    if task.cancelled():
        return Failure("The request was cancelled.", ErrorCode.CANCELLED)
    if (error := task.exception()) is None:
        return None
    if not isinstance(error, HandrailError):
        logger.error("A model's request to the server failed inside Handrail.", exc_info=error)
        error = internal_error()
    return Failure(error.message, error.code)
