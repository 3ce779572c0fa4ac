"""The way to one deployment. Every call that enters it ends, whatever happens to a replica or its node."""

import asyncio
import io
import logging
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from handrail.cluster.packets import ReplicaCall, ReplicaProgress, sequence_of
from handrail.cluster.units import Unit
from handrail.core.backlog import Backlog
from handrail.core.errors import ErrorCode, HandrailError, cancelled_error, internal_error, reportable
from handrail.core.events import Readiness
from handrail.core.model import Cancel, ModelState, Sink
from handrail.core.phases import Phase
from handrail.core.streams import EventQueue
from handrail.supervisor.calls import OpenCall
from handrail.timing.progress import Progress
from handrail.wire import codec

logger = logging.getLogger("handrail")

_SILENCE_POLL_S = 1.0
_SILENCE_GRACE_S = 120  # beyond --timeout, for a replica to replace a stuck worker


class _ProgressFollower:
    """Puts a replica's times on this machine's clock. Until the first of them, the call waits for Ray."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._own_marks = progress.marks
        self._offset_ns = 2**63

    def follow(self, told: ReplicaProgress, heard_ns: int) -> None:
        self._offset_ns = min(self._offset_ns, heard_ns - told.sent_ns)  # of the quickest packet
        self._progress.marks, self._progress.tokens = self._own_marks.copy(), told.tokens
        for phase, at_ns in told.marks:
            self._progress.enter(phase, at_ns + self._offset_ns)


class DeploymentClient:
    def __init__(self, unit: Unit, *, is_watched: bool = True) -> None:
        """Whoever watches the deployment keeps `state` and `replicas` up to date."""
        self.unit = unit
        self.state = ModelState.LOADING if is_watched else ModelState.READY
        self.replicas = 0 if is_watched else unit.scaling.most
        self._is_deployed = asyncio.Event()
        self._refusal: str | None = None
        self.backlog = Backlog()
        self._heard_ns = 0  # when a replica last sent anything
        self._silence_watch: asyncio.Task[None] | None = None
        self._forwarding: dict[asyncio.Task[None], OpenCall] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by sequence
        if not is_watched:
            self.open()

    @cached_property
    def handle(self) -> Any:
        return serve.get_deployment_handle(self.unit.name, self.unit.application)

    def open(self) -> None:
        """Calls wait until the deployment exists."""
        self._heard_ns = time.monotonic_ns()
        self._is_deployed.set()

    def close(self, reason: str) -> None:
        self._refusal = reason
        self.fail(reason)

    def fail(self, reason: str, *, older_than_ns: int | None = None) -> None:
        for call in list(self._forwarding.values()):
            if older_than_ns is None or call.progress.arrived_ns < older_than_ns:
                call.end(HandrailError(reason, ErrorCode.UNAVAILABLE))

    def submit(self, call: ReplicaCall, sink: Sink, progress: Progress | None = None) -> Cancel:
        """Replies are pushed as they come, as Ray would keep any amount for a slow reader."""
        if self._refusal:
            raise HandrailError(self._refusal, ErrorCode.UNAVAILABLE)

        def end(ended: OpenCall, error: HandrailError | None) -> None:
            if not ended.is_answered:
                task.cancel()
            ended.progress.end(error)
            sink.end(error)

        opened = OpenCall(0, call.request, progress or Progress(), sink=sink, on_end=end)  # type: ignore[arg-type]
        if not self.replicas:
            opened.progress.enter(Phase.LOAD, opened.progress.arrived_ns)
        task = asyncio.create_task(self._forward(call, opened))
        self._forwarding[task] = opened
        task.add_done_callback(self._forwarding.pop)
        if self.unit.timeout_s and (self._silence_watch is None or self._silence_watch.done()):
            self._silence_watch = asyncio.create_task(self._watch_silence())
        return lambda: opened.end(cancelled_error())

    async def probe(self, call: ReplicaCall) -> bool:
        """For a call with no request, which asks whether its model is ready."""
        cancel = self.submit(call, answers := EventQueue(self.backlog))
        try:
            return await answers.get() == Readiness(is_ready=True)
        finally:
            cancel()
            await answers.close()

    async def _watch_silence(self) -> None:
        """A replica ends each request by --timeout, but Ray waits for ever for a replica to take one."""
        await self._is_deployed.wait()
        limit_s = self.unit.timeout_s + _SILENCE_GRACE_S
        reason = f"No replica of {self.unit.label} has answered for {limit_s:g} s."
        while self._forwarding:
            await asyncio.sleep(_SILENCE_POLL_S)
            if self._heard_ns < (cutoff_ns := time.monotonic_ns() - int(limit_s * 1e9)):
                self.fail(reason, older_than_ns=cutoff_ns)

    @cached_property
    def _caller(self) -> Any:
        return self.handle.options(method_name="call", stream=True)

    async def _forward(self, call: ReplicaCall, opened: OpenCall) -> None:
        error = internal_error()
        try:
            await self._is_deployed.wait()
            await self._exchange(call, opened)
        except (RayError, RayServeException) as cause:
            logger.warning("A replica of '%s' failed a request: %s", call.model, type(cause).__name__)
            error = HandrailError(f"A replica of '{call.model}' was lost during the request.", error.code)
        except Exception as cause:
            error = reportable(cause)
        finally:
            opened.end(error)  # unless it has ended

    async def _exchange(self, call: ReplicaCall, opened: OpenCall) -> None:
        caller = self._caller.options(multiplexed_model_id=call.adapter) if call.adapter else self._caller
        with ExitStack() as turn:
            if self.unit.has_sequences and (sequence := sequence_of(call.request)):
                # Ray keeps no order, so each request waits until a replica has the one before it.
                lock = self._turns.setdefault(sequence, asyncio.Lock())
                await lock.acquire()
                turn.callback(lock.release)
                caller = caller.options(session_id=sequence)
            packets, follower = caller.remote(codec.encode(call)), _ProgressFollower(opened.progress)
            try:
                async for packet in packets:
                    self._heard_ns = time.monotonic_ns()
                    turn.close()
                    for item in codec.read_packet(io.BytesIO(packet)):
                        if isinstance(item, ReplicaProgress):
                            follower.follow(item, self._heard_ns)
                        else:
                            opened.deliver(item)
            finally:
                if not opened.is_answered:
                    with suppress(RayError, RayServeException):
                        packets.cancel()
