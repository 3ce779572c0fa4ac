"""The way to one deployment. Every call that enters it ends, whatever happens to a replica or its node."""

import asyncio
import io
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from handrail.cluster.packets import Call, sequence_of
from handrail.cluster.units import Unit
from handrail.core.errors import ErrorCode, HandrailError, internal_error
from handrail.core.events import Event
from handrail.core.model import ModelState
from handrail.supervisor.backlog import Backlog
from handrail.supervisor.calls import OpenCall, Progress
from handrail.wire import codec

logger = logging.getLogger("handrail")

_SILENCE_POLL_S = 1.0
_SILENCE_GRACE_S = 120  # beyond --timeout, for a replica to replace a stuck worker


@dataclass(frozen=True, slots=True)
class Place:
    deployment: str
    application: str | None = None  # None: that of the replica which asks


class Link:
    def __init__(self, unit: Unit, place: Place, *, is_watched: bool = True) -> None:
        """Whoever watches the deployment keeps `state` and `replicas` up to date."""
        self.unit = unit
        self.place = place
        self.state = ModelState.LOADING if is_watched else ModelState.READY
        self.replicas = 0 if is_watched else unit.scaling.most
        self._is_deployed = asyncio.Event()
        self._refusal: str | None = None
        self._backlog = Backlog()
        self._heard_ns = 0  # when a replica last sent anything
        self._silence_watch: asyncio.Task[None] | None = None
        self._relays: dict[asyncio.Task[None], OpenCall] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by sequence
        if not is_watched:
            self.open()

    @cached_property
    def handle(self) -> Any:
        return serve.get_deployment_handle(self.place.deployment, self.place.application)

    def open(self) -> None:
        """Calls wait until the deployment exists."""
        self._heard_ns = time.monotonic_ns()
        self._is_deployed.set()

    def close(self, reason: str) -> None:
        self._refusal = reason
        self.fail(reason)

    def fail(self, reason: str, *, older_than_ns: int | None = None) -> None:
        for call in list(self._relays.values()):
            if older_than_ns is None or call.progress.arrived_ns < older_than_ns:
                call.end(HandrailError(reason, ErrorCode.UNAVAILABLE))

    async def send(self, call: Call) -> AsyncGenerator[Event, None]:
        if self._refusal:
            raise HandrailError(self._refusal, ErrorCode.UNAVAILABLE)
        # Ray would keep any amount for a slow reader. An OpenCall takes it all at once, and has a limit.
        unread = OpenCall(0, call.request, Progress(), lambda _: None, self._backlog)  # type: ignore[arg-type]
        relay = asyncio.create_task(self._relay(call, unread))
        self._relays[relay] = unread
        relay.add_done_callback(self._relays.pop)
        if self.unit.timeout_s and (self._silence_watch is None or self._silence_watch.done()):
            self._silence_watch = asyncio.create_task(self._watch_silence())
        try:
            while (event := await unread.next_event()) is not None:
                yield event
        finally:
            if not unread.is_answered:
                relay.cancel()
            unread.end()  # so that nothing more joins the backlog
            self._backlog.forget(unread)

    async def _watch_silence(self) -> None:
        """A replica ends each request by --timeout, but Ray waits for ever for a replica to take one."""
        await self._is_deployed.wait()
        limit_s = self.unit.timeout_s + _SILENCE_GRACE_S
        reason = f"No replica of {self.unit.label} has answered for {limit_s:g} s."
        while self._relays:
            await asyncio.sleep(_SILENCE_POLL_S)
            if self._heard_ns < (cutoff_ns := time.monotonic_ns() - int(limit_s * 1e9)):
                self.fail(reason, older_than_ns=cutoff_ns)

    @cached_property
    def _caller(self) -> Any:
        return self.handle.options(method_name="call", stream=True)

    async def _relay(self, call: Call, unread: OpenCall) -> None:
        error = internal_error()
        try:
            await self._is_deployed.wait()
            await self._exchange(call, unread)
        except (RayError, RayServeException) as cause:
            logger.warning("A replica of '%s' failed a request: %s", call.model, type(cause).__name__)
            error = HandrailError(f"A replica of '{call.model}' was lost during the request.", error.code)
        except Exception:
            logger.exception("A request failed inside Handrail.")
        finally:
            unread.end(error)  # unless it has ended

    async def _exchange(self, call: Call, unread: OpenCall) -> None:
        caller = self._caller.options(multiplexed_model_id=call.adapter) if call.adapter else self._caller
        with ExitStack() as turn:
            if self.unit.has_sequences and (sequence := sequence_of(call.request)):
                # Ray keeps no order, so each request waits until a replica has the one before it.
                lock = self._turns.setdefault(sequence, asyncio.Lock())
                await lock.acquire()
                turn.callback(lock.release)
                caller = caller.options(session_id=sequence)
            packets = caller.remote(codec.encode(call))
            try:
                async for packet in packets:
                    self._heard_ns = time.monotonic_ns()
                    turn.close()
                    for reply in codec.read_packet(io.BytesIO(packet)):
                        unread.deliver(reply)
                    if unread.has_ended and not unread.is_answered:
                        return
            finally:
                if not unread.is_answered:
                    with suppress(RayError, RayServeException):
                        packets.cancel()
