"""Between a model that pushes and code that awaits: a sink as an iterator, and an iterator as a model."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

from handrail.core.backlog import OVERHEAD_BYTES, Backlog
from handrail.core.errors import ErrorCode, HandrailError, cancelled_error, reportable
from handrail.core.events import Event, HandlerItem, TensorFault, TensorResult
from handrail.core.model import Cancel, Model, Sink
from handrail.core.requests import Request

_E = TypeVar("_E", bound=Event)


async def stream(model: Model, request: Request) -> AsyncGenerator[Event, None]:
    """The model's events, or its error. Closing this cancels the work."""
    queue = EventQueue(model.backlog)
    cancel = model.submit(request, queue)
    try:
        while (event := await queue.get()) is not None:
            yield event
    finally:
        cancel()
        del cancel  # it may hold the error, whose traceback holds this frame
        await queue.close()


async def ask(model: Model, request: Request, expected: type[_E]) -> _E:
    """The one event of a unary reply."""
    async with aclosing(stream(model, request)) as events:
        event = await anext(events, None)
    if not isinstance(event, expected):
        raise no_answer(model)
    return event


def no_answer(model: Model) -> HandrailError:
    return HandrailError(f"The model '{model.info.name}' ended without an answer.", ErrorCode.INTERNAL)


class EventQueue:
    """A sink that keeps events until they are read, within the bounds of the model's backlog."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._unread: deque[tuple[Event | HandrailError | None, int]] = deque()  # each with its weight
        self._arrival: asyncio.Future[None] | None = None
        self._dropped: HandrailError | None = None
        self._has_ended = False

    def send(self, event: Event) -> None:
        if self._dropped:
            raise self._dropped
        # What a reader is waiting for is as good as read, however large.
        if weight_bytes := 0 if self._wake() else _weigh(event):
            self._backlog.check_lead(self, "The model is more than {} of responses ahead of its caller.")
        self._unread.append((event, weight_bytes))
        if weight_bytes:
            self._backlog.add(self, weight_bytes)

    def end(self, error: HandrailError | None) -> None:
        self._has_ended = True
        self._unread.append((error, 0))
        self._wake()

    def drop(self, error: HandrailError) -> None:
        self._dropped, self._unread = error, deque([(error, 0)])

    async def get(self) -> Event | None:
        """None after the last."""
        if not self._unread:
            await self._next_arrival()
        item, weight_bytes = self._unread.popleft()
        if isinstance(item, HandrailError):
            try:
                raise item
            finally:
                del item  # or its traceback would hold it, and the request, in a cycle
        if weight_bytes:
            self._backlog.remove(self, weight_bytes)
        return item

    def discard(self) -> None:
        """Nothing more will be read."""
        self._backlog.forget(self)
        self.drop(cancelled_error())

    async def close(self) -> None:
        """Also wait for the work, which has been cancelled, to clean up."""
        self.discard()
        if not self._has_ended:
            await self._next_arrival()

    def _next_arrival(self) -> asyncio.Future[None]:
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def _wake(self) -> bool:
        if self._arrival is None or self._arrival.done():
            return False
        self._arrival.set_result(None)
        return True


def _weigh(event: Event) -> int:
    if isinstance(event, TensorResult):
        return OVERHEAD_BYTES + sum(len(tensor.data) for tensor in event.outputs)
    if isinstance(event, HandlerItem):
        return OVERHEAD_BYTES + len(event.body)
    # Any other is a piece of a generation, which its limit on tokens bounds.
    return OVERHEAD_BYTES + len(event.message) if isinstance(event, TensorFault) else 0


@dataclass(slots=True)
class ObservedSink:
    """Shows what passes to a function first."""

    sink: Sink
    on_event: Callable[[Event], None] | None = None
    on_end: Callable[[HandrailError | None], None] | None = None

    def send(self, event: Event) -> None:
        if self.on_event:
            self.on_event(event)
        self.sink.send(event)

    def end(self, error: HandrailError | None) -> None:
        if self.on_end:
            self.on_end(error)
        self.sink.end(error)


def pump(events: AsyncGenerator[Event, None], sink: Sink) -> Cancel:
    """Push what a generator yields, from a task of its own."""

    async def push() -> None:
        async with aclosing(events):
            async for event in events:
                sink.send(event)

    task = asyncio.create_task(push())
    # Not a `finally` in the task, which may be cancelled before its first step.
    task.add_done_callback(lambda _: sink.end(error_of(task)))
    return partial(cancel_once, task)


def cancel_once(task: asyncio.Task[None]) -> None:
    """A second cancellation would cut the task's clean-up short."""
    if not task.cancelling():
        task.cancel()


def error_of(task: asyncio.Task[None]) -> HandrailError | None:
    if task.cancelled():
        return cancelled_error()
    return reportable(error) if (error := task.exception()) else None


class GeneratorModel(ABC):
    """For a model whose answer waits for other things, and so is best written as a generator."""

    @cached_property
    def backlog(self) -> Backlog:
        return Backlog()

    def submit(self, request: Request, sink: Sink) -> Cancel:
        return pump(self.answer(request), sink)

    @abstractmethod
    def answer(self, request: Request) -> AsyncGenerator[Event, None]: ...
