"""The questions that one worker has put to the front. Each gets exactly one final reply."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import partial

from handrail.core.errors import HandrailError
from handrail.core.events import Failure, Reply
from handrail.core.streams import error_of
from handrail.core.upstream import Asker, CallModel, Change, OpenAsk, Question, Services
from handrail.supervisor.process import WorkerProcess
from handrail.wire.frames import Ask, Withdraw

logger = logging.getLogger("handrail")

# Whether a worker waits for the request being made. It holds memory meanwhile.
is_asked_by_model = ContextVar("is_asked_by_model", default=False)


class UpstreamCalls:
    def __init__(
        self, worker: WorkerProcess, services: Services, asker: Asker, on_unblocked: Callable[[], None]
    ) -> None:
        self.blocking: set[int] = set()  # the ids of those that keep the worker from beginning a batch
        self._on_unblocked = on_unblocked
        self._worker = worker
        self._services = services
        self._asker = asker
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._asks: dict[int, OpenAsk] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._tasks)

    def handle(self, frame: Ask | Withdraw | Change) -> None:
        match frame:
            case Ask(ask_id, question):
                task = self._tasks[ask_id] = asyncio.create_task(self._answer(ask_id, question))
                self._asks[ask_id] = OpenAsk(self._asker, task.cancel)
                if isinstance(question, CallModel) and question.blocks_batch:
                    self.blocking.add(ask_id)
                # Not a `finally` in the task, which may be cancelled before its first step.
                task.add_done_callback(partial(self._conclude, ask_id))
            case Withdraw(ask_id):
                if ask := self._asks.get(ask_id):
                    ask.cancel()
            case _:
                try:
                    self._services.change(frame)
                except HandrailError as error:
                    logger.error("%s", error)

    def cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _answer(self, ask_id: int, question: Question) -> None:
        is_asked_by_model.set(True)
        async with aclosing(self._services.answer(question, self._asks[ask_id])) as events:
            async for event in events:
                self._worker.send(Reply(ask_id, event, final=False))
                self._unblock(ask_id)
                await self._worker.flush()

    def _conclude(self, ask_id: int, task: asyncio.Task[None]) -> None:
        del self._tasks[ask_id], self._asks[ask_id]
        self._worker.send(Reply(ask_id, _failure_of(task), final=True))
        self._unblock(ask_id)

    def _unblock(self, ask_id: int) -> None:
        if ask_id in self.blocking:
            self.blocking.remove(ask_id)
            self._on_unblocked()


def _failure_of(task: asyncio.Task[None]) -> Failure | None:
    error = error_of(task)
    return Failure(error.message, error.code) if error else None
