"""The front's side of the exchange of frames with one worker, from its Load to its end."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace

from handrail.core.access import NO_KEY_SCOPE, Caller, current_caller
from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.events import Failure, Readiness, Reply, TensorFault
from handrail.core.phases import CallReport
from handrail.core.requests import Request
from handrail.core.upstream import Change, GenerateCalled, Services, Usage
from handrail.core.usage import LEVELS
from handrail.supervisor.calls import ModelCounters, OpenCall
from handrail.supervisor.deadlines import Deadlines
from handrail.supervisor.process import WorkerOptions, WorkerProcess
from handrail.supervisor.upstream import UpstreamCalls
from handrail.timing.progress import Execution
from handrail.timing.record import RequestRecord, current_record
from handrail.wire.frames import (
    Ask,
    Batch,
    BatchTaken,
    Cancel,
    FromWorker,
    GpuMemory,
    Load,
    Loaded,
    MeasureGpus,
    Probe,
    Retire,
    Stop,
    Withdraw,
)

PROBE_TIMEOUT_S = 5.0

# A worker whose batches are this quick would spend most of its time waiting for the next one.
_QUICK_BATCH_NS = 5 * 10**6
_MAX_EARLY_CALLS = 16
_RETIRE_GRACE_S = 10.0  # for the other calls that it has begun, and the model's own clean-up


@dataclass(frozen=True, slots=True)
class WarmUp:
    """A batch that every worker runs before it is ready."""

    name: str
    requests: tuple[Request, ...]
    count: int = 1


class WorkerClient:
    """`on_free` is called whenever the worker can take another batch."""

    def __init__(
        self,
        worker: WorkerProcess,
        options: WorkerOptions,
        services: Services | None,
        counters: ModelCounters,
        on_free: Callable[[], None],
    ) -> None:
        self.worker = worker
        self.is_in_batch = False
        self.takes_early = False  # a call is better sent now, to wait behind the running batch
        self.fault = ""  # for which it is given up, and gets no more work
        self.usage: dict[str, float] = {}
        self._options = options
        self._asks = UpstreamCalls(worker, services, self, on_free) if services else None
        # It waits for another model. Under --overlap, or on its event loop, that may be between batches.
        self.blocking_asks = self._asks.blocking if self._asks else set()
        self._counters = counters
        self._on_free = on_free
        self._deadlines = Deadlines(options.queue.timeout_s, self)
        self._held: dict[int, OpenCall] = {}  # the calls that the worker has not ended, wanted or not
        self._cancelled: set[int] = set()  # those of them that it has been told to give up
        self._early: deque[OpenCall] = deque()  # those of them that wait in its socket, a batch each
        self._batch_began_ns = 0
        self._probe: asyncio.Future[bool] | None = None
        self._warm_up_id = 0  # counts down, apart from the ids of real calls
        self._idleness: asyncio.Event | None = None
        self._gpu_bytes: int | None = None

    @property
    def batch_began_ns(self) -> int | None:
        return self._batch_began_ns if self.is_in_batch else None

    @property
    def held_calls(self) -> Collection[OpenCall]:
        return self._held.values()

    @property
    def is_asking(self) -> bool:
        return bool(self._asks and self._asks.is_open)

    @property
    def group_id(self) -> int | None:
        return self.worker.group_id

    def poll_gpu_bytes(self) -> int:
        """As it last reported them. It is asked again, for the next time."""
        if self._gpu_bytes is not None and self.group_id:
            self.worker.send(MeasureGpus())
        return self._gpu_bytes or 0

    async def load(self, load: Load, warm_ups: Sequence[WarmUp]) -> Loaded | Failure | None:
        """None if the worker has gone."""
        self.worker.send(load)
        while not isinstance(answer := await self.worker.receive(), Loaded | Failure | None):
            self._handle(answer)
        if isinstance(answer, Loaded):
            self._gpu_bytes = answer.gpu_bytes
            for warm_up in warm_ups:
                for _ in range(warm_up.count):
                    if not isinstance(ending := await self._warm_up(warm_up), BatchTaken):
                        return ending
        return answer

    async def read_frames(self) -> None:
        """Returns when the worker has gone."""
        await self.worker.read_frames(self._handle)

    def send_batch(self, calls: Sequence[OpenCall]) -> None:
        if self.is_in_batch:
            [call] = calls
            self._held[call.id] = call
            self._early.append(call)
            self.takes_early = len(self._early) < _MAX_EARLY_CALLS
            self.worker.send(Batch({call.id: call.request}, True, call.scope))
            return
        requests = {}
        for call in calls:
            self._held[call.id], requests[call.id] = call, call.request
        sent_ns = time.monotonic_ns()  # first: the worker may take this core
        self.worker.send(Batch(requests, False, _common_scope(calls)))
        self._begin(calls, sent_ns)
        self._deadlines.start()

    def recall_early(self) -> list[OpenCall]:
        """Of a worker that has gone: the calls that it never began, and that are still wanted."""
        calls, self._early = self._early, deque()
        return [self._held.pop(call.id) for call in calls if not call.has_ended]

    def cancel(self, call: OpenCall) -> None:
        if call.id in self._held and call.id not in self._cancelled:
            self._cancelled.add(call.id)
            self.worker.send(Cancel(call.id))

    def expire(self, call: OpenCall) -> None:
        if not call.has_ended:
            self._counters.timeouts += 1
            name, timeout_s = self._options.name, self._options.queue.timeout_s
            message = f"'{name}' did not finish the request within {timeout_s:g} s (--timeout)."
            call.end(HandrailError(message, ErrorCode.TIMED_OUT))
        self.cancel(call)

    def give_up(self) -> None:
        self.fault = self.fault or "kept a request past --timeout"
        self.worker.kill()

    async def probe(self) -> bool:
        """Checks that overlap share one question, so a model that never answers gathers no threads."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.get_running_loop().create_future()
            self.worker.send(Probe())
        answered, _ = await asyncio.wait([self._probe], timeout=PROBE_TIMEOUT_S)
        return any(answer.result() for answer in answered)

    async def wait_until_idle(self) -> None:
        self._idleness = self._idleness or asyncio.Event()
        while self._held or self.is_in_batch:
            self._idleness.clear()
            await self._idleness.wait()

    def disconnect(self) -> None:
        """Nothing more will be read from the worker."""
        for name in self.usage.keys() - LEVELS:
            self._counters.usage[name] += self.usage[name]
        self.usage = {}
        self._deadlines.stop()
        if self._asks:
            self._asks.cancel_all()
        self._answer_probe(is_ready=False)

    def fail_calls(self, message: str, code: ErrorCode) -> None:
        for call in self._held.values():
            call.end(HandrailError(message, code))
        self._held, self._early, self.is_in_batch = {}, deque(), False
        if self._idleness:
            self._idleness.set()

    def _begin(self, calls: Sequence[OpenCall], now_ns: int) -> None:
        execution = Execution(0, now_ns)
        for call in calls:
            progress = call.progress
            execution.rows += progress.rows
            progress.execution = execution
            progress.marks.append((progress.first_work, now_ns))
            self._counters.begun += 1
            self._counters.waited_ns += now_ns - progress.arrived_ns
        self.is_in_batch, self._batch_began_ns = True, now_ns

    def _end_batch(self) -> None:
        self.is_in_batch, now_ns = False, time.monotonic_ns()
        self.takes_early = now_ns - self._batch_began_ns < _QUICK_BATCH_NS
        if self._early and not self.fault:
            self._begin([self._early.popleft()], now_ns)
        self._on_free()

    async def _warm_up(self, warm_up: WarmUp) -> BatchTaken | Failure | None:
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
            if call := self._held.get(frame.call_id):
                if frame.final:
                    del self._held[call.id]
                    self._cancelled.discard(call.id)
                call.deliver(frame)
        elif isinstance(frame, BatchTaken):
            self._end_batch()
        elif isinstance(frame, CallReport):
            if call := self._held.get(frame.call_id):
                call.progress.note(frame)
        elif isinstance(frame, Ask) and self._asks:
            context = copy_context()  # which the task that answers inherits
            context.run(current_caller.set, self._caller_for(frame))
            context.run(current_record.set, self._record_for_ask())
            context.run(self._asks.handle, frame)
        elif isinstance(frame, Withdraw | Change) and self._asks:
            self._asks.handle(frame)
        elif isinstance(frame, Retire):
            self._retire(frame.fault)
        elif isinstance(frame, Readiness):
            self._answer_probe(is_ready=frame.is_ready)
        elif isinstance(frame, GenerateCalled):
            self._counters.generate_calls["engine" if frame.on_engine else "transformers"] += 1
        elif isinstance(frame, GpuMemory):
            self._gpu_bytes = frame.reserved_bytes
        elif isinstance(frame, Usage):
            self.usage = frame.values
        if self._idleness:
            self._idleness.set()

    def _caller_for(self, ask: Ask) -> Caller:
        """A model has the least rights of the requests that it may be asking for; with none, all."""
        callers = {call.caller for call in self._held.values() if ask.scope in (None, call.scope)}
        if len(callers) == 1:
            return replace(callers.pop(), scope=ask.scope)
        limits = [set(caller.models) for caller in callers if caller.models is not None]
        models = tuple(sorted(set.intersection(*limits))) if limits else None
        return Caller("", ask.scope, all(caller.is_admin for caller in callers), models)

    def _record_for_ask(self) -> RequestRecord | None:
        """With several batches open, nothing tells which of them asks, and the time stays their own."""
        begun = [call.progress for call in self._held.values() if call.progress.execution]
        if not begun or any(progress.execution is not begun[0].execution for progress in begun):
            return None
        inner = next((progress.inner for progress in begun if progress.inner is not None), [])
        for progress in begun:
            progress.inner = inner
        return RequestRecord(calls=inner)

    def _retire(self, fault: str) -> None:
        self.fault = fault
        self.worker.send(Stop())
        asyncio.get_running_loop().call_later(_RETIRE_GRACE_S, self.worker.kill)

    def _answer_probe(self, *, is_ready: bool) -> None:
        if self._probe and not self._probe.done():
            self._probe.set_result(is_ready)


def _common_scope(calls: Sequence[OpenCall]) -> str | None:
    """A blank that fills a sequence's slot has no key."""
    scope: str | None = NO_KEY_SCOPE
    for call in calls:
        if scope == NO_KEY_SCOPE:
            scope = call.scope
        elif call.scope not in (scope, NO_KEY_SCOPE):
            return None
    return scope
