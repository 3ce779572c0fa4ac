"""The front's side of the exchange of frames with one worker, from its Load to its end."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Readiness, TensorFault
from handrail.core.frames import (
    Ask,
    Batch,
    BatchTaken,
    Cancel,
    Failure,
    FromWorker,
    Load,
    Loaded,
    Probe,
    Reply,
    Withdraw,
)
from handrail.core.requests import Request
from handrail.core.upstream import ChangeSeries, GenerateCalled, Services
from handrail.hosting.asks import OpenAsks
from handrail.hosting.calls import Execution, OpenCall
from handrail.hosting.process import WorkerProcess

PROBE_TIMEOUT_S = 5.0

# A worker whose batches are this quick would spend most of its time waiting for the next one.
_QUICK_BATCH_NS = 5 * 10**6
_MAX_EARLY_CALLS = 16


@dataclass(frozen=True, slots=True)
class WarmUp:
    """A batch that every worker runs before it is ready."""

    name: str
    requests: tuple[Request, ...]
    count: int = 1


class Conversation:
    """`on_free` is called whenever the worker can take another batch."""

    def __init__(
        self,
        worker: WorkerProcess,
        services: Services | None,
        generate_calls: dict[str, int],
        on_free: Callable[[], None],
    ) -> None:
        self.worker = worker
        self.is_in_batch = False
        self._asks = OpenAsks(worker, services) if services else None
        self._generate_calls = generate_calls
        self._on_free = on_free
        self._held: dict[int, OpenCall] = {}  # the calls that the worker has not ended, wanted or not
        self._cancelled: set[int] = set()  # those of them that it has been told to give up
        self._early: deque[OpenCall] = deque()  # those of them that wait in its socket, a batch each
        self._batch_began_ns = 0
        self._is_quick = False
        self._probe: asyncio.Future[bool] | None = None
        self._warm_up_id = 0  # counts down, apart from the ids of real calls
        self._progress = asyncio.Event()

    @property
    def takes_early(self) -> bool:
        """Whether a call is better sent now, to wait behind the running batch."""
        return self._is_quick and len(self._early) < _MAX_EARLY_CALLS

    async def load(self, load: Load, warm_ups: Sequence[WarmUp]) -> Loaded | Failure | None:
        """None if the worker has gone."""
        self.worker.send(load)
        while not isinstance(answer := await self.worker.receive(), Loaded | Failure | None):
            self._handle(answer)
        if isinstance(answer, Loaded):
            for warm_up in warm_ups:
                for _ in range(warm_up.count):
                    if not isinstance(ending := await self._rehearse(warm_up), BatchTaken):
                        return ending
        return answer

    async def relay(self) -> None:
        """Returns when the worker has gone."""
        await self.worker.relay(self._handle)

    def send_batch(self, calls: Sequence[OpenCall]) -> None:
        requests = {}
        for call in calls:
            self._held[call.id], requests[call.id] = call, call.request
        self.worker.send(Batch(requests, is_early=self.is_in_batch))
        if self.is_in_batch:
            assert len(calls) == 1
            self._early.append(calls[0])
        else:
            self._begin(calls)

    def recall_early(self) -> list[OpenCall]:
        """Of a worker that has gone: the calls that it never began, and that are still wanted."""
        calls, self._early = self._early, deque()
        return [self._held.pop(call.id) for call in calls if not call.has_ended]

    def cancel(self, call: OpenCall) -> None:
        if call.id in self._held and call.id not in self._cancelled:
            self._cancelled.add(call.id)
            self.worker.send(Cancel(call.id))

    async def probe(self) -> bool:
        """Checks that overlap share one question, so a model that never answers gathers no threads."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.get_running_loop().create_future()
            self.worker.send(Probe())
        answered, _ = await asyncio.wait([self._probe], timeout=PROBE_TIMEOUT_S)
        return any(answer.result() for answer in answered)

    async def wait_until_idle(self) -> None:
        while self._held or self.is_in_batch:
            self._progress.clear()
            await self._progress.wait()

    def hang_up(self) -> None:
        """Nothing more will be read from the worker."""
        if self._asks:
            self._asks.cancel_all()
        self._answer_probe(is_ready=False)

    def fail_calls(self, message: str, code: ErrorCode) -> None:
        for call in self._held.values():
            call.end(HandrailError(message, code))
        self._held, self._early, self.is_in_batch = {}, deque(), False
        self._progress.set()

    def _begin(self, calls: Sequence[OpenCall]) -> None:
        execution = Execution(0)
        for call in calls:
            execution.rows += call.progress.rows
            call.progress.execution = execution
        self.is_in_batch, self._batch_began_ns = True, execution.started_ns

    def _end_batch(self) -> None:
        self.is_in_batch, self._is_quick = False, time.monotonic_ns() - self._batch_began_ns < _QUICK_BATCH_NS
        if self._early:
            self._begin([self._early.popleft()])
        self._on_free()

    async def _rehearse(self, warm_up: WarmUp) -> BatchTaken | Failure | None:
        self._warm_up_id -= len(warm_up.requests)
        requests = dict(enumerate(warm_up.requests, self._warm_up_id))
        unanswered, self.is_in_batch = set(requests), True
        self.worker.send(Batch(requests))
        while unanswered or self.is_in_batch:
            match frame := await self.worker.receive():
                case None:
                    return None
                case Reply(content=Failure(message, code) | TensorFault(message, code)):
                    return Failure(f"its warm-up '{warm_up.name}' ended in an error: {message}", code)
                case Reply(call_id, final=True):
                    unanswered.discard(call_id)
                case _:
                    self._handle(frame)
        return BatchTaken()

    def _handle(self, frame: FromWorker) -> None:
        if isinstance(frame, Reply):
            self._route(frame)
        elif isinstance(frame, BatchTaken):
            self._end_batch()
        elif isinstance(frame, Ask | Withdraw | ChangeSeries) and self._asks:
            self._asks.handle(frame)
        elif isinstance(frame, Readiness):
            self._answer_probe(is_ready=frame.is_ready)
        elif isinstance(frame, GenerateCalled):
            self._generate_calls["engine" if frame.on_engine else "transformers"] += 1
        self._progress.set()

    def _route(self, reply: Reply) -> None:
        if call := self._held.get(reply.call_id):
            call.deliver(reply)
            if reply.final:
                del self._held[call.id]
                self._cancelled.discard(call.id)
            elif call.has_ended and not call.is_answered:  # its caller fell too far behind
                self.cancel(call)

    def _answer_probe(self, *, is_ready: bool) -> None:
        if self._probe and not self._probe.done():
            self._probe.set_result(is_ready)
