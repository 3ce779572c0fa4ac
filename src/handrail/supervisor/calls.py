"""A request on its way through a model. Each ends in exactly one final reply or one error."""

import asyncio
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from handrail.core.access import NO_KEY_SCOPE
from handrail.core.eager import Wakeup
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Event, Failure, HandlerItem, Reply, TensorFault, TensorResult
from handrail.core.requests import Request
from handrail.supervisor.backlog import MAX_UNREAD_BYTES, OVERHEAD_BYTES, Backlog


@dataclass(slots=True)
class Execution:
    """One batch, shared by the requests in it."""

    rows: int
    started_ns: int = field(default_factory=time.monotonic_ns)
    is_counted: bool = False


@dataclass(slots=True)
class Progress:
    rows: int = 1
    arrived_ns: int = field(default_factory=time.monotonic_ns)
    execution: Execution | None = None  # None while it waits


@dataclass(slots=True)
class Tally:
    """Counts over all the workers that a model has had."""

    generate_calls: dict[str, int]
    restarts: int = 0
    timeouts: int = 0
    begun: int = 0
    waited_ns: int = 0
    logged_traceback: str = ""  # of the last load, if that failed
    usage: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # of past ones


class OpenCall:
    def __init__(
        self,
        call_id: int,
        request: Request,
        progress: Progress,
        on_end: Callable[["OpenCall"], None],
        backlog: Backlog | None = None,
        scope: str | None = NO_KEY_SCOPE,
    ) -> None:
        self.id = call_id
        self.request = request
        self.scope = scope  # its caller's `cache_scope`
        self.progress = progress
        self.is_answered = False  # by the worker, in full: a caller that leaves now cancels nothing
        self.has_ended = False
        self.has_streamed = False  # and so is in the backlog, until that is told to forget it
        self._on_end = on_end
        self._backlog = backlog or Backlog()
        self._unread: deque[tuple[Event | HandrailError | None, int]] = deque()  # each with its weight
        self._arrival: Wakeup | None = None

    async def next_event(self) -> Event | None:
        """None after the last."""
        if not self._unread:
            self._arrival = Wakeup()
            await self._arrival
        item, weight_bytes = self._unread.popleft()
        if isinstance(item, HandrailError):
            raise item
        if weight_bytes:
            self._backlog.remove(self, weight_bytes)
        return item

    def deliver(self, reply: Reply, *, at_once: bool = False) -> None:
        """With `at_once`, the caller of a unary call may go on and answer its client before this returns."""
        if self.has_ended:
            return
        self.is_answered, content = reply.final, reply.content
        if isinstance(content, Failure):
            self.end(HandrailError(content.message, content.code))
        elif reply.final and not self.has_streamed:
            if content is not None:
                self._unread.append((content, 0))
            if at_once and (arrival := self._arrival):
                self._arrival = None  # or `end` would leave the waking to the loop
                self.end()
                arrival.ring()
            else:
                self.end()
        else:
            self._stream(content, is_final=reply.final)

    def end(self, error: HandrailError | None = None) -> None:
        if not self.has_ended:
            self.has_ended = True
            self._put(error, 0)
            self._on_end(self)

    def drop(self, error: HandrailError) -> None:
        self.end()
        self._unread = deque([(error, 0)])

    def _stream(self, event: Event | None, *, is_final: bool) -> None:
        if not is_final and self._backlog.is_too_far_behind(self):
            message = f"The model is more than {MAX_UNREAD_BYTES >> 20} MiB of responses ahead of its caller."
            self.end(HandrailError(message, ErrorCode.UNAVAILABLE))
        elif event is not None:
            self.has_streamed = True
            self._put(event, weight_bytes := _weigh(event))
            self._backlog.add(self, weight_bytes)
        if is_final:
            self.end()

    def _put(self, item: Event | HandrailError | None, weight_bytes: int) -> None:
        self._unread.append((item, weight_bytes))
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


def _weigh(event: Event) -> int:
    if isinstance(event, TensorResult):
        return OVERHEAD_BYTES + sum(len(tensor.data) for tensor in event.outputs)
    if isinstance(event, HandlerItem):
        return OVERHEAD_BYTES + len(event.body)
    # Any other is a piece of a generation, which its limit on tokens bounds.
    return OVERHEAD_BYTES + len(event.message) if isinstance(event, TensorFault) else 0


class OpenCalls:
    """The calls of one model that have not ended, oldest first."""

    def __init__(self) -> None:
        self.backlog = Backlog()
        self._calls: dict[int, OpenCall] = {}
        self._ids = itertools.count()
        self._emptied = asyncio.Event()

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[OpenCall]:
        return iter(list(self._calls.values()))

    def open(self, request: Request, progress: Progress, scope: str | None = NO_KEY_SCOPE) -> OpenCall:
        call = OpenCall(next(self._ids), request, progress, self._discard, self.backlog, scope)
        self._calls[call.id] = call
        return call

    async def wait_until_empty(self) -> None:
        while self._calls:
            self._emptied.clear()
            await self._emptied.wait()

    def _discard(self, call: OpenCall) -> None:
        del self._calls[call.id]
        if not self._calls:
            self._emptied.set()
